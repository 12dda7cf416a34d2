"""Telling a damaged JPEG from one that is only irregular.

libjpeg fills in whatever is missing, and reports only its first warning. So a file that draws a warning is reduced to
its tables and scans, which leaves no harmless warning to hide a serious one, and is then decoded again.
"""

from __future__ import annotations

import io
import re
from collections.abc import Callable
from itertools import chain, pairwise
from typing import NamedTuple

import simplejpeg
from PIL import Image

from packlake._errors import BadSample
from packlake._media.image.jpeg import END_MARKER, END_OF_IMAGE, FRAME_MARKERS, START_OF_SCAN, segments

_RESTART = re.compile(rb"(\xff[\xd0-\xd7])")
_MP4_TRAILER = re.compile(rb"\0\0\0.ftyp", re.DOTALL)
_SPARE_BYTES_WARNING = re.compile(r"(\d+) extraneous bytes before marker 0x(\w\w)")
_SIGNS_OF_DAMAGE = ("premature end", "bad huffman", "bad arithmetic", "instead of rst")
_TABLES, _METADATA = (0xC4, 0xCC, 0xDB, 0xDD), (*range(0xE0, 0xF0), 0xDC, 0xFE)
_SEQUENTIAL, _PROGRESSIVE = (0xC0, 0xC1, 0xC9), (0xC2, 0xCA)
_ALL_COEFFICIENTS = b"\0\x3f\0"
# Some cameras write a few bytes too many. A decoder that damage has thrown out of step has more left over.
_MOST_SPARE_BYTES = 4


class _Scans(NamedTuple):
    """A JPEG reduced to what decides its pixels."""

    bare: bytes
    """The tables and scans, without a closing marker."""
    components: int
    stop: int
    """Where the last scan ends in the file."""


def checked_jpeg(data: bytes, open_jpeg: Callable[[io.BytesIO], Image.Image]) -> bytes:
    """Return the file up to the end of its pixel data, with a closing marker, or raise BadSample if it is damaged."""
    scans = _find_scans(data)
    complaint = _complaint(scans.bare, scans.components)
    if _SPARE_BYTES_WARNING.search(complaint):
        # Padding may be to spare, but it may also stand where a download or a copy stopped.
        scans = scans._replace(bare=b"".join(map(_without_padding, _RESTART.split(scans.bare))))
        complaint = _complaint(scans.bare, scans.components)
    if spare := _SPARE_BYTES_WARNING.search(complaint):
        is_closed = data.startswith(END_OF_IMAGE, scans.stop) or data.endswith(END_OF_IMAGE)
        is_trailer = not is_closed and int(spare[2], 16) == END_MARKER
        is_damaged = int(spare[1]) > _MOST_SPARE_BYTES and not is_trailer
    else:
        is_damaged = any(sign in complaint.lower() for sign in _SIGNS_OF_DAMAGE)
    if is_damaged:
        raise BadSample(f"the JPEG data is cut off or damaged ({complaint})")
    if complaint and _wants_more(scans.bare, open_jpeg):
        raise BadSample("the JPEG data is cut off")
    return data[: scans.stop] + END_OF_IMAGE


def _find_scans(data: bytes) -> _Scans:
    """Return a JPEG's tables and scans. Raises `BadSample` if a scan that it needs is missing."""
    pieces, stop = [data[:2]], 0
    frame_marker, components = 0, b""
    unfinished: set[int] = set()  # the components whose last scan is still to come
    file_end = END_MARKER, len(data), len(data)
    for (marker, start, at), (_, next_start, _) in pairwise(chain(segments(data), [file_end])):
        if marker == END_MARKER or (stop and marker not in (START_OF_SCAN, *_TABLES, *_METADATA)):
            break
        segment = data[start:at]
        if marker in FRAME_MARKERS:
            frame_marker, components = marker, segment[10::3]
            unfinished = set(components)
        if marker == START_OF_SCAN:
            if frame_marker in _SEQUENTIAL:  # some phones write zeros here, which mean nothing but draw a warning
                segment = segment[:-3] + _ALL_COEFFICIENTS
            if frame_marker not in _PROGRESSIVE or (segment[-2] == 63 and segment[-1] & 15 == 0):
                unfinished -= set(segment[5:-3:2])
            trailer = _MP4_TRAILER.search(data, at, next_start)  # the video of a phone's motion photo
            stop = trailer.start() if trailer else next_start
            pieces += [segment, data[at:stop]]
            if trailer or (frame_marker not in _PROGRESSIVE and not unfinished):
                break
        elif marker not in _METADATA:
            pieces.append(segment)
    if not stop or (unfinished and not data.startswith(END_OF_IMAGE, stop)):
        raise BadSample("the JPEG data is cut off or damaged")
    return _Scans(b"".join(pieces), len(components), stop)


def _complaint(bare: bytes, components: int) -> str:
    """Return libjpeg's first warning or error, or an empty text."""
    try:
        colours = "CMYK" if components == 4 else "GRAY"
        simplejpeg.decode_jpeg(bare + END_OF_IMAGE, colours, min_width=1, min_height=1, strict=True)
    except ValueError as error:
        return str(error)
    return ""


def _without_padding(coded: bytes) -> bytes:
    """Shorten a run of equal bytes at the end. Its first few may belong to the last block."""
    return coded[: len(coded.rstrip(coded[-1:])) + _MOST_SPARE_BYTES]


def _wants_more(bare: bytes, open_jpeg: Callable[[io.BytesIO], Image.Image]) -> bool:
    """Tell whether bytes after the last scan change the pixels, as in a file that is cut off, whatever its warning."""
    first, second = (hash(open_jpeg(io.BytesIO(bare + more + END_OF_IMAGE)).tobytes()) for more in (b"", b"\xa5" * 256))
    return first != second
