from __future__ import annotations

import csv
import sys
from collections.abc import Iterator
from itertools import islice
from typing import Any

import click

from packlake._cli.files import sql_text
from packlake._cli.options import params_option, tables_option, version_option
from packlake._cli.output import pairs, print_table, to_json

_TABLE_ROWS = 200

format_option = click.option(
    "--format",
    "form",
    type=click.Choice(["table", "csv", "json"]),
    default="table",
    show_default=True,
    help=f"How to print the rows. A table shows the first {_TABLE_ROWS}.",
)


@click.command(short_help="Run SQL over the samples.")
@click.argument("lake")
@click.argument("sql")
@format_option
@tables_option
@params_option
@version_option
def query(
    lake: str, sql: str, form: str, tables: tuple[str, ...], params: tuple[str, ...], version: str | None
) -> None:
    """Run a SELECT over the table `samples` of LAKE. SQL may also be a condition, a .sql file, or @NAME.

    @NAME is a ready-made query; `packlake queries` lists them.

    \b
    Example:
      packlake query lake "SELECT bucket(width, height, 512) AS b, count(*) FROM samples GROUP BY b"
    """
    import packlake
    from packlake._lake.selections.binding import bind_sql
    from packlake._lake.sql.querying import stream_query

    snapshot = packlake.open(lake, version=version)._snapshot
    (sql,), named = bind_sql([sql_text(sql)], pairs("--table", tables), pairs("--param", params) or None)
    with stream_query(snapshot, sql, named) as reader:
        names = reader.schema.names
        rows = (row for batch in reader for row in zip(*(column.to_pylist() for column in batch.columns), strict=True))
        print_rows(form, names, rows)


def print_rows(form: str, names: list[str], rows: Iterator[tuple[Any, ...]]) -> None:
    """Print rows in one of the forms of `format_option`."""
    {"table": _as_table, "csv": _as_csv, "json": _as_json}[form](names, rows)


def _as_table(names: list[str], rows: Iterator[tuple[Any, ...]]) -> None:
    print_table(names, islice(rows, _TABLE_ROWS))
    if next(rows, None) is not None:
        click.echo(f"These are the first {_TABLE_ROWS} rows. --format csv or json prints them all.", err=True)


def _as_csv(names: list[str], rows: Iterator[tuple[Any, ...]]) -> None:
    from packlake._lake.edit.delimited import guard_formula

    def cell(value: Any) -> Any:
        if isinstance(value, str):
            return guard_formula(value)
        return to_json(value) if isinstance(value, list | dict | bool) else value

    writer = csv.writer(sys.stdout, lineterminator="\n")
    writer.writerow(map(cell, names))
    writer.writerows(map(cell, row) for row in rows)


def _as_json(names: list[str], rows: Iterator[tuple[Any, ...]]) -> None:
    sys.stdout.write("[")
    for place, row in enumerate(rows):
        sys.stdout.write((",\n" if place else "\n") + to_json(dict(zip(names, row, strict=True))))
    sys.stdout.write("\n]\n")
