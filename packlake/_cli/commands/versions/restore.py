"""The command `packlake restore`."""

from __future__ import annotations

import click

import packlake
from packlake._cli.output import say


@click.command(short_help="Go back to an earlier version.")
@click.argument("lake")
@click.argument("version")
def restore(lake: str, version: str) -> None:
    """Give LAKE the samples and columns of VERSION, a number or tag. Another restore can take that back.

    \b
    Example:
      packlake restore lake before-cleanup
    """

    number = packlake.open(lake).restore(version)
    say(f"The lake is at version {number}, with the samples and columns of {version}.")
