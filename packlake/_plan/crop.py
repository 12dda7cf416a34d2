"""Where a sample's output lies in its picture."""

from __future__ import annotations

from typing import NamedTuple


class Crop(NamedTuple):
    """Resize the displayed picture to `resized_*`, cut `width` × `height` at (`left`, `top`), then mirror."""

    resized_width: int
    resized_height: int
    left: int
    top: int
    width: int
    height: int
    flipped: bool = False


def cover(
    original: tuple[int, int], width: int, height: int, *, x: float = 0.5, y: float = 0.5, flipped: bool = False
) -> Crop:
    """Scale a picture of `original` (width, height) until it just covers the output, and cut the overhang.

    `x` and `y` in [0, 1) choose evenly among the possible offsets; 0.5 is the centre.
    """
    original_width, original_height = original
    if original_width * height >= original_height * width:
        resized = (2 * original_width * height + original_height) // (2 * original_height), height
    else:
        resized = width, (2 * original_height * width + original_width) // (2 * original_width)
    return Crop(*resized, _offset(resized[0] - width, x), _offset(resized[1] - height, y), width, height, flipped)


def _offset(overhang: int, where: float) -> int:
    return overhang // 2 if where == 0.5 else int(where * (overhang + 1))
