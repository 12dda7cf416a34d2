"""Changing the rows of an index file in memory, however much text they hold."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from packlake._lake.column_types import holds_floats, is_list

# Arrow's `take` joins the chunks of a column into one array, which cannot hold 2 GiB of text.
_JOINED_BYTES = 1 << 30


def conform(table: pa.Table, schema: pa.Schema) -> pa.Table:
    """Return the table with the columns and types of `schema`. A column that it lacks, and every NaN, becomes null."""
    present = set(table.schema.names)
    columns = [
        without_nan(table[field.name].cast(field.type)) if field.name in present else pa.nulls(len(table), field.type)
        for field in schema
    ]
    return pa.table(columns, schema=schema)


def without_nan(values: pa.Array | pa.ChunkedArray) -> pa.Array | pa.ChunkedArray:
    """Return the values with null for each NaN, also inside lists and structs. SQL ranks NaN above every number."""
    kind = values.type
    if not holds_floats(kind):
        return values
    if isinstance(values, pa.ChunkedArray):
        return pa.chunked_array(map(without_nan, values.chunks), kind)
    if pa.types.is_floating(kind):
        is_nan = pc.is_nan(values)
        return pc.if_else(is_nan, pa.scalar(None, kind), values) if is_nan.true_count else values
    if pa.types.is_struct(kind):
        fields = list(map(without_nan, values.flatten()))
        return pa.StructArray.from_arrays(fields, fields=list(kind), mask=values.is_null())
    return with_items(values, without_nan(values.flatten()))


def with_items(lists: pa.ListArray, items: pa.Array) -> pa.ListArray:
    """Return lists of the same lengths that hold `items` in place of `lists.flatten()`."""
    lengths = pc.fill_null(pc.list_value_length(lists), 0)
    offsets = pa.concat_arrays([pa.array([0], pa.int32()), pc.cumulative_sum(lengths)])
    return pa.ListArray.from_arrays(offsets, items, lists.type, mask=lists.is_null())


def mean_length(columns: Sequence[pa.ChunkedArray]) -> float | None:
    """Return how many entries the lists in these columns have on average, or None if they hold no list."""
    lengths = [
        pc.list_value_length(chunk) for column in columns if pa.types.is_list(column.type) for chunk in column.chunks
    ]
    mean: float | None = pc.mean(pa.chunked_array(lengths, pa.int32())).as_py()
    return mean


def patch(table: pa.Table, positions: Sequence[int] | NDArray[Any], values: pa.Table) -> pa.Table:
    """Return the table with the columns of `values` set in the rows at `positions`."""
    rows = np.arange(len(table))
    rows[positions] = len(table) + np.arange(len(values))
    for name in values.schema.names:
        field = table.schema.field(name)
        both = pa.chunked_array([*table[name].chunks, *values[name].cast(field.type).chunks], field.type)
        table = table.set_column(table.schema.get_field_index(name), field, _take(both, rows))
    return table


def take_rows(table: pa.Table, rows: Any) -> pa.Table:
    """Do what `Table.take` does for a list or array of distinct row numbers, also with over 2 GiB in one column."""
    numbers = np.asarray(rows, np.int64)
    return pa.Table.from_arrays([_take(column, numbers) for column in table.columns], schema=table.schema)


def _take(column: pa.ChunkedArray, rows: NDArray[np.int64]) -> pa.ChunkedArray:
    if column.num_chunks < 2 or column.nbytes < _JOINED_BYTES:
        return column.take(rows)
    order = np.argsort(rows, kind="stable")
    starts = np.cumsum([0, *map(len, column.chunks)])
    rows_by_chunk = np.split(rows[order], np.searchsorted(rows[order], starts[1:-1]))
    pieces = zip(column.chunks, rows_by_chunk, starts, strict=False)
    wanted = pa.chunked_array(
        [chunk.take(inside - start) for chunk, inside, start in pieces if len(inside)], column.type
    )
    places = np.argsort(order)
    if wanted.num_chunks < 2 or wanted.nbytes < _JOINED_BYTES:
        return wanted.take(places)
    halves = (_take(wanted, half) for half in np.array_split(places, 2))
    return pa.chunked_array([chunk for half in halves for chunk in half.chunks], column.type)


def has_text(rows: pa.Table | pa.RecordBatch, columns: Sequence[str]) -> NDArray[np.bool_]:
    """Per row: whether any of these columns of text, or of lists of text, holds more than white space."""
    found = np.zeros(len(rows), dtype=bool)
    for name in columns:
        listed = is_list(rows[name].type)
        texts = pc.list_flatten(rows[name]) if listed else rows[name]
        filled = pc.and_(pc.greater(pc.binary_length(texts), 0), pc.invert(pc.utf8_is_space(texts)))
        mask = pc.fill_null(filled, False).to_numpy(zero_copy_only=False)
        found[np.asarray(pc.list_parent_indices(rows[name]))[mask] if listed else mask] = True
    return found
