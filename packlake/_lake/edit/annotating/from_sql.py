"""Setting columns from SQL expressions."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import pyarrow as pa

from packlake._errors import PacklakeError
from packlake._lake import schema
from packlake._lake.column_names import clean_name
from packlake._lake.column_types import is_float_list
from packlake._lake.edit.annotating.writing import AnnotateReport, admit_column, column_for, write_changes
from packlake._lake.edit.locating import ArrowTables, as_condition
from packlake._lake.index.commits import IndexWriter
from packlake._lake.index.edit import IndexEdit
from packlake._lake.sql.engine import Connection, connect
from packlake._lake.sql.memory import with_enough_memory
from packlake._lake.sql.quoting import quote
from packlake._lake.sql.syntax import output_columns, parse
from packlake._lake.store.storage import Storage


def set_columns(storage: Storage, expressions: Any, where: str | None, tables: ArrowTables) -> AnnotateReport:
    """Set columns to SQL expressions for the samples that `where` keeps, or for all, in one commit."""
    if not (isinstance(expressions, Mapping) and expressions) or not all(
        isinstance(part, str) and part.strip() for pair in expressions.items() for part in pair
    ):
        raise PacklakeError('set takes a dict of columns and SQL text, such as {"pixels": "width * height"}.')
    index, report = IndexWriter(storage), AnnotateReport()

    def prepare(edit: IndexEdit) -> None:
        nonlocal report
        report = AnnotateReport()
        with connect(edit.snapshot, tables, reveal=("_file", "_row"), frugal=True) as db:
            # Into a table, which spills to disk, so that random() is drawn once.
            listing = ", ".join(f"{_expression(db, sql)} AS _{place}" for place, sql in enumerate(expressions.values()))
            condition = "true" if where is None else as_condition(db, where)
            query = f"SELECT _file, _row, {listing} FROM samples WHERE {condition}"
            db.execute(f"CREATE TEMP TABLE _computed AS {query}")
            if db.execute("SELECT 1 FROM _computed GROUP BY _file, _row HAVING count(*) > 1 LIMIT 1").fetchall():
                raise PacklakeError("The SQL gives a sample several values, as unnest() does. Store them as a list.")
            types = db.sql("FROM _computed LIMIT 0").to_arrow_table().schema
            values: dict[str, str] = {}
            for place, name in enumerate(map(clean_name, expressions)):
                if name.lower() in schema.BUILT_IN:
                    raise PacklakeError(
                        f'"{name}" is a column of packlake\'s own, so it cannot be set. Use another name.'
                    )
                column = column_for(edit, name, values, report.notes)
                report.matched, filled = db.execute(f"SELECT count(*), count(_{place}) FROM _computed").fetchall()[0]
                if admit_column(
                    edit, name, column, types.field(f"_{place}").type if filled else pa.null(), report.notes
                ):
                    values[column] = f"_computed._{place}" if filled else "NULL"
                    if is_float_list(edit.schema.field(column).type):
                        ((length,),) = db.execute(f"SELECT avg(len(_{place}::DOUBLE[])) FROM _computed").fetchall()
                        edit.settle_lists(column, length)
            if values:
                write_changes(edit, db, values, "JOIN _computed USING (_file, _row)", report)

    with_enough_memory(index.transact, "annotate", prepare)
    report.version = index.snapshot.version
    return report


def _expression(db: Connection, sql: str) -> str:
    """Return a user's expression in brackets, having checked that it gives one value for each sample."""
    text = f"({sql}\n)"
    if len(output_columns(db, parse(db, f"SELECT {text} FROM samples"))) != 1:
        raise PacklakeError(f"{quote(sql)} must give one value for each sample. Use a list for several.")
    return text
