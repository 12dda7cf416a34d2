"""A picture's orientation: reading it from EXIF or XMP, and cropping a picture that is stored turned or mirrored."""

from __future__ import annotations

import re
import struct
from typing import Any

import numpy as np
from numpy.typing import NDArray

from packlake._media.resample import Span
from packlake._plan.crop import Crop

_ORIENTATION_TAG = 0x0112
_XMP_ORIENTATION = re.compile(rb"""tiff:Orientation\s*(?:=\s*["']|>)\s*([1-8])\b""")
# To display: swap the axes, then reverse left to right, then reverse top to bottom.
STEPS = {
    1: (False, False, False),
    2: (False, True, False),
    3: (False, True, True),
    4: (False, False, True),
    5: (True, False, False),
    6: (True, True, False),
    7: (True, True, True),
    8: (True, False, True),
}


def read_orientation(exif: bytes) -> int:
    """Return the orientation that EXIF data states, from 1 to 8, or 0 if it has no such tag.

    Pillow's reader costs a tenth of a small decode, and warns about damage in tags that do not matter here.
    """
    exif = exif.removeprefix(b"Exif\0\0")
    order = "<" if exif.startswith(b"II") else ">"
    try:
        (directory,) = struct.unpack_from(order + "I", exif, 4)
        (entries,) = struct.unpack_from(order + "H", exif, directory)
        for at in range(directory + 2, directory + 2 + 12 * entries, 12):
            tag, kind = struct.unpack_from(order + "HH", exif, at)
            if tag == _ORIENTATION_TAG:
                (value,) = struct.unpack_from(order + ("I" if kind == 4 else "H"), exif, at + 8)
                return value if value in STEPS else 1
    except struct.error:
        pass
    return 0


def xmp_orientation(xmp: bytes) -> int:
    """Return the orientation that an XMP packet states, from 1 to 8, or 0 if it states none."""
    found = _XMP_ORIENTATION.search(xmp)
    return int(found[1]) if found else 0


def has_swapped_ratio(size: tuple[Any, Any], target: tuple[Any, Any]) -> Any:
    """Whether a picture of `size` has the ratio of `target`, to a pixel, only when it is turned by a quarter.

    The widths and heights are numbers, or arrays of them.
    """
    slack = np.max([*size, *target], axis=0)
    upright, turned = (abs(width * target[1] - height * target[0]) for width, height in (size, size[::-1]))
    return (turned <= slack) & (upright > slack)


def displayed_size(width: int, height: int, orientation: int) -> tuple[int, int]:
    return (height, width) if STEPS[orientation][0] else (width, height)


def stored_spans(crop: Crop, width: float, height: float, orientation: int) -> tuple[Span, Span]:
    """The crop, across and down, in the axes of a stored picture of this size."""
    swap, mirror, upend = STEPS[orientation]
    if swap:
        width, height = height, width
    left = crop.resized_width - crop.left - crop.width if mirror else crop.left
    top = crop.resized_height - crop.top - crop.height if upend else crop.top
    across = Span(crop.resized_width / width, left, crop.width)
    down = Span(crop.resized_height / height, top, crop.height)
    return (down, across) if swap else (across, down)


def display(pixels: NDArray[Any], orientation: int, flipped: bool) -> NDArray[Any]:
    """A view of stored (H, W, C) pixels as displayed, mirrored once more if `flipped`."""
    swap, mirror, upend = STEPS[orientation]
    if swap:
        pixels = pixels.transpose(1, 0, 2)
    return pixels[:: -1 if upend else 1, :: -1 if mirror != flipped else 1]
