"""Crops that leave a picture's black borders out. Each is planned for the inside, and then moved."""

from __future__ import annotations

import numpy as np

from packlake._plan.arrays import Ints
from packlake._plan.crop import Crops


def inner_sizes(sizes: Ints, borders: Ints) -> Ints:
    """Return (N, 2) widths and heights without the (N, 4) borders on the left, top, right and bottom."""
    return sizes - borders[:, :2] - borders[:, 2:]


def in_whole_pictures(crops: Crops, sizes: Ints, borders: Ints) -> Crops:
    """Turn crops of what lies inside the borders into crops of the whole pictures, whose `sizes` are given.

    Decoders, attached masks and cache keys then need to know nothing of borders. No output pixel lies on a border:
    where an edge falls between two, the picture is scaled by a pixel more.
    """
    before, after, inner, wanted = borders[:, :2], borders[:, 2:], inner_sizes(sizes, borders), crops[:, :2]
    # An enlarged picture's outermost pixels would be blended with the border, unless they start further in.
    inset = np.ceil((wanted / inner - 1.25) / 2).clip(min=0).astype(np.int64)
    inset_before, inset_after = inset * (before > 0), inset * (after > 0)
    resized = -(-sizes * (wanted + inset_before + inset_after) // inner)
    while True:
        first, stop = -(-before * resized // sizes) + inset_before, (sizes - after) * resized // sizes - inset_after
        if not (is_short := stop - first < wanted).any():
            break
        resized += is_short
    moved = crops.copy()
    moved[:, :2], moved[:, 2:4] = resized, first + crops[:, 2:4]
    return moved
