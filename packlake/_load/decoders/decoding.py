"""Reading and decoding one sample's media and further columns."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from packlake._errors import BadSample
from packlake._lake.schema import find_column
from packlake._lake.store.blobs import Locator, frame_index_of, read_blob, read_range, will_read
from packlake._lake.store.storage import Storage
from packlake._load.column import BoundColumn
from packlake._load.plan.plan import Sample
from packlake._load.run.stats import Work
from packlake._load.stages.collate import as_tensor
from packlake._media.colour import Colour
from packlake._media.image import decode_image
from packlake._media.resample import Pixels
from packlake._media.tensors import decode_tensors
from packlake._media.unresized import MOST_CLIP_GROWTH, Unresized, decoded_only, finished, still_encoded, video_window
from packlake._plan.buckets import assign
from packlake._plan.clips import first_frame, follow_frames, source_frames
from packlake._plan.crop import Crop, cover

if TYPE_CHECKING:
    from packlake._media.video import FrameIndex

Emit = Callable[[int, Pixels], object]
_LUMA = np.array([19595, 38470, 7471], dtype=np.uint32)  # Pillow's weights, in 16 bits


class Window(NamedTuple):
    """The frames that a sample shows, out of a file with frames at `seconds`."""

    numbers: NDArray[np.int64]
    seconds: NDArray[np.float64]


_STILL = Window(np.zeros(1, dtype=np.int64), np.zeros(1))


def announce(samples: Sequence[Sample], columns: Iterable[BoundColumn], *, media: bool, cached: bool) -> None:
    """Start fetching all that these samples read whole. Of a video that is only its frame index."""
    names = [bound.name for bound in columns if bound.name and bound.holds in ("image", "video", "tensor")]
    if not (names or media or cached):
        return
    by_part: dict[int, tuple[Storage, list[Locator]]] = {}
    for sample in samples:
        values = [sample.locator if media else None, *(sample.cached if cached else ())]
        values += [sample.row[own] for name in names if (own := find_column(name, sample.row))]
        locators = [one for value in values for one in (value if isinstance(value, list) else [value]) if one]
        videos = {one["checksum"] for one in locators if one["kind"] == "video"}
        locators += [one["blob"] for one in sample.row.get("_frame_index") or () if one["video"] in videos]
        by_part.setdefault(sample.part, (sample.storage, []))[1].extend(
            one for one in locators if one["kind"] != "video"
        )
    for storage, locators in by_part.values():
        will_read(storage, locators)


class Decoder(NamedTuple):
    background: Colour
    has_clips: bool
    work: Work

    def media(self, sample: Sample, frames: int, emit: Emit) -> Window:
        """Calls `emit(t, picture)` with each (3, H, W) frame, which is only valid during the call."""
        locator = sample.locator
        if locator["kind"] != "video":
            emit(0, self._image(sample, locator, sample.crop))
            return _STILL
        return self._video(sample, locator, sample.crop, partial(_own_frames, sample, frames), emit)

    def window(self, sample: Sample, frames: int, *, followed: bool) -> Window:
        """Of media that is not read. Only if another video is to follow it does this take more than metadata."""
        if sample.locator["kind"] != "video" or sample.clips is None:
            return _STILL
        if not followed:
            return Window(np.array([first_frame(sample.clips, sample.start, sample.row["fps"])]), _STILL.seconds)
        seconds = self._frame_index(sample, sample.locator).seconds
        return Window(_own_frames(sample, frames, seconds), seconds)

    def entry(self, sample: Sample, locator: Locator) -> bytes:
        """Of a cache."""
        return self._read(sample, locator)

    def unresized(self, sample: Sample, frames: int, *, keep_jpegs: bool) -> tuple[Window, Unresized]:
        """The media, for a device to finish."""
        locator = sample.locator
        if locator["kind"] != "video":
            data = self._read(sample, locator)
            encoded = still_encoded(data, sample.crop) if keep_jpegs else None
            return _STILL, encoded or decoded_only(data, sample.crop, self.background)
        part, across, down = video_window(sample.crop, sample.row["media"]["width"], sample.row["media"]["height"])
        too_large = part.width * part.height > MOST_CLIP_GROWTH * sample.crop.width * sample.crop.height
        part = sample.crop if too_large else part
        pixels = np.empty((frames, part.height, part.width, 3), np.uint8)

        def keep(at: int, picture: Pixels) -> None:
            pixels[at] = picture.transpose(1, 2, 0)

        window = self._video(sample, locator, part, partial(_own_frames, sample, frames), keep)
        return window, finished(pixels) if too_large else Unresized(pixels, across, down, 1, sample.crop.flipped)

    def column(self, sample: Sample, bound: BoundColumn, window: Window) -> Any:
        """Pictures come as uint8 tensors."""
        own = find_column(bound.name, sample.row) if bound.name else None
        value, default = sample.row[own] if own else None, bound.column.default
        if bound.is_list and not value:
            value = None
        if bound.holds == "tensor" and value is not None:
            read = [decode_tensors(self._read(sample, one)) for one in (value if bound.is_list else [value])]
            return read if bound.is_list else read[0]
        if bound.is_picture and (value is not None or default is not None):
            pictures = [
                self._picture(sample, bound, one, window) for one in (value if value and bound.is_list else [value])
            ]
            return pictures if bound.is_list else pictures[0]
        value = default if value is None else value
        if bound.holds in ("real", "whole") and bound.collate != "list":
            return _numbers(
                value, real=bound.holds == "real" or np.asarray(0 if default is None else default).dtype.kind == "f"
            )
        if value is None and bound.is_picture and bound.collate == "pad":
            return self._picture(sample, bound, None, window)[None][:0]  # no pictures, of the right shape
        if value is None and bound.is_list:
            return []
        return as_tensor(value) if isinstance(value, np.ndarray | torch.Tensor) else value

    def _picture(self, sample: Sample, bound: BoundColumn, locator: Locator | None, window: Window) -> torch.Tensor:
        crop = _crop_of(sample, bound, locator)
        frames = len(window.numbers) if bound.holds == "video" else 1
        out = np.empty((3 if bound.column.mode == "RGB" else 1, frames, crop.height, crop.width), dtype=np.uint8)

        def emit(at: int | slice, picture: Pixels) -> None:
            if bound.column.mode == "L":
                picture = ((np.einsum("chw,c->hw", picture, _LUMA) + 0x8000) >> 16).astype(np.uint8)[None]
            out[:, at] = picture if isinstance(at, int) else picture[:, None]

        if locator is None:
            out[:] = round(255 * (bound.column.default or 0))
        elif locator["kind"] == "video":
            self._video(sample, locator, crop, partial(_following, bound, window), emit)
        else:
            emit(slice(None), self._image(sample, locator, crop))
        return torch.from_numpy(out if self.has_clips else out[:, 0])

    def _read(self, sample: Sample, locator: Locator, *part: int) -> bytes:
        """The blob, or with an offset and a size a part of it."""
        with self.work.timing("read"):
            data = read_range(sample.storage, locator, *part) if part else read_blob(sample.storage, locator)
        self.work["bytes_read"] += len(data)
        return data

    def _image(self, sample: Sample, locator: Locator, crop: Crop) -> Pixels:
        return decode_image(self._read(sample, locator), crop, background=self.background).transpose(2, 0, 1)

    def _video(
        self,
        sample: Sample,
        locator: Locator,
        crop: Crop,
        choose: Callable[[NDArray[np.float64]], NDArray[np.int64]],
        emit: Emit,
    ) -> Window:
        from packlake._media.video import decode_clip  # image runs need not load FFmpeg

        index = self._frame_index(sample, locator)
        window = Window(choose(index.seconds), index.seconds)
        read = partial(self._read, sample, locator)
        decode_clip(read, index, window.numbers.tolist(), crop, emit, background=self.background)
        return window

    def _frame_index(self, sample: Sample, locator: Locator) -> FrameIndex:
        from packlake._media.video import FrameIndex

        return FrameIndex(self._read(sample, frame_index_of(sample.row, locator)))


def _own_frames(sample: Sample, frames: int, seconds: NDArray[np.float64]) -> NDArray[np.int64]:
    assert sample.clips is not None
    return source_frames(sample.clips, sample.start, frames, sample.row["fps"], seconds)


def _following(bound: BoundColumn, target: Window, seconds: NDArray[np.float64]) -> NDArray[np.int64]:
    numbers = follow_frames(target.numbers, target.seconds, seconds)
    if numbers is None:
        raise BadSample(f'its "{bound.name}" video ends before the window does')
    return numbers


def _crop_of(sample: Sample, bound: BoundColumn, locator: Locator | None) -> Crop:
    if bound.column.align:
        return sample.crop
    width, height = sample.crop.width, sample.crop.height
    if locator is not None:
        width, height = locator["width"] or 1, locator["height"] or 1
    size = width, height
    if bound.column.size is not None:
        chosen = assign(bound.column.size, np.array([width]), np.array([height]))
        size = int(chosen[0][0]) or width, int(chosen[1][0]) or height
    return cover((width, height), *size)


def _numbers(value: Any, *, real: bool) -> torch.Tensor:
    if real:
        return torch.from_numpy(np.array(math.nan if value is None else value, dtype=np.float32))
    if isinstance(value, list) and None in value:
        raise BadSample("one of its lists of whole numbers holds a NULL")
    return torch.empty(0, dtype=torch.int64) if isinstance(value, list) and not value else as_tensor(value)
