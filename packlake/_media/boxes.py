"""Walking the boxes that MP4, QuickTime, AVIF, HEIC and JPEG XL files are made of (ISO/IEC 14496-12)."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from packlake._media.file_bytes import ReadBytes


class Box(NamedTuple):
    """A box's name of four letters, and the offsets of its header, of its body and of its end."""

    name: bytes
    start: int
    body: int
    end: int


def walk_boxes(read: ReadBytes, start: int, end: int) -> Iterator[Box]:
    """Yield the boxes that follow one another from `start`, without those inside them.

    Their sizes are as the file states them. So in a damaged file a box may end before its body, or after `end`.
    """
    while start + 8 <= end and len(header := read(start, 8)) == 8:
        size, body = int.from_bytes(header[:4]), start + 8
        if size == 1:  # a size of 64 bits follows
            size, body = int.from_bytes(read(body, 8)), body + 8
        elif size == 0:
            size = end - start
        yield Box(bytes(header[4:]), start, body, start + size)
        start += max(size, 8)
