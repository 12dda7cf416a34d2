"""Find where a demuxed packet's bytes lie in its file, and put the packet together again from there."""

from __future__ import annotations

from array import array
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from packlake._errors import BadSample
from packlake._media.file_bytes import Bytes
from packlake._media.video.decode.reading import Extent, Read, extent_of, read_extents, stored_extents
from packlake._media.video.index import FrameIndex
from packlake._media.video.probe.containers import HEAD_BYTES
from packlake._media.video.transport import CellLayout, StreamMap, stream_bytes, transport_layout

_MAX_LITERAL_BYTES = 4 << 20
_MAX_STRIPPED_BYTES = 16
_SEARCH_BYTES = 1 << 16
_NOWHERE = Extent(0, 0, 0)


class _PacketPlace(NamedTuple):
    """Where one packet's bytes are. The last four fields are the index's columns of the same names."""

    extent: Extent
    alpha_extent: Extent = _NOWHERE
    literal_start: int = 0
    literal_size: int = 0
    stream_skip: int = 0
    stream_size: int = 0


_COLUMNS = (*Extent._fields, *(f"alpha_{name}" for name in Extent._fields), *_PacketPlace._fields[2:])


class PacketLocator:
    """Collects the places of one stream's packets, given in decoding order."""

    def __init__(self, data: Bytes, container: str, stream_id: int) -> None:
        self._data = data
        self._places = array("Q")
        """The numbers of `_COLUMNS`, for one packet after the other."""
        self._literals: dict[bytes, int] = {}
        self._literal_bytes = 0
        self._end = 0
        layout = transport_layout(data[:HEAD_BYTES]) if container == "ts" else None
        self._transport = [*layout, stream_id] if layout else None
        self._map = StreamMap(data, layout, stream_id) if layout else None

    def add(self, payload: bytes, near: int | None, alpha: bytes) -> None:
        """Find the next packet in the file. `near` is the demuxer's offset of the packet, or of the block around it."""
        place = self._in_cells(payload, near) if self._map else self._in_one_piece(payload, near)
        place = place or _PacketPlace(_NOWHERE, _NOWHERE, self._keep(payload), len(payload))
        if alpha:
            offset = self._find(alpha, self._end if near is None else near, len(payload))
            if offset < 0:
                raise BadSample("its transparency is stored in a way that cannot be read in parts")
            place = place._replace(alpha_extent=extent_of(self._data, offset, len(alpha)))
        self._places.extend((*place.extent, *place.alpha_extent, *place[2:]))

    def header(self) -> dict[str, Any]:
        """Return the index's header entries that say how packets are stored."""
        return {"transport": self._transport, "alpha": bool(np.any(self.columns()["alpha_size"]))}

    def columns(self) -> dict[str, ArrayLike]:
        """Return the index's columns that say where each packet is."""
        table = np.frombuffer(self._places, np.uint64).reshape(-1, len(_COLUMNS))  # (packets, columns)
        literals = np.frombuffer(b"".join(self._literals), np.uint8)
        return {**dict(zip(_COLUMNS, table.T, strict=True)), "literals": literals}

    def _in_cells(self, payload: bytes, near: int | None) -> _PacketPlace | None:
        """Find a packet of MPEG-TS, which is spread over cells."""
        found = self._map.find(payload, near) if self._map else None
        if found is None:
            return None
        offset, size, skip = found
        return _PacketPlace(extent_of(self._data, offset, size), stream_skip=skip, stream_size=len(payload))

    def _in_one_piece(self, payload: bytes, near: int | None) -> _PacketPlace | None:
        """Find a packet that the file holds as one range of bytes."""
        # Matroska may strip the first bytes, common to all packets, from each of them.
        for stripped in range(min(len(payload), _MAX_STRIPPED_BYTES + 1)):
            rest = payload[stripped:] if stripped else payload
            offset = self._find(rest, self._end if near is None else near)
            if offset >= 0:
                self._end = offset + len(rest)
                extent = extent_of(rest, 0, len(rest))._replace(offset=offset)
                return _PacketPlace(extent, _NOWHERE, self._keep(payload[:stripped]), stripped)
        return None

    def _find(self, piece: bytes, start: int, further: int = 0) -> int:
        # Compare first: a search spends time on preparing a long pattern, even if it matches at once.
        near = self._data[start : start + 8 + len(piece)]
        for skipped in range(8):
            if near.startswith(piece, skipped):
                return start + skipped
        found = self._data[start : start + further + len(piece) + _SEARCH_BYTES].find(piece)
        return found if found < 0 else start + found

    def _keep(self, literal: bytes) -> int:
        """Store bytes in the index itself, once for equal ones, and return their offset there."""
        if literal and literal not in self._literals:
            self._literals[literal] = self._literal_bytes
            self._literal_bytes += len(literal)
            if self._literal_bytes > _MAX_LITERAL_BYTES:
                raise BadSample(
                    "its container compresses or scatters the video, so that it cannot be read in parts; "
                    "copy the stream into a new file (ffmpeg -i IN -c copy OUT.mp4)"
                )
        return self._literals.get(literal, 0)


def packet_extents(index: FrameIndex, packets: Sequence[int], prefix: str = "") -> list[Extent]:
    """Return two extents for each packet: its own, and that of its transparency. `AUDIO` is the prefix for sound."""
    pairs = zip(*(stored_extents(index, packets, prefix + part) for part in ("", "alpha_")), strict=True)
    return [extent for pair in pairs for extent in pair]


def read_packets(
    read: Read, index: FrameIndex, packets: Sequence[int], prefix: str = ""
) -> Iterator[tuple[bytes | memoryview, memoryview]]:
    """Yield each packet's verified bytes, with those of its transparency (empty if it has none)."""
    pieces = read_extents(read, packet_extents(index, packets, prefix))
    transport = (index.header["audio"] if prefix else index.header)["transport"]
    details = zip(*(index.take(prefix + name, packets) for name in _PacketPlace._fields[2:]), strict=True)
    for literal_start, literal_size, skip, size in details:
        payload: bytes | memoryview = next(pieces)
        if transport and size:
            payload = stream_bytes(payload, CellLayout(*transport[:2]), transport[2])[skip : skip + size]
        if literal_size:
            payload = index.literal(literal_start, literal_size, prefix) + payload
        yield payload, next(pieces)
