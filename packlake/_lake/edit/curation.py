"""Deleting samples, setting columns from SQL, and dropping columns. No pack is touched."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from packlake._errors import PacklakeError, did_you_mean, listed
from packlake._lake import schema
from packlake._lake.edit.annotate import AnnotateReport, admit_column, by_file, column_for, write_changes
from packlake._lake.index.arrays import patch
from packlake._lake.index.commits import IndexWriter
from packlake._lake.index.edit import IndexEdit
from packlake._lake.index.snapshot import Snapshot
from packlake._lake.rows import BATCH_ROWS
from packlake._lake.sql.engine import Connection, connect, guarded, quote
from packlake._lake.sql.memory import with_enough_memory
from packlake._lake.sql.repeatable import ties_can_choose_rows, with_ties_settled
from packlake._lake.sql.syntax import as_statement, output_columns, parse
from packlake._lake.store.storage import Storage

Tables = Mapping[str, pa.Table]

# All else of a deleted sample is emptied, so that a later compact and vacuum leave only what ingest knows it again by.
_IN_A_TOMBSTONE = ("id", "source", "key", "shard", "hash", "_origin", "_input", "_stamp")


@dataclass
class DeleteReport:
    """What `delete` did."""

    deleted: int = 0
    """How many samples were deleted."""
    version: int = 0
    """The lake's version afterwards."""


def matching_ids(snapshot: Snapshot, where: str, tables: Tables) -> pa.Table:
    with connect(snapshot, tables, frugal=True) as db:
        return db.sql(f"SELECT id FROM samples WHERE {_condition(db, where)} ORDER BY id").to_arrow_table()


def tombstone_values(columns: pa.Schema, count: int) -> pa.Table:
    """Return the values that make tombstones of so many rows."""
    values = {field.name: pa.nulls(count, field.type) for field in columns if field.name not in _IN_A_TOMBSTONE}
    return pa.table(values | {"_deleted": pa.repeat(True, count)})


def delete(storage: Storage, where: str, tables: Tables) -> DeleteReport:
    index, report = IndexWriter(storage), DeleteReport()

    def prepare(edit: IndexEdit) -> None:
        report.deleted = 0
        with connect(edit.snapshot, tables, reveal=("_file", "_row"), frugal=True) as db:
            found = db.sql(f"SELECT _file, _row FROM samples WHERE {_condition(db, where)} ORDER BY _file")
            for name, rows in by_file(found.to_arrow_reader(BATCH_ROWS)):
                tombstones = tombstone_values(edit.schema, len(rows))
                edit.replace(name, patch(edit.read(name), rows["_row"].to_numpy(), tombstones))
                report.deleted += len(rows)
        edit.summary = {"deleted": report.deleted}

    with_enough_memory(index.transact, "delete", prepare)
    report.version = index.snapshot.version
    return report


def set_columns(storage: Storage, expressions: Any, where: str | None, tables: Tables) -> AnnotateReport:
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
            query = (
                f"SELECT _file, _row, {listing} FROM samples WHERE {'true' if where is None else _condition(db, where)}"
            )
            db.execute(f"CREATE TEMP TABLE _computed AS {query}")
            if db.execute("SELECT 1 FROM _computed GROUP BY _file, _row HAVING count(*) > 1 LIMIT 1").fetchall():
                raise PacklakeError("The SQL gives a sample several values, as unnest() does. Store them as a list.")
            types = db.sql("FROM _computed LIMIT 0").to_arrow_table().schema
            values: dict[str, str] = {}
            for place, name in enumerate(map(schema.clean_name, expressions)):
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
                    if schema.is_float_list(edit.schema.field(column).type):
                        ((length,),) = db.execute(f"SELECT avg(len(_{place}::DOUBLE[])) FROM _computed").fetchall()
                        edit.settle_lists(column, length)
            if values:
                write_changes(edit, db, values, "JOIN _computed USING (_file, _row)", report)

    with_enough_memory(index.transact, "annotate", prepare)
    report.version = index.snapshot.version
    return report


def drop_columns(storage: Storage, names: str | Sequence[str]) -> AnnotateReport:
    index, report = IndexWriter(storage), AnnotateReport()

    def prepare(edit: IndexEdit) -> None:
        own = [name for name in schema.visible(edit.schema) if name not in schema.SCHEMA.names]
        report.columns = list(
            dict.fromkeys(_droppable(name, own) for name in ([names] if isinstance(names, str) else names))
        )
        edit.schema = pa.schema([field for field in edit.schema if field.name not in report.columns])
        if any(schema.is_locator(edit.snapshot.schema.field(name).type) for name in report.columns):
            for name in edit.snapshot.files:
                edit.replace(name, _without_stray_frame_indexes(edit.read(name)))
        edit.summary = {"dropped": report.columns}

    index.transact("annotate", prepare)
    report.version = index.snapshot.version
    return report


def _droppable(name: object, own: list[str]) -> str:
    if column := schema.find_column(str(name), own):
        return column
    if str(name).lower() in schema.CAPTION_COLUMNS:
        raise PacklakeError(f'Every lake has the column "{name}". To empty it, set it to NULL (--set {name}=NULL).')
    raise PacklakeError(
        f'"{name}" is not a column that can be dropped.{did_you_mean(str(name), own)} Those are: {listed(own, 40)}.'
    )


def _without_stray_frame_indexes(table: pa.Table) -> pa.Table:
    """A dropped column of videos takes their frame indexes with it."""
    places = pc.indices_nonzero(table["_frame_index"].is_valid())
    if not len(places):
        return table
    rows = table.select([field.name for field in schema.blob_fields(table.schema)]).take(places).to_pylist()
    kept = [schema.needed_frame_indexes(row.pop("_frame_index"), row.values()) for row in rows]
    return patch(table, places.to_numpy(), pa.table({"_frame_index": pa.array(kept, table["_frame_index"].type)}))


def _condition(db: Connection, where: object) -> str:
    """Return a condition, or a whole SELECT of ids, as a condition that keeps the rows that `Lake.select` gives."""
    if not isinstance(where, str) or not where.strip():
        raise PacklakeError(f'where must be SQL such as "score < 4", not {where!r}. For every sample, use "true".')
    statement = as_statement(db, where)
    tree = parse(db, statement)
    if "id" not in map(str.lower, output_columns(db, tree)):
        raise PacklakeError("A SELECT that chooses samples needs the id column: start it with SELECT * or SELECT id.")
    if ties_can_choose_rows(tree):
        statement = with_ties_settled(db, tree)
    return f"id IN (SELECT id FROM {guarded(statement)})"


def _expression(db: Connection, sql: str) -> str:
    """One value per sample."""
    text = f"({sql}\n)"
    if len(output_columns(db, parse(db, f"SELECT {text} FROM samples"))) != 1:
        raise PacklakeError(f"{quote(sql)} must give one value for each sample. Use a list for several.")
    return text
