"""A selection's rows. Each column is copied to this machine's cache folder when it is first read, and then mapped.

The selection's result holds the ids, the columns that its SQL computes, and where in the index each row lies. The
other columns are copied in the order of the index, so nothing but ids is ever sorted. A row's *slot* is its place in
those copies.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import ArrayLike, NDArray

from packlake._lake.index.arrays import take_rows
from packlake._lake.index.row_reader import RowsByFile, read_chosen_rows
from packlake._lake.index.snapshot import Snapshot
from packlake._lake.local import cache_folder
from packlake._lake.local.flat_columns import ColumnWriter, map_column
from packlake._lake.selections.row_writer import PICKED
from packlake._lake.sql.memory import BATCH_ROWS

Columns = Iterable[str | pa.Field]
"""Names of columns. A field may ask for less of one, as those of `locator_fields` do."""


class _MappedColumn(NamedTuple):
    """A column in the cache folder. Its values lie in the order of the slots, or else in that of the rows."""

    values: pa.Array | None
    """In a type that casts to the column's. None if all are null."""
    by_slot: bool


class Rows:
    """The rows of a selection, by their numbers. Opening costs the same for any number, and threads may share it.

    Args:
        result: the selection's folder, which `write` fills by way of `write_rows` if this machine lacks it.
        series: names the selection whatever the lake's version, so that a later one's columns replace these.
    """

    def __init__(
        self, snapshot: Snapshot, result: Path, write: Callable[[Path], cache_folder.Facts], series: object
    ) -> None:
        self._snapshot, self._results, self._series = snapshot, [result], series
        self.facts, files = cache_folder.fill_and_map(result, write)
        self.schema: pa.Schema = pa.ipc.read_schema(pa.py_buffer(bytes.fromhex(self.facts["schema"])))
        self._picked = np.frombuffer(files[PICKED], np.uint8)
        self._slots = map_column(files, self.facts["slots"], pa.int64())
        self._columns = {
            name: _MappedColumn(map_column(files, layout, self.schema.field(name).type), by_slot=False)
            for name, layout in self.facts["own"].items()
        }

    def __len__(self) -> int:
        return len(self._slots)

    def keep(self, columns: Iterable[str]) -> None:
        """Copy and map these columns now, so that reading them needs neither the index nor the cache folder."""
        for name in columns:
            self._column(name)

    def keep_cached(self) -> None:
        """Note that the columns are still in use, for the processes that have yet to map them."""
        for result in self._results:
            cache_folder.touch(result)

    def batches(self, columns: Columns, size: int = BATCH_ROWS) -> Iterator[pa.RecordBatch]:
        """Yield all rows in order."""
        fields = self._fields(columns)
        for first in range(0, len(self), size):
            yield self.take_batch(np.arange(first, min(first + size, len(self))), fields)

    def scan(self, columns: Columns) -> Iterator[pa.RecordBatch]:
        """Yield all rows in no certain order, which is quicker. Text and lists may be of Arrow's large types."""
        fields = self._fields(columns)
        mapped = [self._column(field.name) for field in fields]
        if not fields or self._slots.null_count or len({column.by_slot for column in mapped}) > 1:
            yield from self.batches(fields)
            return
        for first in range(0, len(self), BATCH_ROWS):
            count = min(BATCH_ROWS, len(self) - first)
            arrays = [
                pa.nulls(count, field.type) if values is None else _slice(values, first, count, field.type)
                for field, (values, _) in zip(fields, mapped, strict=True)
            ]
            yield pa.record_batch(arrays, names=[field.name for field in fields])

    def ids(self) -> pa.Array:
        """Return all ids in order, without a copy. They may be of Arrow's large type."""
        return self._columns["id"].values

    def take_batch(self, numbers: ArrayLike, columns: Columns) -> pa.RecordBatch:
        """Return these rows, in this order."""
        fields, rows = self._fields(columns), pa.array(np.asarray(numbers, np.int64))
        slots, arrays = self._slots.take(rows), []
        for field in fields:
            values, by_slot = self._column(field.name)
            if values is None:
                arrays.append(pa.nulls(len(rows), field.type))
            else:
                taken = _with_fields_of(values, field.type).take(slots if by_slot else rows)
                arrays.append(taken if taken.type == field.type else taken.cast(field.type))
        return pa.record_batch(arrays, schema=pa.schema(fields)) if fields else pa.record_batch({"": rows}).select([])

    def take(self, numbers: ArrayLike, columns: Columns) -> list[dict[str, Any]]:
        """Return these rows, in this order, as dicts."""
        return self.take_batch(numbers, columns).to_pylist()

    def read(self, columns: Iterable[str], numbers: ArrayLike | None = None) -> pa.Table:
        """Return some distinct rows, or all, in memory. For rows that are read once: no column is copied to disk."""
        fields = self._fields(columns)
        rows = np.arange(len(self)) if numbers is None else np.asarray(numbers, np.int64)
        slots = self._slots.take(rows)
        direct = pa.schema(field for field in fields if field.name not in self._columns and not slots.null_count)
        found: dict[str, pa.ChunkedArray] = {}
        if len(direct) and len(rows):
            wanted, order = np.unique(slots.to_numpy(), return_inverse=True)
            table = take_rows(pa.concat_tables(read_chosen_rows(self._snapshot, self._picks(wanted), direct)), order)
            found = dict(zip(direct.names, table.columns, strict=True))
        rest = [field for field in fields if field.name not in found]
        batches = [self.take_batch(rows[at : at + BATCH_ROWS], rest) for at in range(0, len(rows), BATCH_ROWS)]
        found |= {field.name: pa.chunked_array([batch[field.name] for batch in batches], field.type) for field in rest}
        return pa.table([found[field.name] for field in fields], schema=pa.schema(fields))

    def _fields(self, columns: Columns) -> list[pa.Field]:
        fields = (self.schema.field(column) if isinstance(column, str) else column for column in columns)
        return list({field.name: field for field in fields}.values())

    def _column(self, name: str) -> _MappedColumn:
        if name not in self._columns:
            field = self.schema.field(name)
            result = cache_folder.result_path(self._results[0].name, name, series=(self._series, name))
            layout, files = cache_folder.fill_and_map(result, partial(self._copy, field))
            self._results.append(result)
            self._columns[name] = _MappedColumn(map_column(files, layout, field.type) if layout else None, by_slot=True)
        return self._columns[name]

    def _copy(self, field: pa.Field, folder: Path) -> cache_folder.Facts:
        """Write one column of the selected rows, and return its layout. One of nothing but nulls has none."""
        writer, is_started, waiting = ColumnWriter(folder / "column", field.type), False, list[int]()
        for piece in read_chosen_rows(self._snapshot, self._picks(), pa.schema([field]), as_stored=True):
            if not is_started and piece.column(0).null_count == len(piece):
                waiting.append(len(piece))
                continue
            for values in (*(pa.nulls(count, field.type) for count in waiting), *piece.column(0).chunks):
                writer.append(values)
            is_started, waiting = True, []
        pa.default_memory_pool().release_unused()
        return writer.finish() if is_started else {}

    def _picks(self, slots: NDArray[Any] | None = None) -> RowsByFile:
        """Yield where in the index the rows in some rising slots lie, or all."""
        places, first_slots = self.facts["first_places"], self.facts["first_slots"]
        bounds = np.array(first_slots) if slots is None else np.searchsorted(slots, np.array(first_slots))
        for number, name in enumerate(self.facts["files"]):
            if bounds[number] < bounds[number + 1]:
                start, stop = places[number : number + 2]
                bits = np.unpackbits(self._picked[start // 8 : stop // 8 + 1])[start % 8 :][: stop - start]
                rows = np.flatnonzero(bits.view(bool))
                if slots is not None:
                    rows = rows[slots[bounds[number] : bounds[number + 1]].astype(np.int64) - first_slots[number]]
                yield name, rows


def _with_fields_of(values: pa.Array, kind: pa.DataType) -> pa.Array:
    """Leave out the fields of a struct that `kind` lacks, without reading any."""
    if not pa.types.is_struct(kind) or kind.num_fields == values.type.num_fields:
        return values
    fields, inner = map(values.type.field, kind.names), list(map(values.field, kind.names))
    return pa.Array.from_buffers(pa.struct(fields), len(values), values.buffers()[:1], values.null_count, 0, inner)


def _slice(values: pa.Array, first: int, count: int, kind: pa.DataType) -> pa.Array:
    """Return a run of a mapped column. A cast would work on all that a nested column holds, so that is taken first."""
    if kind.num_fields:
        return _with_fields_of(values, kind).take(np.arange(first, first + count)).cast(kind)
    piece = values.slice(first, count)
    return piece if pa.types.is_large_string(piece.type) or pa.types.is_large_binary(piece.type) else piece.cast(kind)
