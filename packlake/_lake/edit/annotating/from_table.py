"""Setting columns from a user's table."""

from __future__ import annotations

import json
import os
from collections.abc import Sequence
from typing import Any

import pyarrow as pa

from packlake._errors import PacklakeError, did_you_mean, listed
from packlake._lake import schema
from packlake._lake.column_names import find_column
from packlake._lake.column_types import is_list, is_number, is_string, is_text, storable_type
from packlake._lake.edit.annotating.matching import keys_in, match_rows
from packlake._lake.edit.annotating.picture_columns import pack_columns
from packlake._lake.edit.annotating.writing import (
    AnnotateReport,
    admit_column,
    column_for,
    old_value_sql,
    write_changes,
)
from packlake._lake.edit.numbers import typed_cells
from packlake._lake.edit.pictures import ColumnPacks
from packlake._lake.edit.tables import UserTable, read_table
from packlake._lake.index.arrays import mean_length, without_nan
from packlake._lake.index.commits import IndexWriter
from packlake._lake.index.edit import IndexEdit
from packlake._lake.sql.engine import connect
from packlake._lake.sql.memory import with_enough_memory
from packlake._lake.sql.quoting import quote
from packlake._lake.store.packs import SealedPack
from packlake._lake.store.storage import Storage


def annotate(
    storage: Storage, table: Any, on: str, encoding: str | None, pictures: Sequence[str] = ()
) -> AnnotateReport:
    """Set the columns of a table for the samples that its rows name, in one commit. See `Lake.annotate`."""
    index = IndexWriter(storage)
    known = schema.visible(index.snapshot.schema)
    column = find_column(on.strip(), known) if isinstance(on, str) else None
    if column is None:
        raise PacklakeError(
            f'Rows cannot be matched on "{on}", which is not in this lake.{did_you_mean(str(on), known)} '
            f"Columns: {listed(known, 40)}."
        )
    given = read_table(table, header_has=column, encoding=encoding)
    report, before, packer, sealed = AnnotateReport(), index.snapshot, ColumnPacks(storage), list[SealedPack]()
    is_used = False

    def prepare(edit: IndexEdit) -> None:
        nonlocal report, is_used
        report, is_used = AnnotateReport(notes=list(given.notes)), False
        if not edit.may_name(sealed, begun_after=before):
            raise PacklakeError("A vacuum may have removed the new pictures or tensors. Run this again.")
        _prepare(edit, given, column, report)
        is_used = not edit.is_empty

    try:
        if given.arrays or pictures:
            index.check_commits()
            keys = pa.table({column: keys_in(given, column, before.schema)})
            folder = os.path.dirname(table) if isinstance(table, str | os.PathLike) else ""
            given, sealed = pack_columns(given, pictures, before, keys, folder, packer)
        with_enough_memory(index.transact, "annotate", prepare)
    finally:
        if not is_used:
            packer.discard()
    report.version = index.snapshot.version
    return report


def _prepare(edit: IndexEdit, given: UserTable, on: str, report: AnnotateReport) -> None:
    """Write the table's values into one attempt at the commit."""
    keys, names = keys_in(given, on, edit.schema), given.table.schema.names
    others = [name for name in names if name.lower() != on.lower()]
    others = [name for name in others if name in given.packed or not _repeats_the_lake(edit, given, name, keys, on)]
    values, mentioned = _values(edit, given, others, report.notes)
    if not values:
        raise PacklakeError(f'The table has no values besides "{on}". Add the columns to set.')
    pa.default_memory_pool().release_unused()
    flags = {column: f"_mentioned_{place}" for place, column in enumerate(mentioned)}
    tables = {"_given": pa.table({"_on": keys, **values, **{flags[column]: mentioned[column] for column in flags}})}
    with connect(edit.snapshot, tables, reveal=("_file", "_row"), frugal=True) as db:
        match_rows(db, on, report)
        expressions = {name: f"_given.{quote(name)}" for name in values}
        for name in (name for name in values if schema.is_locator(values[name].type)):
            new, old = expressions[name], old_value_sql(edit, name)
            if name in edit.snapshot.schema.names:  # the same bytes stay where they are
                expressions[name] = f"CASE WHEN {new}.checksum = {old}.checksum THEN {old} ELSE {new} END"
        for name, flag in flags.items():
            expressions[name] = f"CASE WHEN _given.{flag} THEN {expressions[name]} ELSE {old_value_sql(edit, name)} END"
        write_changes(edit, db, expressions, f"JOIN _given ON samples.{quote(on)} = _on", report)


def _repeats_the_lake(edit: IndexEdit, given: UserTable, name: str, keys: pa.ChunkedArray, on: str) -> bool:
    """Tell whether a column is a built-in one that came along from a query, and says nothing new."""
    column = find_column(name, schema.BUILT_IN & set(schema.visible(edit.schema)))
    if column is None:
        return False
    if column == "media":
        return given.untyped or schema.is_locator(storable_type(name, given.table[name].type))
    rows = pa.table({"_on": keys, "_value": given.table[name]})
    rows = rows.filter(given.mentioned[name]) if name in given.mentioned else rows
    with connect(edit.snapshot, {"_given": rows}, frugal=True) as db:
        return not db.execute(
            f"SELECT 1 FROM samples JOIN _given ON {quote(on)} = _on "
            f"WHERE {quote(column)}::VARCHAR IS DISTINCT FROM _value::VARCHAR LIMIT 1"
        ).fetchall()


def _values(
    edit: IndexEdit, given: UserTable, names: list[str], notes: list[str]
) -> tuple[dict[str, pa.ChunkedArray], dict[str, pa.Array]]:
    """Return the table's columns and `given.mentioned` under the lake's names. The edit's schema gains the columns."""
    values: dict[str, pa.ChunkedArray] = {}
    mentioned: dict[str, pa.Array] = {}
    for name in names:
        column = column_for(edit, name, values, notes)
        old = schema.as_seen(edit.schema.field(column)) if column in edit.schema.names else None
        cells = given.table[name]
        if given.untyped and name not in given.packed and not (old and is_text(old.type)):
            cells = typed_cells(name, cells, notes, expect_numbers=old is not None and is_number(old.type))
        elif old and is_list(old.type) and is_string(cells.type):
            cells = _as_lists(cells)
        is_clearing = cells.null_count == len(cells)
        if is_clearing:
            cells = pa.chunked_array([pa.nulls(len(cells))])
        try:
            if admit_column(edit, name, column, cells.type, notes, takes_blobs=is_clearing or name in given.packed):
                values[column] = without_nan(cells.cast(schema.as_seen(edit.schema.field(column)).type))
                edit.settle_lists(column, mean_length([values[column]]))
                if name in given.mentioned:
                    mentioned[column] = given.mentioned[name]
        except pa.ArrowException as error:
            raise PacklakeError(f'The column "{name}" cannot be stored without changing a value: {error}') from None
    return values, mentioned


def _as_lists(cells: pa.ChunkedArray) -> pa.ChunkedArray:
    """Read each cell as a JSON list of text, as `query --format csv` writes it, or else as a list of one."""

    def entries(cell: str) -> list[str]:
        try:
            value = json.loads(cell)
        except (ValueError, RecursionError):
            return [cell]
        return value if isinstance(value, list) and all(isinstance(entry, str) for entry in value) else [cell]

    return pa.chunked_array([[cell and entries(cell) for cell in cells.to_pylist()]], pa.list_(pa.string()))
