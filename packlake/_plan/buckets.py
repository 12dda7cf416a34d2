"""Buckets: the output sizes that a dataset offers, and which of them each picture gets."""

from __future__ import annotations

import math
import numbers
import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from packlake._errors import PacklakeError, check_choice, check_flag, check_number, check_whole
from packlake._plan.arrays import Ints

Size = int | str
"""A size as users give it: the side of a square, or "WIDTHxHEIGHT"."""

MAX_SIDE = 16384
_RULES = ("nearest", "musubi", "hunyuan")


@dataclass(frozen=True, order=True)
class Bucket:
    """The shape that all samples of one batch share. A `batch_size` that is a function is given one.

    Args:
        width: in pixels.
        height: in pixels.
        frames: 1 for images.
    """

    width: int
    height: int
    frames: int = 1

    def __str__(self) -> str:
        return f"{self.width}x{self.height}" + (f"x{self.frames}" if self.frames > 1 else "")

    @property
    def grid(self) -> tuple[int, int, int]:
        """The width, height and frames of what is cut into patches."""
        return self.width, self.height, self.frames


def parse_size(size: object) -> tuple[int, int]:
    """Return the (width, height) of an int or a "WIDTHxHEIGHT" string, and refuse anything else."""
    if isinstance(size, tuple | list) and len(size) == 2 and all(isinstance(n, numbers.Integral) for n in size):
        raise PacklakeError(
            f"The size {size!r} could mean width first or height first. "
            f'Write it as "WIDTHxHEIGHT": "{size[0]}x{size[1]}" or "{size[1]}x{size[0]}".'
        )
    sides = None
    if isinstance(size, numbers.Integral | str):
        sides = re.fullmatch(r"\s*(\d{1,9})\s*(?:[xX×]\s*(\d{1,9})\s*)?", str(size))
    if not sides:
        raise PacklakeError(f'{size!r} is not a size. Give a number such as 512, or "WIDTHxHEIGHT" such as "832x480".')
    width, height = int(sides[1]), int(sides[2] or sides[1])
    if not (0 < width <= MAX_SIDE and 0 < height <= MAX_SIDE):
        raise PacklakeError(f"Each side of a size must be from 1 to {MAX_SIDE}, not {size!r}.")
    return width, height


@dataclass(frozen=True, init=False)
class Buckets:
    """Aspect buckets of about the area of `size`, or an explicit list of sizes.

    Args:
        size: an int (the side of a square), "WIDTHxHEIGHT", or a list of such sizes to use as they are.
        step: sides are multiples of this. By default 64 from size 1024, 32 from 512, 16 from 256, else 8, halved
            until it divides `size`; with "musubi" and "hunyuan", what those trainers use.
        max_aspect: the longest side is at most this many times the shortest (default 4).
        upscale: if False, a picture smaller than its bucket keeps its own size, rounded down to the step. With a
            list of sizes it takes the nearest size that it fills, and is left out if there is none.
        rule: "nearest" takes the nearest ratio in log space; "musubi" and "hunyuan" give those trainers' buckets.
        min_rows: a bucket with fewer selected rows is folded into the most similar one, so that batches are full.
    """

    size: str | tuple[str, ...]
    step: int | None
    max_aspect: float | None
    upscale: bool
    rule: str
    min_rows: int | None

    def __init__(
        self,
        size: Size | Sequence[Size],
        *,
        step: int | None = None,
        max_aspect: float | None = None,
        upscale: bool = True,
        rule: str = "nearest",
        min_rows: int | None = None,
    ) -> None:
        check_choice("rule", rule, _RULES)
        spelled: str | tuple[str, ...]
        if isinstance(size, list) or (isinstance(size, tuple) and all(isinstance(listed, str) for listed in size)):
            if not size or step is not None or max_aspect is not None or rule != "nearest":
                raise PacklakeError("Buckets with a list needs at least one size, and no step, max_aspect or rule.")
            spelled = tuple(dict.fromkeys(_spell(listed) for listed in size))
        else:
            spelled = _spell(size)
            step = _default_step(*parse_size(size), rule) if step is None else check_whole("step", step)
        vars(self).update(
            size=spelled,
            step=step,
            max_aspect=None if max_aspect is None else check_number("max_aspect", max_aspect, least=1),
            upscale=check_flag("upscale", upscale),
            rule=rule,
            min_rows=None if min_rows is None else check_whole("min_rows", min_rows),
        )
        if not len(bucket_sizes(self)):
            raise PacklakeError(f"No bucket of size {size!r} fits step={step} and this max_aspect. Use a smaller step.")


def refuse_min_rows(size: object, where: str) -> None:
    """Refuse `Buckets(min_rows=)` where pictures get their sizes one by one."""
    if isinstance(size, Buckets) and size.min_rows:
        raise PacklakeError(
            f"min_rows counts the rows of a Dataset, so it cannot apply to {where}. Leave it out there."
        )


def _spell(size: object) -> str:
    return "{}x{}".format(*parse_size(size))


def _default_step(width: int, height: int, rule: str) -> int:
    side = math.isqrt(width * height)
    if rule != "nearest":
        return 32 if rule == "hunyuan" and side >= 540 else 16
    steps = [step for step in (64, 32, 16, 8) if step <= max(8, side // 16)]
    return next((step for step in steps if width % step == height % step == 0), steps[0])


@lru_cache(maxsize=64)
def bucket_sizes(buckets: Buckets) -> Ints:
    """Return the (K, 2) widths and heights of all buckets, in the order in which their rule breaks ties."""
    if isinstance(buckets.size, tuple):
        return np.array(sorted(map(parse_size, buckets.size), key=lambda size: (-size[0] * size[1], size)))
    width, height = parse_size(buckets.size)
    step = buckets.step or 1
    limit = buckets.max_aspect or (math.inf if buckets.rule == "musubi" else 4)
    sizes = {"nearest": _default_sizes, "musubi": _musubi_sizes, "hunyuan": _hunyuan_sizes}[buckets.rule](
        width * height, step
    )
    kept = [size for size in sizes if 0 < max(size) <= min(limit * min(size), MAX_SIDE) and min(size) > 0]
    return np.array(kept, dtype=np.int64).reshape(-1, 2)


def _default_sizes(area: int, step: int) -> list[tuple[int, int]]:
    """Return, for each long side, the largest short side that stays within the area; both ways round."""
    sizes = set()
    for long in range(math.isqrt(area) // step * step or step, min(area // step, MAX_SIDE) + 1, step):
        short = min(long, area // long // step * step)
        sizes |= {(long, short), (short, long)}
    return sorted(sizes)


def _musubi_sizes(area: int, step: int) -> list[tuple[int, int]]:
    """Return musubi-tuner's sizes, whose short sides run from half the square's side to all of it."""
    side = math.isqrt(area)
    sizes = set()
    for width in range(max(step, side // 2 // step * step), side + step, step):
        height = area // width // step * step
        sizes |= {(width, height), (height, width)}
    return sorted(sizes)


def _hunyuan_sizes(area: int, step: int) -> list[tuple[int, int]]:
    """Return HunyuanVideo's sizes, which go from the widest to the tallest by one step at a time."""
    patches = round(area / step**2)
    sizes = []
    across, down = min(patches, MAX_SIDE // step), 1
    while across > 0:
        sizes.append((across * step, down * step))
        if (down + 1) * across <= patches and down * step <= MAX_SIDE:
            down += 1
        else:
            across -= 1
    return sizes


def assign_buckets(size: Buckets | tuple[int, int], widths: Ints, heights: Ints) -> tuple[Ints, Ints]:
    """Return each picture's output width and height, which are 0 where it fits no bucket."""
    if isinstance(size, tuple):
        return np.full(len(widths), size[0]), np.full(len(widths), size[1])
    if isinstance(size.size, tuple):
        return _assign_listed(size, widths, heights)
    chosen = bucket_sizes(size)[_nearest(size, widths, heights)]
    out_widths, out_heights = chosen[:, 0], chosen[:, 1]
    if size.upscale:
        return out_widths, out_heights
    step = size.step or 1
    rounded_widths, rounded_heights = (np.maximum(side // step * step, step) for side in (widths, heights))
    if size.rule != "musubi":
        out_widths, out_heights = np.minimum(out_widths, rounded_widths), np.minimum(out_heights, rounded_heights)
    small = widths * heights <= math.prod(parse_size(size.size))
    return np.where(small, rounded_widths, out_widths), np.where(small, rounded_heights, out_heights)


def _nearest(buckets: Buckets, widths: Ints, heights: Ints) -> Ints:
    """Return, for each picture, the place in `bucket_sizes` of the bucket with the nearest aspect."""
    ratios, first = np.unique(np.divide(*bucket_sizes(buckets).T), return_index=True)
    aspects = widths / heights
    above = np.searchsorted(ratios, aspects).clip(max=len(ratios) - 1)
    below = (above - 1).clip(min=0)
    if buckets.rule == "nearest":
        # Quotients order as differences of logarithms do, and unlike log() they round alike on every machine.
        to_below, to_above = aspects / ratios[below], ratios[above] / aspects
    else:
        to_below, to_above = np.abs(aspects - ratios[below]), np.abs(ratios[above] - aspects)
    take_below = (to_below < to_above) | ((to_below == to_above) & (first[below] < first[above]))
    return np.where(take_below, first[below], first[above])


def _assign_listed(buckets: Buckets, widths: Ints, heights: Ints) -> tuple[Ints, Ints]:
    """Give each picture the nearest aspect; among its sizes the largest that it fills, else the smallest."""
    aspects = widths / heights
    best = np.full(len(widths), np.inf)
    filled = np.zeros(len(widths), dtype=bool)
    out_widths, out_heights = np.zeros_like(widths), np.zeros_like(heights)
    for width, height in bucket_sizes(buckets).tolist():  # largest first
        distance = np.maximum(aspects / (width / height), (width / height) / aspects)
        fills = (widths >= width) & (heights >= height)
        better = (distance < best) | ((distance == best) & ~filled)
        if not buckets.upscale:
            better &= fills
        best[better], filled[better] = distance[better], fills[better]
        out_widths[better], out_heights[better] = width, height
    return out_widths, out_heights
