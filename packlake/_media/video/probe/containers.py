"""Recognise a container by its first bytes, and tell by its structure whether the file is whole."""

from __future__ import annotations

import struct

from packlake._errors import BadSample
from packlake._media.file_bytes import Bytes
from packlake._media.video.probe import matroska
from packlake._media.video.transport import transport_layout

HEAD_BYTES = 1024

# The only FFmpeg demuxers that are given users' bytes. None of them opens another file or a URL.
DEMUXERS = {"mp4": "mov", "mov": "mov", "mkv": "matroska", "webm": "matroska", "avi": "avi", "ts": "mpegts"}

_IMAGE_BRANDS = {b"avif", b"avis", b"heic", b"heix", b"heim", b"heis", b"hevc", b"hevx", b"mif1", b"msf1", b"crx "}
_QUICKTIME_BOXES = {b"moov", b"mdat", b"wide", b"free", b"skip", b"pnot"}
_EBML = b"\x1a\x45\xdf\xa3"
# Containers that are recognised, but not read.
_OTHER_CONTAINERS = {
    b"\0\0\1\xba": "an MPEG program stream",
    b"\0\0\1\xb3": "a bare MPEG stream",
    b"FLV\1": "Flash video",
    b"\x30\x26\xb2\x75\x8e\x66\xcf\x11": "Windows Media",
    b"OggS": "Ogg",
    b"\x06\x0e\x2b\x34\x02\x05\x01\x01": "MXF",
}


def is_video(head: bytes) -> bool:
    """Whether a file that starts with `head` is in a video container. Give 1,024 bytes, or all if it has fewer."""
    return container_format(head[:HEAD_BYTES]) is not None


def container_format(head: bytes) -> str | None:
    """Return the container of a file that starts with `head`, a key of `DEMUXERS`, or None."""
    if head[4:8] == b"ftyp":
        end = min(int.from_bytes(head[:4]), len(head))
        if _IMAGE_BRANDS & {head[at : at + 4] for at in (8, *range(16, end, 4))}:
            return None
        return "mov" if head[8:12] == b"qt  " else "mp4"
    # Old QuickTime files have no ftyp box. The first byte of a box's size tells them from text.
    if head[4:8] in _QUICKTIME_BOXES and (head[0] == 0 or head[4:8] == b"mdat"):
        return "mov"
    if head.startswith(_EBML):
        return "webm" if b"webm" in head[:64] else "mkv"
    if head.startswith(b"RIFF") and head[8:12] == b"AVI ":
        return "avi"
    return "ts" if transport_layout(head) else None


def why_unreadable(head: bytes) -> str:
    """Say why a file for which `container_format` gives None is refused, with the remedy if it is a video."""
    known = "mp4, mov, 3gp, mkv, webm, avi, ts"
    for start, name in _OTHER_CONTAINERS.items():
        if head.startswith(start):
            return (
                f"it is {name}, and the containers that can be read in parts are {known}; copy its video into one "
                "without loss (ffmpeg -fflags +genpts -i IN -c copy OUT.mkv)"
            )
    return f"it is not a video in a known container ({known})"


def check_whole(data: Bytes, container: str) -> None:
    """Refuse a file that ends early. FFmpeg reads most of these without complaint, as a shorter video."""
    end = {"mov": _boxes_end, "matroska": _elements_end, "avi": _riff_end, "mpegts": _cells_end}[DEMUXERS[container]]
    if (needed := end(data)) > len(data):
        raise BadSample(f"the file is truncated: it has {len(data):,} bytes, but needs at least {needed:,}")


def _boxes_end(data: Bytes) -> int:
    """Return how many bytes an MP4 or QuickTime file needs, by the sizes of its boxes."""
    at, has_index = 0, False
    while at + 8 <= len(data):
        size, kind = struct.unpack(">I4s", data[at : at + 8])
        if size == 1:
            size = int.from_bytes(data[at + 8 : at + 16])
        elif size == 0:
            size = len(data) - at
        if at + size > len(data) and kind in (b"moov", b"moof", b"mdat"):
            return at + size
        has_index |= kind == b"moov"
        at += max(size, 8)  # what phones append after the last box is no box, and ends the walk
    if not has_index:
        raise BadSample("the file is truncated or unfinished: its table of frames (the moov box) is missing")
    return len(data)


def _elements_end(data: Bytes) -> int:
    """Return how many bytes a Matroska file needs, by the sizes of its elements."""
    at = 0
    while at < len(data) and (element := matroska.read_element(data[at : at + matroska.MAX_HEADER_BYTES], at)):
        at = element.end or element.body  # a live recording states no sizes: step inside
        if element.body > len(data) or (element.end and element.name == matroska.SEGMENT):
            break
        if at > len(data) and element.name not in (matroska.CLUSTER, matroska.BLOCK_GROUP, matroska.BLOCK):
            return len(data)
    return at


def _riff_end(data: Bytes) -> int:
    """Return how many bytes an AVI file needs, by the sizes of its RIFF chunks."""
    at = 0
    while data[at : at + 4] == b"RIFF":
        size = int.from_bytes(data[at + 4 : at + 8], "little")
        if size == 0xFFFFFFFF:  # written to a pipe
            break
        if at + 8 + size > len(data):
            return at + 8 + size
        at += 8 + size + size % 2
    return len(data)


def _cells_end(data: Bytes) -> int:
    """Return how many bytes an MPEG-TS file needs for its last cell to be whole."""
    layout = transport_layout(data[:HEAD_BYTES])
    return len(data) + -len(data) % layout.cell_bytes if layout else len(data)
