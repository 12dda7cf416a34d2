"""What the copies of images and of videos have in common: their settings, and what a task and a run report."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from packlake._derive.row_threads import Row
from packlake._lake.store.packs import SealedPack
from packlake._plan.borders import in_whole_pictures, inner_sizes
from packlake._plan.crop import Crop, covering_crops


@dataclass
class ShrinkReport:
    """What `Lake.shrink` did, in samples. The bytes count a file that several ranges share once."""

    made: int = 0
    """Samples that got a copy."""
    done_before: int = 0
    """Samples that an earlier run had dealt with."""
    not_smaller: int = 0
    """Samples that were left alone, since a copy would not be smaller."""
    transparent: int = 0
    """Samples that were left alone, since their background is chosen when they are loaded."""
    tensors: int = 0
    """Samples that were left alone, since they are tensors."""
    failed: dict[str, str] = field(default_factory=dict)
    """The id of each sample that could not be read, and why."""
    original_bytes: int = 0
    """The size of the originals that were copied."""
    copy_bytes: int = 0
    """The size of their copies."""


class CopyResult(NamedTuple):
    """The copies that one task of `shrink` has made, for the caller to commit."""

    rows: list[Row]
    """The rows that got a `copy`, or lose the one that they had. A video also has the `indexes` of its copy."""
    pack: SealedPack | None
    counts: Counter[str]
    """What to add to the report's fields of these names."""
    failed: dict[str, str]


class CopySettings(NamedTuple):
    """The settings of one `shrink`: which samples get a copy, in which column, and how large and good it is."""

    column: str
    size: tuple[int, int]
    quality: int
    borders: list[str]
    """The columns of the borders inside which a copy must cover `size`, or none."""
    ids: pa.ChunkedArray | None
    """The samples to copy, or None for all."""

    def copy_crop(self, row: Row) -> Crop:
        """Return the crop that is all of a sample's picture, at the size that a dataset would scale it to."""
        sizes = np.array([[row["media"]["width"], row["media"]["height"]]])
        borders = np.array([[max(0, int(row[name] or 0)) for name in self.borders] or [0] * 4])
        if (inner := inner_sizes(sizes, borders)).min() < 1 or not borders.any():
            width, height = covering_crops(sizes, self.size)[0, :2].tolist()
        else:
            width, height = in_whole_pictures(covering_crops(inner, self.size), sizes, borders)[0, :2].tolist()
        return Crop(width, height, 0, 0, width, height)

    def has_copy(self, row: Row, crop: Crop) -> bool:
        """Say whether a row's `copy` is of this size and quality."""
        copy = row["copy"]
        return bool(copy) and (copy["width"], copy["height"]) == crop[:2] and row["quality"] == bytes([self.quality])
