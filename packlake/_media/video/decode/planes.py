"""Scale and convert planes of pixels with FFmpeg's scaler, passing them in and out without a copy."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache
from typing import NamedTuple, Protocol, cast

import av
import numpy as np
from av.video.plane import VideoPlane
from av.video.reformatter import Interpolation, VideoReformatter

from packlake._media.video.decode.geometry import Span

Planes = list[np.ndarray]

FULL_RANGE = 2
# FFmpeg's SIMD conversion from 4:2:0 and 4:2:2 to planar RGB leaves the last columns unwritten unless the width is
# a multiple of this.
CONVERTER_COLUMNS = 16


class Route(Protocol):
    def __call__(self, frame: av.VideoFrame, alpha: av.VideoFrame | None) -> Planes:
        """The crop's R, G and B in the stored orientation. Only the low byte of each value counts."""


class Colours(NamedTuple):
    """How YUV becomes RGB, in FFmpeg's numbers."""

    matrix: int
    range: int


def colours_of(frame: av.VideoFrame) -> Colours:
    return Colours(frame.colorspace, FULL_RANGE if frame.format.name.startswith("yuvj") else frame.color_range)


def plane_rows(plane: VideoPlane, dtype: type = np.uint8) -> np.ndarray:
    rows: np.ndarray = np.frombuffer(cast(bytes, plane), dtype).reshape(plane.height, -1)
    if plane.line_size > 0:
        return rows
    upright = blank(len(rows), rows.shape[1], dtype)  # some AVI codecs store the bottom row first
    upright[:] = rows[::-1]
    return upright


def padded_planes(frame: av.VideoFrame) -> Planes:
    """Views of a planar frame's planes, with the padding after each row."""
    dtype = _sample_type(frame.format.name)
    return [plane_rows(plane, dtype) for plane in frame.planes]


@cache
def _sample_type(pixel_format: str) -> type:
    return np.uint8 if av.VideoFormat(pixel_format).components[0].bits <= 8 else np.uint16


def rgb_planes(frame: av.VideoFrame) -> Planes:
    """Red, green, blue and perhaps alpha of a frame that stores green first."""
    green, blue, red, *alpha = padded_planes(frame)
    return [red, green, blue, *alpha]


def wrap(planes: Sequence[np.ndarray], pixel_format: str, colours: Colours | None = None) -> av.VideoFrame:
    frame = av.VideoFrame.from_dlpack(tuple(planes), format=pixel_format)
    if colours:
        frame.colorspace, frame.color_range = colours
    return frame


def blank(height: int, width: int, dtype: type = np.uint8) -> np.ndarray:
    """A plane with room after it: the scaler's SIMD code reads a little past the last row."""
    return np.zeros(height * width + 64, dtype)[: height * width].reshape(height, width)


def sized(plane: np.ndarray, height: int, width: int) -> np.ndarray:
    """The top left of a plane; a padded copy if it is too small."""
    part = plane[:height, :width]
    if part.shape == (height, width):
        return part
    larger = blank(height, width, plane.dtype.type)
    larger[: part.shape[0], : part.shape[1]] = part
    return larger


class Resizer:
    """Bicubic scaling of planes that are already cut to `rows.source` and `columns.source`."""

    def __init__(self, rows: Span, columns: Span) -> None:
        self.rows, self.columns = rows, columns
        self._scaler = VideoReformatter()  # keeps its filters from frame to frame

    def scale(
        self, planes: Sequence[np.ndarray], pixel_format: str, to_format: str, kernel: int = Interpolation.BICUBIC
    ) -> Planes:
        source, size = wrap(planes, pixel_format), (self.columns.scaled, self.rows.scaled)
        return padded_planes(self._scaler.reformat(source, *size, to_format, interpolation=kernel, threads=1))

    def resize(self, planes: Sequence[np.ndarray]) -> Planes:
        """Cut, scale and crop three or four whole planes of one size."""
        parts = [plane[self.rows.source, self.columns.source] for plane in planes]
        if parts[0].shape != (self.rows.scaled, self.columns.scaled):
            # Called YUV, each plane is scaled by itself. RGB would be converted to YUV and back.
            pixel_format = "yuv444p" if len(parts) == 3 else "yuva444p"
            parts = self.scale(parts, pixel_format, pixel_format)
        return [part[self.rows.keep, self.columns.keep] for part in parts]
