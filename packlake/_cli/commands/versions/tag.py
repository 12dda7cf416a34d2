"""The command `packlake tag`."""

from __future__ import annotations

import click

import packlake
from packlake._cli.output import print_table, say


@click.command(short_help="Name a version and keep it, or list the tags.")
@click.argument("lake")
@click.argument("name", required=False)
@click.option("--version", metavar="N|TAG", help="The version to name. [default: the latest]")
@click.option("--remove", is_flag=True, help="Remove the tag, so that a vacuum may remove its version.")
def tag(lake: str, name: str | None, version: str | None, remove: bool) -> None:
    """Give a version of LAKE a NAME, which --version then takes. No vacuum removes it. Without NAME, list the tags.

    \b
    Example:
      packlake tag lake before-cleanup
    """

    opened = packlake.open(lake, version=version)
    if name is not None:
        number = opened.tag(name, remove=remove)
        say(f'"{name}" {"no longer names" if remove else "names"} version {number}.')
    elif remove or version is not None:
        raise click.UsageError("--remove and --version need the tag's NAME.")
    else:
        print_table(["tag", "version"], opened._snapshot.tags.items())
