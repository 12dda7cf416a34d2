"""A folder of frames as one video: a plain tar of the original image files, with the rate in its comment."""

from __future__ import annotations

import io
import math
import re
import tarfile
from collections.abc import Iterable, Iterator, Sequence
from fractions import Fraction

import numpy as np

from packlake._errors import BadSample, PacklakeError, check_number
from packlake._media.file_bytes import ReadBytes
from packlake._media.image import decode_image, probe_image
from packlake._media.video.extents import extent_columns, extent_of, read_extents, stored_extents
from packlake._media.video.index import FrameIndex, build_index
from packlake._media.video.info import VideoInfo, check_frame_size
from packlake._media.video.probe.timing import constant_timing
from packlake._plan.crop import Crop

_COMMENT = "packlake frames, fps="
_STATED_RATE = re.compile(rb"\d+ comment=" + _COMMENT.encode() + rb"(\d+(?:\.\d+)?(?:e[-+]\d+)?)\n")


def pack_frames(frames: Iterable[tuple[str, bytes]], fps: float) -> bytes:
    """Pack (name, image file) pairs, in the order in which they are shown. Equal input gives equal bytes."""
    if not (rate := check_number("fps", fps)):
        raise PacklakeError("fps must be more than 0.")
    packed = io.BytesIO()
    with tarfile.open(
        fileobj=packed, mode="w", encoding="utf-8", pax_headers={"comment": f"{_COMMENT}{rate!r}"}
    ) as tar:
        for name, data in frames:
            member = tarfile.TarInfo(name)  # with no time and no owner
            member.size = len(data)
            tar.addfile(member, io.BytesIO(data))
    return packed.getvalue()


def is_packed_frames(head: bytes) -> bool:
    """Whether a file that starts with `head` was written by `pack_frames`."""
    return head[257:262] == b"ustar" and _STATED_RATE.match(head, tarfile.BLOCKSIZE) is not None


def probe_frames(data: bytes) -> VideoInfo:
    """Check every image of a tar that `pack_frames` wrote, and build its frame index."""
    stated = _STATED_RATE.match(data, tarfile.BLOCKSIZE)
    rate = float(stated[1]) if stated else 0
    if not 0 < rate < math.inf:
        raise BadSample("the packed frames have no rate")
    members = _members(data)
    first = None
    for member in members:
        try:
            image = probe_image(data[member.offset_data : member.offset_data + member.size])
        except BadSample as error:
            raise BadSample(f"frame {member.name}: {error}") from error
        first = first or image
        check_frame_size(image.width, image.height)
        if (image.width, image.height) != (first.width, first.height):
            raise BadSample(
                f"frame {member.name} is {image.width}x{image.height}, "
                f"but {members[0].name} is {first.width}x{first.height}"
            )
    if first is None:
        raise BadSample("the folder has no frames")
    near = Fraction(rate).limit_denominator(1001)
    timing = constant_timing(len(members), near if float(near) == rate else Fraction(rate))
    extents = [extent_of(data, member.offset_data, member.size) for member in members]
    index = build_index({"kind": "frames", "codec": first.format}, timing.seconds, extent_columns(extents))
    return VideoInfo(
        "frames", first.width, first.height, len(members), rate, timing.duration, first.format, False, index
    )


def folder_pictures(
    read: ReadBytes, index: FrameIndex, wanted: Sequence[int], crop: Crop, background: tuple[int, int, int]
) -> Iterator[np.ndarray]:
    """Yield the frames with these rising numbers, cropped, as (3, height, width)."""
    for data in read_extents(read, stored_extents(index, wanted)):
        yield decode_image(bytes(data), crop, background=background).transpose(2, 0, 1)


def _members(data: bytes) -> list[tarfile.TarInfo]:
    """Return the files in a tar of frames. Raises `BadSample` unless it is whole."""
    # After the comment of an archive without members, tarfile insists on finding one.
    if not any(data[2 * tarfile.BLOCKSIZE : 3 * tarfile.BLOCKSIZE]):
        return []
    try:
        with tarfile.open(fileobj=io.BytesIO(data), mode="r:", encoding="utf-8") as tar:
            members = [member for member in tar if member.isfile()]
    except tarfile.TarError as error:
        raise BadSample(f"the packed frames are truncated or damaged ({error})") from error
    if len(data) % tarfile.BLOCKSIZE or any(data[-2 * tarfile.BLOCKSIZE :]):
        raise BadSample("the packed frames are truncated")
    return members
