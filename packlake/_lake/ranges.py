"""Samples that are a range of a stored video's frames: which frames some times mean, and their columns."""

from __future__ import annotations

import hashlib
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from packlake._errors import BadSample

if TYPE_CHECKING:
    from packlake._media.video import FrameIndex

# Lists of ranges round times to milliseconds, and so does Matroska.
_ROUNDING_SECONDS = 0.00051
# A container's stated length takes in its sound, which often lasts a little longer than its frames.
_OVERHANG_SECONDS = 0.05
_MAX_UNEVEN_SHARE = 0.1


class TimeRange(NamedTuple):
    """A stretch of a video, in seconds from its first frame. The end is exclusive, and None is the video's own."""

    start: float
    end: float | None

    def __str__(self) -> str:
        """Return the text that follows a file's key in that of its range, as in "#1.5-3"."""
        start, end = ("" if time is None else f"{time:.6f}".rstrip("0").removesuffix(".") for time in self)
        return f"#{start}-{end}"


class FrameRange(NamedTuple):
    """A stretch of a video, by the number of its first frame and of the one after its last."""

    first: int
    stop: int


def frames_in(times: TimeRange | FrameRange, index: FrameIndex, duration: float) -> tuple[int, int]:
    """Return the first frame whose time lies in a range, and the one after the last. `duration` is the video's.

    Raises `BadSample` if the range reaches outside the video, or holds no frame.
    """
    if isinstance(times, FrameRange):
        index.of_range(times.first, times.stop - times.first)
        return times
    end = duration if times.end is None else times.end
    overhang = max(_OVERHANG_SECONDS, duration / index.frames) + _ROUNDING_SECONDS
    described = f"its range from {times.start:.10g} s" + ("" if times.end is None else f" to {end:.10g} s")
    if times.start >= duration or end > duration + overhang:
        raise BadSample(f"{described} lies outside its video, which lasts {duration:.3f} s")
    first, stop = index.times.searchsorted(np.array([times.start, end]) - _ROUNDING_SECONDS).tolist()
    if first >= stop:
        raise BadSample(f"{described} holds no frame")
    return first, stop


class RangeFacts(NamedTuple):
    """The values of a range's columns that are not those of its file."""

    frames: int
    fps: float
    duration: float
    bytes: int
    hash: str


def range_facts(index: FrameIndex, first: int, stop: int, video: Mapping[str, Any]) -> RangeFacts:
    """Describe the frames from `first` up to `stop` of a video, which may itself be a range.

    `video` has its `fps` and `duration`, and the `checksum` and `size` of its file.
    """
    seconds = index.times[np.arange(first, min(stop + 1, index.frames))]
    steps = np.diff(seconds if stop < index.frames else np.append(seconds, video["duration"]))
    fps, duration = video["fps"], float(steps.sum())
    if np.abs(steps - 1 / fps).max() < 1e-9:
        duration = len(steps) / fps  # without the rounding of a difference between two late times
    elif np.mean(np.abs(steps - 1 / fps) > 2 * _ROUNDING_SECONDS) > _MAX_UNEVEN_SHARE:
        fps = len(steps) / duration
    in_file = range(index.start_frame + first, index.start_frame + stop)
    if index.kind == "animation":
        size = video["size"] * len(in_file) // index.file_frames
    else:
        size = sum(index.take("size", index.take("packet", in_file) if index.kind == "stream" else in_file))
    identity = f"{video['checksum']} {video['size']} {in_file.start} {len(in_file)}"
    return RangeFacts(len(in_file), fps, duration, size, hashlib.sha256(identity.encode()).hexdigest())
