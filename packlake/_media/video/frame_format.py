"""What a stream's frames are like as the decoder gives them, and what they need before they can be shown."""

from __future__ import annotations

from collections.abc import Mapping
from functools import cache
from typing import Any, NamedTuple

import av

from packlake._media.file_bytes import ReadBytes
from packlake._media.tonemap import HDR_TRANSFERS, WIDE_PRIMARIES
from packlake._media.video.animation import has_converted_colours
from packlake._media.video.containers.aperture import Rectangle, stated_aperture
from packlake._media.video.decode.decoder import decode_frames
from packlake._media.video.decode.planes import colours_of
from packlake._media.video.dolby_vision import refuse_dolby_only_colours
from packlake._media.video.index import FrameIndex

# Matrices and primaries have the numbers of ITU-T H.273, as in FFmpeg.
BT709, BT601, BT2020 = 1, 6, 9
UNTAGGED_MATRICES = (0, 2, 3)  # identity, unspecified and reserved: none says how YUV becomes RGB
_HD_WIDTH, _HD_HEIGHT = 1280, 720
_MAX_UNCUT_COLUMNS = 64


class FrameFormat(NamedTuple):
    """The size, pixel format and colour tags of a decoded frame, in FFmpeg's names and numbers."""

    width: int
    height: int
    pixel_format: str
    tagged_matrix: int
    range: int
    primaries: int
    transfer: int
    interlaced: bool

    @classmethod
    def of(cls, frame: av.VideoFrame) -> FrameFormat:
        """Return the format of a decoded frame."""
        tags = (*colours_of(frame), frame.color_primaries, frame.color_trc)
        return cls(frame.width, frame.height, frame.format.name, *tags, bool(frame.interlaced_frame))

    @property
    def is_untagged(self) -> bool:
        """Whether the frame is YUV or grey, and does not say by which matrix it becomes RGB."""
        return self.tagged_matrix in UNTAGGED_MATRICES and not _is_rgb(self.pixel_format)

    @property
    def matrix(self) -> int:
        """The tagged matrix. Without one it follows from the size, as in players: BT.709 for HD, else BT.601."""
        if not self.is_untagged:
            return self.tagged_matrix
        if self.primaries == BT2020:
            return BT2020
        return BT709 if self.width >= _HD_WIDTH or self.height >= _HD_HEIGHT else BT601


@cache
def _is_rgb(pixel_format: str) -> bool:
    return av.VideoFormat(pixel_format).is_rgb


class StreamFormat(NamedTuple):
    """A stream's first frame, and the part that is shown of it and of every other frame of its size."""

    frame: FrameFormat
    visible: Rectangle

    @property
    def is_cropped(self) -> bool:
        """Whether only a part of each frame is shown."""
        return self.visible != (0, 0, self.frame.width, self.frame.height)

    def header(self) -> dict[str, Any]:
        """Return the items of a frame index's header that store this format."""
        return {"first_frame": self.frame._asdict(), "visible": list(self.visible)}


def measure_format(read: ReadBytes, known_bytes: int, header: Mapping[str, Any], first: av.VideoFrame) -> StreamFormat:
    """Work out a stream's format from its first frame and its container, a file of at least `known_bytes`."""
    # To keep rows aligned in memory, FFmpeg leaves in the frame some of the columns that a codec crops on the left.
    uncut = first.width - header["width"]
    if not (
        header["codec"] in ("h264", "hevc") and first.height == header["height"] and 0 < uncut < _MAX_UNCUT_COLUMNS
    ):
        uncut = 0
    visible = Rectangle(0, 0, first.width - uncut, first.height)
    if not header["transport"]:
        visible = stated_aperture(read, known_bytes, visible.width, visible.height)
    return StreamFormat(FrameFormat.of(first), visible._replace(left=visible.left + uncut))


def stream_format(read: ReadBytes, index: FrameIndex, decoded: av.VideoFrame | None = None) -> StreamFormat:
    """Return the format that a stream's index stores, or find it from the file if the index has none.

    Finding it reads the container's header and decodes the first frame, unless any `decoded` frame can stand for it.
    """
    header = index.header
    if "first_frame" in header:
        return StreamFormat(FrameFormat(**header["first_frame"]), Rectangle(*header["visible"]))
    if decoded is None or (decoded.width, decoded.height) != (header["width"], header["height"]):
        decoded, _ = next(decode_frames(read, index, [0], allow_concealed=True))
    refuse_dolby_only_colours(read, index, decoded)
    packets = header["packets"]
    known_bytes = int((index.column("offset", packets).astype("u8") + index.column("size", packets)).max())
    frame, visible = measure_format(read, known_bytes, header, decoded)
    # The lake holds the size of the whole frame, and crops are planned for that shape. So that nothing is stretched,
    # the middle of the visible part is shown, in that shape.
    scale = min(visible.width / frame.width, visible.height / frame.height)
    width, height = max(1, round(frame.width * scale)), max(1, round(frame.height * scale))
    left, top = visible.left + (visible.width - width) // 2, visible.top + (visible.height - height) // 2
    return StreamFormat(frame, Rectangle(left, top, width, height))


def pixel_revision(read: ReadBytes, index: FrameIndex) -> int:
    """Return 1 if this video's pixels differ from those that the first release decoded, else 0.

    Whatever is computed from the pixels and stored must be keyed on this number. `read` is called only for an index
    that the first release wrote, as `stream_format` and `has_converted_colours` say.
    """
    if index.kind != "stream":
        return int(index.kind == "animation" and has_converted_colours(read, index))
    stream = stream_format(read, index)
    frame = stream.frame
    has_colour = len(av.VideoFormat(frame.pixel_format).components) >= 3
    return int(
        stream.is_cropped
        or frame.interlaced
        or (frame.is_untagged and frame.matrix != BT601 and has_colour)
        or (frame.primaries in WIDE_PRIMARIES and frame.transfer not in HDR_TRANSFERS)
        or (frame.pixel_format == "pal8" and index.header["codec"] not in ("png", "apng", "gif", "bmp", "tiff"))
    )
