"""The geometry of a crop, for stills and videos: where it lies in the stored picture, and which pixels to resize.

A crop is planned for the picture as it is *displayed*. The file may *store* the picture turned or mirrored. So a
decoder carries the crop back to the stored picture, resizes only the part that it needs, and turns the small result.
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from packlake._plan.crop import Crop

# How far a part of a picture, resized alone, may lie from where it would in the resized whole; in output pixels.
_MOST_SHIFT_IN_TORCH, _MOST_SHIFT_IN_FFMPEG = 1 / 50, 1 / 64


class Orientation(NamedTuple):
    """The steps that display a stored picture: swap its axes, then mirror it left to right, then top to bottom."""

    transposed: bool = False
    mirror_x: bool = False
    mirror_y: bool = False

    def turned_size(self, width: int, height: int) -> tuple[int, int]:
        """Return the displayed size of a stored picture, or the stored size of a displayed one."""
        return (height, width) if self.transposed else (width, height)

    def stored_crop(self, crop: Crop) -> Crop:
        """Return a crop's box in the stored picture. Its pixels still have to be turned, and flipped if it says so."""
        left = crop.resized_width - crop.left - crop.width if self.mirror_x else crop.left
        top = crop.resized_height - crop.top - crop.height if self.mirror_y else crop.top
        if self.transposed:
            return Crop(crop.resized_height, crop.resized_width, top, left, crop.height, crop.width)
        return Crop(crop.resized_width, crop.resized_height, left, top, crop.width, crop.height)


EXIF_ORIENTATIONS = {
    1: Orientation(False, False, False),
    2: Orientation(False, True, False),
    3: Orientation(False, True, True),
    4: Orientation(False, False, True),
    5: Orientation(True, False, False),
    6: Orientation(True, True, False),
    7: Orientation(True, True, True),
    8: Orientation(True, False, True),
}
"""The orientations by their numbers in EXIF. An `orientation` that is an int is such a number."""


class AxisCrop(NamedTuple):
    """A crop along one axis: the stored pixels are scaled by `scale`, and `length` pixels from `start` are kept."""

    scale: float
    start: int
    length: int


class AxisResize(NamedTuple):
    """The work for a crop along one axis: take `source`, resize it by `scale` to `length`, and take `kept` of that."""

    source: slice
    scale: float
    length: int
    kept: slice

    @classmethod
    def unscaled(cls, length: int, start: int = 0) -> AxisResize:
        """Return the work of only taking `length` pixels from `start`."""
        return cls(slice(start, start + length), 1.0, length, slice(0, length))


def displayed_size(width: int, height: int, orientation: int) -> tuple[int, int]:
    """Return the width and height at which a stored still is displayed."""
    return EXIF_ORIENTATIONS[orientation].turned_size(width, height)


def crop_before_turning(crop: Crop, orientation: int) -> Crop:
    """Return the crop whose pixels, after `as_displayed(pixels, orientation, crop.flipped)`, are those of `crop`."""
    return EXIF_ORIENTATIONS[orientation].stored_crop(crop)


def as_displayed(pixels: NDArray[Any], orientation: int, flipped: bool) -> NDArray[Any]:
    """Return a view of stored (H, W) or (H, W, C) pixels as they are displayed, mirrored once more if `flipped`."""
    transposed, mirror_x, mirror_y = EXIF_ORIENTATIONS[orientation]
    if transposed:
        pixels = pixels.swapaxes(0, 1)
    return pixels[:: -1 if mirror_y else 1, :: -1 if mirror_x != flipped else 1]


def has_swapped_ratio(size: tuple[Any, Any], target: tuple[Any, Any]) -> Any:
    """Whether a picture of `size` has the ratio of `target`, to a pixel, only when it is turned by a quarter.

    The widths and heights are numbers, or arrays of them.
    """
    slack = np.max([*size, *target], axis=0)
    upright, turned = (abs(width * target[1] - height * target[0]) for width, height in (size, size[::-1]))
    return (turned <= slack) & (upright > slack)


def stored_axes(crop: Crop, width: float, height: float, orientation: int = 1) -> tuple[AxisCrop, AxisCrop]:
    """Return a crop across and down the axes of a stored still of this size."""
    if orientation != 1:
        crop = crop_before_turning(crop, orientation)
    return (
        AxisCrop(crop.resized_width / width, crop.left, crop.width),
        AxisCrop(crop.resized_height / height, crop.top, crop.height),
    )


def box_for_pillow(across: AxisCrop, down: AxisCrop, width: int, height: int) -> tuple[float, float, float, float]:
    """Return the left, top, right and bottom of a crop in a picture of this size, as Pillow's `resize` takes them."""
    right, bottom = ((axis.start + axis.length) / axis.scale for axis in (across, down))
    return across.start / across.scale, down.start / down.scale, min(width, right), min(height, bottom)


def resize_for_torch(axis: AxisCrop, stored_length: int) -> AxisResize:
    """Choose the pixels of one axis that torch is to resize for a crop.

    Its kernel takes a scale, but no offset. So the source starts at a pixel whose edge falls on the edge of an output
    pixel, where the output's grid continues that of the whole picture.
    """
    scale, start, length = axis
    if scale == 1:
        return AxisResize.unscaled(length, start)
    reach = 2 * max(1, 1 / scale)
    first = max(0, math.floor(start / scale - reach))
    while abs(math.remainder(first * scale, 1)) > _MOST_SHIFT_IN_TORCH:
        first -= 1
    stop = min(stored_length, math.ceil((start + length) / scale + reach))
    skip = start - round(first * scale)
    # The kernel leaves an axis alone when its two lengths are equal, whatever the scale.
    spare = int(skip + length == stop - first)
    return AxisResize(slice(first, stop), scale, skip + length + spare, slice(skip, skip + length))


def resizes_for_ffmpeg(crop: Crop, width: int, height: int, step: int) -> tuple[AxisResize, AxisResize]:
    """Choose the rows and the columns of a frame that FFmpeg is to resize for a crop of it as it is stored.

    They start and end on multiples of `step`, or at an edge.
    """
    across, down = stored_axes(crop, width, height)
    return _resize_for_ffmpeg(down, height, step), _resize_for_ffmpeg(across, width, step)


def _resize_for_ffmpeg(axis: AxisCrop, stored_length: int, step: int) -> AxisResize:
    # FFmpeg's scaler takes neither an offset nor a scale. So go outwards from both ends of the crop, past the filter's
    # reach, to where the edge of a stored pixel falls on the edge of an output pixel. The frame's own edges always do.
    scale, start, length = axis
    reach = 0 if scale == 1 else math.ceil(2 * max(1, scale * step))
    edges = np.append(np.arange(0, stored_length, step), stored_length)
    exact = edges * scale
    nearest = np.rint(exact).astype(np.int64)
    aligned = np.abs(exact - nearest) <= _MOST_SHIFT_IN_FFMPEG
    before = np.flatnonzero(aligned & (nearest <= start - reach))
    after = np.flatnonzero(aligned & (nearest >= start + length + reach))
    first, last = before[-1] if before.size else 0, after[0] if after.size else -1
    origin = int(nearest[first])
    source, kept = slice(int(edges[first]), int(edges[last])), slice(start - origin, start - origin + length)
    return AxisResize(source, scale, int(nearest[last]) - origin, kept)
