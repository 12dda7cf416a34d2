"""Decoding chosen frames of any kind of video to cropped RGB."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence

import numpy as np

from packlake._media.file_bytes import ReadBytes
from packlake._media.geometry import Orientation
from packlake._media.video.animation import animation_pictures
from packlake._media.video.decode.corrections import corrected_frames, frames_to_decode
from packlake._media.video.decode.decoder import EXACT, DecoderEffort, plan_runs
from packlake._media.video.decode.painter import FramePainter
from packlake._media.video.extents import merged_reads, stored_extents
from packlake._media.video.folder import folder_pictures
from packlake._media.video.index import FrameIndex
from packlake._media.video.packets import packet_extents
from packlake._plan.crop import Crop

_PIECE_FRAMES = 8192


def decode_clip(
    read: ReadBytes,
    index: FrameIndex,
    frames: Sequence[int],
    crop: Crop,
    emit: Callable[[int, np.ndarray], object],
    *,
    background: tuple[int, int, int] = (255, 255, 255),
) -> None:
    """Call `emit(position, picture)` for each of `frames`, in order.

    `frames` count in presentation order from the start of the index's range; they may repeat or skip, but not go
    back. A picture is uint8 RGB of shape (3, crop.height, crop.width). It is overwritten after `emit` returns.
    `read(offset, size)` gives bytes of the video file. Exceptions from `read` and `emit` pass through unchanged.
    """
    numbers = index.checked_numbers(frames)
    picture = np.empty((3, crop.height, crop.width), np.uint8)
    painting = _paint(read, index, dict.fromkeys(numbers, picture), crop, background)
    for position, number in enumerate(numbers):
        if position == 0 or number != numbers[position - 1]:
            next(painting)
        emit(position, picture)
    next(painting, None)


def decode_clip_into(
    read: ReadBytes,
    index: FrameIndex,
    frames: Sequence[int],
    crop: Crop,
    out: np.ndarray,
    *,
    background: tuple[int, int, int] = (255, 255, 255),
) -> None:
    """Write what `decode_clip` would emit straight into `out`, which spares a copy of each frame.

    `out` is uint8 of shape (len(frames), 3, crop.height, crop.width), with any strides.
    """
    numbers = index.checked_numbers(frames)
    last_positions = {number: position for position, number in enumerate(numbers)}
    for _ in _paint(read, index, {number: out[at] for number, at in last_positions.items()}, crop, background):
        pass
    for position, number in enumerate(numbers):
        if position != last_positions[number]:
            out[position] = out[last_positions[number]]


def clip_pictures(
    read: ReadBytes,
    index: FrameIndex,
    crop: Crop,
    *,
    background: tuple[int, int, int] = (255, 255, 255),
    effort: DecoderEffort = EXACT,
) -> Iterator[np.ndarray]:
    """Yield the picture of every frame, as `decode_clip` would emit it. Each is overwritten by the next."""
    picture = np.empty((3, crop.height, crop.width), np.uint8)
    for piece in long_pieces(index):
        for _ in _paint(read, index, dict.fromkeys(index.checked_numbers(piece), picture), crop, background, effort):
            yield picture


def long_pieces(index: FrameIndex) -> list[range]:
    """Split all frames into pieces that are planned one at a time, so that memory does not grow with the video."""
    length = index.frames if index.kind == "animation" else _PIECE_FRAMES  # an animation decodes only from its start
    return [range(first, min(first + length, index.frames)) for first in range(0, index.frames, length)]


def planned_reads(index: FrameIndex, frames: Sequence[int]) -> list[tuple[int, int]]:
    """Return the offsets and sizes that `decode_clip` will ask its `read` for, so that they can be fetched ahead."""
    wanted = list(dict.fromkeys(index.checked_numbers(frames)))
    if index.kind == "stream":
        runs = plan_runs(index, frames_to_decode(index, wanted))
        extents = packet_extents(index, [packet for run in runs for packet in run.packets])
    else:
        extents = stored_extents(index, [0] if index.kind == "animation" else wanted)
    return list(dict.fromkeys(filter(None, merged_reads(extents))))


def _paint(
    read: ReadBytes,
    index: FrameIndex,
    targets: Mapping[int, np.ndarray],
    crop: Crop,
    background: tuple[int, int, int],
    effort: DecoderEffort = EXACT,
) -> Iterator[None]:
    """Paint each frame into its array, and yield after each. The keys of `targets` are rising frame numbers."""
    if not targets:
        return
    if index.kind == "stream":
        painter = FramePainter(crop, Orientation(*index.header["orientation"]), background)
        frames = corrected_frames(read, index, list(targets), effort)
        for target, (frame, alpha) in zip(targets.values(), frames, strict=True):
            painter.paint(frame, alpha, target)
            yield
    else:
        pictures = animation_pictures if index.kind == "animation" else folder_pictures
        for target, picture in zip(
            targets.values(), pictures(read, index, list(targets), crop, background), strict=True
        ):
            target[:] = picture
            yield
