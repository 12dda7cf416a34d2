"""Reading a stream's packets from the places that its frame index gives."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from packlake._media.file_bytes import ReadBytes
from packlake._media.video.containers.transport import CellLayout, stream_bytes
from packlake._media.video.extents import Extent, read_extents, stored_extents
from packlake._media.video.index import FrameIndex

NOWHERE = Extent(0, 0, 0)
"""The extent of something that has no bytes in the file."""


class PacketPlace(NamedTuple):
    """Where one packet's bytes are. The last four fields are the index's columns of the same names.

    The *literal* is the packet's start, or all of it, where the index holds that itself. In MPEG-TS the extent is whole
    cells, and the packet is `stream_size` of their payload bytes, after the first `stream_skip`.
    """

    extent: Extent
    alpha_extent: Extent = NOWHERE
    literal_start: int = 0
    literal_size: int = 0
    stream_skip: int = 0
    stream_size: int = 0


def packet_extents(index: FrameIndex, packets: Sequence[int], prefix: str = "") -> list[Extent]:
    """Return two extents for each packet: its own, and that of its transparency. `AUDIO` is the prefix for sound."""
    pairs = zip(*(stored_extents(index, packets, prefix + part) for part in ("", "alpha_")), strict=True)
    return [extent for pair in pairs for extent in pair]


def read_packets(
    read: ReadBytes, index: FrameIndex, packets: Sequence[int], prefix: str = ""
) -> Iterator[tuple[bytes | memoryview, memoryview]]:
    """Yield each packet's verified bytes, with those of its transparency (empty if it has none)."""
    pieces = read_extents(read, packet_extents(index, packets, prefix))
    transport = (index.header["audio"] if prefix else index.header)["transport"]
    details = zip(*(index.take(prefix + name, packets) for name in PacketPlace._fields[2:]), strict=True)
    for literal_start, literal_size, skip, size in details:
        payload: bytes | memoryview = next(pieces)
        if transport and size:
            payload = stream_bytes(payload, CellLayout(*transport[:2]), transport[2])[skip : skip + size]
        if literal_size:
            payload = index.literal(literal_start, literal_size, prefix) + payload
        yield payload, next(pieces)
