"""Reading the black borders that `measure` has stored, for `trim_borders=True`."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from packlake._errors import PacklakeError
from packlake._lake.column_names import find_column
from packlake._lake.column_types import is_number
from packlake._lake.index.snapshot import Snapshot
from packlake._lake.schema import COMPUTED_WITH
from packlake._media.borders import Borders
from packlake._plan.arrays import Ints
from packlake._plan.borders import inner_sizes


def border_columns(snapshot: Snapshot, seen: pa.Schema) -> list[str]:
    """Return those of the `seen` columns that hold the four borders, with the prefix that `measure` was given."""
    measured = (column.name for column in snapshot.schema if (column.metadata or {}).get(COMPUTED_WITH) == b"measure")
    prefix = next((name.removesuffix("border_left") for name in measured if name.endswith("border_left")), "")
    numbers = [field.name for field in seen if is_number(field.type)]
    names = [name for side in Borders._fields if (name := find_column(f"{prefix}border_{side}", numbers))]
    if len(names) < len(Borders._fields):
        raise PacklakeError(
            f"Trimming borders needs the columns {prefix}border_left, _top, _right and _bottom, which this version of "
            f"the lake lacks. To fill them: packlake measure {snapshot.storage.root}"
        )
    return names


def borders_of(rows: pa.RecordBatch, columns: Sequence[str], sizes: Ints) -> Ints:
    """Return (N, 4) borders of rows with these (N, 2) sizes. NULL is no border, and `rows` also has `id`."""
    sides = [pc.fill_null(pc.ceil(rows[name].cast(pa.float64())), 0).to_numpy() for name in columns]
    borders = np.stack(sides, axis=1).clip(-1, 1 << 30).astype(np.int64)
    is_wrong = (borders < 0).any(axis=1) | (borders.any(axis=1) & (inner_sizes(sizes, borders) < 1).any(axis=1))
    for row in np.flatnonzero(is_wrong)[:1].tolist():
        raise PacklakeError(
            f"The borders of {rows['id'][row]}, {borders[row].tolist()}, do not fit its "
            f"{sizes[row, 0]}x{sizes[row, 1]} pixels. Set them to NULL, and run packlake measure again."
        )
    return borders
