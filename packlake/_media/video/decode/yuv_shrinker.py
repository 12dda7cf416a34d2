"""The conversion for the common case, 4:2:0 video that is made smaller."""

from __future__ import annotations

import av
import numpy as np
from av.video.reformatter import Interpolation, VideoReformatter

from packlake._media.geometry import resizes_for_ffmpeg
from packlake._media.video.decode.planes import (
    CONVERTER_COLUMNS,
    Conversion,
    Planes,
    Resizer,
    YuvColours,
    as_frame,
    blank_plane,
    colours_of,
    cut_or_pad,
    padded_planes,
    rgb_planes,
)
from packlake._plan.crop import Crop

# From this much shrinking on, scaling before converting is the faster order and gives nearly the same pixels.
_LEAST_SHRINK = 1.4
_FORMATS = {"yuv420p": "yuv420p", "yuvj420p": "yuv420p", "yuv420p10le": "yuv420p10le"}
# The mean squared error in RGB that sharing a colour between two pixels is estimated to cost, at most.
_MAX_SHARING_ERROR = 2.5
# Past this estimate colours are so harsh that a plain decode clips them, which scaling in YUV does not.
_HARSH_ERROR = 200
_SAMPLED_ROWS = 24


class YuvShrinker:
    """Shrinks 4:2:0 frames in YUV, and converts only the crop to RGB.

    Where a frame's colours are soft, as in most footage, each pair of output pixels shares one colour, which saves a
    third of the work. Graphics get a colour for each pixel, and very harsh colours go to `convert_first`. The choice
    depends on the frame and the crop alone, so a frame has the same pixels in every clip. The first two ways end in
    the same converter, so a change between them does not shift the brightness.
    """

    @staticmethod
    def suits(frame: av.VideoFrame, crop: Crop) -> bool:
        """Whether the frame has a format that this class takes, and the crop shrinks it enough."""
        shrink = min(frame.width / crop.resized_width, frame.height / crop.resized_height)
        return frame.format.name in _FORMATS and frame.width % 2 == frame.height % 2 == 0 and shrink >= _LEAST_SHRINK

    def __init__(self, frame: av.VideoFrame, crop: Crop, convert_first: Conversion) -> None:
        self._convert_first = convert_first
        self._format = _FORMATS[frame.format.name]
        self._rows, self._columns = resizes_for_ffmpeg(crop, frame.width, frame.height, step=2)
        self._height, self._width = crop.height, crop.width
        self._pixel_step = max(1, round(frame.width / crop.resized_width / 2))  # in chroma samples
        self._per_pair = Resizer(self._rows, self._columns), VideoReformatter()
        self._per_pixel = Resizer(self._rows, self._columns), VideoReformatter()
        self._wide_luma = blank_plane(
            _round_up(crop.height, 2), _round_up(crop.width, CONVERTER_COLUMNS // 2), np.uint16
        )

    def __call__(self, frame: av.VideoFrame, alpha: av.VideoFrame | None) -> Planes:
        rows, columns = self._rows.source, self._columns.source
        luma, *chroma = padded_planes(frame)
        chroma = [plane[rows.start // 2 : rows.stop // 2, columns.start // 2 : columns.stop // 2] for plane in chroma]
        error = self._sharing_error(chroma)
        if error > _HARSH_ERROR:
            return self._convert_first(frame, alpha)
        return (self._colour_per_pair if error <= _MAX_SHARING_ERROR else self._colour_per_pixel)(
            [luma[rows, columns], *chroma], colours_of(frame)
        )

    def _sharing_error(self, chroma: Planes) -> float:
        """Estimate, from a few rows, the mean squared error in RGB of giving two neighbouring pixels one colour."""
        squares = 0.0
        for plane in chroma:
            sample = plane[:: len(plane) // _SAMPLED_ROWS | 1].astype(np.float32)
            steps = sample[:, self._pixel_step :] - sample[:, : -self._pixel_step]
            if not steps.size:
                return np.inf
            squares += float(np.einsum("ij,ij->", steps, steps)) / steps.size
        # Each of two pixels is off by half their step, and an error in U or V weighs about 1.25 in RGB.
        return squares / 4 * 1.25 / (16 if self._format == "yuv420p10le" else 1)

    def _colour_per_pair(self, source: Planes, colours: YuvColours) -> Planes:
        """Scale to 4:2:2, and convert the crop to RGB."""
        resizer, converter = self._per_pair
        luma, *chroma = resizer.scale(source, self._format, "yuv422p", Interpolation.BICUBLIN)
        pair, odd = divmod(self._columns.kept.start, 2)
        height, width = _round_up(self._height, 2), _round_up(odd + self._width, CONVERTER_COLUMNS)
        top = self._rows.kept.start
        planes = [cut_or_pad(luma[top:, 2 * pair :], height, width)]
        planes += [cut_or_pad(plane[top:, pair:], height, width // 2) for plane in chroma]
        rgb = converter.reformat(as_frame(planes, "yuv422p", colours), format="gbrp", threads=1)
        return [plane[: self._height, odd : odd + self._width] for plane in rgb_planes(rgb)]

    def _colour_per_pixel(self, source: Planes, colours: YuvColours) -> Planes:
        """Scale to 4:4:4, and convert the crop to RGB."""
        resizer, converter = self._per_pixel
        scaled = resizer.scale(source, self._format, "yuv444p")
        luma, *chroma = (plane[self._rows.kept.start :, self._columns.kept.start :] for plane in scaled)
        # FFmpeg has SIMD code to convert 4:2:2 but not 4:4:4. Widening luma to 16 bits makes 4:2:2 of twice the
        # width, whose even pixels, the low bytes of the result, are those of the 4:4:4 picture.
        self._wide_luma[: self._height, : self._width] = luma[: self._height, : self._width]
        planes = [self._wide_luma.view(np.uint8), *(cut_or_pad(plane, *self._wide_luma.shape) for plane in chroma)]
        rgb = converter.reformat(as_frame(planes, "yuv422p", colours), format="gbrp", threads=1)
        return [plane.view(np.uint16)[: self._height, : self._width] for plane in rgb_planes(rgb)]


def _round_up(number: int, multiple: int) -> int:
    return number + -number % multiple
