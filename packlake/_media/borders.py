"""Finding the black bars along a picture's sides, to the pixel."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

# Black may be stored as 16, and compression adds ripples near the picture's edge, as far as a block reaches.
_BLACK_MEAN, _BLACK_MOST, _RIPPLE_LINES = 20, 32, 16
_STRAY_SHARE = 0.01
_EDGE_LEVELS, _EDGE_SHARE, _LEAST_EDGE = 10, 0.3, 0.7
_SOFT_LINES, _SOFT_BRIGHTNESS = 4, 0.9
_LEAST_INSIDE = 8


class Borders(NamedTuple):
    """The widths of a picture's black bars, in pixels as it is displayed."""

    left: int = 0
    top: int = 0
    right: int = 0
    bottom: int = 0


def may_have_borders(small: NDArray[Any]) -> bool:
    """Say from a reduced grey picture whether the full one is worth a look. A thin bar only dims the outermost line."""
    return any(
        np.mean(lines[0] <= np.maximum(_BLACK_MOST, _SOFT_BRIGHTNESS * lines[2])) > 0.95 for lines in _sides(small)
    )


def find_borders(grey: NDArray[np.uint8]) -> Borders:
    """Return the bars of a grey picture: black lines that end in a straight edge, which a black backdrop lacks.

    Where a dark scene hides a bar's edge, the bar is taken to be as wide as the one opposite.
    """
    blacks, widths = zip(*map(_bar, _sides(grey)), strict=True)
    opposite = widths[2:] + widths[:2]
    left, top, right, bottom = (
        width or (other if black + _SOFT_LINES >= other > 2 * _SOFT_LINES else 0)
        for black, width, other in zip(blacks, widths, opposite, strict=True)
    )
    height, width = grey.shape
    leaves_picture = min(width - left - right, height - top - bottom) >= _LEAST_INSIDE
    return Borders(left, top, right, bottom) if leaves_picture else Borders()


def _sides(grey: NDArray[Any]) -> list[NDArray[Any]]:
    """Return views whose first axis goes inwards from the left, top, right and bottom."""
    return [grey.T, grey, grey.T[::-1], grey[::-1]]


def _bar(lines: NDArray[np.uint8]) -> tuple[int, int]:
    """Return how many of the first lines are black, and the width of the bar, or 0 if they end in no straight edge."""
    black = next((at for at, line in enumerate(lines) if not _is_black(line)), len(lines))
    if not 0 < black < len(lines) - _SOFT_LINES:
        return black, 0
    first = max(0, black - _SOFT_LINES)
    near = lines[first : black + _RIPPLE_LINES + _SOFT_LINES].astype(np.int16)
    means = near.mean(axis=1)
    rises = np.diff(means) * (np.maximum.accumulate(means[:-1]) <= _BLACK_MEAN)
    edge = int(rises.argmax()) + 1
    outside, inside = max(0, edge - 2), min(edge + 2, len(near) - 1)
    along = np.flatnonzero(lines[::4].max(axis=0) > _BLACK_MOST)  # the edge stops at the bars of the other two sides
    length = max(np.ptp(along) if len(along) else 0, lines.shape[1] * _LEAST_EDGE)
    if np.count_nonzero(near[inside] - near[outside] >= _EDGE_LEVELS) < _EDGE_SHARE * length:
        return black, 0
    bright = means - means[outside]
    for _ in range(_SOFT_LINES):  # lines in which scaling has mixed the bar with the picture
        edge += edge + 1 < len(bright) and bright[edge] < _SOFT_BRIGHTNESS * bright[edge + 1]
    return black, first + int(edge)


def _is_black(line: NDArray[np.uint8]) -> bool:
    """Tell whether a line of pixels is black, but for a few stray ones."""
    return bool(line.mean() <= _BLACK_MEAN and np.count_nonzero(line > _BLACK_MOST) <= _STRAY_SHARE * len(line))
