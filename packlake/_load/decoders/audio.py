"""Decoding the sound of clips, which is always that of the original video: a smaller copy has none."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch

from packlake._errors import BadSample, PacklakeError
from packlake._load.plan.audio import REINDEX
from packlake._load.plan.batch_plan import BatchPlan
from packlake._load.plan.blobs import is_video
from packlake._load.run.stats import WorkTally
from packlake._load.stages.ragged import pad_to_longest
from packlake._load.stages.read import PrefetchedBytes, VideoWindow, read
from packlake._plan.clips import AudioFormat, Clips, Times, clip_seconds, source_frames

if TYPE_CHECKING:
    from packlake._media.video import FrameIndex


class ClipSpan(NamedTuple):
    """The stretch of its video that a clip covers."""

    clips: Clips
    start: int
    length: int
    fps: float
    duration: float
    """The seconds of the whole sample, which may be a range. `fps` is the whole sample's too."""

    def in_file(self, index: FrameIndex) -> tuple[float, float, float]:
        """Return when in the file the clip starts, when its sound ends, and when it ends itself, which may be later."""
        start, stop = clip_seconds(self.clips, self.start, self.length, self.fps, index.times, self.duration)
        return index.start_seconds + start, index.start_seconds + min(stop, self.duration), index.start_seconds + stop


def clip_span(samples: BatchPlan, row: int) -> ClipSpan:
    """Return the span of a planned sample that is a video."""
    return ClipSpan(
        samples.clips[row], samples.starts[row], samples.frames[row], samples.fps[row], samples.durations[row]
    )


def read_audio(
    samples: BatchPlan,
    opened: Mapping[int, VideoWindow],
    audio_format: AudioFormat,
    work: WorkTally,
    fetched: PrefetchedBytes,
) -> tuple[list[torch.Tensor], dict[int, BadSample]]:
    """Return each sample's (channels, samples), and what failed. `opened` has the windows that pixels came from."""
    is_original = samples.read_from["checksum"] == samples.originals["checksum"]
    windows = {row: window for row, window in opened.items() if is_original[row]}
    rows = np.setdiff1d(np.flatnonzero(is_video(samples.originals)), list(windows))

    def choose(number: int, times: Times) -> Any:
        return source_frames(*clip_span(samples, rows[number])[:4], times)

    blobs = read(samples.originals[rows], samples.frame_indexes[rows], choose, work, fetched)
    windows |= {int(rows[number]): window for number, window in blobs.windows.items()}
    faults = {int(rows[number]): error for number, error in blobs.faults.items()}
    sounds = [torch.zeros(audio_format.channels, 0)] * len(samples)
    for row, window in windows.items():
        try:
            sounds[row] = decode_clip_audio(window, clip_span(samples, row), audio_format)
        except BadSample as error:
            faults[row] = error
    return sounds, faults


def decode_clip_audio(window: VideoWindow, span: ClipSpan, audio_format: AudioFormat) -> torch.Tensor:
    """Return the sound of one clip: zeros wherever its video has none."""
    from packlake._media.video.decode.audio import decode_audio_into  # image runs need not load FFmpeg

    index = window.frame_index
    if index.kind == "stream" and "audio" not in index.header:
        raise PacklakeError(f"A video's has_audio was not set by packlake. Drop that column. {REINDEX}")
    start, end, stop = span.in_file(index)
    # All clips of one length get the same count, also where that lies half-way between two numbers.
    sound = np.zeros((audio_format.channels, int((stop - start) * audio_format.rate + 0.501)), np.float32)
    if index.header.get("audio"):
        decode_audio_into(window.read, index, start, end, audio_format.rate, sound)
    return torch.from_numpy(sound)


def collate_audio(sounds: Sequence[Any]) -> dict[str, torch.Tensor]:
    """Return a batch's `audio`, filled with zeros to its longest clip, with `audio_length` and `silent`."""
    if not all(
        isinstance(tensor, torch.Tensor) and tensor.ndim == 2 and len(tensor) == len(sounds[0]) for tensor in sounds
    ):
        raise PacklakeError('A transform must keep "audio" as a tensor of (channels, samples). Add others by new keys.')
    lengths = [sound.shape[1] for sound in sounds]
    channels = pad_to_longest([channel for sound in sounds for channel in sound.float()])
    audio = channels.view(len(sounds), len(sounds[0]), max(lengths))
    silent = ~audio.numpy().any(axis=(1, 2))
    return {"audio": audio, "audio_length": torch.from_numpy(np.array(lengths)), "silent": torch.from_numpy(silent)}
