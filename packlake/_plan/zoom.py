"""Crops of a random scale and aspect. Caches and saved runs rely on these draws."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from packlake._errors import PacklakeError, check_number
from packlake._plan.arrays import Ints
from packlake._plan.crop import CROP_COLUMNS, Crops
from packlake._plan.draws import Draws, many_uniforms

_ATTEMPTS = 10


@dataclass(frozen=True, init=False)
class Zoom:
    """A crop of a random scale and aspect, which is then stretched to the output, as in RandomResizedCrop.

    Of ten draws, the first that fits into the picture counts. If none does, the crop is the largest central one of an
    allowed aspect. All frames of a clip share one crop.

    Args:
        scale: the least and the greatest share of the picture's area, each from 0.01 to 1; or one number for both.
        ratio: the least and the greatest aspect (width / height) of the crop, as a multiple of the output's own.
            For a square output that is the aspect itself. 1 never distorts.
    """

    scale: tuple[float, float]
    ratio: tuple[float, float]

    def __init__(
        self, *, scale: float | Sequence[float] = (0.08, 1.0), ratio: float | Sequence[float] = (3 / 4, 4 / 3)
    ) -> None:
        vars(self).update(scale=_checked_range("scale", scale, 0.01, 1), ratio=_checked_range("ratio", ratio, 0.1, 10))


def _checked_range(option: str, given: object, least: float, most: float) -> tuple[float, float]:
    pair = given if isinstance(given, tuple | list) else (given, given)
    ends = [check_number(f"Each end of Zoom's {option}", end, least, most) for end in pair]
    if len(ends) != 2 or ends[0] > ends[1]:
        raise PacklakeError(f"Zoom's {option} must be two numbers, the smaller first, or one number; not {given!r}.")
    return ends[0], ends[1]


def zoomed_crops(
    zoom: Zoom, originals: Ints, outputs: Ints, draws: Sequence[Draws], flipped: ArrayLike = False
) -> Crops:
    """Draw a box in each picture, and return the crops that show those boxes, to half a pixel of the output.

    `originals` and `outputs` are (N, 2) widths and heights.
    """
    drawn = many_uniforms(draws, "zoom", 2 * _ATTEMPTS + 2)
    aspects = outputs[:, :1] / outputs[:, 1:]
    # (N, attempts)
    areas = originals.prod(axis=1, keepdims=True) * np.interp(drawn[:, :_ATTEMPTS], (0, 1), zoom.scale)
    ratios = aspects * np.exp(np.interp(drawn[:, _ATTEMPTS:-2], (0, 1), list(map(math.log, zoom.ratio))))
    tried = np.rint(np.sqrt(np.stack([areas * ratios, areas / ratios], axis=2)))
    fits = ((tried > 0) & (tried <= originals[:, None])).all(axis=2)

    allowed = (originals[:, :1] / originals[:, 1:]).clip(*(aspects * end for end in zoom.ratio))
    central = np.rint(originals[:, ::-1] * np.hstack([allowed, 1 / allowed])).clip(1, originals)
    is_drawn = fits.any(axis=1, keepdims=True)
    boxes = np.where(is_drawn, tried[np.arange(len(tried)), fits.argmax(axis=1)], central).astype(np.int64)
    corners = np.where(is_drawn, drawn[:, -2:] * (originals - boxes + 1), (originals - boxes) // 2).astype(np.int64)

    crops = np.empty((len(originals), CROP_COLUMNS), np.int64)
    crops[:, :2], crops[:, 4:6], crops[:, 6] = (2 * originals * outputs + boxes) // (2 * boxes), outputs, flipped
    crops[:, 2:4] = np.minimum((2 * corners * outputs + boxes) // (2 * boxes), crops[:, :2] - outputs)
    return crops
