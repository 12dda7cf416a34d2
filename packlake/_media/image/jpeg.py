"""JPEG files: their segments, their header, and the fast decoder for ordinary ones."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import NamedTuple

import simplejpeg

from packlake._media.image.orientation_tags import exif_orientation, xmp_orientation
from packlake._media.resample import Pixels

START_OF_SCAN, END_MARKER = 0xDA, 0xD9
_BASELINE, _EXIF, _PROFILE, _ADOBE = 0xC0, 0xE1, 0xE2, 0xEE
# Not those that stand within a scan's data: a stuffed zero, a restart marker, or fill.
_MARKER = re.compile(rb"\xff[^\x00\x01\xd0-\xd7\xff]")
_COMMON_SAMPLINGS = (b"\x11", b"\x11\x11\x11", b"\x21\x11\x11", b"\x22\x11\x11")  # grey, 4:4:4, 4:2:2, 4:2:0
FRAME_MARKERS = frozenset(range(0xC0, 0xD0)) - {0xC4, 0xC8, 0xCC}
END_OF_IMAGE = b"\xff\xd9"
_XMP = b"http://ns.adobe.com/xap/1.0/\0"


class JpegHeader(NamedTuple):
    """A JPEG's stored size, its EXIF orientation from 1 to 8, and its ICC profile, which may be empty."""

    width: int
    height: int
    orientation: int
    profile: bytes


def segments(data: bytes) -> Iterator[tuple[int, int, int]]:
    """Yield each marker of a JPEG file, with where its segment starts and stops, up to the closing marker.

    What lies between segments is skipped: a scan's coded data, or bytes that do not belong there.
    """
    stop = 2
    while match := _MARKER.search(data, stop):
        start = match.start()
        if (marker := data[start + 1]) == END_MARKER:
            yield marker, start, start + 2
            return
        stop = start + 2 + int.from_bytes(data[start + 2 : start + 4])
        yield marker, start, stop


def _header_segments(data: bytes) -> Iterator[tuple[int, int, int]]:
    """Yield the segments up to that of the first scan, for as long as only fill bytes lie between them."""
    last_stop = 2
    for marker, start, stop in segments(data):
        if start + 4 > len(data) or (start != last_stop and data[last_stop:start].strip(b"\xff")):
            return
        yield marker, start, stop
        if marker == START_OF_SCAN:
            return
        last_stop = stop


def read_header(data: bytes, bits: int = 8, *, xmp: bool = True) -> JpegHeader | None:
    """Return a JPEG's header, or None unless it is well-formed, of grey or colour, and has so many bits.

    The orientation is that of the EXIF data or, if that states none and `xmp` is true, that of the XMP packet.
    """
    marker, frame, exif, packet, profile = 0, b"", b"", b"", []
    for marker, at, stop in _header_segments(data):
        if marker in FRAME_MARKERS:
            frame = data[at + 4 : at + 10]
        elif marker == _EXIF:
            if not exif and data.startswith(b"Exif\0\0", at + 4):
                exif = data[at + 4 : stop]
            elif xmp and data.startswith(_XMP, at + 4):
                packet = data[at + 4 : stop]
        elif marker == _PROFILE and data.startswith(b"ICC_PROFILE\0", at + 4):
            profile.append(data[at + 16 : stop])  # its number, the number of pieces, the piece
    if marker != START_OF_SCAN or len(frame) < 6 or frame[0] != bits or frame[5] not in (1, 3):
        return None
    icc = b"".join(piece[2:] for piece in sorted(profile)) if profile else b""
    if icc[16:20] == b"GRAY" and frame[5] != 1:
        icc = b""
    orientation = (exif and exif_orientation(exif)) or (packet and xmp_orientation(packet)) or 1
    return JpegHeader(int.from_bytes(frame[3:5]), int.from_bytes(frame[1:3]), orientation, icc)


def has_closing_marker(data: bytes) -> bool:
    """Tell whether a JPEG has a closing marker after its header. That of a thumbnail in the header does not count."""
    if data.endswith(END_OF_IMAGE):
        return True
    return data.find(END_OF_IMAGE, max(stop for _, _, stop in _header_segments(data))) >= 0


def is_plain_baseline(data: bytes) -> bool:
    """Tell whether hardware decoders take a JPEG: whole, baseline, in one scan, and grey or commonly sampled YCbCr."""
    frame = scan = b""
    for marker, at, stop in _header_segments(data):
        if marker == _BASELINE:
            frame = data[at + 9 : stop]  # the number of components; then each one's name, sampling and table
        elif marker == _ADOBE and data.startswith(b"Adobe", at + 4) and data[stop - 1] == 0:  # it holds RGB
            return False
        elif marker == START_OF_SCAN:
            scan = data[at + 4 : stop]
    is_common = frame[2::3] in _COMMON_SAMPLINGS and frame[1::3] != b"RGB"
    return is_common and scan[:1] == frame[:1] and has_closing_marker(data)


def decode(data: bytes, header: JpegHeader, shrink: int) -> Pixels | None:
    """Return a JPEG's RGB pixels at 1/`shrink` of its size (1, 2, 4 or 8), rounded up.

    None means that the file is irregular: `decode_stored` tells whether it is damaged, and else decodes it.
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
