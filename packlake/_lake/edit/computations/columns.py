"""Computed columns: each value is made from a sample's media, and emptied when that media changes.

A computation has a `name`, and owns the columns that it adds. With a `revision` it also leaves a receipt in each row,
so that a NULL that it gave counts as done. To run one:

    index = IndexWriter(storage)
    wanted = unfinished(index.snapshot, "aesthetic", "v2")  # or finished_rows(…), for a selection
    with ComputedWriter(index, "derive", "aesthetic", "v2") as writer:
        for ...:
            writer.add(pa.table({"id": ids, "hash": hashes}), {"aesthetic": pa.array(scores)})
    writer.stored, writer.passed_over, writer.columns
"""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping, Sequence
from functools import reduce
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from packlake._errors import PacklakeError
from packlake._lake import schema
from packlake._lake.column_names import clean_name, find_column, user_column
from packlake._lake.index.commits import IndexWriter
from packlake._lake.index.files import read_index_file
from packlake._lake.index.snapshot import Snapshot
from packlake._lake.index.snapshot_reader import is_lake, read_snapshot
from packlake._lake.selections.rows import Rows
from packlake._lake.sql.engine import connect
from packlake._lake.sql.memory import BATCH_ROWS
from packlake._lake.sql.quoting import quote
from packlake._lake.store.storage import Storage


def open_index(storage: Storage) -> IndexWriter:
    """Return the writer of a lake that exists. A computation never makes one."""
    if not is_lake(storage):
        read_snapshot(storage)  # says how to make one
    return IndexWriter(storage)


def checked_column(known: pa.Schema, column: object, name: str, remedy: str = "Choose another name.") -> str:
    """Return the lake's spelling of a column that is new or belongs to the computation `name`. Refuse any other."""
    if column == private_column(name):
        return private_column(name)
    if isinstance(column, str) and column.startswith(schema.TEXT_DIGEST_PREFIX) and column.endswith(name):
        return column
    if not isinstance(column, str) or user_column(clean_name(column)) != column:
        raise PacklakeError(f"{column!r} is packlake's own name, or not allowed as that of a column. {remedy}")
    spelling = find_column(column, known.names)
    if spelling is None:
        return column
    owner = owner_of(known.field(spelling))
    if owner is None or owner.lower() != name.lower():
        whose = "holds values that were not computed here" if owner is None else f'belongs to "{owner}"'
        raise PacklakeError(f'The column "{spelling}" {whose}, so it was left alone. {remedy}')
    return spelling


def check_command(known: pa.Schema, name: str, command: str, remedy: str) -> None:
    """Refuse the name of a computation if another command has used it.

    A computation empties those of its columns that it gives no value, so two commands must not share its name.
    """
    for column in columns_of(known, name):
        if (other := known.field(column).metadata.get(schema.COMPUTED_WITH, b"").decode()) not in ("", command):
            raise PacklakeError(f'The name "{name}" is taken: under it, {other} fills the column "{column}". {remedy}')


def owner_of(field: pa.Field) -> str | None:
    """Return the name of the computation that fills a column, or None if it is not computed."""
    if not schema.has_mark(field, schema.COMPUTED):
        return None
    return field.metadata.get(schema.COMPUTED_BY, field.name.encode()).decode()


def columns_of(known: pa.Schema, name: str) -> list[str]:
    """Return the visible columns of a computation."""
    return [column for column in owned_by(known, name) if not column.startswith("_")]


def owned_by(known: pa.Schema, name: str) -> list[str]:
    """Return all columns of a computation, the hidden ones too."""
    return [field.name for field in known if (owner_of(field) or "").lower() == name.lower()]


def computed_field(column: str, kind: pa.DataType, name: str, command: str) -> pa.Field:
    """Return the field of a new column, marked as that of the computation `name`."""
    marks = {schema.COMPUTED: b"true", schema.COMPUTED_BY: name.encode(), schema.COMPUTED_WITH: command.encode()}
    return pa.field(column, kind, metadata=marks | ({schema.BLOB: b"true"} if schema.is_locator(kind) else {}))


def receipt_column(name: str) -> str:
    """Return the name of the hidden column that holds a computation's receipts."""
    return f"_computed_{name.lower()}"


def private_column(name: str) -> str:
    """Return the name of the one hidden column that a computation may fill for its own use."""
    return f"_private_{name.lower()}"


def receipts(revision: str, values: Mapping[str, pa.Array], rows: int) -> pa.Array:
    """Return each row's receipt: a JSON list of the revision, and then the columns that got a value."""
    listings = [pc.if_else(cells.is_valid(), "," + json.dumps(column), "") for column, cells in sorted(values.items())]
    return pc.binary_join_element_wise(pa.repeat("[" + json.dumps(revision), rows), *listings, "]", "")


def unfinished(
    snapshot: Snapshot, name: str, revision: str | None, columns: Sequence[pa.Field | str] = ()
) -> Iterator[tuple[pa.Table, int]]:
    """Yield for each index file the samples that are still to be computed, and how many others are done.

    The tables have `id`, `hash`, `_file` and `columns`. Hand them to `ComputedWriter.add` as they are, in slices:
    `_file` spares it a search. Without a revision, no sample counts as done.
    """
    layout = pa.schema(
        snapshot.schema.field(column) if isinstance(column, str) else column for column in ("id", "hash", *columns)
    )
    for file in snapshot.files:
        live, done = _state(snapshot, file, name, revision)
        wanted = live & ~done
        table = read_index_file(snapshot, file, layout).filter(wanted) if wanted.any() else layout.empty_table()
        yield table.append_column("_file", pa.repeat(file, len(table))), int(done.sum())


def finished_rows(rows: Rows, snapshot: Snapshot, name: str, revision: str) -> Iterator[tuple[NDArray[Any], pa.Array]]:
    """Yield the numbers of those of a selection's rows that are done, with the computation's private value for each.

    `snapshot` should be the latest, not the selection's own, which knows nothing of what was computed since. Ranks
    may each see another, so they must divide the rows among them first, and apply this afterwards.
    """
    if receipt_column(name) not in snapshot.schema.names or not len(rows):
        return
    keys = pa.schema([("id", pa.string()), ("hash", pa.string())])
    layout = keys.append(pa.field(private_column(name), pa.binary()))

    def done() -> Iterator[pa.RecordBatch]:
        for file in snapshot.files:
            if (mask := _state(snapshot, file, name, revision)[1]).any():
                yield from read_index_file(snapshot, file, layout).filter(mask).to_batches()

    def selected() -> Iterator[pa.RecordBatch]:
        start = 0
        for batch in rows.batches(keys.names):
            places = pa.array(np.arange(start, start := start + len(batch)))
            yield batch.cast(keys).append_column("_place", places)

    tables = {
        "_done": pa.RecordBatchReader.from_batches(layout, done()),
        "_selected": pa.RecordBatchReader.from_batches(keys.append(pa.field("_place", pa.int64())), selected()),
    }
    with connect(snapshot, tables, frugal=True) as db:
        found = db.sql(f"SELECT _place, {quote(private_column(name))} FROM _selected JOIN _done USING (id, hash)")
        for batch in found.to_arrow_reader(BATCH_ROWS):
            yield batch[0].to_numpy(), batch[1]


def _state(
    snapshot: Snapshot, file: str, name: str, revision: str | None
) -> tuple[NDArray[np.bool_], NDArray[np.bool_]]:
    """Return which rows are samples, and which are done. A value that was emptied or dropped voids its receipt."""
    receipt = receipt_column(name)
    table = read_index_file(snapshot, file, pa.schema([("_deleted", pa.bool_()), (receipt, pa.string())]))
    live, done = ~pc.fill_null(table["_deleted"], False).to_numpy(), np.zeros(len(table), dtype=bool)
    texts = pc.unique(table[receipt]).drop_null().to_pylist()
    current = {text: listed[1:] for text in texts if (listed := json.loads(text))[0] == revision}
    if current:
        owned = [column for column in owned_by(snapshot.schema, name) if column != receipt]
        values = read_index_file(snapshot, file, pa.schema(map(snapshot.schema.field, owned)))
        filled = {column.lower(): values[column].is_valid().to_numpy() for column in owned}
        which = pc.fill_null(pc.index_in(table[receipt], pa.array(list(current))), -1).to_numpy()
        for number, columns in enumerate(current.values()):
            done |= reduce(np.logical_and, (filled.get(column.lower(), False) for column in columns), which == number)
    return live, done & live
