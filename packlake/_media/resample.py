"""Antialiased bicubic resizing of just the part of a picture that a crop keeps."""

from __future__ import annotations

import math
from functools import cache
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from numpy.typing import NDArray

if TYPE_CHECKING:
    import torch

Pixels = NDArray[np.uint8]

# How far, in output pixels, the result may sit from where a resize of the whole picture would put it.
_MAX_SHIFT = 1 / 50


class Span(NamedTuple):
    """One axis: the source is scaled by `scale`, and `length` pixels from `start` are kept."""

    scale: float
    start: int
    length: int


class Cut(NamedTuple):
    """One axis: take `source`, resize it by `scale` to `length`, and take `kept` of that."""

    source: slice
    scale: float
    length: int
    kept: slice


def resample(pixels: Pixels, across: Span, down: Span) -> Pixels:
    """(H, W, C) → (down.length, across.length, C); the result may be a view."""
    columns, rows = cut(across, pixels.shape[1]), cut(down, pixels.shape[0])
    pixels = pixels[rows.source]
    if _rows_first_pays(pixels, columns, rows):
        # In this direction any four bytes of a row can pass for a pixel.
        quads = pixels.reshape(len(pixels), -1, 4)
        pixels = _resize(quads, _unchanged(quads.shape[1]), rows).reshape(-1, *pixels.shape[1:])[rows.kept]
        rows = _unchanged(down.length)
    pixels = pixels[:, columns.source]
    if columns.scale != 1 or rows.scale != 1:
        pixels = _resize(pixels, columns, rows)
    return pixels[rows.kept, columns.kept]


def _rows_first_pays(pixels: Pixels, across: Cut, down: Cut) -> bool:
    """The x86 kernel widens each pixel to four bytes and works across first, which is the dearer direction.

    Going down first, over whole rows as they lie, needs no copy and leaves it fewer rows to widen.
    """
    _, width, channels = pixels.shape
    return (
        down.scale < 0.8
        and across.source.stop - across.source.start > 0.6 * width
        and width * channels % 4 == 0
        and pixels.flags.c_contiguous
        and _has_four_channel_kernel()
    )


def _resize(pixels: Pixels, across: Cut, down: Cut) -> Pixels:
    import torch  # here, so that probing works without it

    # The batch axis is added in torch: numpy's has a stride of 0, which hides that the channels come last.
    source = torch.from_numpy(np.require(pixels, requirements=["C", "W"]))[None].permute(0, 3, 1, 2)
    return resize_tensor(source, across, down).numpy()[0].transpose(1, 2, 0)


@cache
def _has_four_channel_kernel() -> bool:
    import torch

    return torch.backends.cpu.get_cpu_capability().startswith("AVX")


def _unchanged(length: int, start: int = 0) -> Cut:
    return Cut(slice(start, start + length), 1.0, length, slice(0, length))


def resize_tensor(source: torch.Tensor, across: Cut, down: Cut) -> torch.Tensor:
    """This is interpolate(mode="bicubic", antialias=True), which takes an output size or scales but not both."""
    import torch

    return torch.ops.aten._upsample_bicubic2d_aa.default(
        source, [down.length, across.length], False, down.scale, across.scale
    )


def cut(span: Span, source_length: int) -> Cut:
    """The kernel takes no offset. So the cut starts at a source pixel whose edge falls on the edge of an output pixel,
    where the output grid continues that of the whole picture.
    """
    scale, start, length = span
    if scale == 1:
        return _unchanged(length, start)
    reach = 2 * max(1, 1 / scale)
    first = max(0, math.floor(start / scale - reach))
    while abs(math.remainder(first * scale, 1)) > _MAX_SHIFT:
        first -= 1
    stop = min(source_length, math.ceil((start + length) / scale + reach))
    skip = start - round(first * scale)
    # The kernel leaves an axis alone when its two lengths are equal, whatever the scale.
    spare = int(skip + length == stop - first)
    return Cut(slice(first, stop), scale, skip + length + spare, slice(skip, skip + length))
