"""A tiny picture of every frame of a video, made at little more than the cost of decoding it."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import islice

import av
import numpy as np
from av.video.reformatter import Interpolation, VideoReformatter
from numpy.typing import NDArray
from PIL import Image

from packlake._errors import BadSample
from packlake._media.file_bytes import ReadBytes
from packlake._media.video.decode.clip import clip_pictures, long_pieces
from packlake._media.video.decode.decoder import DecoderEffort, decode_frames
from packlake._media.video.decode.planes import as_frame, padded_planes
from packlake._media.video.index import FrameIndex
from packlake._plan.arrays import Ints
from packlake._plan.crop import Crop

WIDTH, HEIGHT = 64, 36
Thumbnails = NDArray[np.uint8]
"""(frames, 3, HEIGHT, WIDTH): Y, Cb and Cr of the frames as they are stored, whatever their shape."""

_FRAMES_AT_ONCE = 256
_ROWS_PER_CELL = 4
_PLANAR_420 = {"yuv420p": "yuv420p", "yuvj420p": "yuv420p", "yuv420p10le": "yuv420p10le"}


def thumbnails(
    read: ReadBytes, index: FrameIndex, effort: DecoderEffort, frames: Ints | None = None
) -> Iterator[Thumbnails]:
    """Yield the thumbnails of all frames in order, a few hundred at a time; or of some rising `frames` of a stream."""
    frames = np.arange(index.frames) if frames is None else frames
    singles = (
        _stream_thumbnails(read, index, effort, frames) if index.kind == "stream" else _picture_thumbnails(read, index)
    )
    while len(frames) and (group := list(islice(singles, _FRAMES_AT_ONCE))):
        yield np.stack(group)


def _stream_thumbnails(
    read: ReadBytes, index: FrameIndex, effort: DecoderEffort, frames: Ints
) -> Iterator[NDArray[np.uint8]]:
    """Yield thumbnails straight from a stream's decoded frames, without converting those to RGB."""
    scaler = VideoReformatter()
    for piece in long_pieces(index):
        wanted = index.checked_numbers(frames[slice(*np.searchsorted(frames, [piece.start, piece.stop]))].tolist())
        for frame, _ in decode_frames(read, index, wanted, allow_concealed=True, effort=effort):
            try:
                small = scaler.reformat(
                    _fewer_rows(frame), WIDTH, HEIGHT, "yuv444p", interpolation=Interpolation.AREA, threads=1
                )
            except av.FFmpegError as error:
                raise BadSample(f"its colours ({frame.format.name}) cannot be converted") from error
            yield np.array([plane[:, :WIDTH] for plane in padded_planes(small)])


def _fewer_rows(frame: av.VideoFrame) -> av.VideoFrame:
    """Return a view of every n-th row of a frame, since the scaler's time goes with the rows that it reads."""
    step = frame.height // (HEIGHT * _ROWS_PER_CELL)
    if step < 2 or frame.format.name not in _PLANAR_420:
        return frame
    pairs, columns = frame.height // (2 * step), frame.width // 2
    luma, *chroma = padded_planes(frame)
    planes = [luma[::step][: 2 * pairs, : 2 * columns], *(plane[::step][:pairs, :columns] for plane in chroma)]
    return as_frame(planes, _PLANAR_420[frame.format.name])


def _picture_thumbnails(read: ReadBytes, index: FrameIndex) -> Iterator[NDArray[np.uint8]]:
    """Yield the thumbnails of an animation or a folder of frames."""
    for picture in clip_pictures(read, index, Crop(WIDTH, HEIGHT, 0, 0, WIDTH, HEIGHT)):
        yield np.asarray(Image.fromarray(picture.transpose(1, 2, 0)).convert("YCbCr")).transpose(2, 0, 1)
