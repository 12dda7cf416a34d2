"""The command `packlake query`."""

from __future__ import annotations

import click

import packlake
from packlake._cli.files import sql_text
from packlake._cli.options import (
    NamedValues,
    params_option,
    tables_option,
    version_option,
)
from packlake._cli.rows import format_option, print_rows


@click.command(short_help="Run SQL over the samples.")
@click.argument("lake")
@click.argument("sql")
@format_option
@tables_option
@params_option
@version_option
def query(lake: str, sql: str, form: str, tables: NamedValues, params: NamedValues, version: str | None) -> None:
    """Run a SELECT over the table `samples` of LAKE. SQL may also be a condition, a .sql file, or @NAME.

    @NAME is a ready-made query; `packlake queries` lists them.

    \b
    Example:
      packlake query lake "SELECT bucket(width, height, 512) AS b, count(*) FROM samples GROUP BY b"
    """
    from packlake._lake.selections.binding import bind_sql
    from packlake._lake.sql.querying import stream_query

    snapshot = packlake.open(lake, version=version)._snapshot
    (sql,), named = bind_sql([sql_text(sql)], tables, params)
    with stream_query(snapshot, sql, named) as reader:
        names = reader.schema.names
        rows = (row for batch in reader for row in zip(*(column.to_pylist() for column in batch.columns), strict=True))
        print_rows(form, names, rows)
