"""The command line: parse, call the library, print. Each command imports the library only when it runs."""

from __future__ import annotations

from typing import Any

import click

from packlake import __version__
from packlake._cli.annotate import annotate
from packlake._cli.info import info
from packlake._cli.ingest import ingest
from packlake._cli.output import harmless
from packlake._cli.query import query
from packlake._errors import PacklakeError


class _Group(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except PacklakeError as error:
            raise click.ClickException(harmless(str(error))) from None


@click.group(
    "packlake",
    cls=_Group,
    commands=[ingest, annotate, query, info],
    context_settings={"help_option_names": ["-h", "--help"]},
)
@click.version_option(__version__, message="packlake %(version)s")
def main() -> None:
    """Pack media and captions into a lake, and select from it with SQL.

    \b
    Example:
      packlake ingest lake photos/
      packlake query lake "SELECT count(*) FROM samples WHERE width >= 1024"
    """
