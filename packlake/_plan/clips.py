"""Clips: which frames of a video become samples.

A *window* is a start and a length. Both count the frames that remain after `fps` or `frame_step`.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np

from packlake._errors import PacklakeError, check_choice, check_number, check_whole
from packlake._plan.arrays import Floats, Ints

RANDOM_START = -1
"""Stands for the start of a window that is drawn anew in each epoch."""
MAX_FRAMES = 65535
_WINDOWS = ("head", "middle", "random", "chunk", "slide", "uniform", "full")
# Matroska rounds timestamps to milliseconds, so a frame may be stamped a little after the moment it belongs to.
_TIMESTAMP_SLACK_SECONDS = 0.0011


class AudioFormat(NamedTuple):
    """The rate in Hz and the number of channels that the sound of every clip is converted to."""

    rate: int
    channels: int


@dataclass(frozen=True, init=False)
class Clips:
    """Which frames of each video to use. An image joins as one frame when `frames` holds 1.

    Args:
        frames: a clip length, or a list of them.
        window: "head", "middle", "random" (fresh each epoch), "chunk" (back to back), "slide" (every `stride` frames),
            "uniform" (`count` starts spread evenly), or "full" (the whole video, cut to at most the longest of
            `frames` and to `multiple`·k + 1).
        stride: with "slide": the frames from one window's start to the next.
        count: with "uniform": how many windows a video gives; fewer if it has fewer possible starts.
        fps: pick frames by timestamp at this rate. Without it nothing is retimed.
        frame_step: take every n-th frame instead.
        frame_step_min_fps: apply `frame_step` only to videos of at least this rate.
        lengths: "longest" uses the longest length that fits a video, "all" every length that does.
        short: a video shorter than every length is left out ("skip"), or cut to `multiple`·k + 1 frames ("trim").
        multiple: with "full" and "trim": a clip has `multiple`·k + 1 frames, as video VAEs need.
        audio: a rate in Hz, such as 16000, to get each clip's sound as `batch["audio"]`.
        channels: how many channels that sound has, 1 or 2. Others are mixed down, and mono is copied to both.
    """

    frames: tuple[int, ...]
    window: str
    stride: int | None
    count: int | None
    fps: float | None
    frame_step: int
    frame_step_min_fps: float
    lengths: str
    short: str
    multiple: int
    audio: int | None
    channels: int

    def __init__(
        self,
        frames: int | Sequence[int],
        *,
        window: str = "head",
        stride: int | None = None,
        count: int | None = None,
        fps: float | None = None,
        frame_step: int = 1,
        frame_step_min_fps: float = 0,
        lengths: str = "longest",
        short: str = "skip",
        multiple: int = 4,
        audio: int | None = None,
        channels: int = 1,
    ) -> None:
        given = frames if isinstance(frames, list | tuple | range) else [frames]
        checked = tuple(sorted({check_whole("A clip length in frames", length) for length in given}))
        if not checked or checked[-1] > MAX_FRAMES:
            raise PacklakeError(f"frames needs at least one length, each of at most {MAX_FRAMES}.")
        check_choice("window", window, _WINDOWS)
        check_choice("lengths", lengths, ("longest", "all"))
        check_choice("short", short, ("skip", "trim"))
        for option, value, its_window in (("stride", stride, "slide"), ("count", count, "uniform")):
            if (value is None) == (window == its_window):
                raise PacklakeError(f'window="{its_window}" and {option}= go together: give both or neither.')
        if fps is not None and frame_step != 1:
            raise PacklakeError("fps and frame_step both choose frames: give one of them.")
        if frame_step_min_fps and frame_step == 1:
            raise PacklakeError("frame_step_min_fps has no effect without a frame_step above 1.")
        if audio is not None and not 1000 <= check_whole("audio, a rate in Hz such as 16000,", audio) <= 384_000:
            raise PacklakeError(f"audio is a rate from 1,000 to 384,000 Hz, such as 16000; not {audio}.")
        if check_whole("channels", channels) > (1 if audio is None else 2):
            raise PacklakeError("channels is 1 or 2, and goes with a rate such as audio=16000.")
        vars(self).update(
            frames=checked,
            window=window,
            stride=None if stride is None else check_whole("stride", stride),
            count=None if count is None else check_whole("count", count),
            fps=None if fps is None else check_number("fps", fps, least=0.001, most=1000),
            frame_step=check_whole("frame_step", frame_step),
            frame_step_min_fps=check_number("frame_step_min_fps", frame_step_min_fps),
            lengths=lengths,
            short=short,
            multiple=check_whole("multiple", multiple),
            audio=None if audio is None else int(audio),
            channels=int(channels),
        )

    @property
    def _audio_format(self) -> AudioFormat | None:
        return None if self.audio is None else AudioFormat(self.audio, self.channels)


class Times(Protocol):
    """The seconds at which a video's frames are shown: an array, or an object that reads only the rows it needs."""

    def __len__(self) -> int: ...

    def __getitem__(self, numbers: Any, /) -> Any: ...

    def searchsorted(self, seconds: Any, /, side: Any = ...) -> Any: ...


class Windows(NamedTuple):
    """The windows of some videos. Each has its video's number, its first frame or `RANDOM_START`, and a length."""

    video: Ints
    start: Ints
    length: Ints


def available_frames(clips: Clips, frames: Ints, fps: Floats, duration: Floats) -> Ints:
    """Return how many frames each video has after `fps` or `frame_step`."""
    if clips.fps is not None:
        return np.ceil((duration - _TIMESTAMP_SLACK_SECONDS) * clips.fps).astype(np.int64).clip(min=1)
    return -(-frames // frame_steps(clips, fps))


def frame_steps(clips: Clips, fps: Floats) -> Ints:
    """Return the step between the frames that are taken, for videos of these mean rates."""
    # A mean rate from rounded timestamps can read 49.998 for 50.
    return np.where(fps >= clips.frame_step_min_fps - 0.01, clips.frame_step, 1)


def frame_step(clips: Clips, fps: float) -> int:
    """Return what `frame_steps` does, for one video."""
    return int(frame_steps(clips, np.array(fps)))


def plan_windows(clips: Clips, frames: Ints) -> Windows:
    """Return all windows of videos with these `available_frames`, by video, then length, then start."""
    video, length = _lengths(clips, frames)  # each pair of these gives one window or more
    spare = frames[video] - length
    if clips.window in ("head", "full"):
        return Windows(video, np.zeros_like(spare), length)
    if clips.window == "middle":
        return Windows(video, spare // 2, length)
    if clips.window == "random":
        return Windows(video, np.full_like(spare, RANDOM_START), length)
    stride = length if clips.stride is None else np.full_like(length, clips.stride)
    # A video with fewer possible starts than `count` gives each once, rather than some twice.
    counts = spare // stride + 1 if clips.count is None else np.minimum(clips.count, spare + 1)
    pair = np.repeat(np.arange(len(video)), counts)
    nth = np.arange(len(pair)) - np.repeat(np.cumsum(counts) - counts, counts)
    start = nth * stride[pair] if clips.count is None else nth * spare[pair] // np.maximum(counts - 1, 1)[pair]
    return Windows(video[pair], start, length[pair])


def _lengths(clips: Clips, frames: Ints) -> tuple[Ints, Ints]:
    """Return the pairs of a video's number and a clip length that it gives, as two arrays."""
    trimmed = (np.minimum(frames, clips.frames[-1]) - 1) // clips.multiple * clips.multiple + 1
    if clips.window == "full":
        return np.arange(len(frames)), trimmed
    wanted = np.array(clips.frames)
    fits = np.searchsorted(wanted, frames, side="right")[:, None]  # (videos, 1): how many lengths fit
    nth = np.arange(1, len(wanted) + 1)
    used = nth <= fits if clips.lengths == "all" else nth == fits  # (videos, lengths)
    if clips.short == "trim":
        used[:, 0] |= fits[:, 0] == 0
    video, which = np.nonzero(used)
    return video, np.where(fits[video, 0] == 0, trimmed[video], wanted[which])


def source_frames(clips: Clips, start: int, length: int, fps: float, seconds: Times) -> Ints:
    """Return the numbers of a window's frames in its video. With `fps`, each is that on show at its moment."""
    wanted = start + np.arange(length)
    if clips.fps is None:
        return wanted * frame_steps(clips, np.array(fps))
    return seconds.searchsorted(wanted / clips.fps + _TIMESTAMP_SLACK_SECONDS, side="right") - 1


def clip_seconds(clips: Clips, start: int, length: int, fps: float, seconds: Times, end: float) -> tuple[float, float]:
    """Return when a window begins and ends, in a video that ends at `end`. Its last frame may last longer."""
    if clips.fps is not None:
        return start / clips.fps, (start + length) / clips.fps
    first, after = (number * frame_step(clips, fps) for number in (start, start + length))
    return float(seconds[first]), float(seconds[after]) if after < len(seconds) else end + (after - len(seconds)) / fps


def first_frame(clips: Clips, start: int, fps: float) -> int:
    """Return a window's first frame without timestamps. For a steady rate it is that of `source_frames`."""
    return int((start / clips.fps + _TIMESTAMP_SLACK_SECONDS) * fps) if clips.fps else start * frame_step(clips, fps)


def clip_rate(clips: Clips, fps: float) -> float:
    """Return the frames per second of a clip, for a video of this mean rate."""
    return clips.fps or fps / frame_step(clips, fps)


def follow_frames(numbers: Ints, target_seconds: Times, seconds: Times) -> Ints | None:
    """Return the frames of an attached video that go with these frames of its sample, or None if it ends too soon.

    `target_seconds` are the times of the sample's own video, and `seconds` those of the attached one. Videos of equally
    many frames go frame by frame, whatever their rates say. Others go by time.
    """
    if len(seconds) == len(target_seconds):
        return numbers
    if numbers[-1] >= followed_frames(target_seconds, seconds):
        return None
    return seconds.searchsorted(target_seconds[numbers] + _TIMESTAMP_SLACK_SECONDS, side="right") - 1


def followed_frames(target_seconds: Times, seconds: Times) -> int:
    """Return how many of its sample's first frames an attached video lasts for. A still lasts for all."""
    if len(seconds) in (1, len(target_seconds)):
        return len(target_seconds)
    end_seconds = 2 * seconds[len(seconds) - 1] - seconds[len(seconds) - 2]
    return int(target_seconds.searchsorted(end_seconds - _TIMESTAMP_SLACK_SECONDS))
