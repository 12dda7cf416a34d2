"""Finding the part of a frame that a container says to show: MP4's clean aperture, or Matroska's pixel crop.

PyAV reports neither, so they are read from the container's header.
"""

from __future__ import annotations

import struct
from collections.abc import Iterator
from typing import NamedTuple

from packlake._media.boxes import walk_boxes
from packlake._media.file_bytes import ReadBytes
from packlake._media.video.containers import matroska
from packlake._media.video.containers.formats import DEMUXERS, HEAD_BYTES, container_format

_BLOCK_BYTES = 16 << 10
_UNKNOWN_END = 1 << 63
_PATH_TO_SAMPLE_ENTRIES = (b"trak", b"mdia", b"minf", b"stbl", b"stsd")
_SAMPLE_ENTRY_BYTES = 78  # the fixed fields, which come before the entry's boxes


class Rectangle(NamedTuple):
    """A rectangle of a frame, in pixels."""

    left: int
    top: int
    width: int
    height: int


def stated_aperture(read: ReadBytes, known_bytes: int, width: int, height: int) -> Rectangle:
    """Return the rectangle that the container states for its track of this size, or else the whole frame.

    The file has at least `known_bytes`. A track that states another size than the decoder gives is passed over: its
    crop is one that the codec has already made.
    """
    file = _BufferedFile(read, known_bytes)
    container = container_format(file.take(0, min(HEAD_BYTES, known_bytes)))
    find = {"mov": _clean_aperture, "matroska": _pixel_crop}.get(DEMUXERS[container]) if container else None
    if find and (shown := find(file, width, height)):
        right, bottom = shown.left + shown.width, shown.top + shown.height
        if 0 <= shown.left < right <= width and 0 <= shown.top < bottom <= height:
            return shown
    return Rectangle(0, 0, width, height)


class _BufferedFile:
    """Serves small reads from larger ones, which stay within the bytes that the file is known to have."""

    def __init__(self, read: ReadBytes, known_bytes: int) -> None:
        self.known_bytes = known_bytes
        self._read = read
        self._start, self._block = 0, b""

    def take(self, offset: int, size: int) -> bytes:
        if not self._start <= offset <= self._start + len(self._block) - size:
            ahead = min(_BLOCK_BYTES, self.known_bytes - offset)
            self._start, self._block = offset, bytes(self._read(offset, max(size, ahead)))
        return self._block[offset - self._start : offset - self._start + size]


def _clean_aperture(file: _BufferedFile, width: int, height: int) -> Rectangle | None:
    """Return the rectangle in the `clap` box of an MP4 file's track of this size, if it has one."""
    for start, end in _sample_entries(file):
        if end - start < _SAMPLE_ENTRY_BYTES or struct.unpack(">HH", file.take(start + 24, 4)) != (width, height):
            continue
        for kind, body, body_end in _boxes(file, start + _SAMPLE_ENTRY_BYTES, end):
            if kind == b"clap" and body_end - body >= 32:
                numbers = struct.unpack(">8i", file.take(body, 32))  # four fractions: a size, and its centre's offset
                if not all(numbers[1::2]):
                    return None
                wide, high, x, y = (numbers[at] / numbers[at + 1] for at in range(0, 8, 2))
                return Rectangle(int(x + (width - wide) / 2), int(y + (height - high) / 2), round(wide), round(high))
        return None
    return None


def _sample_entries(file: _BufferedFile) -> Iterator[tuple[int, int]]:
    """Yield where the body of each track's sample descriptions starts and ends."""

    def descend(start: int, end: int, path: tuple[bytes, ...]) -> Iterator[tuple[int, int]]:
        for kind, body, body_end in _boxes(file, start if path else start + 8, end):  # stsd starts with two numbers
            if not path:
                yield body, body_end
            elif kind == path[0]:
                yield from descend(body, body_end, path[1:])

    # The file's length is not known, but a probed file has a moov box, so the walk ends before the file does.
    for kind, body, end in _boxes(file, 0, _UNKNOWN_END):
        if kind == b"moov":
            file.known_bytes = max(file.known_bytes, end)
            yield from descend(body, end, _PATH_TO_SAMPLE_ENTRIES)
            return


def _boxes(file: _BufferedFile, start: int, end: int) -> Iterator[tuple[bytes, int, int]]:
    """Yield each MP4 box's name, and where its body starts and ends, up to the first that does not fit."""
    for box in walk_boxes(file.take, start, end):
        if not box.body <= box.end <= end or box.end == _UNKNOWN_END:
            return
        yield box.name, box.body, box.end


def _pixel_crop(file: _BufferedFile, width: int, height: int) -> Rectangle | None:
    """Return what the pixel crop leaves of a Matroska file's track of this size, if there is such a track."""
    spans = [(0, file.known_bytes)]
    for wanted in (matroska.SEGMENT, matroska.TRACKS, matroska.TRACK, matroska.VIDEO):
        spans = [(body, end) for span in spans for name, body, end in _elements(file, *span) if name == wanted]
    for span in spans:
        numbers = {name: int.from_bytes(file.take(at, min(end - at, 8))) for name, at, end in _elements(file, *span)}
        if (numbers.get(matroska.PIXEL_WIDTH), numbers.get(matroska.PIXEL_HEIGHT)) == (width, height):
            left, top, right, bottom = (numbers.get(name, 0) for name in matroska.PIXEL_CROPS)
            return Rectangle(left, top, width - left - right, height - top - bottom)
    return None


def _elements(file: _BufferedFile, at: int, end: int) -> Iterator[tuple[int, int, int]]:
    """Yield each Matroska element's name, and where its body starts and ends, up to the tracks or the first frames."""
    while at < end:
        element = matroska.read_element(file.take(at, min(matroska.MAX_HEADER_BYTES, end - at)), at)
        if element is None or element.body > end or element.name == matroska.CLUSTER:
            return
        at = min(element.end or end, end)
        yield element.name, element.body, at
        if element.name == matroska.TRACKS:
            return
