"""The command `packlake reindex`."""

from __future__ import annotations

import click

import packlake
from packlake._cli.options import json_option
from packlake._cli.output import print_json, say, say_unreadable
from packlake._errors import counted


@click.command(short_help="Index the sound of videos that an earlier release has ingested.")
@click.argument("lake")
@json_option
def reindex(lake: str, as_json: bool) -> None:
    """Read once each video of LAKE whose has_audio is NULL, so that clips can have its sound. No pixel changes.

    \b
    Example:
      packlake reindex lake
    """

    report = packlake.open(lake).reindex()
    if as_json:
        print_json(vars(report))
    else:
        say_unreadable(report.failed)
        say(f"{counted(report.samples, 'sample')} reindexed. The lake is at version {report.version}.")
    if report.failed:
        raise SystemExit(1)
