"""Recognising a video's container by its first bytes."""

from __future__ import annotations

from packlake._media.video.containers.transport import transport_layout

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
