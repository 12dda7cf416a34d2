"""The buckets that sd-scripts gives, and the `Buckets` that comes nearest to them."""

from __future__ import annotations

import math
from collections.abc import Collection
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from packlake._convert.recipe_part import size_text
from packlake._plan.buckets import Buckets, assign_buckets

_Size = tuple[int, int]


@dataclass(frozen=True)
class SdBucketing:
    """sd-scripts' rule for buckets. `least` and `most` limit a side, and every side is a multiple of `step`."""

    resolution: _Size
    step: int
    least: int
    most: int
    upscale: bool

    @cached_property
    def shapes(self) -> list[_Size]:
        """The buckets: each width with the greatest height within the area, both ways round, and the square."""
        area = math.prod(self.resolution)
        upright = [
            (side, min(self.most, self._down(area // side))) for side in range(self.least, self.most + 1, self.step)
        ]
        kept = [size for size in upright if size[1] >= self.least] + [(self._down(math.isqrt(area)),) * 2]
        return sorted({*kept, *((height, width) for width, height in kept)})

    def bucket(self, width: int, height: int) -> _Size:
        """Return the size that sd-scripts gives a picture."""
        ratio, area = width / height, math.prod(self.resolution)
        if self.upscale:
            return min(self.shapes, key=lambda size: (size != (width, height), abs(size[0] / size[1] - ratio)))
        if width * height <= area:
            return self._down(width), self._down(height)
        # Scaled to the area, either side may be the one that is rounded first; the truer ratio wins.
        scaled = math.sqrt(area * ratio)
        wide, high = self._down(scaled + 0.5), self._down(area / scaled + 0.5)
        by_height, by_width = (self._down(high * ratio + 0.5), high), (wide, self._down(wide / ratio + 0.5))
        return min(by_height, by_width, key=lambda size: abs(size[0] / size[1] - ratio))

    def _down(self, side: float) -> int:
        return max(self.step, int(side) // self.step * self.step)


def fit_buckets(bucketing: SdBucketing, sizes: Collection[_Size]) -> tuple[dict[str, Any], dict[_Size, _Size]]:
    """Return the arguments of the nearest `Buckets`, and each size that it puts elsewhere, with the right bucket."""
    wanted = {size: bucketing.bucket(*size) for size in sizes}
    choices: list[dict[str, Any]] = [{"size": list(map(size_text, bucketing.shapes))}]
    if not bucketing.upscale:
        by_area = {"size": size_text(bucketing.resolution), "step": bucketing.step, "upscale": False}
        choices = [by_area | {"rule": "musubi"}, by_area]
        if all(math.prod(size) > math.prod(bucketing.resolution) for size in sizes):
            choices.append({"size": list(map(size_text, sorted(set(wanted.values()))))})

    def misses(choice: dict[str, Any]) -> dict[_Size, _Size]:
        given = np.column_stack(assign_buckets(Buckets(**choice), *np.array(list(wanted)).T)).tolist()
        return {
            size: bucket for (size, bucket), ours in zip(wanted.items(), given, strict=True) if list(bucket) != ours
        }

    return min(((choice, misses(choice)) for choice in choices), key=lambda pair: len(pair[1]))
