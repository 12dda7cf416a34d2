"""The values of editable columns as text, which is how people type them and how records of edits keep them."""

from __future__ import annotations

import json
from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from packlake._errors import PacklakeError, did_you_mean, listed
from packlake._lake import schema
from packlake._lake.column_names import find_column, is_named_as_caption
from packlake._lake.column_types import is_list, is_string, is_text
from packlake._lake.index.arrays import without_nan

Cell = list[str | None] | None
"""One value: None if it is missing, the entries of a list, or else a list of one text."""
CELL = pa.list_(pa.string())


def editable_columns(columns: pa.Schema) -> list[pa.Field]:
    """Return the captions and the user's columns, but for those of stored files, vectors and bytes."""
    fields = (columns.field(name) for name in schema.visible(columns))
    return [
        field
        for field in fields
        if field.name not in (*schema.BUILT_IN, *schema.VIDEO_FLAGS)
        and not schema.is_locator(field.type)
        and not _holds_bytes(field.type)
    ]


def text_columns(columns: pa.Schema, wanted: object) -> tuple[str, ...]:
    """Return the lake's spelling of one or several columns of text. None stands for the two that datasets read."""
    if wanted is None:
        return schema.CAPTION_COLUMNS
    known = [field.name for field in editable_columns(columns) if is_text(field.type)]
    found = []
    for name in map(str, wanted if isinstance(wanted, list | tuple) and wanted else [wanted]):
        if (column := find_column(name, known)) is None:
            raise PacklakeError(
                f'"{name}" is no column of text that can be edited.{did_you_mean(name, known)} '
                f"Those are: {listed(known, 40)}."
            )
        found.append(column)
    return tuple(dict.fromkeys(found))


def holds_captions(column: str) -> bool:
    """Tell by a list column's name whether its entries are whole captions, and not single tags."""
    return is_named_as_caption(column) and "tag" not in column.lower()


def as_cells(values: pa.Array | pa.ChunkedArray) -> pa.ChunkedArray:
    """Return a `Cell` for each value. `from_cells` gives the same values again."""
    cells = []
    for chunk in values.chunks if isinstance(values, pa.ChunkedArray) else [values]:
        holds_lists = is_list(chunk.type)
        lengths = pc.list_value_length(chunk).fill_null(0) if holds_lists else chunk.is_valid().cast(pa.int32())
        offsets = pa.array(np.concatenate([[0], np.cumsum(lengths.to_numpy())]), pa.int32())
        texts = _as_text(chunk.flatten() if holds_lists else chunk.drop_null())
        cells.append(pa.ListArray.from_arrays(offsets, texts, mask=chunk.is_null()))
    return pa.chunked_array(cells, CELL)


def from_cells(cells: Sequence[Cell], field: pa.Field) -> pa.Array | pa.ChunkedArray:
    """Return the values of a column, or raise an error that says what the column holds."""
    try:
        if is_list(field.type):
            lists = pa.array(cells, CELL)
            items = _from_text(lists.flatten(), field.type.value_type)
            return without_nan(pa.ListArray.from_arrays(lists.offsets, items, field.type, mask=lists.is_null()))
        if any(cell is not None and len(cell) != 1 for cell in cells):
            raise ValueError
        return without_nan(_from_text(pa.array([cell and cell[0] for cell in cells], pa.string()), field.type))
    except (pa.ArrowException, ValueError, TypeError, OverflowError, RecursionError):
        typed = ", ".join(str(entry) for entry in cells[0] or ())[:80]
        raise PacklakeError(
            f'"{typed}" does not fit the column "{field.name}", whose type is {schema.describe_type(field.type)}.'
        ) from None


def _as_text(values: pa.Array) -> pa.Array:
    if not pa.types.is_nested(values.type):
        return values.cast(pa.string())
    dump = json.JSONEncoder(ensure_ascii=False, default=str).encode
    return pa.array([None if value is None else dump(value) for value in values.to_pylist()], pa.string())


def _from_text(texts: pa.Array, kind: pa.DataType) -> pa.Array:
    if is_string(kind):
        return texts.cast(kind)
    if not pa.types.is_nested(kind):
        return pc.utf8_trim_whitespace(texts).cast(kind)
    values = pa.array([None if text is None else json.loads(text) for text in texts.to_pylist()])
    if pa.types.is_struct(values.type) and pa.types.is_struct(kind) and set(values.type.names) - set(kind.names):
        raise ValueError  # a cast would drop the further fields
    return values.cast(kind)


def _holds_bytes(kind: pa.DataType) -> bool:
    inner = (kind.field(number).type for number in range(kind.num_fields))
    return pa.types.is_binary(kind) or pa.types.is_large_binary(kind) or any(map(_holds_bytes, inner))
