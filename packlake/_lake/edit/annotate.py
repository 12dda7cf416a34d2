"""Setting columns from a table. Only the index files that hold a changed sample are rewritten."""

from __future__ import annotations

import json
import os
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from packlake._errors import PacklakeError, counted, did_you_mean, listed
from packlake._lake import schema
from packlake._lake.edit.computed import owner_of
from packlake._lake.edit.numbers import typed
from packlake._lake.edit.picture_columns import pack_columns
from packlake._lake.edit.pictures import ColumnPacks
from packlake._lake.edit.tables import UserTable, read_table
from packlake._lake.edit.widening import with_room_for
from packlake._lake.index.arrays import mean_length, without_nan
from packlake._lake.index.commits import IndexWriter
from packlake._lake.index.edit import IndexEdit
from packlake._lake.rows import BATCH_ROWS
from packlake._lake.sql.engine import Connection, connect, quote
from packlake._lake.sql.memory import batch_rows, with_enough_memory
from packlake._lake.store.packs import SealedPack
from packlake._lake.store.storage import Storage

# One row may speak for many samples only where that is the point of the column.
_SHARED_ON_PURPOSE = ("hash", "source")


@dataclass
class AnnotateReport:
    """What `annotate` did."""

    matched: int = 0
    """Samples that a row of the table belongs to."""
    changed: int = 0
    """Those of them that got a different value."""
    unmatched: list[Any] = field(default_factory=list)
    """The `on` value of each row that belongs to no sample."""
    columns: list[str] = field(default_factory=list)
    """The names of the columns that were set or dropped."""
    notes: list[str] = field(default_factory=list)
    """Choices that were made in reading the table, such as a renamed column."""
    version: int = 0
    """The lake's version afterwards."""


def annotate(
    storage: Storage, table: Any, on: str, encoding: str | None, pictures: Sequence[str] = ()
) -> AnnotateReport:
    index = IndexWriter(storage)
    known = schema.visible(index.snapshot.schema)
    column = schema.find_column(on.strip(), known) if isinstance(on, str) else None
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
            keys = pa.table({column: _keys_in(given, column, before.schema)})
            folder = os.path.dirname(table) if isinstance(table, str | os.PathLike) else ""
            given, sealed = pack_columns(given, pictures, before, keys, folder, packer)
        with_enough_memory(index.transact, "annotate", prepare)
    finally:
        if not is_used:
            packer.discard()
    report.version = index.snapshot.version
    return report


def _prepare(edit: IndexEdit, given: UserTable, on: str, report: AnnotateReport) -> None:
    keys, names = _keys_in(given, on, edit.schema), given.table.schema.names
    others = [name for name in names if name.lower() != on.lower()]
    others = [name for name in others if name in given.packed or not _repeats_the_lake(edit, given, name, keys, on)]
    values, mentioned = _values(edit, given, others, report.notes)
    if not values:
        raise PacklakeError(f'The table has no values besides "{on}". Add the columns to set.')
    pa.default_memory_pool().release_unused()
    flags = {column: f"_mentioned_{place}" for place, column in enumerate(mentioned)}
    tables = {"_given": pa.table({"_on": keys, **values, **{flags[column]: mentioned[column] for column in flags}})}
    with connect(edit.snapshot, tables, reveal=("_file", "_row"), frugal=True) as db:
        _match(db, on, report)
        expressions = {name: f"_given.{quote(name)}" for name in values}
        for name in (name for name in values if schema.is_locator(values[name].type)):
            new, old = expressions[name], _old_value(edit, name)
            if name in edit.snapshot.schema.names:  # the same bytes stay where they are
                expressions[name] = f"CASE WHEN {new}.checksum = {old}.checksum THEN {old} ELSE {new} END"
        for name, flag in flags.items():
            expressions[name] = f"CASE WHEN _given.{flag} THEN {expressions[name]} ELSE {_old_value(edit, name)} END"
        write_changes(edit, db, expressions, f"JOIN _given ON samples.{quote(on)} = _on", report)


def write_changes(
    edit: IndexEdit, db: Connection, values: Mapping[str, str], join: str, report: AnnotateReport
) -> None:
    """`values` gives each column's new value, as SQL over `samples` and what `join` adds to it."""
    # Vectors are compared by their checksums, so the old ones need not be read, nor even be readable.
    vectors = [name for name in values if schema.is_vector(edit.schema.field(name))]
    tests = [
        f"{value} IS DISTINCT FROM {_old_value(edit, name)}" for name, value in values.items() if name not in vectors
    ]
    differs = " OR ".join(tests) or "false"
    listing = ", ".join(f"{value} AS {quote(name)}" for name, value in values.items())
    changes = db.sql(
        f"SELECT _file, _row, {differs} AS _differs, {listing} FROM samples {join} "
        f"WHERE {'true' if vectors else differs} ORDER BY _file"
    )
    for name, rows in by_file(changes.to_arrow_reader(batch_rows(BATCH_ROWS))):
        old = edit.read(name)
        try:
            table = edit.patched(old, rows["_row"].to_numpy(), rows.select(list(values)))
        except pa.ArrowException as error:
            raise PacklakeError(f"{listed(values)} cannot be stored without changing a value: {error}") from None
        is_changed = np.zeros(len(old), bool)
        is_changed[rows["_row"].filter(rows["_differs"]).to_numpy()] = True
        for column in vectors:
            before, after = (pc.struct_field(side[column], "checksum").fill_null(0).to_numpy() for side in (old, table))
            is_changed |= before != after
        if is_changed.any():
            report.changed += int(is_changed.sum())
            edit.replace(name, table)
        del old, table
        pa.default_memory_pool().release_unused()
    report.columns = list(values)
    edit.summary = {"columns": report.columns, "changed": report.changed}


def _old_value(edit: IndexEdit, column: str) -> str:
    return f"samples.{quote(column)}" if column in edit.snapshot.schema.names else "NULL"


def _keys_in(given: UserTable, on: str, known: pa.Schema) -> pa.ChunkedArray:
    """Return the table's column that says which sample a row belongs to, as the lake holds such values."""
    names = given.table.schema.names
    if (own := schema.find_column(on, names)) is None:
        raise PacklakeError(f'The table has no column "{on}". Its columns are {listed(names)}; on= names one of them.')
    return _keys(given.table[own], on, schema.as_seen(known.field(on)).type)


def _keys(values: pa.ChunkedArray, on: str, kind: pa.DataType) -> pa.ChunkedArray:
    try:
        keys = values.cast(kind)
    except pa.ArrowException as error:
        raise PacklakeError(f'"{on}" is {schema.describe(kind)} in the lake, and not in the table: {error}') from None
    if on in ("id", "key", "source"):
        return pa.chunked_array(map(_as_stored, keys.chunks), kind)
    return keys


def _as_stored(names: pa.Array) -> pa.Array:
    """Most need no change, and a copy of millions of them would count."""
    plain = pc.replace_substring_regex(pc.replace_substring(pc.utf8_normalize(names, "NFC"), "\\", "/"), r"^\./", "")
    return names if plain.equals(names) else plain


def _repeats_the_lake(edit: IndexEdit, given: UserTable, name: str, keys: pa.ChunkedArray, on: str) -> bool:
    """True for a built-in column that came along from a query and says nothing new."""
    column = schema.find_column(name, schema.BUILT_IN & set(schema.visible(edit.schema)))
    if column is None:
        return False
    if column == "media":
        return given.untyped or schema.is_locator(schema.storable(name, given.table[name].type))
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
        if given.untyped and name not in given.packed and not (old and schema.is_text(old.type)):
            cells = typed(name, cells, notes, expect_numbers=old is not None and schema.is_number(old.type))
        elif old and schema.is_list(old.type) and schema.is_string(cells.type):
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


def column_for(edit: IndexEdit, name: str, taken: Collection[str], notes: list[str]) -> str:
    """The lake's name for a user's column."""
    column = schema.user_column(name)
    if column.lower() != name.lower():
        notes.append(f'"{name}" is a name of packlake\'s own, so that column is stored as "{column}".')
    column = schema.find_column(column, edit.schema.names) or column
    if column in taken:
        raise PacklakeError(f'Two columns of the table would both be stored as "{column}". Rename one.')
    return column


def admit_column(
    edit: IndexEdit, name: str, column: str, given: pa.DataType, notes: list[str], *, takes_blobs: bool = False
) -> bool:
    """Add or widen a column of the edit's schema for values of this type. False for a new one without values."""
    old = schema.as_seen(edit.schema.field(column)).type if column in edit.schema.names else None
    kind = schema.storable(name, given)
    if not takes_blobs and (schema.is_locator(kind) or (old is not None and schema.is_locator(old))):
        raise PacklakeError(
            f'"{column}" is a column of stored files, which only pictures and arrays can set. '
            f'If it holds the paths of pictures, use pictures=["{name}"] (--picture).'
        )
    if old is not None and (owner := owner_of(edit.schema.field(column))):
        notes.append(f'"{column}" is computed by "{owner}", which may replace these values when it runs again.')
    if old is None and schema.is_unknown(kind):
        notes.append(f'The column "{name}" has no values, so it was not added.')
        return False
    refusal = '"{column}" is {old} in the lake and {new} in the table. Convert it, or give the column another name.'
    edit.schema = with_room_for(edit.schema, column, kind, refusal)
    return True


def _as_lists(cells: pa.ChunkedArray) -> pa.ChunkedArray:
    """A cell is a JSON list of text, as `query --format csv` writes it, or else a single entry."""

    def entries(cell: str) -> list[str]:
        try:
            value = json.loads(cell)
        except (ValueError, RecursionError):
            return [cell]
        return value if isinstance(value, list) and all(isinstance(entry, str) for entry in value) else [cell]

    return pa.chunked_array([[cell and entries(cell) for cell in cells.to_pylist()]], pa.list_(pa.string()))


def _match(db: Connection, on: str, report: AnnotateReport) -> None:
    def column(sql: str) -> list[Any]:
        return db.sql(sql).to_arrow_table().column(0).to_pylist()

    key = f"samples.{quote(on)}"
    repeated = "SELECT _on FROM _given WHERE _on IS NOT NULL GROUP BY _on HAVING count(*) > 1"
    if twice := column(
        f"SELECT _on FROM (SELECT DISTINCT * FROM _given WHERE _on IN ({repeated})) "
        "GROUP BY _on HAVING count(*) > 1 ORDER BY _on LIMIT 3"
    ):
        raise PacklakeError(
            f'The table has several different rows for the same "{on}", such as {listed(twice)}. '
            "Keep one row for each. Nothing was changed."
        )
    matching = f"FROM samples SEMI JOIN _given ON {key} = _on"
    if on not in ("id", *_SHARED_ON_PURPOSE) and (
        shared := column(f"SELECT {key} {matching} GROUP BY 1 HAVING count(*) > 1 ORDER BY 1 LIMIT 3")
    ):
        raise PacklakeError(
            f'Several samples have the same "{on}", such as {listed(shared)}, so it is unclear which one is meant. '
            'Match on "id" (source/key) instead. Nothing was changed.'
        )
    report.matched = column(f"SELECT count(*) {matching}")[0]
    report.unmatched = column(f"SELECT _on FROM _given ANTI JOIN samples ON {key} = _on ORDER BY _on")
    if report.unmatched and not report.matched:
        ours = column(f"SELECT {key} FROM samples WHERE {key} IS NOT NULL ORDER BY 1 LIMIT 2")
        raise PacklakeError(
            f'None of the table\'s {counted(len(report.unmatched), "row")} matches a sample on "{on}". '
            f"The table has values such as {listed(report.unmatched[:2])}, and the lake has {listed(ours)}."
        )


def by_file(changes: pa.RecordBatchReader) -> Iterator[tuple[str, pa.Table]]:
    """Gather a stream that is sorted by `_file`."""
    current = ""
    pieces: list[pa.RecordBatch] = []
    for batch in changes:
        start = 0
        for run in pc.value_counts(batch["_file"]).to_pylist():
            if pieces and run["values"] != current:
                yield current, pa.Table.from_batches(pieces)
                pieces = []
            current = run["values"]
            pieces.append(batch.slice(start, run["counts"]))
            start += run["counts"]
    if pieces:
        yield current, pa.Table.from_batches(pieces)
