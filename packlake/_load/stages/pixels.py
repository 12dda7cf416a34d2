"""Where the pixels of each sample lie in a batch's memory, on the CPU and on a device alike."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray

from packlake._plan.arrays import Ints
from packlake._plan.buckets import Bucket

Flat = TypeVar("Flat", NDArray[Any], torch.Tensor)


class ShapeRun(NamedTuple):
    """Neighbouring rows of a batch that have one shape."""

    rows: range
    shape: tuple[int, int, int, int]
    """The shape of each row: (3, T, H, W)."""
    start: int
    """The place of its first value in the batch's memory."""


class PixelLayout:
    """The layout of a batch's memory: one flat array, in which its samples follow one another.

    Args:
        counts: the buckets of the rows in order, each with the number of rows that follow one another in it.
        has_clips: whether the batch's pictures keep their axis of frames.
        is_list: whether the batch has a tensor for each sample, and not one for all.
    """

    def __init__(self, counts: Iterable[tuple[Bucket, int]], *, has_clips: bool, is_list: bool = False) -> None:
        self.runs: list[ShapeRun] = []
        self._has_clips, self._is_list, self.size, first = has_clips, is_list, 0, 0
        for bucket, count in counts:
            shape = 3, bucket.frames, bucket.height, bucket.width
            self.runs.append(ShapeRun(range(first, first + count), shape, self.size))
            first, self.size = first + count, self.size + count * math.prod(shape)

    def block(self, flat: Flat, first: int, count: int) -> Flat:
        """Return a (count, 3, T, H, W) view of some rows of one run."""
        rows, shape, start = next(run for run in self.runs if first in run.rows)
        each = math.prod(shape)
        start += (first - rows.start) * each
        return flat[start : start + count * each].reshape(count, *shape)

    def places(self) -> Ints:
        """Return (rows, 4): the place of each row's first value, and its frames, height and width."""
        return np.array(
            [
                (start + number * math.prod(shape), *shape[1:])
                for rows, shape, start in self.runs
                for number in range(len(rows))
            ]
        )

    def pixels(self, flat: torch.Tensor) -> torch.Tensor | list[torch.Tensor]:
        """Return the batch's `pixels`, as views."""
        pieces = flat.tensor_split([run.start for run in self.runs[1:]]) if self._is_list else [flat]
        blocks = [
            piece.view(len(rows), *(shape if self._has_clips else (3, *shape[2:])))
            for piece, (rows, shape, _) in zip(pieces, self.runs, strict=True)
        ]
        return [sample for block in blocks for sample in block] if self._is_list else blocks[0]
