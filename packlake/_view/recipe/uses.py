"""One use of a sample in an epoch of a recipe: its crop, window and caption, and the pixels that the batch gets."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from packlake._errors import BadSample, PacklakeError
from packlake._lake.store.locators import Locators, locator_at
from packlake._load.decoders.audio import clip_span
from packlake._load.plan.batch_plan import BatchPlan
from packlake._load.plan.blobs import blobs_of
from packlake._load.plan.columns import BoundColumn
from packlake._load.run.stats import WorkTally
from packlake._load.stages.bars import with_bars
from packlake._load.stages.columns import ColumnReader
from packlake._load.stages.pipeline import OutputSettings
from packlake._load.stages.read import VideoWindow
from packlake._media.image import decode_image
from packlake._plan.arrays import Floats
from packlake._plan.clips import clip_rate, source_frames
from packlake._plan.crop import Crop, each_crop
from packlake._view.contact_sheet import as_levels
from packlake._view.media.blobs import SampleBlob
from packlake._view.media.drawables import FRAMES_AT_ONCE, Emit, Size, Sound, sound_of

_MOST_PICTURES = 8


@dataclass(frozen=True, eq=False)
class Use:
    """A planned sample. `plan` has one row, and `columns` are the dataset's columns of pictures, by batch key."""

    plan: BatchPlan
    output: OutputSettings
    columns: dict[str, BoundColumn]

    @property
    def crop(self) -> Crop:
        """The resize, box and flip of this use."""
        return each_crop(self.plan.crops, self.plan.originals)[0]

    @property
    def fps(self) -> float:
        """The clip's rate, or 0 for an image."""
        return clip_rate(self.plan.clips[0], float(self.plan.fps[0])) if self.plan.clips[0] else 0

    @property
    def has_sound(self) -> bool:
        """Whether the batch gets the clip's sound."""
        return bool(self.plan.clips[0] and self.plan.clips[0].audio)

    def frame_numbers(self, seconds: Floats) -> NDArray[np.int64]:
        """Return the window's frames, given the times of all frames of its video."""
        plan = self.plan
        return source_frames(plan.clips[0], plan.starts[0], plan.frames[0], plan.fps[0], seconds)

    def described(self, seconds: Floats | None = None) -> dict[str, Any]:
        """Return the use for the page. With the times of its video's frames, that includes the window."""
        crop, (across, down) = self.crop, self.plan.bars[0].tolist()
        # With bars, the output reaches beyond the crop.
        box = crop.left - across // 2, crop.top - down // 2, crop.width + across, crop.height + down
        facts: dict[str, Any] = dict(zip(Crop._fields, (*crop[:2], *box, crop.flipped), strict=False))
        facts |= {"caption": self.plan.captions[0], "frames": int(self.plan.frames[0]), "fps": self.fps}
        facts["sound"] = self.has_sound
        facts["columns"] = [
            {"key": key, "column": bound.name, "at": at, "aligned": bound.column.align, "mode": bound.column.mode}
            for key, bound in self.columns.items()
            for at in range(min(len(blobs_of(self.plan, bound)[0]) or bound.column.default is not None, _MOST_PICTURES))
        ]
        if across or down:
            facts["bars"] = {"inside": crop[2:6], "colour": "#{:02x}{:02x}{:02x}".format(*self.output.background)}
        if self.fps and seconds is not None:
            first, last = self.frame_numbers(seconds)[[0, -1]].tolist()
            facts |= {"start_frame": first, "last_frame": last, "start_seconds": float(seconds[first])}
        return facts


@dataclass(frozen=True)
class BatchMedia:
    """The `pixels` of a use, or with `key` one picture of a further column, before any transform."""

    use: Use
    linked: bool
    key: str | None = None
    at: int = 0

    @cached_property
    def size(self) -> Size:
        if self.key is not None:
            height, width = self._column_frames([0]).shape[2:]
            return width, height
        width, height = (self.use.plan.crops[0, 4:6] + self.use.plan.bars[0]).tolist()
        return width, height

    @property
    def seconds(self) -> Floats:
        return np.arange(self.use.plan.frames[0]) / (self.use.fps or 1)

    def draw(self, numbers: Sequence[int], size: Size, emit: Emit) -> None:
        if numbers[-1] >= len(self.seconds):
            raise BadSample(f"frame {numbers[-1]} is wanted, but the clip has {len(self.seconds)}")
        for first in range(0, len(numbers), FRAMES_AT_ONCE):
            chunk = numbers[first : first + FRAMES_AT_ONCE]
            frames = self._sample_frames(chunk) if self.key is None else self._column_frames(chunk)
            for frame in np.broadcast_to(frames, (3, len(chunk), *frames.shape[2:])).transpose(1, 2, 3, 0):
                emit(Image.fromarray(np.ascontiguousarray(frame)).resize(size, Image.Resampling.BICUBIC))

    def sound(self, start: float, stop: float) -> Sound | None:
        if not self.use.has_sound:
            return None
        video = self._blob(self.use.plan.originals, 0)
        first, end, _ = clip_span(self.use.plan, 0).in_file(video.frame_index())
        return sound_of(video, first + start, min(first + stop, end))

    def _sample_frames(self, numbers: Sequence[int]) -> NDArray[np.uint8]:
        """Return some frames of the sample's pixels, as (3, T, H, W) levels."""
        plan, crop, background = self.use.plan, self.use.crop, self.use.output.background
        frames = np.empty((3, len(numbers), crop.height, crop.width), np.uint8)
        if window := self._window(numbers):
            from packlake._media.video import decode_clip_into

            canvas = frames.swapaxes(0, 1)
            decode_clip_into(
                window.read, window.frame_index, window.numbers.tolist(), crop, canvas, background=background
            )
        else:
            source = self._blob(plan.read_from, 0)
            pixels = decode_image(source.read(0, source.locator["size"]), crop, background=background)
            frames[:, 0] = pixels.transpose(2, 0, 1)
        return with_bars(frames, plan.crops, plan.bars, background)

    def _column_frames(self, numbers: Sequence[int]) -> NDArray[np.uint8]:
        """Return (C, T, H, W) levels from the loader's own reader. A still has one frame."""
        plan, output = self.use.plan, self.use.output
        if (bound := self.use.columns.get(self.key or "")) is None:
            raise PacklakeError(f'The recipe has no column of pictures "{self.key}". Reload the page.')
        self._blob(plan.originals, 0)
        rows, locators = blobs_of(plan, bound)
        for number in range(len(rows)):
            self._blob(locators, number)
        windows = {0: window} if (window := self._window(numbers)) else {}
        reader = ColumnReader(plan, windows, output.background, output.pixel_format.dtype, True, WorkTally(), {})
        (value,) = reader.values(bound)
        if reader.faults:
            raise reader.faults[0]
        pictures = value if isinstance(value, list) else [value]
        if self.at >= len(pictures) or pictures[self.at] is None:
            raise PacklakeError(f'The sample has no such picture in "{self.key}".')
        return as_levels(pictures[self.at]).numpy()

    def _window(self, numbers: Sequence[int]) -> VideoWindow | None:
        """Return some of a clip's frames, or None for an image."""
        if not self.use.fps:
            return None
        video = self._blob(self.use.plan.read_from, 0)
        index = video.frame_index()
        return VideoWindow(video.read, index, self.use.frame_numbers(index.seconds)[list(numbers)])

    def _blob(self, locators: Locators, number: int) -> SampleBlob:
        """Return a blob of the plan, or raise BadSample if the viewer may not read it."""
        storage, locator = locator_at(locators, number)
        return SampleBlob(storage, {"_frame_index": self.use.plan.frame_indexes[0]}, locator, linked=self.linked)
