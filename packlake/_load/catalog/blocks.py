"""Where a part's samples lie in storage, and the blocks that they form for `shuffle="blocks"`."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import xxhash
from numpy.typing import NDArray

from packlake._lake.local import cache_folder
from packlake._lake.schema import locator_fields
from packlake._lake.selections.selection import Selection
from packlake._lake.store.byte_ranges import is_remote
from packlake._lake.store.compressed import files_of, starts_in_files
from packlake._load.catalog.catalog import Catalog
from packlake._load.catalog.mapped import MappedArray
from packlake._plan.arrays import Ints
from packlake._plan.order.blocks.route import BLOCK_BYTES, arrange_blocks, block_numbers

_FIELDS = ("pack", "offset", "size", "kind")
# Cached tensors are stored in the catalog's order. Their sizes may change with a cache, so the order must not use them.
_CACHED_ENTRY_BYTES = BLOCK_BYTES // 32
_SAMPLED_FILES, _SAMPLED_CANDIDATES = 8, 256


class Blocks(MappedArray):
    """One part's candidates, grouped into blocks of neighbours in storage.

    Args:
        column: the blobs that are read. Where one is NULL, the row's media counts. None if only caches are read.
    """

    def __init__(self, catalog: Catalog, column: str | None, seed: int) -> None:
        self._catalog, self._column, self._seed = catalog, column, seed
        super().__init__()
        self.count: int = self._facts["count"]
        self.digest: str = self._facts["digest"]

    @property
    def table(self) -> NDArray[np.uint32]:
        """What `arrange_blocks` made of the part's candidates."""
        return self._array

    def _result_key(self) -> tuple[object, ...]:
        return "blocks", self._catalog.key, self._column, self._seed

    def _compute(self) -> tuple[NDArray[Any], cache_folder.Facts]:
        rows = self._catalog.candidates["row"]
        if self._column is None:
            stored, sizes = np.arange(len(rows)), np.full(len(rows), _CACHED_ENTRY_BYTES)
        else:
            pieces = map(_places, _locators(self._catalog.selection, self._column))
            files, starts, sizes = (np.concatenate(arrays)[rows] for arrays in zip(*pieces, strict=True))
            stored = _stored_order(files, starts)
            del files, starts
            sizes = sizes[stored]
        table = arrange_blocks(stored, sizes, self._catalog.pools(0), self._seed)
        digest = xxhash.xxh3_64_hexdigest(table.ravel().view(np.uint8).data)
        return table, {"count": int(table[1].max()) + 1, "digest": digest}


def sample_blocks(catalog: Catalog, column: str | None) -> tuple[Ints, Ints]:
    """Return the candidates of a few blocks and the block of each, without sorting all rows. Local files give none."""
    selection, rows = catalog.selection, catalog.candidates["row"]
    storage, spread = selection._snapshot.storage, np.linspace(0, len(rows) - 1, _SAMPLED_FILES).astype(np.int64)
    if column is None:
        candidates = np.unique((spread[:, None] + np.arange(_SAMPLED_CANDIDATES)).clip(max=len(rows) - 1))
        candidates = candidates if storage.is_remote else candidates[:0]
        return candidates, candidates // (BLOCK_BYTES // _CACHED_ENTRY_BYTES)
    files = files_of(
        _column_or_media(selection._rows.take_batch(rows[spread], _locator_columns(column)), column)["pack"]
    ).unique()

    def write(_: Path) -> dict[str, Any]:
        inside = [pc.is_in(files_of(piece["pack"]), files) for piece in _locators(selection, column)]
        candidates = np.flatnonzero(np.asarray(pa.concat_arrays(inside))[rows])
        numbers, starts, sizes = _places(
            _column_or_media(selection._rows.take_batch(rows[candidates], _locator_columns(column)), column)
        )
        stored = _stored_order(numbers, starts)
        by_file = np.split(stored, np.flatnonzero(np.diff(numbers[stored])) + 1)
        chosen = np.concatenate([in_file[: _SAMPLED_FILES * _SAMPLED_CANDIDATES // len(files)] for in_file in by_file])
        return {"candidates": candidates[chosen].tolist(), "blocks": block_numbers(sizes[chosen]).tolist()}

    if not any(is_remote(storage, file) for file in files.to_pylist()):
        return spread[:0], spread[:0]
    facts = cache_folder.fill(cache_folder.result_path("some blocks", catalog.key, column), write)
    return np.array(facts["candidates"]), np.array(facts["blocks"])


def _stored_order(files: NDArray[np.uint64], starts: Ints) -> Ints:
    """Return the order of blobs by file and start. Files go by first sight, since the names of packs are random."""
    return np.lexsort((starts, pa.array(files).dictionary_encode().indices.to_numpy()))


def _locator_columns(column: str) -> list[pa.Field]:
    return [locator_fields(name, *_FIELDS) for name in ("media", column)]


def _locators(selection: Selection, column: str) -> Iterator[pa.RecordBatch]:
    return (_column_or_media(batch, column) for batch in selection._rows.batches(_locator_columns(column)))


def _column_or_media(rows: pa.RecordBatch, column: str) -> pa.RecordBatch:
    """Return the fields of the column's locators, and of the media's where it has none."""
    fields = {
        name: pc.coalesce(*(pc.struct_field(rows[blobs], name) for blobs in (column, "media"))) for name in _FIELDS
    }
    return pa.record_batch(fields)


def _places(locators: pa.RecordBatch) -> tuple[NDArray[np.uint64], Ints, Ints]:
    """Return a number for each blob's file, its start in that file, and the size that counts for its block."""
    files = files_of(locators["pack"]).dictionary_encode()
    numbers = np.array([xxhash.xxh3_64_intdigest(name.encode()) for name in files.dictionary.to_pylist()], np.uint64)
    starts = starts_in_files(locators["pack"], locators["offset"])
    # A clip has requests of its own, so it is a block by itself.
    sizes = pc.if_else(pc.equal(locators["kind"], "video"), BLOCK_BYTES, locators["size"])
    return numbers[files.indices.to_numpy()], starts.to_numpy(), sizes.to_numpy()
