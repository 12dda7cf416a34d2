"""Writing new values into columns. Only the index files that hold a changed sample are rewritten."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from packlake._errors import PacklakeError, listed
from packlake._lake import schema
from packlake._lake.column_names import find_column, user_column
from packlake._lake.column_types import is_unknown, storable_type
from packlake._lake.edit.computations.columns import owner_of
from packlake._lake.edit.locating import rows_by_file
from packlake._lake.edit.widening import with_room_for
from packlake._lake.index.edit import IndexEdit
from packlake._lake.sql.engine import Connection
from packlake._lake.sql.memory import BATCH_ROWS, batch_rows
from packlake._lake.sql.quoting import quote


@dataclass
class AnnotateReport:
    """What `annotate` did."""

    matched: int = 0
    """Samples that a row of the table belongs to."""
    changed: int = 0
    """The matched samples that got a different value."""
    unmatched: list[Any] = field(default_factory=list)
    """The `on` value of each row that belongs to no sample."""
    columns: list[str] = field(default_factory=list)
    """The names of the columns that were set or dropped."""
    notes: list[str] = field(default_factory=list)
    """Choices that were made in reading the table, such as a renamed column."""
    version: int = 0
    """The lake's version afterwards."""


def write_changes(
    edit: IndexEdit, db: Connection, values: Mapping[str, str], join: str, report: AnnotateReport
) -> None:
    """Rewrite the index files in which a value changes. `values` are SQL over `samples` and what `join` adds."""
    # Vectors are compared by their checksums, so the old ones need not be read, nor even be readable.
    vectors = [name for name in values if schema.is_vector(edit.schema.field(name))]
    tests = [
        f"{value} IS DISTINCT FROM {old_value_sql(edit, name)}" for name, value in values.items() if name not in vectors
    ]
    differs = " OR ".join(tests) or "false"
    listing = ", ".join(f"{value} AS {quote(name)}" for name, value in values.items())
    changes = db.sql(
        f"SELECT _file, _row, {differs} AS _differs, {listing} FROM samples {join} "
        f"WHERE {'true' if vectors else differs} ORDER BY _file"
    )
    for name, rows in rows_by_file(changes.to_arrow_reader(batch_rows(BATCH_ROWS))):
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


def old_value_sql(edit: IndexEdit, column: str) -> str:
    """Return SQL for what a column holds before the edit, which may be adding it."""
    return f"samples.{quote(column)}" if column in edit.snapshot.schema.names else "NULL"


def column_for(edit: IndexEdit, name: str, taken: Collection[str], notes: list[str]) -> str:
    """Return the lake's name for a user's column, and refuse one that is `taken` by another of the same table."""
    column = user_column(name)
    if column.lower() != name.lower():
        notes.append(f'"{name}" is a name of packlake\'s own, so that column is stored as "{column}".')
    column = find_column(column, edit.schema.names) or column
    if column in taken:
        raise PacklakeError(f'Two columns of the table would both be stored as "{column}". Rename one.')
    return column


def admit_column(
    edit: IndexEdit, name: str, column: str, given: pa.DataType, notes: list[str], *, takes_blobs: bool = False
) -> bool:
    """Add or widen a column of the edit's schema for this type. Return False for a new one without values."""
    old = schema.as_seen(edit.schema.field(column)).type if column in edit.schema.names else None
    kind = storable_type(name, given)
    if not takes_blobs and (schema.is_locator(kind) or (old is not None and schema.is_locator(old))):
        raise PacklakeError(
            f'"{column}" is a column of stored files, which only pictures and arrays can set. '
            f'If it holds the paths of pictures, use pictures=["{name}"] (--picture).'
        )
    if old is not None and (owner := owner_of(edit.schema.field(column))):
        notes.append(f'"{column}" is computed by "{owner}", which may replace these values when it runs again.')
    if old is None and is_unknown(kind):
        notes.append(f'The column "{name}" has no values, so it was not added.')
        return False
    refusal = '"{column}" is {old} in the lake and {new} in the table. Convert it, or give the column another name.'
    edit.schema = with_room_for(edit.schema, column, kind, refusal)
    return True
