"""Carry a crop of the displayed picture back to the frame as it is stored."""

from __future__ import annotations

import math
from typing import NamedTuple

import av
import numpy as np

from packlake._plan.crop import Crop

# How far a part of a frame, scaled alone, may lie from where it would in the whole frame; in output pixels.
_MAX_SHIFT = 1 / 64


class Orientation(NamedTuple):
    """Swap the axes of the stored frame, then mirror it left to right, then top to bottom."""

    transposed: bool = False
    mirror_x: bool = False
    mirror_y: bool = False


class Span(NamedTuple):
    """Along one axis: scale the `source` pixels to `scaled` pixels, and `keep` some of those."""

    source: slice
    scaled: int
    keep: slice


def orientation_of(frame: av.VideoFrame) -> Orientation:
    """Return the quarter turn and mirroring nearest to a frame's display matrix."""
    matrix = frame.side_data.get("DISPLAYMATRIX")
    if matrix is None:
        return Orientation()
    a, b, _, c, d = np.frombuffer(bytes(matrix), np.int32)[:5].tolist()  # x' = a·x + c·y, y' = b·x + d·y
    return Orientation(True, c < 0, b < 0) if abs(b) > abs(a) else Orientation(False, a < 0, d < 0)


def stored_crop(crop: Crop, orientation: Orientation) -> Crop:
    """Return the crop's box in the stored frame. Its pixels still have to be turned, and flipped if `crop` says so."""
    left = crop.resized_width - crop.left - crop.width if orientation.mirror_x else crop.left
    top = crop.resized_height - crop.top - crop.height if orientation.mirror_y else crop.top
    if orientation.transposed:
        return Crop(crop.resized_height, crop.resized_width, top, left, crop.height, crop.width)
    return Crop(crop.resized_width, crop.resized_height, left, top, crop.width, crop.height)


def plan_spans(width: int, height: int, crop: Crop, step: int) -> tuple[Span, Span]:
    """Choose the rows and columns to scale for `crop`. They start and end on multiples of `step`, or at an edge."""
    return (
        _plan_span(height, crop.resized_height, crop.top, crop.height, step),
        _plan_span(width, crop.resized_width, crop.left, crop.width, step),
    )


def _plan_span(length: int, resized: int, start: int, size: int, step: int) -> Span:
    # FFmpeg's scaler takes no fractional box. So go outwards from the crop, past the filter's reach, to where a
    # border between source pixels falls on a border between output pixels. The frame's edges always do.
    scale = resized / length
    reach = 0 if resized == length else math.ceil(2 * max(1, scale * step))
    borders = np.append(np.arange(0, length, step), length)
    exact = borders * scale
    nearest = np.rint(exact).astype(np.int64)
    aligned = np.abs(exact - nearest) <= _MAX_SHIFT
    before = np.flatnonzero(aligned & (nearest <= start - reach))
    after = np.flatnonzero(aligned & (nearest >= start + size + reach))
    first, last = before[-1] if before.size else 0, after[0] if after.size else -1
    origin = int(nearest[first])
    source = slice(int(borders[first]), int(borders[last]))
    return Span(source, int(nearest[last]) - origin, slice(start - origin, start - origin + size))
