"""The catalog of a part without pictures: rows share a bucket if their tensors can share a batch."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from packlake._errors import BadSample
from packlake._lake.local import cache_folder
from packlake._lake.local.threads import RequestThreads
from packlake._lake.remote.options import CONNECTIONS
from packlake._lake.selections.selection import Selection
from packlake._lake.store.blobs import Locator, read_byte_range
from packlake._load.catalog.candidates import Candidates, repeats_of
from packlake._load.catalog.catalog import Catalog
from packlake._media.tensor_header import read_tensor_header
from packlake._plan.buckets import Bucket
from packlake._plan.draws import ORDER_VERSION
from packlake._plan.options import Options

_AT_ONCE = 4096


@dataclass(frozen=True, order=True)
class TensorBucket(Bucket):
    """A bucket of rows whose tensors have the same shapes and dtypes, which `shapes` spells out.

    Its width, height and frames are those of its first tensor, taken as (H, W), (C, H, W) or (C, T, H, W).
    """

    shapes: str = ""
    largest: Sequence[int] = field(default=(), compare=False)
    """The shape of its unpadded tensor with the most axes and, among those, the most positions."""

    @property
    def grid(self) -> tuple[int, int, int]:
        """The width, height and frames from which tokens are counted; zeros for fewer than three axes."""
        frames, height, width = (1, *self.largest[1:])[-3:] if len(self.largest) > 2 else (0, 0, 0)
        return width, height, frames

    def __str__(self) -> str:
        return self.shapes or "any"


class ShapeCatalog(Catalog):
    """A catalog whose buckets are the shapes of its rows' tensors. No index has those, so it reads each blob's header.

    Args:
        columns: for each column of tensors, its key in the batch, its name in the lake, and whether it is padded.
    """

    def __init__(self, selection: Selection, options: Options, columns: Sequence[tuple[str, str, bool]]) -> None:
        self.tensor_columns = list(columns)
        self._repairs = 0
        while True:  # a list that lacks damaged rows is used only while they are still damaged
            self._numbers: dict[TensorBucket, int] = {}
            self._unreadable: list[Sequence[Locator | None]] = []
            super().__init__(selection, options)
            if all(bucket is None for bucket, _ in self._buckets_of(self._facts["unreadable"])):
                break
            self._repairs += 1
        self.largest_bytes = self._facts["largest"]

    @property
    def columns(self) -> list[str | pa.Field]:
        """The columns that `find` needs."""
        return ["id", *self.repeat_columns, *(name for _, name, _ in self.tensor_columns)]

    def find(self, batch: pa.RecordBatch) -> Candidates:
        """Return the candidates of some rows. In place of frames each has its bucket's number, by first sight."""
        column = self.selection._repeat_column
        repeats, labels = repeats_of(batch, column), np.full(len(batch), -1)
        for place, (bucket, size) in enumerate(self._buckets(batch)):
            if repeats[place] and bucket is not None:
                labels[place] = self._numbers.setdefault(bucket, len(self._numbers))
                self.largest_bytes = max(self.largest_bytes, size)
        reasons = {f'"{column}" is 0': repeats == 0, "a tensor that cannot be read": (labels < 0) & (repeats > 0)}
        left_out = {reason: np.flatnonzero(rows) for reason, rows in reasons.items() if rows.any()}
        row = np.flatnonzero(labels >= 0)
        none = np.zeros_like(row)
        shape = np.column_stack([none, none, labels[row]])
        return Candidates(row, none, shape, repeats[row], np.zeros(len(row)), 0, left_out)

    def _bucket(self, key: list[int]) -> Bucket:
        return TensorBucket(*self._facts["buckets"][key[2]])

    def _result_key(self) -> tuple[object, ...]:
        selection = self.selection
        settings = self.tensor_columns, selection._repeat_column, selection._balance, self._repairs
        return selection._result_path.name, ORDER_VERSION, *settings

    def _compute(self) -> tuple[NDArray[Any], cache_folder.Facts]:
        candidates, facts = super()._compute()
        buckets = [list(vars(bucket).values()) for bucket in self._numbers]
        return candidates, facts | {"largest": self.largest_bytes, "buckets": buckets, "unreadable": self._unreadable}

    def _buckets(self, batch: pa.RecordBatch) -> Iterator[tuple[TensorBucket | None, int]]:
        """Yield what `_bucket_of` says of each row, and note the rows that cannot be read."""
        for first in range(0, len(batch), _AT_ONCE):
            some = batch.slice(first, _AT_ONCE)
            columns = [some[name].to_pylist() for _, name, _ in self.tensor_columns]
            rows = list(zip(*columns, strict=True)) if columns else [()] * len(some)
            buckets = self._buckets_of(rows)
            self._unreadable += [row for row, (bucket, _) in zip(rows, buckets, strict=True) if bucket is None]
            yield from buckets

    def _buckets_of(self, rows: Sequence[Sequence[Locator | None]]) -> list[tuple[TensorBucket | None, int]]:
        with RequestThreads(CONNECTIONS, "packlake-fetch") as pool:
            return list((pool.map if self.selection._snapshot.storage.is_remote else map)(self._bucket_of, rows))

    def _bucket_of(self, locators: Sequence[Locator | None]) -> tuple[TensorBucket | None, int]:
        """Return the bucket of a row with these blobs, or None if one is unreadable; and the bytes of its tensors."""
        storage, words, shapes, size = self.selection._snapshot.storage, [], [], 0
        unpadded: list[tuple[int, ...]] = [()]
        for (key, _, padded), locator in zip(self.tensor_columns, locators, strict=True):
            if locator is None or locator["kind"] != "tensor":
                continue
            try:
                fields = read_tensor_header(partial(read_byte_range, storage, locator), locator["size"]).fields
            except BadSample:
                return None, 0
            size += locator["size"]
            for name, tensor in fields.items():
                shapes.append(tensor.shape[padded:])
                unpadded += [tensor.shape] * (not padded)
                spelled = "x".join(["N"] * padded + list(map(str, shapes[-1]))) or "1"
                words.append(f"{key}{f'.{name}' if len(fields) > 1 else ''} {spelled} {tensor.dtype}")
        first = shapes[0] if shapes else ()
        frames, height, width = (1, 1, 1, *first)[-3:]
        largest = max(unpadded, key=lambda shape: (len(shape), math.prod(shape[1:])))
        return TensorBucket(width, height, frames if len(first) > 3 else 1, ", ".join(words), largest), size
