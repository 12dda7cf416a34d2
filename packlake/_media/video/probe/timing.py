"""Turning a container's timestamps into seconds from the first frame, a rate and a duration."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from fractions import Fraction
from typing import NamedTuple

import numpy as np

_MILLISECOND = Fraction(1, 1000)
_MAX_UNEVEN_SHARE = 0.1
_MAX_STEPS_OF_A_CUT = 3  # a cut through a pyramid of B-frames leaves a few longer steps at the end
_MIN_GAP_SECONDS, _MIN_GAP_STEPS = 1, 10


class Timing(NamedTuple):
    """When each frame is shown, counted from the first; the frame rate; and when the last frame ends."""

    seconds: np.ndarray
    fps: float
    duration: float


def constant_timing(frames: int, rate: Fraction) -> Timing:
    """Return the timing of evenly spaced frames."""
    seconds = np.arange(frames, dtype=np.float64) * rate.denominator / rate.numerator
    return Timing(seconds, float(rate), float(frames / rate))


def measure_timing(
    stamps: Sequence[int], tick_seconds: Fraction, last_ticks: int, stated_rates: Iterable[Fraction | None] = ()
) -> Timing:
    """Work out a video's timing from its frames' timestamps, given in presentation order.

    `last_ticks` is how long the last frame lasts, or 0 if that is not known.

    Containers round timestamps, Matroska to milliseconds. If a constant rate explains all of them to within that
    rounding, the frames get that rate's exact times. If it explains nearly all steps between them, it is the video's
    rate. Otherwise the rate is the mean.
    """
    rates = [standard_rate(rate) for rate in stated_rates if rate and rate > 0]
    steps: np.ndarray = np.diff(np.asarray(stamps, np.int64))
    forward = steps[steps > 0]
    if not forward.size:
        rate_of_last_frame = [1 / (last_ticks * tick_seconds)] if last_ticks > 0 else []
        return constant_timing(len(stamps), [*rates, *rate_of_last_frame, Fraction(25)][0])
    # Where recordings were joined the clock jumps back, and the video goes on at its usual pace.
    steps[steps <= 0] = int(np.median(forward))
    ticks = np.concatenate([[0], np.cumsum(steps)])
    seconds = ticks.astype(np.float64) * tick_seconds.numerator / tick_seconds.denominator

    mean_rate = standard_rate(len(steps) / (int(ticks[-1]) * tick_seconds))
    evenly_spaced = steps.min() == steps.max() and tick_seconds != _MILLISECOND
    for rate in [mean_rate] if evenly_spaced else rates:
        timing = constant_timing(len(stamps), rate)
        rounding = min(1.001 * float(max(tick_seconds, _MILLISECOND)), 0.25 / timing.fps)
        if evenly_spaced or np.abs(timing.seconds - seconds).max() <= rounding:
            return timing
    if usual := _usual_rate(steps, tick_seconds, rates):
        last_seconds = last_ticks * tick_seconds if last_ticks > 0 else 1 / usual
        return Timing(seconds, float(usual), float(int(ticks[-1]) * tick_seconds + last_seconds))
    duration = (int(ticks[-1]) + (last_ticks if last_ticks > 0 else int(steps[-1]))) * tick_seconds
    return Timing(seconds, float(len(stamps) / duration), float(duration))


def _usual_rate(steps: np.ndarray, tick_seconds: Fraction, stated_rates: Sequence[Fraction]) -> Fraction | None:
    """Return the rate of a video that is steady but for a few dropped frames, a pause or a cut; else None."""
    median = float(np.median(steps))
    rounding_ticks = min(1.001 * float(max(tick_seconds, _MILLISECOND) / tick_seconds), median / 4)
    even = steps[np.abs(steps - median) <= rounding_ticks]
    uneven = len(steps) - len(even)
    if uneven > max(_MAX_STEPS_OF_A_CUT, _MAX_UNEVEN_SHARE * len(steps)) or len(even) <= 2 * uneven:
        return None
    mean = len(even) / (int(even.sum()) * tick_seconds)
    if even.min() == even.max() and tick_seconds != _MILLISECOND:
        return standard_rate(mean)
    # Rounding errors cancel within each even stretch, so the sum is off by one rounding for each stretch at most.
    for rate in [*stated_rates, Fraction(round(mean))]:
        if rate and abs(len(even) / rate / tick_seconds - int(even.sum())) <= rounding_ticks * (uneven + 1):
            return rate
    return standard_rate(mean)


def describe_gap(seconds: np.ndarray) -> str | None:
    """Describe the longest stretch without a frame, if it is much longer than the video's usual step."""
    steps = np.diff(seconds)
    gaps = np.count_nonzero(steps >= max(_MIN_GAP_SECONDS, _MIN_GAP_STEPS * np.median(steps))) if steps.size else 0
    if not gaps:
        return None
    before, longest_of = int(steps.argmax()), f", the longest of {gaps}" if gaps > 1 else ""
    return f"a gap of {steps[before]:.1f} s between frames {before} and {before + 1}{longest_of}"


def standard_rate(rate: Fraction) -> Fraction:
    """Return the whole or NTSC rate that `rate` rounds (Matroska states 60000/1001 as 19001/317), else `rate`."""
    for standard in (Fraction(round(rate)), Fraction(round(rate * Fraction(1001, 1000)) * 1000, 1001)):
        if abs(standard - rate) <= rate / 500_000:
            return standard
    return rate
