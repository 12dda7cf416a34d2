"""The command line: parse, call the library, print. Each command imports the library only when it runs."""

from __future__ import annotations

import errno
import importlib
import io
import pkgutil
import sys
import warnings
from typing import Any

import click

from packlake._cli import commands
from packlake._cli.output import escape_controls
from packlake._common.version import __version__
from packlake._common.without_pandas import go_without_pandas
from packlake._errors import PacklakeError, PacklakeWarning

_SECTIONS = {
    "Bring data in and out": ("ingest", "sync", "convert", "export", "draw"),
    "Look at it": ("info", "query", "queries", "view", "explain", "preview"),
    "Add to it": ("annotate", "retag", "measure", "dedupe", "shrink", "shots", "derive"),
    "Curate by meaning": ("embed", "similar", "nearest", "cluster"),
    "Keep it": (
        "history",
        "diff",
        "tag",
        "subset",
        "restore",
        "undo",
        "delete",
        "drop",
        "compact",
        "vacuum",
        "verify",
        "reindex",
    ),
}
_WITHOUT_TORCH = {"info", "query", "explain", "annotate", "retag", "export", *_SECTIONS["Keep it"]}


class _Group(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        """Errors and warnings are sentences here."""
        show_others = warnings.showwarning

        def show(message: Warning | str, category: type[Warning], *where: Any) -> None:
            if issubclass(category, PacklakeWarning):
                click.echo(f"Warning: {escape_controls(str(message))}", err=True)
            else:
                show_others(message, category, *where)

        warnings.showwarning = show  # type: ignore[assignment]
        try:
            return super().invoke(ctx)
        except PacklakeError as error:
            raise click.ClickException(escape_controls(str(error))) from None
        except MemoryError:
            raise click.ClickException("The memory ran out. What was committed is safe.") from None
        except OSError as error:
            if error.errno == errno.EPIPE:  # as after `| head`, which click ends quietly
                raise
            place = f"{error.filename}: " if error.filename else ""
            raise click.ClickException(escape_controls(f"{place}{error.strerror or error}.")) from None
        finally:
            warnings.showwarning = show_others

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        width = max(map(len, self.commands))
        for title, names in _SECTIONS.items():
            with formatter.section(title):
                formatter.write_dl([(name.ljust(width), self.commands[name].get_short_help_str(100)) for name in names])


def _commands() -> list[click.Command]:
    found = pkgutil.walk_packages(commands.__path__, f"{commands.__name__}.")
    return [
        getattr(importlib.import_module(name), name.rpartition(".")[2]) for _, name, is_folder in found if not is_folder
    ]


@click.group("packlake", cls=_Group, commands=_commands(), context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__, message="packlake %(version)s")
def main() -> None:
    """Pack media and captions into a lake, and select from it with SQL.

    \b
    Example:
      packlake ingest lake photos/
      packlake query lake "SELECT count(*) FROM samples WHERE width >= 1024"
    """


def run() -> None:
    """As a program, which has its process to itself."""
    if sys.argv[1:] and sys.argv[1] in _WITHOUT_TORCH:
        go_without_pandas()
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A file or a pipe gets UTF-8 and unchanged line ends whatever the locale, as annotate and ingest expect.
        stored: dict[str, Any] = {} if sys.stdout.isatty() else {"encoding": "utf-8", "newline": "\n"}
        sys.stdout.reconfigure(errors="backslashreplace", **stored)
    main()
