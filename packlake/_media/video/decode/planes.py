"""Scaling and converting planes of pixels with FFmpeg's scaler, passing them in and out without a copy."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache
from typing import NamedTuple, Protocol, cast

import av
import numpy as np
from av.video.plane import VideoPlane
from av.video.reformatter import Interpolation, VideoReformatter

from packlake._media.geometry import AxisResize

Planes = list[np.ndarray]

LIMITED_RANGE, FULL_RANGE = 1, 2  # FFmpeg's numbers
# FFmpeg's SIMD conversion from 4:2:0 and 4:2:2 to planar RGB leaves the last columns unwritten unless the width is
# a multiple of this.
CONVERTER_COLUMNS = 16


class Conversion(Protocol):
    """One way to scale a decoded frame and convert it to RGB."""

    def __call__(self, frame: av.VideoFrame, alpha: av.VideoFrame | None) -> Planes:
        """Return the crop's R, G and B in the stored orientation. Only the low byte of each value counts."""


class YuvColours(NamedTuple):
    """The matrix and range by which YUV becomes RGB, in FFmpeg's numbers."""

    matrix: int
    range: int


def colours_of(frame: av.VideoFrame) -> YuvColours:
    """Return a frame's matrix and range. The `yuvj` formats have full range whatever their tag says."""
    return YuvColours(frame.colorspace, FULL_RANGE if frame.format.name.startswith("yuvj") else frame.color_range)


def may_be_transparent(pixel_format: av.VideoFormat) -> bool:
    """Tell whether frames of this format have an alpha channel, or a palette, which may hold clear colours."""
    return pixel_format.has_palette or any(component.is_alpha for component in pixel_format.components)


def plane_rows(plane: VideoPlane, dtype: type = np.uint8) -> np.ndarray:
    """Return a plane as an array, top row first, with the padding after each row."""
    rows: np.ndarray = np.frombuffer(cast(bytes, plane), dtype).reshape(plane.height, -1)
    if plane.line_size > 0:
        return rows
    upright = blank_plane(len(rows), rows.shape[1], dtype)  # some AVI codecs store the bottom row first
    upright[:] = rows[::-1]
    return upright


def padded_planes(frame: av.VideoFrame) -> Planes:
    """Return views of a planar frame's planes, with the padding after each row."""
    dtype = _sample_type(frame.format.name)
    return [plane_rows(plane, dtype) for plane in frame.planes]


@cache
def _sample_type(pixel_format: str) -> type:
    return np.uint8 if av.VideoFormat(pixel_format).components[0].bits <= 8 else np.uint16


def rgb_planes(frame: av.VideoFrame) -> Planes:
    """Return red, green, blue and perhaps alpha of a frame in a `gbrp` format, which stores green first."""
    green, blue, red, *alpha = padded_planes(frame)
    return [red, green, blue, *alpha]


def as_frame(planes: Sequence[np.ndarray], pixel_format: str, colours: YuvColours | None = None) -> av.VideoFrame:
    """Make a frame that shares the memory of these planes."""
    frame = av.VideoFrame.from_dlpack(tuple(planes), format=pixel_format)
    if colours:
        frame.colorspace, frame.color_range = colours
    return frame


def blank_plane(height: int, width: int, dtype: type = np.uint8) -> np.ndarray:
    """Return a plane of zeros with room after it: the scaler's SIMD code reads a little past the last row."""
    return np.zeros(height * width + 64, dtype)[: height * width].reshape(height, width)


def cut_or_pad(plane: np.ndarray, height: int, width: int) -> np.ndarray:
    """Return the top left of a plane as a view, or a copy padded with zeros if the plane is too small."""
    part = plane[:height, :width]
    if part.shape == (height, width):
        return part
    larger = blank_plane(height, width, plane.dtype.type)
    larger[: part.shape[0], : part.shape[1]] = part
    return larger


class Resizer:
    """Scales the rows and columns of frames that a crop needs, with a bicubic filter."""

    def __init__(self, rows: AxisResize, columns: AxisResize) -> None:
        self.rows, self.columns = rows, columns
        self._scaler = VideoReformatter()  # keeps its filters from frame to frame

    def scale(
        self, planes: Sequence[np.ndarray], pixel_format: str, to_format: str, kernel: int = Interpolation.BICUBIC
    ) -> Planes:
        """Scale planes that are already cut to `rows.source` and `columns.source`. The result is not yet cropped."""
        source, size = as_frame(planes, pixel_format), (self.columns.length, self.rows.length)
        return padded_planes(self._scaler.reformat(source, *size, to_format, interpolation=kernel, threads=1))

    def resize(self, planes: Sequence[np.ndarray]) -> Planes:
        """Cut, scale and crop three or four whole planes of one size."""
        parts = [plane[self.rows.source, self.columns.source] for plane in planes]
        if parts[0].shape != (self.rows.length, self.columns.length):
            # Called YUV, each plane is scaled by itself. RGB would be converted to YUV and back.
            pixel_format = "yuv444p" if len(parts) == 3 else "yuva444p"
            parts = self.scale(parts, pixel_format, pixel_format)
        return [part[self.rows.kept, self.columns.kept] for part in parts]
