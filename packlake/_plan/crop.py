"""Crops: how a picture is scaled, and which rectangle of it becomes a sample's output."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

Crops = NDArray[np.int64]
"""Many crops as (N, 7): each row holds the fields of a `Crop`, up to `flipped`."""
CROP_COLUMNS = 7


class Crop(NamedTuple):
    """One crop: resize the displayed picture to `resized_*`, cut `width` × `height` at (`left`, `top`), then mirror."""

    resized_width: int
    resized_height: int
    left: int
    top: int
    width: int
    height: int
    flipped: bool = False
    planned_for: Sequence[int] | None = None
    """The picture's width and height by its metadata. Without it, `resized_*` are taken to have their ratio."""


def covering_crops(
    originals: ArrayLike, outputs: ArrayLike, where: ArrayLike = 0.5, flipped: ArrayLike = False
) -> Crops:
    """Return the crops that scale each picture until it just covers its output, and cut the overhang.

    Args:
        originals: (N, 2), the pictures' widths and heights.
        outputs: the outputs' widths and heights, (N, 2) or one pair for all.
        where: numbers in [0, 1) that choose evenly among the possible offsets, across and down; 0.5 is the centre.
        flipped: whether to mirror, for each picture or for all.
    """
    given, wanted, where = np.asarray(originals, np.int64), np.asarray(outputs, np.int64), np.asarray(where)
    other_sides = given[:, ::-1]
    # Each side as it would be, rounded, if the other side fitted exactly.
    resized = np.maximum(wanted, (2 * given * wanted[..., ::-1] + other_sides) // (2 * other_sides))
    overhang = resized - wanted
    crops = np.empty((len(given), CROP_COLUMNS), np.int64)
    crops[:, :2], crops[:, 4:6], crops[:, 6] = resized, wanted, flipped
    crops[:, 2:4] = np.where(where == 0.5, overhang // 2, where * (overhang + 1))
    return crops


def fitting_crops(originals: ArrayLike, outputs: ArrayLike, flipped: ArrayLike = False) -> Crops:
    """Return the crops that scale each picture until it just fits into its output, and keep all of it.

    Such a crop may be narrower or lower than its output. The difference is its *bars*. The arguments are those of
    `covering_crops`.
    """
    given, wanted = np.asarray(originals, np.int64), np.asarray(outputs, np.int64)
    other_sides = given[:, ::-1]
    crops = np.zeros((len(given), CROP_COLUMNS), np.int64)
    crops[:, :2] = crops[:, 4:6] = ((2 * given * wanted[..., ::-1] + other_sides) // (2 * other_sides)).clip(1, wanted)
    crops[:, 6] = flipped
    return crops


def corners_in_outputs(crops: Crops, bars: NDArray[np.int64]) -> NDArray[np.int64]:
    """Return (N, 2): the left and top of each crop, in the middle of an output that is larger by `bars`.

    A flip mirrors the bars with the picture.
    """
    return (bars + crops[:, 6:] * (1, 0)) // 2


def each_crop(crops: Crops, originals: NDArray[Any] | None = None) -> list[Crop]:
    """Return the rows of an array of crops as `Crop`s.

    `originals` are records, such as locators, with the `width` and `height` that the crops were planned for.
    """
    sizes: Iterable[Any] = [None] * len(crops)
    if originals is not None:
        sizes = zip(originals["width"].tolist(), originals["height"].tolist(), strict=True)
    return list(map(Crop._make, zip(*crops[:, :6].T.tolist(), (crops[:, 6] != 0).tolist(), sizes, strict=True)))


def covering_crop(
    original: tuple[int, int], width: int, height: int, *, x: float = 0.5, y: float = 0.5, flipped: bool = False
) -> Crop:
    """Return what `covering_crops` does, for one picture. `x` and `y` are its `where`."""
    return each_crop(covering_crops([original], (width, height), (x, y), flipped))[0]
