"""PNG files: a fast path for plain RGB ones, and making the others fit for Pillow."""

from __future__ import annotations

from collections.abc import Iterator
from typing import cast

from packlake._media.resample import Pixels

# Any other chunk may change the pixels (tRNS, iCCP, eXIf, acTL), or is rare enough to leave to Pillow.
_HARMLESS = {b"IHDR", b"IDAT", b"IEND", b"pHYs", b"tIME", b"tEXt", b"sRGB", b"gAMA", b"cHRM", b"bKGD"}
_TEXT = (b"tEXt", b"zTXt", b"iTXt")
_EIGHT_BIT_RGB = b"\x08\x02"


def decode(data: bytes) -> Pixels | None:
    """FFmpeg undoes the row filters a third faster than Pillow does. None where Pillow should do it.

    It is for files that ingest has checked: FFmpeg forgives more than Pillow.
    """
    names = [name for name, _, _ in _chunks(data)]
    if data[24:26] != _EIGHT_BIT_RGB or names[-1:] != [b"IEND"] or not _HARMLESS.issuperset(names):
        return None
    try:
        import av
    except ImportError:  # on a bare GPU machine
        return None
    decoder = av.CodecContext.create("png", "r")
    decoder.thread_count = 1
    try:
        frames = decoder.decode(av.Packet(data))
    except av.FFmpegError:
        return None
    return cast(Pixels, frames[0].to_ndarray()) if frames and frames[0].format.name == "rgb24" else None


def without_text(data: bytes) -> bytes:
    """Pillow refuses a PNG with over 1 MB of text, and image generators embed whole workflows as text."""
    kept, keep_from = [], 0
    for name, at, stop in _chunks(data):
        if name in _TEXT:
            kept.append(data[keep_from:at])
            keep_from = stop
    return b"".join([*kept, data[keep_from:]]) if kept else data


def _chunks(data: bytes) -> Iterator[tuple[bytes, int, int]]:
    """Each one's name, and where it starts and stops."""
    at = 8
    while at + 8 <= len(data):
        name, stop = data[at + 4 : at + 8], at + 12 + int.from_bytes(data[at : at + 4])
        yield name, at, stop
        if name == b"IEND" or not name.isalpha():  # the end, or damage such as a run of zeros
            return
        at = stop
