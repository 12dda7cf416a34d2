"""Filling the empty captions from a computed column, which keeps a copy of each and so tells which they are."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from packlake._errors import PacklakeError, did_you_mean, listed
from packlake._lake import schema
from packlake._lake.column_names import find_column
from packlake._lake.column_types import is_string
from packlake._lake.index.arrays import has_text
from packlake._lake.index.files import read_index_file
from packlake._lake.index.snapshot import Snapshot


def checked_fill(known: pa.Schema, column: object, name: str) -> str:
    """Return the lake's spelling of the column that the computation `name` is to fill."""
    texts = [
        field.name
        for field in map(known.field, schema.visible(known))
        if field.name not in schema.BUILT_IN and is_string(field.type) and not schema.has_mark(field, schema.COMPUTED)
    ]
    if not (found := find_column(str(column), texts)):
        raise PacklakeError(
            f"fill={column!r} names no column of text that can be filled.{did_you_mean(str(column), texts)} "
            f"Those are: {listed(texts)}."
        )
    if found.lower() == name.lower():
        raise PacklakeError(f'The column "{name}" keeps a copy of each text, so name= must differ from fill=.')
    return found


def fillable(lake: Snapshot, column: str, copy: str) -> Iterator[tuple[pa.ChunkedArray, pa.ChunkedArray]]:
    """Yield for each index file the ids of the samples that may be filled, and of those emptied since they were."""
    copy = find_column(copy, lake.schema.names) or copy
    layout = pa.schema([*map(lake.schema.field, ("id", "captions", column)), pa.field(copy, pa.string())])
    for file in lake.files:
        rows = read_index_file(lake, file, layout)
        is_empty = _is_empty(rows, column)
        yield (
            rows["id"].filter(is_empty | _is_filled(rows, column, copy)),
            rows["id"].filter(is_empty & has_text(rows, [copy])),
        )


def filled_column(rows: pa.Table, column: str, copy: str, texts: pa.ChunkedArray) -> pa.ChunkedArray:
    """Return the column of some stored rows, with new texts where it is empty or still holds the earlier ones."""
    takes_text = _is_empty(rows, column) & has_text(pa.table({"text": texts}), ["text"])
    return pc.if_else(takes_text | _is_filled(rows, column, copy), texts, rows[column])


def _is_empty(rows: pa.Table, column: str) -> NDArray[np.bool_]:
    """Tell which rows have no text in a column. A sample with a list of captions has a caption."""
    return ~has_text(rows, schema.CAPTION_COLUMNS if column == "caption" else [column])


def _is_filled(rows: pa.Table, column: str, copy: str) -> NDArray[np.bool_]:
    """Tell which rows still hold the text that the computation gave them."""
    is_same: NDArray[np.bool_] = pc.equal(rows[column], rows[copy]).fill_null(False).to_numpy(zero_copy_only=False)
    return is_same
