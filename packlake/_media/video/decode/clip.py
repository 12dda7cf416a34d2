"""Decode chosen frames of any kind of video to cropped RGB."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence

import numpy as np

from packlake._media.video.animation import animation_pictures
from packlake._media.video.decode.corrections import corrected_frames
from packlake._media.video.decode.geometry import Orientation
from packlake._media.video.decode.pixels import Painter
from packlake._media.video.decode.reading import Read
from packlake._media.video.folder import folder_pictures
from packlake._media.video.index import FrameIndex
from packlake._plan.crop import Crop


def decode_clip(
    read: Read,
    index: FrameIndex,
    frames: Sequence[int],
    crop: Crop,
    emit: Callable[[int, np.ndarray], object],
    *,
    background: tuple[int, int, int] = (255, 255, 255),
) -> None:
    """Call `emit(position, picture)` for each of `frames`, in order.

    `frames` are frame numbers in presentation order; they may repeat or skip, but not go back. A picture is uint8
    RGB of shape (3, crop.height, crop.width). It may be a strided view, and is overwritten after `emit` returns.
    `read(offset, size)` gives bytes of the video file. Exceptions from `read` and `emit` pass through unchanged.
    """
    numbers = index.checked_numbers(frames)
    if not numbers:
        return
    wanted = list(dict.fromkeys(numbers))
    source = {"stream": _stream_pictures, "animation": animation_pictures, "frames": folder_pictures}[index.kind]
    position = 0
    for number, picture in zip(wanted, source(read, index, wanted, crop, background), strict=True):
        while position < len(numbers) and numbers[position] == number:
            emit(position, picture)
            position += 1


def _stream_pictures(
    read: Read, index: FrameIndex, wanted: Sequence[int], crop: Crop, background: tuple[int, int, int]
) -> Iterator[np.ndarray]:
    painter = Painter(crop, Orientation(*index.header["orientation"]), background)
    for frame, alpha in corrected_frames(read, index, wanted):
        yield painter.paint(frame, alpha)
