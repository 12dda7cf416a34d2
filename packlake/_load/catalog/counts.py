"""Counting a selection's rows and blobs. Each count is made once on a machine, and kept in its cache folder."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from packlake._lake.column_types import is_list
from packlake._lake.local import cache_folder
from packlake._lake.schema import LOCATOR, locator_fields
from packlake._lake.selections.selection import Selection
from packlake._lake.store.byte_ranges import ABSENT


def count_kind(selection: Selection, column: str, kind: str) -> int:
    """Return how many blobs of a locator column are of this kind."""
    return _count_blobs(selection, column, "kind", kind)


def count_absent(selection: Selection, column: str) -> int:
    """Return how many blobs of a locator column an export has left out. A lake of format 1 has no such blob."""
    return _count_blobs(selection, column, "pack", ABSENT) if selection._snapshot.format > 1 else 0


def _count_blobs(selection: Selection, column: str, field: str, value: str) -> int:
    def count(batch: pa.RecordBatch) -> int:
        locators = batch[column].flatten() if is_list(batch[column].type) else batch[column]
        return pc.sum(pc.equal(pc.struct_field(locators, field), value)).as_py() or 0

    is_single = selection._rows.schema.field(column).type == LOCATOR
    return count_rows(selection, (field, value), [locator_fields(column, field) if is_single else column], count)


def count_rows(
    selection: Selection, key: object, columns: Sequence[str | pa.Field], count: Callable[[pa.RecordBatch], Any]
) -> int:
    """Return the sum of `count` over batches of these columns. It is kept on this machine under `key`."""

    def write(_: Path) -> dict[str, Any]:
        total = int(sum(map(count, selection._rows.scan(columns))))
        pa.default_memory_pool().release_unused()
        return {"count": total}

    return cache_folder.fill(cache_folder.result_path(selection._result_path.name, key, list(columns)), write)["count"]
