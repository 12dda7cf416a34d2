"""The fast path for ordinary JPEG files."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import simplejpeg

from packlake._media.image.orientation_tags import exif_orientation, xmp_orientation
from packlake._media.resample import Pixels

_BASELINE, _START_OF_SCAN, _EXIF, _PROFILE, _ADOBE, _FILL = 0xC0, 0xDA, 0xE1, 0xE2, 0xEE, 0xFF
_COMMON_SAMPLINGS = (b"\x11", b"\x11\x11\x11", b"\x21\x11\x11", b"\x22\x11\x11")  # grey, 4:4:4, 4:2:2, 4:2:0
FRAME_MARKERS = frozenset(range(0xC0, 0xD0)) - {0xC4, 0xC8, 0xCC}
END_OF_IMAGE = b"\xff\xd9"
_XMP = b"http://ns.adobe.com/xap/1.0/\0"


class JpegHeader(NamedTuple):
    width: int
    height: int
    orientation: int
    profile: bytes


def segments(data: bytes) -> Iterator[tuple[int, int, int]]:
    """Each marker with where its segment starts and stops, up to the start of the first scan."""
    at = 2
    while at + 4 <= len(data) and data[at] == 0xFF:
        marker = data[at + 1]
        stop = at + 1 if marker == _FILL else at + 2 + int.from_bytes(data[at + 2 : at + 4])
        yield marker, at, stop
        if marker == _START_OF_SCAN:
            return
        at = stop


def read_header(data: bytes, bits: int = 8, *, xmp: bool = True) -> JpegHeader | None:
    """Return None unless this is a well-formed JPEG of grey or colour, with so many bits.

    The orientation is that of the EXIF data or, if that states none and `xmp` is true, that of the XMP packet.
    """
    marker, frame, exif, packet, profile = 0, b"", b"", b"", []
    for marker, at, stop in segments(data):
        if marker in FRAME_MARKERS:
            frame = data[at + 4 : at + 10]
        elif marker == _EXIF:
            if not exif and data.startswith(b"Exif\0\0", at + 4):
                exif = data[at + 4 : stop]
            elif xmp and data.startswith(_XMP, at + 4):
                packet = data[at + 4 : stop]
        elif marker == _PROFILE and data.startswith(b"ICC_PROFILE\0", at + 4):
            profile.append(data[at + 16 : stop])  # its number, the number of pieces, the piece
    if marker != _START_OF_SCAN or len(frame) < 6 or frame[0] != bits or frame[5] not in (1, 3):
        return None
    icc = b"".join(piece[2:] for piece in sorted(profile)) if profile else b""
    if icc[16:20] == b"GRAY" and frame[5] != 1:
        icc = b""
    orientation = (exif and exif_orientation(exif)) or (packet and xmp_orientation(packet)) or 1
    return JpegHeader(int.from_bytes(frame[3:5]), int.from_bytes(frame[1:3]), orientation, icc)


def has_closing_marker(data: bytes) -> bool:
    """Whether one follows the header. That of a thumbnail within the header does not count."""
    return data.endswith(END_OF_IMAGE) or data.find(END_OF_IMAGE, max(stop for _, _, stop in segments(data))) >= 0


def is_plain_baseline(data: bytes) -> bool:
    """Whether hardware decoders take a file: whole, baseline, in one scan, and grey or commonly sampled YCbCr."""
    frame = scan = b""
    for marker, at, stop in segments(data):
        if marker == _BASELINE:
            frame = data[at + 9 : stop]  # the number of components; then each one's name, sampling and table
        elif marker == _ADOBE and data.startswith(b"Adobe", at + 4) and data[stop - 1] == 0:  # it holds RGB
            return False
        elif marker == _START_OF_SCAN:
            scan = data[at + 4 : stop]
    is_common = frame[2::3] in _COMMON_SAMPLINGS and frame[1::3] != b"RGB"
    return is_common and scan[:1] == frame[:1] and has_closing_marker(data)


def decode(data: bytes, header: JpegHeader, shrink: int) -> Pixels | None:
    """Return RGB at 1/`shrink` of the size (1, 2, 4 or 8), rounded up.

    None means that the file is irregular: `image.decode_stored` tells whether it is damaged, and else decodes it.
    """
    width, height = -(-header.width // shrink), -(-header.height // shrink)
    limits = {"min_width": width, "min_height": height} if shrink > 1 else {}
    try:
        pixels = simplejpeg.decode_jpeg(data, "RGB", strict=True, **limits)
    except ValueError as error:
        if "end of JPEG file" in str(error) and not data.endswith(END_OF_IMAGE):
            return decode(data + END_OF_IMAGE, header, shrink)  # whole, if the closing marker was all that it lacked
        return None
    return pixels if pixels.shape[:2] == (height, width) else None
