"""Turning decoded frames into cropped, upright RGB, doing the least work that gives the right pixels."""

from __future__ import annotations

import av
import numpy as np
from av.video.reformatter import Interpolation, VideoReformatter

from packlake._errors import BadSample
from packlake._media.geometry import Orientation, resizes_for_ffmpeg
from packlake._media.tonemap import WIDE_PRIMARIES, is_hdr, to_srgb_primaries, tone_map
from packlake._media.video.decode.planes import (
    CONVERTER_COLUMNS,
    Conversion,
    Planes,
    Resizer,
    as_frame,
    blank_plane,
    colours_of,
    cut_or_pad,
    may_be_transparent,
    padded_planes,
    rgb_planes,
)
from packlake._media.video.decode.yuv_shrinker import YuvShrinker
from packlake._plan.crop import Crop

_SIMD_CONVERTED = {"yuv420p": "yuv420p", "yuvj420p": "yuv420p", "yuv422p": "yuv422p", "yuvj422p": "yuv422p"}


class FramePainter:
    """Paints the frames of one clip, one after another. It keeps FFmpeg's scalers from frame to frame."""

    def __init__(self, crop: Crop, orientation: Orientation, background: tuple[int, int, int]) -> None:
        self._crop = orientation.stored_crop(crop)
        self._orientation = orientation._replace(mirror_x=orientation.mirror_x != crop.flipped)
        self._background = background
        self._unturned = np.empty((self._crop.height, self._crop.width), np.uint8)
        self._frame_kind: tuple[object, ...] = ()
        self._conversion: Conversion

    def paint(self, frame: av.VideoFrame, alpha: av.VideoFrame | None, picture: np.ndarray) -> None:
        """Fill `picture`, uint8 of (3, height, width). A frame of another size than the first is stretched like it."""
        kind = (frame.width, frame.height, frame.format.name, is_hdr(frame), alpha is None)
        if kind != self._frame_kind:
            self._frame_kind, self._conversion = kind, self._choose_conversion(frame, alpha)
        try:
            planes = self._conversion(frame, alpha)
        except av.FFmpegError as error:
            raise BadSample(
                f"its colours ({frame.format.name}, matrix {frame.colorspace}) cannot be converted to RGB"
            ) from error
        if frame.color_primaries in WIDE_PRIMARIES and not is_hdr(frame):
            planes = to_srgb_primaries([plane.astype(np.uint8, copy=False) for plane in planes], frame.color_primaries)
        for plane, target in zip(planes, picture, strict=True):
            self._turn(plane, target)

    def _choose_conversion(self, frame: av.VideoFrame, alpha: av.VideoFrame | None) -> Conversion:
        if is_hdr(frame):
            return _ScaleThenToneMap(self._crop)
        convert_first = _ConvertThenScale(frame, self._crop, self._background)
        if alpha is None and YuvShrinker.suits(frame, self._crop):
            return YuvShrinker(frame, self._crop, convert_first)
        return convert_first

    def _turn(self, plane: np.ndarray, target: np.ndarray) -> None:
        """Copy a plane into `target`, transposed and mirrored as it is to be shown."""
        transposed, mirror_x, mirror_y = self._orientation
        if mirror_y:
            target = target[::-1]
        if mirror_x and not transposed and target.shape[1] % 8 == 0 and target.strides[1] == 1:
            # Swapping the bytes of 8-byte words is several times faster than copying bytes backwards.
            np.copyto(self._unturned, plane, casting="unsafe")
            target.view("<u8")[:] = self._unturned.view(">u8")[:, ::-1]
        else:
            plane = plane.T if transposed else plane
            np.copyto(target, plane[:, ::-1] if mirror_x else plane, casting="unsafe")


class _ConvertThenScale:
    """The conversion that suits any SDR frame: to RGB as a plain decode does, over the background, then scaled."""

    def __init__(self, frame: av.VideoFrame, crop: Crop, background: tuple[int, int, int]) -> None:
        self._resizer = Resizer(*resizes_for_ffmpeg(crop, frame.width, frame.height, step=1))
        self._converter = VideoReformatter()
        self._background = background
        self._format = "gbrap" if may_be_transparent(frame.format) else "gbrp"

    def __call__(self, frame: av.VideoFrame, alpha: av.VideoFrame | None) -> Planes:
        height, width = frame.height, frame.width
        planes = rgb_planes(self._converter.reformat(_widened_to_whole_blocks(frame), format=self._format, threads=1))
        if alpha is not None:
            planes.append(cut_or_pad(padded_planes(alpha)[0], height, width))
        if len(planes) > 3:
            opacity = planes[3][:height, :width].astype(np.uint16)
            clear = 255 - opacity
            filled = [blank_plane(height, width) for _ in range(3)]
            for target, plane, behind in zip(filled, planes, self._background, strict=False):
                target[:] = (plane[:height, :width] * opacity + clear * behind + 127) // 255
            planes = filled
        return self._resizer.resize(planes)


class _ScaleThenToneMap:
    """The conversion for HDR: the signal is scaled and made RGB with 12 bits, and then the crop is mapped to SDR."""

    def __init__(self, crop: Crop) -> None:
        self._crop = crop
        self._scaler = VideoReformatter()

    def __call__(self, frame: av.VideoFrame, alpha: av.VideoFrame | None) -> Planes:
        resized_width, resized_height, left, top, width, height = self._crop[:6]
        scaled = self._scaler.reformat(
            frame, resized_width, resized_height, "gbrp12le", interpolation=Interpolation.BICUBIC, threads=1
        )
        planes = [plane[top : top + height, left : left + width] for plane in rgb_planes(scaled)]
        return tone_map(planes, frame.color_trc, frame.color_primaries)


def _widened_to_whole_blocks(frame: av.VideoFrame) -> av.VideoFrame:
    """Widen a frame into its padding, if the SIMD converter would otherwise miss its last columns."""
    pixel_format = _SIMD_CONVERTED.get(frame.format.name)
    if pixel_format is None or frame.width % CONVERTER_COLUMNS == 0 or frame.height % 2:
        return frame
    width = frame.width + -frame.width % CONVERTER_COLUMNS
    luma, *chroma = padded_planes(frame)
    planes = [cut_or_pad(luma, len(luma), width), *(cut_or_pad(plane, len(plane), width // 2) for plane in chroma)]
    return as_frame(planes, pixel_format, colours_of(frame))
