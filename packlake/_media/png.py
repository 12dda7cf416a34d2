"""The fast path for plain RGB PNG files: FFmpeg undoes their row filters a third faster than Pillow does."""

from __future__ import annotations

from packlake._media.resample import Pixels

# Any other chunk may change the pixels (tRNS, iCCP, eXIf, acTL), or is rare enough to leave to Pillow.
_HARMLESS = {b"IHDR", b"IDAT", b"IEND", b"pHYs", b"tIME", b"tEXt", b"sRGB", b"gAMA", b"cHRM", b"bKGD"}
_EIGHT_BIT_RGB = b"\x08\x02"


def decode(data: bytes) -> Pixels | None:
    """None where Pillow should do it. It is for files that ingest has checked: FFmpeg forgives more than Pillow."""
    if data[24:26] != _EIGHT_BIT_RGB:
        return None
    at = 8
    while data[at + 4 : at + 8] != b"IEND":
        if data[at + 4 : at + 8] not in _HARMLESS:
            return None
        at += 12 + int.from_bytes(data[at : at + 4])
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
    return frames[0].to_ndarray() if frames and frames[0].format.name == "rgb24" else None
