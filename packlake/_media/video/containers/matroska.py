"""The header of a Matroska element, and the names of the elements that packlake looks at itself."""

from __future__ import annotations

from typing import NamedTuple

SEGMENT, TRACKS, TRACK, VIDEO = 0x18538067, 0x1654AE6B, 0xAE, 0xE0
CLUSTER, BLOCK_GROUP, BLOCK = 0x1F43B675, 0xA0, 0xA3
PIXEL_WIDTH, PIXEL_HEIGHT = 0xB0, 0xBA
PIXEL_CROPS = (0x54CC, 0x54BB, 0x54DD, 0x54AA)  # left, top, right, bottom
MAX_HEADER_BYTES = 12


class Element(NamedTuple):
    """An element's name, and the offsets at which its body starts and ends. A live recording states no end."""

    name: int
    body: int
    end: int | None


def read_element(header: bytes, offset: int) -> Element | None:
    """Parse the bytes found at `offset` of a file, or return None if no element starts with them.

    If `header` is cut short, the element's body starts past it.
    """
    header = header.ljust(MAX_HEADER_BYTES, b"\x80")
    name_bytes = 9 - header[0].bit_length()
    size_bytes = 9 - header[name_bytes].bit_length()
    if name_bytes > 4 or size_bytes > 8:
        return None
    unknown = (1 << 7 * size_bytes) - 1
    size = int.from_bytes(header[name_bytes : name_bytes + size_bytes]) & unknown
    body = offset + name_bytes + size_bytes
    return Element(int.from_bytes(header[:name_bytes]), body, None if size == unknown else body + size)
