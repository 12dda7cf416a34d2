"""The catalog of one part: all its candidates, sorted into pools. `candidates.py` says what a candidate is."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import xxhash
from numpy.typing import NDArray

from packlake._lake.index.arrays import has_text
from packlake._lake.local import cache_folder
from packlake._lake.schema import locator_fields
from packlake._lake.selections.selection import Selection
from packlake._load.catalog.attached_videos import early_ends
from packlake._load.catalog.borders import border_columns
from packlake._load.catalog.candidates import Candidates, find_candidates
from packlake._load.catalog.counts import count_kind, count_rows
from packlake._load.catalog.mapped import MappedArray
from packlake._load.catalog.values import MAX_VALUES, ValueNumbers
from packlake._plan.arrays import Ints
from packlake._plan.buckets import Bucket
from packlake._plan.draws import ORDER_VERSION
from packlake._plan.folding import Folds
from packlake._plan.options import Options
from packlake._plan.order.balance import Balance, balanced_repeats
from packlake._plan.order.mixing import FIRST_FRACTION_CLASS, CandidatePool, repeat_classes

_CANDIDATE = np.dtype([("row", "<u4"), ("start", "<i4")])


class Catalog(MappedArray):
    """One part's candidates, sorted into pools: by bucket, then by the group of `balance`, then by repeat.

    Args:
        video_columns: the attached videos that must last for each window.
        folds: the rare buckets whose candidates lie in others.
    """

    largest_bytes = 0
    """The most bytes that a row's tensors take, where their shapes decide its bucket."""

    def __init__(
        self, selection: Selection, options: Options, video_columns: Sequence[str] = (), folds: Folds = ()
    ) -> None:
        self.selection, self.options, self.video_columns = selection, options, sorted(video_columns)
        self.folds = folds
        trims = options.trim_borders and options.size
        self.borders = border_columns(selection._snapshot, selection._rows.schema) if trims else []
        """The columns of the borders that are left out, or none."""
        super().__init__()
        self.digest: str = self._facts["digest"]
        self.left_out: dict[str, int] = self._facts["left_out"]
        self.upscaled: int = self._facts["upscaled"]
        self._pools = self._facts["pools"]

    def with_folds(self, folds: Folds) -> Catalog:
        """Return the catalog in which the candidates of some buckets lie in others."""
        return Catalog(self.selection, self.options, self.video_columns, folds)

    @property
    def candidates(self) -> NDArray[Any]:
        """Each candidate's `row` in the selection and the `start` of its window, pool after pool."""
        return self._array

    @property
    def columns(self) -> list[str | pa.Field]:
        """The columns that `find` needs."""
        repeats = self.repeat_columns
        times = ["fps", "duration"] if self.options.clips else []
        others = [*times, *repeats, *(["id", *self.borders] if self.borders else [])]
        if self.video_columns:
            return ["media", "_frame_index", *self.video_columns, *others]
        return [locator_fields("media", "kind", "width", "height", "frames"), *others]

    @property
    def repeat_columns(self) -> list[str]:
        """The columns that decide how often a row is used, with the id by which to name a wrong value."""
        column, balance = self.selection._repeat_column, self.selection._balance
        return [*(["id", column] if column else []), *([balance.column] if balance else [])]

    def find(self, batch: pa.RecordBatch) -> Candidates:
        """Return the candidates of some rows, which have `columns`."""
        ends = early_ends(self.selection._snapshot.storage, batch, self.video_columns) if self.video_columns else {}
        return find_candidates(batch, self.options, self.selection._repeat_column, ends, self.folds, self.borders)

    def pools(self, part: int) -> list[CandidatePool]:
        """Return the pools, labelled with this number of a part."""
        times = self.selection._repeat
        return [
            CandidatePool(
                self._bucket(pool["bucket"]), part, pool["start"], pool["size"], pool["repeats"] * times, pool["group"]
            )
            for pool in self._pools
        ]

    def cropped(self) -> list[float]:
        """Return for each pool the mean share of a picture that overhangs its output, or of an output that is bars."""
        return [pool["cropped"] / pool["size"] for pool in self._pools]

    def count_uncaptioned(self, columns: Sequence[str]) -> int:
        """Return the number of rows that have no text in any of these columns."""
        return count_rows(
            self.selection, "uncaptioned", columns, lambda batch: len(batch) - has_text(batch, columns).sum()
        )

    def count_unmeasured(self) -> int:
        """Return the number of pictures whose borders are to be left out, and are NULL."""
        lacking = self.count_null(self.borders[0]) if self.borders else 0
        return lacking and max(0, lacking - count_kind(self.selection, "media", "tensor"))

    def count_null(self, column: str) -> int:
        """Return the number of rows in which a column is NULL."""
        return count_rows(self.selection, "null", [column], lambda batch: batch[column].null_count)

    def _bucket(self, key: list[int]) -> Bucket:
        return Bucket(*key)

    def _result_key(self) -> tuple[object, ...]:
        selection, options = self.selection, self.options
        return (
            selection._result_path.name,
            ORDER_VERSION,
            options.size,
            options.clips,
            options.crop == "pad",
            selection._repeat_column,
            selection._balance,
            self.folds,
            *self.video_columns,
            *self.borders,
        )

    def _compute(self) -> tuple[NDArray[Any], cache_folder.Facts]:
        return _sort_into_pools(self)


def _sort_into_pools(catalog: Catalog) -> tuple[NDArray[Any], cache_folder.Facts]:
    """Go through a catalog's rows once, and return its candidates in the order of their pools, with its facts."""
    left_out: Counter[str] = Counter()
    labels: dict[tuple[int, ...], int] = {}  # (width, height, frames, group, class of repeat) → label, by first sight
    sums: list[NDArray[np.float64]] = []  # per label: candidates, repeats, cropped share
    pieces, piece_labels, first_row, upscaled = [np.empty(0, _CANDIDATE)], [np.empty(0, np.uint32)], 0, 0
    balance = catalog.selection._balance
    values = ValueNumbers(balance.column) if balance else None
    for batch in catalog.selection._rows.batches(catalog.columns):
        listed = catalog.find(batch)
        left_out.update({reason: len(rows) for reason, rows in listed.left_out.items()})
        groups = values.of(batch)[listed.row] if values else np.zeros_like(listed.row)
        keys, key_numbers = _distinct(listed.shape, groups, repeat_classes(listed.repeat))
        totals = np.stack(
            [np.bincount(key_numbers, weights) for weights in (None, listed.repeat, listed.cropped)], axis=1
        )
        for key, total in zip(keys, totals, strict=True):
            if labels.setdefault(key, len(labels)) == len(sums):
                sums.append(np.zeros(3))
            sums[labels[key]] += total
        piece = np.empty(len(key_numbers), _CANDIDATE)
        piece["row"], piece["start"] = first_row + listed.row, listed.start
        pieces.append(piece)
        piece_labels.append(np.array([labels[key] for key in keys], np.uint32)[key_numbers])
        first_row += len(batch)
        upscaled += listed.upscaled
    places = np.empty(len(labels), np.min_scalar_type(len(labels)))  # small integers sort in linear time
    places[[labels[key] for key in sorted(labels)]] = np.arange(len(labels))
    candidates = np.concatenate(pieces)
    del pieces
    candidates = candidates[np.argsort(places[np.concatenate(piece_labels)], kind="stable")]
    pools = _pools({key: sums[label] for key, label in labels.items()})
    if balance and pools:
        _apply_balance(pools, balance)
    digest = xxhash.xxh3_128_hexdigest(candidates.view(np.uint8).data)
    return candidates, {"pools": pools, "left_out": dict(left_out), "upscaled": upscaled, "digest": digest}


def _pools(sums: dict[tuple[int, ...], NDArray[np.float64]]) -> list[dict[str, Any]]:
    """Return the pools, from the sums for each (width, height, frames, group, class of repeat).

    A pool gets at least one slot, so neighbouring fractions share one until together they ask for that much.
    """
    pools: list[dict[str, Any]] = []
    start, after_fraction = 0, False
    for key, (size, repeats, cropped) in sorted((key, total.tolist()) for key, total in sums.items()):
        if not (after_fraction and (*pools[-1]["bucket"], pools[-1]["group"]) == key[:4] and pools[-1]["repeats"] < 1):
            pools.append(
                {"bucket": key[:3], "group": key[3], "start": start, "size": 0, "repeats": 0.0, "cropped": 0.0}
            )
        for name, amount in (("size", int(size)), ("repeats", repeats), ("cropped", cropped)):
            pools[-1][name] += amount
        start, after_fraction = start + int(size), key[4] >= FIRST_FRACTION_CLASS
    return pools


def _apply_balance(pools: list[dict[str, Any]], balance: Balance) -> None:
    """Scale the pools' repeats. It goes by the candidates, so rows that are left out do not count, and windows do."""
    _, groups = np.unique([pool["group"] for pool in pools], return_inverse=True)
    counts = np.bincount(groups, [pool["repeats"] for pool in pools]).astype(np.float64)
    for pool, times in zip(pools, balanced_repeats(counts, balance)[groups].tolist(), strict=True):
        pool["repeats"] *= times


def _distinct(shapes: Ints, groups: Ints, classes: Ints) -> tuple[list[tuple[int, ...]], Ints]:
    """Return the distinct (shape, group, class), and which each candidate has. `np.unique` on rows is far slower."""
    _, by_shape = np.unique(shapes @ [1 << 40, 1 << 20, 1], return_inverse=True)
    _, first, inverse = np.unique(
        (by_shape * MAX_VALUES + groups) << 25 | classes, return_index=True, return_inverse=True
    )
    return list(map(tuple, np.column_stack([shapes[first], groups[first], classes[first]]).tolist())), inverse
