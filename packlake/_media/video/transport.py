"""Take one stream's bytes out of MPEG-TS, which cuts them into cells of 188 bytes among other streams' cells."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

_CELL_BYTES = 188
_SYNC = 0x47
_SEARCH_BYTES = 1 << 16


class Layout(NamedTuple):
    cell_bytes: int
    lead_bytes: int  # Blu-ray and AVCHD put a 4-byte clock before each cell


def transport_layout(head: bytes) -> Layout | None:
    for layout in (Layout(188, 0), Layout(192, 4), Layout(204, 0)):
        marks = head[layout.lead_bytes :: layout.cell_bytes]
        if len(marks) >= 3 and set(marks) == {_SYNC} and not head.startswith(b"GIF8"):
            return layout
    return None


def stream_bytes(data: bytes | memoryview, layout: Layout, stream_id: int) -> bytes:
    """The elementary stream within whole cells: their payloads without cell and PES headers."""
    cells = _cells(data, layout)
    starts = _payload_starts(cells, stream_id)
    return cells[np.arange(_CELL_BYTES, dtype=np.uint8) >= starts[:, None]].tobytes()


class StreamMap:
    """Finds which cells of a file hold each packet of one stream. Packets must be asked for in order."""

    def __init__(self, data: bytes, layout: Layout, stream_id: int) -> None:
        self._data, self._layout, self._stream_id = memoryview(data), layout, stream_id
        self._sizes = _CELL_BYTES - _payload_starts(_cells(data, layout), stream_id)
        self._ends = np.cumsum(self._sizes, dtype=np.int64)
        self._cursor = 0

    def find(self, payload: bytes, near: int | None) -> tuple[int, int, int] | None:
        """The offset and size of the cells, and how many of their stream bytes precede the payload."""
        tries = [(self._cursor, 0), (self._cursor, _SEARCH_BYTES)]
        if near is not None and (cell := near // self._layout.cell_bytes) < len(self._ends):
            tries.append((int(self._ends[cell] - self._sizes[cell]), _SEARCH_BYTES))
        for start, slack in tries:
            offset, size, skip = self._cover(start, len(payload) + slack)
            found = stream_bytes(self._data[offset : offset + size], self._layout, self._stream_id).find(payload, skip)
            if found >= 0:
                self._cursor = start + found - skip + len(payload)
                return self._cover(start + found - skip, len(payload))
        return None

    def _cover(self, start: int, size: int) -> tuple[int, int, int]:
        cells = np.searchsorted(self._ends, [start, start + size - 1], side="right")
        first, last = np.minimum(cells, len(self._ends) - 1).tolist()
        skip = start - int(self._ends[first] - self._sizes[first])
        return first * self._layout.cell_bytes, (last + 1 - first) * self._layout.cell_bytes, skip


def _cells(data: bytes | memoryview, layout: Layout) -> np.ndarray:
    count = len(data) // layout.cell_bytes
    rows = np.frombuffer(data, np.uint8, count * layout.cell_bytes).reshape(count, layout.cell_bytes)
    return rows[:, layout.lead_bytes : layout.lead_bytes + _CELL_BYTES]


def _payload_starts(cells: np.ndarray, stream_id: int) -> np.ndarray:
    """Where the stream's bytes start in each cell; 188 for a cell that has none."""
    ours = (cells[:, 0] == _SYNC) & (cells[:, 1] & 0x1F == stream_id >> 8) & (cells[:, 2] == stream_id & 0xFF)
    ours &= cells[:, 3] & 0x10 != 0
    starts = np.where(cells[:, 3] & 0x20, cells[:, 4].astype(np.int16) + 5, np.int16(4))  # after an adaptation field
    opening = np.flatnonzero(ours & (cells[:, 1] & 0x40 != 0) & (starts < _CELL_BYTES - 8))
    starts[opening] += 9 + cells[opening, starts[opening] + 8].astype(np.int16)  # after a PES header
    return np.where(ours, np.minimum(starts, _CELL_BYTES), _CELL_BYTES).astype(np.uint8)
