"""The command `packlake history`."""

from __future__ import annotations

import click

import packlake
from packlake._cli.options import json_option, version_option
from packlake._cli.output import print_json, print_table


@click.command(short_help="List a lake's versions.")
@click.argument("lake")
@click.option("--limit", type=click.IntRange(1), metavar="N", help="Only the newest N. [default: all]")
@version_option
@json_option
def history(lake: str, limit: int | None, version: str | None, as_json: bool) -> None:
    """List the versions of LAKE, newest first: when, by which command, and what changed.

    \b
    Example:
      packlake history lake --limit 10
    """

    rows = packlake.open(lake, version=version).history(limit=limit).to_dicts()
    if as_json:
        print_json([row | {"time": row["time"].isoformat()} for row in rows])
        return
    print_table(
        ["version", "time (UTC)", "command", "changes", "tags"],
        (
            (
                row["version"],
                f"{row['time']:%Y-%m-%d %H:%M:%S}",
                row["command"],
                row["changes"],
                ", ".join(row["tags"]) if row["kept"] else "(vacuumed)",
            )
            for row in rows
        ),
    )
