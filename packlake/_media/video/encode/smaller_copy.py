"""Encoding a smaller copy of a video, with the same frame numbers and times, from which any clip decodes quickly."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from fractions import Fraction
from functools import cache
from typing import IO

import av
import numpy as np
from av.video.reformatter import Colorspace, VideoReformatter

from packlake._errors import BadSample
from packlake._media.file_bytes import ReadBytes
from packlake._media.geometry import Orientation
from packlake._media.video.decode.clip import clip_pictures
from packlake._media.video.decode.decoder import decode_frames
from packlake._media.video.decode.painter import FramePainter
from packlake._media.video.decode.planes import LIMITED_RANGE, as_frame, blank_plane, may_be_transparent, padded_planes
from packlake._media.video.encode.mp4 import TICK_SECONDS, rising_stamps, writing_mp4
from packlake._media.video.frame_format import BT709
from packlake._media.video.index import FrameIndex, revised_index
from packlake._plan.crop import Crop

KEYFRAME_INTERVAL = 12
# The bytes of a copy depend on the encoder's threads, so those go by the video and not by the machine.
_LONG_VIDEO_FRAMES, _LONG_VIDEO_THREADS = 2000, 4
_PEEK = Crop(16, 16, 0, 0, 16, 16)


def is_transparent(read: ReadBytes, index: FrameIndex) -> bool:
    """Tell whether the background shows in any frame of a video. It is decoded only if its format allows that."""
    if index.kind == "stream" and not index.header["alpha"]:
        frame, _ = next(decode_frames(read, index, index.checked_numbers([0]), allow_concealed=True))
        if not may_be_transparent(frame.format):
            return False
    on_white, on_black = (clip_pictures(read, index, _PEEK, background=(level,) * 3) for level in (255, 0))
    return any((white != black).any() for white, black in zip(on_white, on_black, strict=True))


def encode_copy(pictures: Iterable[np.ndarray], seconds: np.ndarray, file: IO[bytes], quality: int) -> None:
    """Write (3, height, width) RGB pictures to a file, as H.264 in mp4. An odd side gets its last line twice.

    There are no B-frames, no deblocking and no arithmetic coding, which would double the time that decoding takes.
    """
    rate_factor = 18 + (90 - quality) * (0.3 if quality < 90 else 1)
    options = {"preset": "veryfast", "tune": "fastdecode", "crf": f"{rate_factor:g}", "bf": "0"}
    # A clock that stands still or goes back is no reason to fail: the copy's index gets the original's own times.
    stamps = rising_stamps(seconds, TICK_SECONDS)
    rate = Fraction((len(seconds) - 1) / seconds[-1]).limit_denominator(1001) if seconds[-1] > 0 else 0
    threads = _LONG_VIDEO_THREADS if len(seconds) >= _LONG_VIDEO_FRAMES else 1
    to_yuv: Callable[[np.ndarray], av.VideoFrame] | None = None
    with writing_mp4(file, "no copy of it can be encoded") as container:
        stream = container.add_stream("libx264", rate or 1, options=options | {"g": str(KEYFRAME_INTERVAL)})
        codec = stream.codec_context
        codec.time_base, codec.thread_count, codec.thread_type = TICK_SECONDS, threads, "FRAME"
        codec.colorspace = codec.color_primaries = codec.color_trc = BT709
        codec.color_range = LIMITED_RANGE
        for picture, stamp in zip(pictures, stamps, strict=True):
            _, height, width = picture.shape
            to_yuv = to_yuv or _YuvConverter(height, width, lift=0 if height % 2 else _rounding_loss())
            frame = to_yuv(picture)
            frame.pts, frame.time_base = int(stamp), TICK_SECONDS
            if not codec.is_open:
                stream.width, stream.height = frame.width, frame.height
            container.mux(stream.encode(frame))
        container.mux(stream.encode())


def index_of_copy(probed: bytes, original: FrameIndex, width: int, height: int) -> bytes:
    """Return a copy's probed frame index with the original's times, and without the line that made a side even."""
    index = FrameIndex(probed)
    if index.frames != original.frames:
        raise BadSample(f"its copy has {index.frames:,} frames in place of {original.frames:,}")
    return revised_index(index, {"visible": [0, 0, width, height]}, original.seconds)


class _YuvConverter:
    """Turns pictures of one size into 4:2:0 frames of BT.709 with even sides, whose luma is raised by `lift`."""

    def __init__(self, height: int, width: int, lift: int) -> None:
        self._planes = [blank_plane(height + height % 2, width + width % 2) for _ in range(3)]
        self._reformatter, self._lift = VideoReformatter(), lift

    def __call__(self, picture: np.ndarray) -> av.VideoFrame:
        _, height, width = picture.shape
        for plane, channel in zip(self._planes, (1, 2, 0), strict=True):  # `gbrp` has green first
            plane[:height, :width] = picture[channel]
            plane[height:], plane[:, width:] = plane[height - 1], plane[:, width - 1 : width]
            plane[height:, width:] = plane[height - 1, width - 1]
        frame = self._reformatter.reformat(
            as_frame(self._planes, "gbrp"),
            format="yuv420p",
            dst_colorspace=Colorspace.ITU709,
            dst_color_range=LIMITED_RANGE,
            threads=1,
        )
        padded_planes(frame)[0] += np.uint8(self._lift)
        return frame


@cache
def _rounding_loss() -> int:
    """Return the levels by which the conversion to RGB darkens a picture of an even height, as x86's rounds down.

    A copy's pixels go through it twice, and would be darker than the original's.
    """
    stripes = np.random.default_rng(0).integers(64, 192, (3, 1, 32), np.uint8).repeat(16, axis=1).repeat(8, axis=2)
    painted = np.empty_like(stripes)
    painter = FramePainter(Crop(256, 16, 0, 0, 256, 16), Orientation(), (0, 0, 0))
    painter.paint(_YuvConverter(16, 256, lift=0)(stripes), None, painted)
    return max(0, round(float(stripes.mean() - painted.mean())))
