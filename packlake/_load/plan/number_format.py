"""Checking `dtype` and `normalize`, without torch."""

from __future__ import annotations

import numbers
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from packlake._errors import PacklakeError, listed

Normalize = tuple[float | Sequence[float], float | Sequence[float]] | None
DTYPE_NAMES = ("float32", "float16", "bfloat16", "uint8")


class NumberFormat(NamedTuple):
    """The numbers that a batch holds for a picture's levels: level · scale + shift per channel, in some dtype."""

    dtype_name: str
    scale: tuple[float, ...] = (1 / 255,)
    shift: tuple[float, ...] = (0.0,)


def checked_number_format(dtype: object, normalize: Normalize) -> NumberFormat:
    """Return the format that a user's `dtype` and `normalize` ask for. `dtype` is one of torch's, or its name."""
    if (name := str(dtype).removeprefix("torch.")) not in DTYPE_NAMES:
        known = listed(f"torch.{known_name}" for known_name in DTYPE_NAMES)
        raise PacklakeError(f"dtype={dtype!r} is not known. Use one of: {known}.")
    if normalize is None:
        return NumberFormat(name)
    given = normalize if isinstance(normalize, tuple | list) and len(normalize) == 2 else ((), ())
    mean, std = ([value] * 3 if isinstance(value, numbers.Real) else value for value in given)
    try:
        both = np.array([mean, std], dtype=np.float64)
    except (TypeError, ValueError):
        both = np.empty(0)
    if both.shape != (2, 3) or not np.isfinite(both).all() or not (both[1] > 0).all():
        raise PacklakeError(
            f"normalize must be (mean, std), each one number or three, or None for 0 to 1; not {normalize!r}."
        )
    return NumberFormat(name, tuple((1 / (255 * both[1])).tolist()), tuple((-both[0] / both[1]).tolist()))
