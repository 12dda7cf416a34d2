"""Turn a container's timestamps into seconds from the first frame, a mean rate and a duration."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from fractions import Fraction
from typing import NamedTuple

import numpy as np

_MILLISECOND = Fraction(1, 1000)


class Timing(NamedTuple):
    seconds: np.ndarray
    fps: float
    duration: float


def constant_timing(frames: int, rate: Fraction) -> Timing:
    seconds = np.arange(frames, dtype=np.float64) * rate.denominator / rate.numerator
    return Timing(seconds, float(rate), float(frames / rate))


def measure_timing(
    stamps: Sequence[int], tick_seconds: Fraction, last_ticks: int, stated_rates: Iterable[Fraction | None] = ()
) -> Timing:
    """`stamps` are in presentation order; `last_ticks` is how long the last frame lasts, or 0 if that is not known.

    Containers round timestamps, Matroska to milliseconds. If a constant rate explains all of them to within that
    rounding, the frames get that rate's exact times.
    """
    rates = [standard_rate(rate) for rate in stated_rates if rate and rate > 0]
    gaps: np.ndarray = np.diff(np.asarray(stamps, np.int64))
    forward = gaps[gaps > 0]
    if not forward.size:
        own_rate = [1 / (last_ticks * tick_seconds)] if last_ticks > 0 else []
        return constant_timing(len(stamps), [*rates, *own_rate, Fraction(25)][0])
    # Where recordings were joined the clock jumps back, and the video goes on at its usual pace.
    gaps[gaps <= 0] = int(np.median(forward))
    ticks = np.concatenate([[0], np.cumsum(gaps)])
    seconds = ticks.astype(np.float64) * tick_seconds.numerator / tick_seconds.denominator

    mean_rate = standard_rate(len(gaps) / (int(ticks[-1]) * tick_seconds))
    evenly_spaced = gaps.min() == gaps.max() and tick_seconds != _MILLISECOND
    for rate in [mean_rate] if evenly_spaced else rates:
        timing = constant_timing(len(stamps), rate)
        rounding = min(1.001 * float(max(tick_seconds, _MILLISECOND)), 0.25 / timing.fps)
        if evenly_spaced or np.abs(timing.seconds - seconds).max() <= rounding:
            return timing
    duration = (int(ticks[-1]) + (last_ticks if last_ticks > 0 else int(gaps[-1]))) * tick_seconds
    return Timing(seconds, float(len(stamps) / duration), float(duration))


def standard_rate(rate: Fraction) -> Fraction:
    """The whole or NTSC rate that `rate` is a rounding of (Matroska states 60000/1001 as 19001/317), else `rate`."""
    for standard in (Fraction(round(rate)), Fraction(round(rate * Fraction(1001, 1000)) * 1000, 1001)):
        if abs(standard - rate) <= rate / 500_000:
            return standard
    return rate
