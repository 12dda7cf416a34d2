"""The command `packlake annotate`."""

from __future__ import annotations

from typing import Any

import click

import packlake
from packlake._cli.options import (
    NamedValues,
    json_option,
    params_option,
    parse_pairs,
    tables_option,
)
from packlake._cli.output import print_json, say, say_some
from packlake._errors import counted, listed


@click.command(short_help="Set columns from a table or SQL, or drop them.")
@click.argument("lake")
@click.argument("file", required=False)
@click.option(
    "--on", default="id", show_default=True, metavar="COLUMN", help="The column that names each row's sample."
)
@click.option("--encoding", metavar="NAME", help="How to read a text file without a byte-order mark. [default: UTF-8]")
@click.option("--picture", "pictures", metavar="COLUMN", multiple=True, help="A column of FILE with paths of pictures.")
@click.option("--set", "expressions", metavar="COLUMN=SQL", multiple=True, help="Compute a column, in place of FILE.")
@click.option("--where", metavar="SQL", help="The samples that --set applies to. [default: all]")
@tables_option
@params_option
@click.option("--drop", metavar="COLUMN", multiple=True, help="Remove a column, in place of FILE.")
@json_option
def annotate(
    lake: str,
    file: str | None,
    expressions: tuple[str, ...],
    tables: NamedValues,
    params: NamedValues,
    drop: tuple[str, ...],
    as_json: bool,
    **options: Any,
) -> None:
    """Set columns of LAKE from FILE (CSV, TSV, JSON, JSON Lines or Parquet) or from SQL, without touching media.

    \b
    Example:
      packlake annotate lake scores.csv --on key
      packlake annotate lake --set "caption=trim(caption)" --where "source = 'web'"
      packlake annotate lake --drop old_score
    """

    report = packlake.open(lake).annotate(
        file,
        set=parse_pairs("--set", expressions) or None,
        tables=tables,
        params=params,
        drop=drop,
        **options,
    )
    if as_json:
        print_json(vars(report))
        return
    if drop:
        say(f"Dropped {listed(report.columns)}. The lake is at version {report.version}.")
        return
    say_some(
        f'Rows whose "{options["on"]}" matches no sample',
        ["(empty)" if key is None else key for key in report.unmatched],
    )
    for note in report.notes:
        say(note)
    say(
        f"{counted(report.matched, 'sample')} matched, {report.changed:,} changed: {listed(report.columns)}. "
        f"The lake is at version {report.version}."
    )
