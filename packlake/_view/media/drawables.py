"""Pictures and videos that the viewer can draw: a blob as it is stored, or an attached one laid on its sample."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Protocol

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from packlake._errors import BadSample
from packlake._lake.show.thumbnails import image_thumbnail
from packlake._media.geometry import as_displayed, has_swapped_ratio
from packlake._media.image import inherited_orientation
from packlake._plan.arrays import Floats
from packlake._plan.clips import follow_frames
from packlake._plan.crop import Crop
from packlake._view.media.blobs import SampleBlob
from packlake._view.media.masks import read_mask

Size = tuple[int, int]
Emit = Callable[[Image.Image], object]
Sound = NDArray[np.float32]
"""(2, samples), at `SOUND_RATE`."""

SOUND_RATE = 48000
FRAMES_AT_ONCE = 50
"""How many decoded frames a drawable may hold."""
_OVERLAY_SHARE = 0.55


class Drawable(Hashable, Protocol):
    """A picture or a video that can be drawn at any size. Equal drawables give equal pixels."""

    @property
    def size(self) -> Size:
        """The full width and height."""

    @property
    def seconds(self) -> Floats:
        """The time of each frame. A still has one frame."""

    def draw(self, numbers: Sequence[int], size: Size, emit: Emit) -> None:
        """Call `emit` with each of these frames, whose numbers must not go back."""

    def sound(self, start: float, stop: float) -> Sound | None:
        """Return the sound between two of its times, up to its end, or None if it has none."""


def fitted(size: Size, box: Size) -> Size:
    """Return a size that is made to fit in a box, but never enlarged."""
    scale = min(1, box[0] / size[0], box[1] / size[1])
    return max(1, round(size[0] * scale)), max(1, round(size[1] * scale))


def frames_of(drawable: Drawable, numbers: Sequence[int], size: Size) -> list[Image.Image]:
    """Return some frames of a drawable, at one size."""
    frames: list[Image.Image] = []
    drawable.draw(numbers, size, frames.append)
    return frames


def sound_of(video: SampleBlob, start: float, stop: float) -> Sound | None:
    """Return a video's sound between two times of its file, or None if it has none that can be decoded."""
    from packlake._media.video.decode.audio import decode_audio_into

    index, sound = video.frame_index(), np.zeros((2, max(0, round((stop - start) * SOUND_RATE))), np.float32)
    if not index.header.get("audio") or not sound.size:
        return None
    try:
        decode_audio_into(video.read, index, start, stop, SOUND_RATE, sound)
    except BadSample:
        return None
    return sound


@dataclass(frozen=True)
class StoredMedia:
    """An image or a video by itself. Of a range of a video, it has only the range's frames."""

    blob: SampleBlob

    @property
    def size(self) -> Size:
        return self.blob.locator["width"] or 1, self.blob.locator["height"] or 1

    @cached_property
    def seconds(self) -> Floats:
        return self.blob.frame_index().seconds if self.blob.locator["kind"] == "video" else np.zeros(1)

    def draw(self, numbers: Sequence[int], size: Size, emit: Emit) -> None:
        blob = self.blob
        if blob.locator["kind"] == "video":
            from packlake._media.video import decode_clip

            def emit_planes(_: int, planes: np.ndarray) -> None:
                emit(Image.fromarray(planes.transpose(1, 2, 0).copy()))

            decode_clip(blob.read, blob.frame_index(), numbers, Crop(*size, 0, 0, *size), emit_planes)
            return
        if blob.locator["kind"] != "image":
            raise BadSample(f"it is a {blob.locator['kind']}, and no picture")
        mask = read_mask(blob)
        scale = max(size[0] / self.size[0], size[1] / self.size[1])
        box = round(self.size[0] * scale), round(self.size[1] * scale)
        still = mask.picture if mask else image_thumbnail(blob.storage, blob.locator, box)
        still = still.resize(size, Image.Resampling.BICUBIC).convert("RGB")
        for _ in numbers:
            emit(still)

    def sound(self, start: float, stop: float) -> Sound | None:
        if len(seconds := self.seconds) < 2:
            return None
        origin, end = self.blob.frame_index().start_seconds, 2 * seconds[-1] - seconds[-2]
        return sound_of(self.blob, origin + start, origin + min(stop, end))


@dataclass(frozen=True)
class AlignedMedia:
    """An attached picture or video as the loader fits it to its sample: stretched, turned, and frame by frame."""

    attached: StoredMedia
    sample: StoredMedia
    is_overlay: bool
    """Whether the sample shows through."""

    @property
    def size(self) -> Size:
        return self.sample.size

    @property
    def seconds(self) -> Floats:
        return self.sample.seconds

    @cached_property
    def orientation(self) -> int:
        """The turn that the attached picture takes from its photo, or 1."""
        blobs = self.attached.blob, self.sample.blob
        are_stills = all(blob.locator["kind"] == "image" for blob in blobs)
        if not (are_stills and has_swapped_ratio(self.attached.size, self.size)):
            return 1
        return inherited_orientation(*(blob.read(0, blob.locator["size"]) for blob in blobs))

    def draw(self, numbers: Sequence[int], size: Size, emit: Emit) -> None:
        for first in range(0, len(numbers), FRAMES_AT_ONCE):
            chunk = numbers[first : first + FRAMES_AT_ONCE]
            layers = self._layers(chunk, size)
            if self.is_overlay:
                frames = frames_of(self.sample, chunk, size)
                layers = [Image.blend(*pair, _OVERLAY_SHARE) for pair in zip(frames, layers, strict=True)]
            for layer in layers:
                emit(layer)

    def sound(self, start: float, stop: float) -> Sound | None:
        return self.sample.sound(start, stop)

    def _layers(self, numbers: Sequence[int], size: Size) -> list[Image.Image]:
        """Return the attached blob's frames that go with these frames of the sample. A turned still gives one."""
        if self.orientation != 1:
            (stored,) = frames_of(self.attached, [0], size[::-1])
            return [Image.fromarray(as_displayed(np.asarray(stored), self.orientation, False))]
        if numbers[-1] >= len(self.seconds):
            raise BadSample(f"frame {numbers[-1]} is wanted, but the sample has {len(self.seconds)}")
        following = follow_frames(np.array(numbers), self.seconds, self.attached.seconds)
        if following is None:
            raise BadSample("the attached video ends before this frame, so no window of the loader reaches it")
        return frames_of(self.attached, following.tolist(), size)
