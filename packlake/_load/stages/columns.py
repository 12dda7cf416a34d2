"""Reading the further columns of some samples: plain values as they are, and blobs through read and decode."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from packlake._errors import BadSample
from packlake._lake.store.blobs import read_blob
from packlake._lake.store.locators import Locators, locator_at
from packlake._load.decoders.attached import decode_attached
from packlake._load.plan.batch_plan import BatchPlan
from packlake._load.plan.blobs import blobs_of
from packlake._load.plan.columns import BoundColumn
from packlake._load.run.stats import WorkTally
from packlake._load.stages.bars import with_bars
from packlake._load.stages.collate import as_tensor
from packlake._load.stages.decode import PictureField
from packlake._load.stages.read import STILL, BlobBuffer, PrefetchedBytes, VideoWindow, read
from packlake._media.colour import Colour
from packlake._media.image import inherited_orientation
from packlake._media.resample import Pixels
from packlake._media.revisions import may_be_turned
from packlake._media.tensors import decode_tensors
from packlake._plan.arrays import Ints
from packlake._plan.buckets import assign_buckets
from packlake._plan.clips import Times, follow_frames
from packlake._plan.crop import Crops, covering_crops, each_crop

_NUMBER_TYPES = {"P": np.int64, "F": np.float32}
"""The modes that give a picture's own numbers, and not levels."""


class ColumnReader:
    """A reader of the further columns of some samples. `windows` are those of the samples' own videos, by row."""

    def __init__(
        self,
        samples: BatchPlan,
        windows: dict[int, VideoWindow],
        background: Colour,
        dtype: torch.dtype,
        has_clips: bool,
        work: WorkTally,
        fetched: PrefetchedBytes,
    ) -> None:
        self._samples, self._windows, self._work, self._fetched = samples, windows, work, fetched
        self._background, self._dtype, self._has_clips = background, dtype, has_clips
        self.faults: dict[int, BadSample] = {}
        """The rows that cannot be used, and why."""
        self._has_bars = samples.bars.sum(axis=1) > 0

    def values(self, bound: BoundColumn) -> Sequence[Any]:
        """Return one value for each row. Pictures of 8-bit levels come as uint8 tensors, and others finished."""
        samples, default = self._samples, bound.column.default
        if not bound.holds_blobs:
            stored = samples.values[bound.name].tolist() if bound.name else [None] * len(samples)
            default = default if bound.default_length is None else [default] * bound.default_length
            values = [default if value is None else value for value in stored]
            is_numeric = bound.holds in ("real", "whole") and bound.collate != "list"
            return self._numbers(values, bound) if is_numeric else list(map(_plain, values))
        rows, locators = blobs_of(samples, bound)
        blobs = read(
            locators,
            samples.frame_indexes[rows],
            lambda n, times: self._follow(bound, rows[n], times),
            self._work,
            self._fetched,
        )
        decoded = self._pictures(bound, rows, locators, blobs) if bound.is_picture else _tensors(blobs)
        self.faults = {rows[number]: error for number, error in blobs.faults.items()} | self.faults
        lists: list[list[Any]] = [[] for _ in range(len(samples))]
        for row, value in zip(rows, decoded, strict=True):
            lists[row].append(value)
        return [
            self._missing(bound, row) if not of_row else of_row if bound.is_list else of_row[0]
            for row, of_row in enumerate(lists)
        ]

    def _numbers(self, values: list[Any], bound: BoundColumn) -> Sequence[torch.Tensor]:
        """Return a tensor for each row of a numeric column, with NaN for NULL."""
        default = bound.column.default
        is_real = bound.holds == "real" or np.asarray(0 if default is None else default).dtype.kind == "f"
        values = [math.nan if value is None else value for value in values]

        def tensor(value: Any) -> torch.Tensor:
            if is_real:
                return torch.from_numpy(np.array(value, np.float32))
            return torch.empty(0, dtype=torch.int64) if isinstance(value, list) and not value else as_tensor(value)

        if all(isinstance(value, int | float) for value in values):
            return tensor(values).unbind()
        for row, value in enumerate(values):
            if not is_real and isinstance(value, list) and None in value:
                self.faults.setdefault(row, BadSample("one of its lists of whole numbers holds a NULL"))
                values[row] = []
        return list(map(tensor, values))

    def _follow(self, bound: BoundColumn, row: int, seconds: Times) -> Ints:
        """Return the frames of an attached video, with these times, that go with a row's window."""
        window = self._windows.get(row)
        followed, times = (window.numbers, window.frame_index.times) if window else STILL
        numbers = follow_frames(followed, times, seconds)
        if numbers is None:
            raise BadSample(f'its "{bound.name}" video ends before the window does')
        return numbers

    def _pictures(
        self, bound: BoundColumn, rows: list[int], locators: Locators, blobs: BlobBuffer
    ) -> list[torch.Tensor]:
        """Decode a column's blobs, which belong to these rows. One that fails gives a black picture."""
        sizes = np.stack([locators["width"], locators["height"]], axis=1).clip(min=1)
        planned_for = self._samples.originals[rows] if bound.column.align else None
        crops = each_crop(self._crops(bound, rows, sizes), planned_for)
        shapes = [(self._frames(bound, row), crop.height, crop.width) for row, crop in zip(rows, crops, strict=True)]

        def canvas(number: int) -> Pixels:
            return np.empty((3, *shapes[number]), np.uint8)

        mode, orientations = bound.column.mode, self._orientations(rows, locators, blobs) if bound.column.align else {}
        pictures = PictureField(locators, blobs, crops, self._background, canvas)
        decoded = decode_attached(pictures, mode, orientations, as_levels=self._dtype == torch.uint8)
        tensors = [
            self._tensor(bound, rows[number], decoded[number] if number in decoded else _filled(mode, 0), shape)
            for number, shape in enumerate(shapes)
        ]
        return [tensor.to(self._dtype) if mode == "L" and tensor.is_floating_point() else tensor for tensor in tensors]

    def _orientations(self, rows: list[int], locators: Locators, blobs: BlobBuffer) -> dict[int, int]:
        """Return the turn that each picture takes from its photo, if it was drawn on that photo's stored pixels."""
        photos, orientations = self._samples.originals[rows], {}
        for number in set(np.flatnonzero(may_be_turned(locators, photos)).tolist()) - blobs.faults.keys():
            try:
                with self._work.timing("read"):
                    photo = read_blob(*locator_at(photos, number))
                self._work["bytes_read"] += len(photo)
                orientations[number] = inherited_orientation(blobs.bytes_of(number), photo)
            except BadSample as error:
                blobs.faults[number] = error
        return orientations

    def _missing(self, bound: BoundColumn, row: int) -> Any:
        """Return the value of a row that has no blob in this column."""
        default = bound.column.default
        if not bound.is_picture or (default is None and bound.collate != "pad"):
            return [] if default is None and bound.is_list else _plain(default)
        (crop,) = each_crop(self._crops(bound, [row], self._samples.crops[[row], 4:6] + self._samples.bars[[row]]))
        shape = self._frames(bound, row), crop.height, crop.width
        picture = self._tensor(bound, row, _filled(bound.column.mode, default or 0), shape)
        if default is None:
            return picture[None][:0]  # no pictures, of the right shape
        return [picture] if bound.is_list else picture

    def _crops(self, bound: BoundColumn, rows: list[int], sizes: Ints) -> Crops:
        """Return the crops of a column's pictures, which belong to these rows and have these (N, 2) sizes."""
        if bound.column.align:
            return self._samples.crops[rows]
        outputs = sizes if bound.column.size is None else np.stack(assign_buckets(bound.column.size, *sizes.T), axis=1)
        return covering_crops(sizes, np.where(outputs > 0, outputs, sizes))

    def _frames(self, bound: BoundColumn, row: int) -> int:
        return len(self._windows[row].numbers) if bound.holds == "video" and row in self._windows else 1

    def _tensor(self, bound: BoundColumn, row: int, values: NDArray[Any], shape: tuple[int, int, int]) -> torch.Tensor:
        """Spread (C, T, H, W) values over the frames, height and width of `shape`. Beside a clip, a still fills it.

        A picture that shares its sample's crop gets its bars too: of the background if it has colours, and else of 0.
        """
        if bound.column.align and self._has_bars[row]:
            fill = self._background if bound.column.mode == "RGB" else [0]
            inside = np.broadcast_to(values, (len(values), *shape))
            values = with_bars(inside, self._samples.crops[[row]], self._samples.bars[[row]], fill)
        elif values.shape[1:] != shape or not (values.flags.owndata and values.flags.c_contiguous):
            values = np.broadcast_to(values, (len(values), *shape)).copy()
        return torch.from_numpy(values if self._has_clips else values[:, 0])


def _filled(mode: str, value: float) -> NDArray[Any]:
    """Return a picture of one pixel with a column's default."""
    if mode in _NUMBER_TYPES:
        return np.full((1, 1, 1, 1), value, _NUMBER_TYPES[mode])
    return np.full((3 if mode == "RGB" else 1, 1, 1, 1), round(255 * value), np.uint8)


def _tensors(blobs: BlobBuffer) -> list[Any]:
    """Decode blobs that are safetensors files. One that fails gives None, and joins `blobs.faults`."""
    decoded: list[Any] = [None] * (len(blobs.offsets) - 1)
    for number in set(range(len(decoded))) - blobs.faults.keys():
        try:
            decoded[number] = decode_tensors(blobs.bytes_of(number))
        except BadSample as error:
            blobs.faults[number] = error
    return decoded


def _plain(value: Any) -> Any:
    return as_tensor(value) if isinstance(value, np.ndarray | torch.Tensor) else value
