"""One part's entries, sorted into pools. Built once per machine from metadata, and mapped by every rank."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import xxhash
from numpy.typing import NDArray

from packlake._lake.local import cache_folder
from packlake._lake.rows import has_text
from packlake._lake.schema import LOCATOR, is_list, locator_fields
from packlake._lake.selection import Selection
from packlake._lake.store.byte_ranges import ABSENT
from packlake._load.plan.borders import border_columns
from packlake._load.plan.finding import Found, find_entries
from packlake._load.plan.followers import early_ends
from packlake._load.plan.values import MAX_VALUES, ValueNumbers
from packlake._plan.balance import Balance, balanced_repeats
from packlake._plan.buckets import Bucket, Ints
from packlake._plan.draws import ORDER_VERSION
from packlake._plan.folding import Folds
from packlake._plan.mixing import FIRST_FRACTION_CLASS, Pool, repeat_classes
from packlake._plan.options import Options

# Per entry: its row in the selection, and the first frame of its window.
_ENTRY = np.dtype([("row", "<u4"), ("start", "<i4")])
_ENTRIES_FILE = "entries.npy"


class Catalog:
    largest_bytes = 0
    """Of a row's tensors, where those decide its bucket."""

    def __init__(
        self, selection: Selection, options: Options, followers: Sequence[str] = (), folds: Folds = ()
    ) -> None:
        """`followers` are the columns whose videos must last for each window."""
        self.selection, self.options, self.followers = selection, options, sorted(followers)
        self.folds = folds
        trims = options.trim_borders and options.size
        self.borders = border_columns(selection._snapshot, selection._rows.schema) if trims else []
        """The columns of the borders that are left out, or none."""
        entry, facts = self._fill()
        self.key, self._facts = entry.name, facts
        self.digest: str = facts["digest"]
        self.left_out: dict[str, int] = facts["left_out"]
        self.upscaled: int = facts["upscaled"]
        self._pools = facts["pools"]
        self.entries  # noqa: B018 (mapped now, so that emptying the cache cannot hurt this process)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "entries"}

    def with_folds(self, folds: Folds) -> Catalog:
        """Return the catalog in which the entries of some buckets lie in others."""
        return Catalog(self.selection, self.options, self.followers, folds)

    @cached_property
    def entries(self) -> NDArray[Any]:
        return np.asarray(np.load(self._fill()[0] / _ENTRIES_FILE, mmap_mode="r"))

    @property
    def columns(self) -> list[str | pa.Field]:
        """Those that `find` needs."""
        repeats = self.repeat_columns
        times = ["fps", "duration"] if self.options.clips else []
        others = [*times, *repeats, *(["id", *self.borders] if self.borders else [])]
        if self.followers:
            return ["media", "_frame_index", *self.followers, *others]
        return [locator_fields("media", "kind", "width", "height", "frames"), *others]

    @property
    def repeat_columns(self) -> list[str]:
        """Those that decide how often a row is used, with the id by which to name a wrong value."""
        column, balance = self.selection._repeat_column, self.selection._balance
        return [*(["id", column] if column else []), *([balance.column] if balance else [])]

    def find(self, batch: pa.RecordBatch) -> Found:
        ends = early_ends(self.selection._snapshot.storage, batch, self.followers) if self.followers else {}
        return find_entries(batch, self.options, self.selection._repeat_column, ends, self.folds, self.borders)

    def pools(self, part: int) -> list[Pool]:
        times = self.selection._repeat
        return [
            Pool(
                self._bucket(pool["bucket"]), part, pool["start"], pool["size"], pool["repeats"] * times, pool["group"]
            )
            for pool in self._pools
        ]

    def cropped(self) -> list[float]:
        """Per pool: the mean share of a picture that overhangs its output, which is also that of an output's bars."""
        return [pool["cropped"] / pool["size"] for pool in self._pools]

    def count_uncaptioned(self, columns: Sequence[str]) -> int:
        return count_rows(
            self.selection, "uncaptioned", columns, lambda batch: len(batch) - has_text(batch, columns).sum()
        )

    def count_unmeasured(self) -> int:
        """Return the number of pictures whose borders are to be left out, and are NULL."""
        lacking = self.count_null(self.borders[0]) if self.borders else 0
        return lacking and max(0, lacking - count_kind(self.selection, "media", "tensor"))

    def count_null(self, column: str) -> int:
        return count_rows(self.selection, "null", [column], lambda batch: batch[column].null_count)

    def _bucket(self, key: list[int]) -> Bucket:
        return Bucket(*key)

    def _fill(self) -> tuple[Path, dict[str, Any]]:
        selection, options = self.selection, self.options
        settings = (
            options.size,
            options.clips,
            options.crop == "pad",
            selection._repeat_column,
            selection._balance,
            self.folds,
            *self.followers,
            *self.borders,
        )
        entry = cache_folder.result_path(selection._entry.name, ORDER_VERSION, *settings)
        return entry, cache_folder.fill(entry, lambda folder: write_entries(folder, self))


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

    return cache_folder.fill(cache_folder.result_path(selection._entry.name, key, list(columns)), write)["count"]


def write_entries(folder: Path, catalog: Catalog) -> dict[str, Any]:
    left_out: Counter[str] = Counter()
    labels: dict[tuple[int, ...], int] = {}  # (width, height, frames, group, class of repeat) → label, by first sight
    sums: list[NDArray[np.float64]] = []  # per label: entries, repeats, cropped share
    pieces, piece_labels, first_row, upscaled = [np.empty(0, _ENTRY)], [np.empty(0, np.uint32)], 0, 0
    balance = catalog.selection._balance
    values = ValueNumbers(balance.column) if balance else None
    for batch in catalog.selection._rows.batches(catalog.columns):
        found = catalog.find(batch)
        left_out.update({reason: len(rows) for reason, rows in found.left_out.items()})
        groups = values.of(batch)[found.row] if values else np.zeros_like(found.row)
        keys, local = _distinct(found.shape, groups, repeat_classes(found.repeat))
        totals = np.stack([np.bincount(local, weights) for weights in (None, found.repeat, found.cropped)], axis=1)
        for key, total in zip(keys, totals, strict=True):
            if labels.setdefault(key, len(labels)) == len(sums):
                sums.append(np.zeros(3))
            sums[labels[key]] += total
        piece = np.empty(len(local), _ENTRY)
        piece["row"], piece["start"] = first_row + found.row, found.start
        pieces.append(piece)
        piece_labels.append(np.array([labels[key] for key in keys], np.uint32)[local])
        first_row += len(batch)
        upscaled += found.upscaled
    places = np.empty(len(labels), np.min_scalar_type(len(labels)))  # small integers sort in linear time
    places[[labels[key] for key in sorted(labels)]] = np.arange(len(labels))
    entries = np.concatenate(pieces)
    del pieces
    entries = entries[np.argsort(places[np.concatenate(piece_labels)], kind="stable")]
    np.save(folder / _ENTRIES_FILE, entries)
    pools = _pools({key: sums[label] for key, label in labels.items()})
    if balance and pools:
        _apply_balance(pools, balance)
    digest = xxhash.xxh3_128_hexdigest(entries.view(np.uint8).data)
    return {"pools": pools, "left_out": dict(left_out), "upscaled": upscaled, "digest": digest}


def _pools(sums: dict[tuple[int, ...], NDArray[np.float64]]) -> list[dict[str, Any]]:
    """A pool gets at least one slot, so neighbouring fractions share one until together they ask for that much."""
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
    """Scale the pools' repeats. It goes by the entries, so rows that are left out do not count, and windows do."""
    _, groups = np.unique([pool["group"] for pool in pools], return_inverse=True)
    counts = np.bincount(groups, [pool["repeats"] for pool in pools]).astype(np.float64)
    for pool, times in zip(pools, balanced_repeats(counts, balance)[groups].tolist(), strict=True):
        pool["repeats"] *= times


def _distinct(shapes: Ints, groups: Ints, classes: Ints) -> tuple[list[tuple[int, ...]], Ints]:
    """As np.unique over rows of (shape, group, class), which is many times slower."""
    _, by_shape = np.unique(shapes @ [1 << 40, 1 << 20, 1], return_inverse=True)
    _, first, inverse = np.unique(
        (by_shape * MAX_VALUES + groups) << 25 | classes, return_index=True, return_inverse=True
    )
    return list(map(tuple, np.column_stack([shapes[first], groups[first], classes[first]]).tolist())), inverse
