"""The command line: parse, call the library, print. Each command imports the library only when it runs."""

from __future__ import annotations

import importlib
import pkgutil
from typing import Any

import click

from packlake import __version__
from packlake._cli import commands
from packlake._cli.output import harmless
from packlake._errors import PacklakeError


class _Group(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except PacklakeError as error:
            raise click.ClickException(harmless(str(error))) from None


def _commands() -> list[click.Command]:
    names = [module.name for module in pkgutil.iter_modules(commands.__path__)]
    return [getattr(importlib.import_module(f"{commands.__name__}.{name}"), name) for name in names]


@click.group("packlake", cls=_Group, commands=_commands(), context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__, message="packlake %(version)s")
def main() -> None:
    """Pack media and captions into a lake, and select from it with SQL.

    \b
    Example:
      packlake ingest lake photos/
      packlake query lake "SELECT count(*) FROM samples WHERE width >= 1024"
    """
