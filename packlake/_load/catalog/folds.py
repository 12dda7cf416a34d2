"""Counting each bucket's rows over the parts of a mix, to fold those that have fewer than `Buckets(min_rows=)`."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from packlake._lake.local import cache_folder
from packlake._load.catalog.catalog import Catalog
from packlake._plan.buckets import MAX_SIDE, Buckets
from packlake._plan.folding import choose_folds

_SHAPE = ["width", "height", "frames"]


def with_rare_buckets_folded(catalogs: Sequence[Catalog]) -> list[Catalog]:
    """Return the parts' catalogs with `min_rows` applied. Parts with equal `Buckets` are counted together."""
    result = list(catalogs)
    for size in {catalog.options.size for catalog in catalogs}:
        if isinstance(size, Buckets) and size.min_rows:
            numbers = [number for number, catalog in enumerate(catalogs) if catalog.options.size == size]
            counts = _merged([pa.table(_count(catalogs[number])) for number in numbers])
            table = np.column_stack(counts.columns).astype(np.int64)
            room = np.full((len(table), 2), MAX_SIDE) if size.upscale else table[:, 4:]
            if folds := choose_folds(table[:, :3], table[:, 3], room, size.min_rows):
                for number in numbers:
                    result[number] = catalogs[number].with_folds(folds)
    return result


def _count(catalog: Catalog) -> cache_folder.Facts:
    """Return, column by column, each bucket's shape, its candidates, and the least width and height among those."""

    def write(_: Path) -> cache_folder.Facts:
        pieces = []
        for batch in catalog.selection._rows.batches(catalog.columns):
            candidates = catalog.find(batch)
            shapes = dict(zip(_SHAPE, candidates.shape.T, strict=True))
            sides = {f"least_{side}": pc.struct_field(batch["media"], side).take(candidates.row) for side in _SHAPE[:2]}
            pieces.append(_merged([pa.table(shapes | {"rows": np.ones_like(candidates.row)} | sides)]))
        return _merged(pieces).to_pydict()

    return cache_folder.fill(cache_folder.result_path(catalog.key, "rows of each bucket"), write)


def _merged(counts: list[pa.Table]) -> pa.Table:
    """Add up tables that `_count` made, into one row for each bucket."""
    totals = [("rows", "sum"), ("least_width", "min"), ("least_height", "min")]
    merged = (
        pa.concat_tables(counts).group_by(_SHAPE).aggregate(totals).sort_by([(name, "ascending") for name in _SHAPE])
    )
    return merged.rename_columns([*_SHAPE, *(name for name, _ in totals)])
