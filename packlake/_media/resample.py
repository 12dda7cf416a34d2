"""Antialiased bicubic resizing of just the part of a picture that a crop keeps."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Pixels = NDArray[np.uint8]

# How far, in output pixels, the result may sit from where a resize of the whole picture would put it.
_MAX_SHIFT = 1 / 50


class Span(NamedTuple):
    """One axis: the source is scaled by `scale`, and `length` pixels from `start` are kept."""

    scale: float
    start: int
    length: int


def resample(pixels: Pixels, across: Span, down: Span) -> Pixels:
    """(H, W, C) → (down.length, across.length, C); the result may be a view."""
    (columns, width, left), (rows, height, top) = _window(across, pixels.shape[1]), _window(down, pixels.shape[0])
    pixels = pixels[rows, columns]
    if across.scale != 1 or down.scale != 1:
        import torch  # here, so that probing works without it

        source = torch.from_numpy(np.require(pixels, requirements=["C", "W"]))[None].permute(0, 3, 1, 2)
        # This is interpolate(mode="bicubic", antialias=True), which takes an output size or scales but not both.
        resized = torch.ops.aten._upsample_bicubic2d_aa.default(
            source, [height, width], False, down.scale, across.scale
        )
        pixels = resized.numpy()[0].transpose(1, 2, 0)
    return pixels[top : top + down.length, left : left + across.length]


def _window(span: Span, source_length: int) -> tuple[slice, int, int]:
    """The source pixels to resize, the length to resize them to, and where the wanted pixels start in that.

    The kernel takes no offset. So the cut starts at a source pixel whose edge falls on the edge of an output pixel,
    where the output grid continues that of the whole picture.
    """
    scale, start, length = span
    if scale == 1:
        return slice(start, start + length), length, 0
    reach = 2 * max(1, 1 / scale)
    first = max(0, math.floor(start / scale - reach))
    while abs(math.remainder(first * scale, 1)) > _MAX_SHIFT:
        first -= 1
    stop = min(source_length, math.ceil((start + length) / scale + reach))
    skip = start - round(first * scale)
    # The kernel leaves an axis alone when its two lengths are equal, whatever the scale.
    spare = int(skip + length == stop - first)
    return slice(first, stop), skip + length + spare, skip
