"""Finding the stretches of a video in which nothing moves."""

from __future__ import annotations

from collections.abc import Iterable
from itertools import chain, pairwise

import numpy as np
from numpy.typing import NDArray

from packlake._media.footage.thumbnails import Thumbnails

LEAST_SECONDS = 0.5
# Grain and a new keyframe change a thumbnail's cells by less than this: the most for one cell, and on average.
_MOST_LEVELS, _MEAN_LEVELS = 10, 1.5
_ROUNDING_SECONDS = 0.002


def find_stills(
    thumbnails: Iterable[Thumbnails], seconds: NDArray[np.float64], duration: float
) -> list[tuple[float, float]]:
    """Return when each still stretch starts and stops. `seconds` holds the time of each frame.

    All frames of a stretch look like its first, so a slow movement adds up and ends it.
    """
    starts, anchor = list[int](), np.zeros(1, np.int16)
    for number, frame in enumerate(chain.from_iterable(thumbnails)):
        change = np.abs(frame - anchor)
        if not starts or change.max() > _MOST_LEVELS or change[0].mean() > _MEAN_LEVELS:
            starts.append(number)
            anchor = frame.astype(np.int16)
    times = [*seconds[starts].tolist(), duration]
    return [
        (round(start, 3), round(stop, 3))
        for start, stop in pairwise(times)
        if stop - start >= min(LEAST_SECONDS, duration) - _ROUNDING_SECONDS
    ]
