from __future__ import annotations

import click

from packlake._cli.options import json_option
from packlake._cli.output import say, say_some, to_json


@click.command(short_help="Show what differs between two versions.")
@click.argument("lake")
@click.argument("old")
@click.argument("new", required=False)
@json_option
def diff(lake: str, old: str, new: str | None, as_json: bool) -> None:
    """List the samples of LAKE that were added, removed or changed from version OLD to NEW, by default the latest.

    \b
    Example:
      packlake diff lake before-cleanup
    """
    import packlake

    changes = packlake.open(lake, version=new).diff(old)
    if as_json:
        click.echo(to_json(changes.to_dicts(), indent=2))
        return
    groups = {change: changes.filter(change=change) for change in ("added", "removed", "changed")}
    for change, rows in groups.items():
        lines = rows["id"] + ": " + rows["columns"].list.join(", ") if change == "changed" else rows["id"]
        say_some(change.capitalize(), lines.to_list())
    say(", ".join(f"{len(rows):,} {change}" for change, rows in groups.items()) + ".")
