"""Finding where in its file the bytes of each demuxed packet lie."""

from __future__ import annotations

from array import array
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from packlake._errors import BadSample
from packlake._media.file_bytes import Bytes
from packlake._media.video.containers.formats import HEAD_BYTES
from packlake._media.video.containers.transport import StreamMap, transport_layout
from packlake._media.video.extents import Extent, extent_of
from packlake._media.video.packets import NOWHERE, PacketPlace

_MAX_LITERAL_BYTES = 4 << 20
_MAX_STRIPPED_BYTES = 16
_SEARCH_BYTES = 1 << 16
_COLUMNS = (*Extent._fields, *(f"alpha_{name}" for name in Extent._fields), *PacketPlace._fields[2:])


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
        place = place or PacketPlace(NOWHERE, NOWHERE, self._keep(payload), len(payload))
        if alpha:
            offset = self._find(alpha, self._end if near is None else near, len(payload))
            if offset < 0:
                raise BadSample("its transparency is stored in a way that cannot be read in parts")
            place = place._replace(alpha_extent=extent_of(self._data, offset, len(alpha)))
        self._places.extend((*place.extent, *place.alpha_extent, *place[2:]))

    def header(self) -> dict[str, Any]:
        """Return the items of the index's header that say how packets are stored."""
        return {"transport": self._transport, "alpha": bool(np.any(self.columns()["alpha_size"]))}

    def columns(self) -> dict[str, ArrayLike]:
        """Return the index's columns that say where each packet is."""
        table = np.frombuffer(self._places, np.uint64).reshape(-1, len(_COLUMNS))  # (packets, columns)
        literals = np.frombuffer(b"".join(self._literals), np.uint8)
        return {**dict(zip(_COLUMNS, table.T, strict=True)), "literals": literals}

    def _in_cells(self, payload: bytes, near: int | None) -> PacketPlace | None:
        """Find a packet of MPEG-TS, which is spread over cells."""
        found = self._map.find(payload, near) if self._map else None
        if found is None:
            return None
        offset, size, skip = found
        return PacketPlace(extent_of(self._data, offset, size), stream_skip=skip, stream_size=len(payload))

    def _in_one_piece(self, payload: bytes, near: int | None) -> PacketPlace | None:
        """Find a packet that the file holds as one byte range."""
        # Matroska may strip the first bytes, common to all packets, from each of them.
        for stripped in range(min(len(payload), _MAX_STRIPPED_BYTES + 1)):
            rest = payload[stripped:] if stripped else payload
            offset = self._find(rest, self._end if near is None else near)
            if offset >= 0:
                self._end = offset + len(rest)
                extent = extent_of(rest, 0, len(rest))._replace(offset=offset)
                return PacketPlace(extent, NOWHERE, self._keep(payload[:stripped]), stripped)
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
