"""The command `packlake diff`."""

from __future__ import annotations

import click

import packlake
from packlake._cli.options import json_option
from packlake._cli.output import print_json, say, say_some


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

    changes = packlake.open(lake, version=new).diff(old)
    if as_json:
        print_json(changes.to_dicts())
        return
    groups = {change: changes.filter(change=change) for change in ("added", "removed", "changed")}
    for change, rows in groups.items():
        lines = rows["id"] + ": " + rows["columns"].list.join(", ") if change == "changed" else rows["id"]
        say_some(change.capitalize(), lines.to_list())
    say(", ".join(f"{len(rows):,} {change}" for change, rows in groups.items()) + ".")
