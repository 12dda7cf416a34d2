"""The command line: parse, call the library, print. Each command imports the library only when it runs."""

from __future__ import annotations

import errno
import sys
import warnings
from typing import Any

import click

from packlake._cli.commands import TASKS, Commands
from packlake._cli.output import escape_controls
from packlake._cli.process import prepare_process
from packlake._common.version import __version__
from packlake._errors import PacklakeError, PacklakeWarning


class _Group(click.Group):
    """The `packlake` command, which runs the others."""

    def invoke(self, ctx: click.Context) -> Any:
        """Run a command, and print its errors and warnings as sentences, without tracebacks."""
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
        """List the commands under the headings of their tasks."""
        width = max(map(len, self.commands))
        for heading, names in TASKS.values():
            rows = [(name.ljust(width), self.commands[name].get_short_help_str(100)) for name in names.split()]
            with formatter.section(heading):
                formatter.write_dl(rows)


@click.group("packlake", cls=_Group, commands=Commands(), context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__, message="packlake %(version)s")
def main() -> None:
    """Pack media and captions into a lake, and select from it with SQL.

    \b
    Example:
      packlake ingest lake photos/
      packlake query lake "SELECT count(*) FROM samples WHERE width >= 1024"
    """


def run() -> None:
    """Run the command line as a program, which has its process to itself."""
    prepare_process(sys.argv[1] if sys.argv[1:] else "")
    main()
