"""What writing a range and writing a smaller copy have in common: the mp4 file and its clock."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from fractions import Fraction
from typing import IO

import av
import numpy as np
from av.container import OutputContainer
from numpy.typing import NDArray

from packlake._errors import BadSample

TICK_SECONDS = Fraction(1, 90_000)


@contextmanager
def writing_mp4(file: IO[bytes], failure: str) -> Iterator[OutputContainer]:
    """Give an mp4 container that writes to `file`. An encoder's error leaves as a `BadSample` that says `failure`."""
    try:
        with av.open(file, "w", format="mp4") as output:
            yield output
    except av.FFmpegError as error:
        if isinstance(error, OSError):  # the disk's fault, and not the sample's
            raise
        raise BadSample(f"{failure} ({error.strerror})") from error


def rising_stamps(seconds: NDArray[np.float64], tick_seconds: Fraction) -> NDArray[np.int64]:
    """Return times in whole ticks, each at least one after the last, since no two frames may have the same."""
    numbers = np.arange(len(seconds))
    return np.maximum.accumulate(np.rint(seconds / float(tick_seconds)).astype(np.int64) - numbers) + numbers
