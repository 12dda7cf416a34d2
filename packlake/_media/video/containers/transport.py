"""Taking one stream's bytes out of MPEG-TS, which cuts them into cells of 188 bytes among other streams' cells."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from packlake._media.file_bytes import Bytes, chunks

_CELL_BYTES = 188
_SYNC = 0x47
_SEARCH_BYTES = 1 << 16
_CELLS_AT_ONCE = 1 << 15


class CellLayout(NamedTuple):
    """The size of a file's cells, and how many bytes of each come before its sync byte."""

    cell_bytes: int
    lead_bytes: int  # Blu-ray and AVCHD put a 4-byte clock before each cell


def transport_layout(head: bytes) -> CellLayout | None:
    """Return the layout of a file that starts with `head`, or None if it is not MPEG-TS."""
    for layout in (CellLayout(188, 0), CellLayout(192, 4), CellLayout(204, 0)):
        marks = head[layout.lead_bytes :: layout.cell_bytes]
        if len(marks) >= 3 and set(marks) == {_SYNC} and not head.startswith(b"GIF8"):
            return layout
    return None


def stream_bytes(data: bytes | memoryview, layout: CellLayout, stream_id: int) -> bytes:
    """Return the elementary stream within whole cells: their payloads without cell and PES headers."""
    cells = _cells(data, layout)
    return _joined(cells, _payload_starts(cells, stream_id))


def first_break(data: Bytes, layout: CellLayout, stream_id: int) -> int | None:
    """Return the offset of the first cell that lacks its sync byte, or that follows lost cells within a packet."""
    last_count = np.zeros(0, np.uint8)
    for number, chunk in enumerate(chunks(data, _CELLS_AT_ONCE * layout.cell_bytes)):
        cells = _cells(chunk, layout)
        broken = cells[:, 0] != _SYNC
        rows = np.flatnonzero(_carry_stream(cells, stream_id))
        # Each cell counts one up, modulo 16, or repeats the one before. Where recordings were joined the count jumps
        # too, but there a packet starts.
        counts, rows = np.concatenate([last_count, cells[rows, 3]]), rows[1 - len(last_count) :]
        broken[rows[(np.diff(counts) & 0x0F > 1) & (cells[rows, 1] & 0x40 == 0)]] = True
        if broken.any():
            return (number * _CELLS_AT_ONCE + int(broken.argmax())) * layout.cell_bytes
        last_count = counts[-1:]
    return None


class StreamMap:
    """Finds which cells of a file hold each packet of one stream. Packets must be asked for in order.

    It holds a few megabytes of cells at a time, and counts the stream's bytes from the first of those.
    """

    def __init__(self, data: Bytes, layout: CellLayout, stream_id: int) -> None:
        self._data, self._layout, self._stream_id = data, layout, stream_id
        self._file_cells = len(data) // layout.cell_bytes
        self._hold(0, _CELLS_AT_ONCE)
        self._cursor = 0, 0
        """Where the last packet has ended: a cell of the file, and how many stream bytes after its start."""

    def find(self, payload: bytes, near: int | None) -> tuple[int, int, int] | None:
        """Return the offset and size of a packet's cells, and how many of their stream bytes precede the packet."""
        cell_bytes = self._layout.cell_bytes
        tries = [(*self._cursor, 0), (*self._cursor, _SEARCH_BYTES)]
        if near is not None and near // cell_bytes < self._file_cells:
            tries.append((near // cell_bytes, 0, _SEARCH_BYTES))
        for cell, further, slack in tries:
            start = self._reach(cell, further + len(payload) + slack) + further
            rows, skip = self._cover(start, len(payload) + slack)
            text = _joined(self._cells[rows], self._starts[rows])
            found = skip if text.startswith(payload, skip) else text.find(payload, skip)
            if found >= 0:
                rows, skip = self._cover(start + found - skip, len(payload))
                self._cursor = self._first + rows.start, skip + len(payload)
                return self._cursor[0] * cell_bytes, (rows.stop - rows.start) * cell_bytes, skip
        return None

    def _hold(self, first: int, count: int) -> None:
        """Read so many cells from the file, in place of those that were held."""
        cell_bytes = self._layout.cell_bytes
        self._first = first
        self._cells = _cells(self._data[first * cell_bytes : (first + count) * cell_bytes], self._layout)
        self._starts = _payload_starts(self._cells, self._stream_id)
        self._before = np.zeros(len(self._cells) + 1, np.int64)  # how many of the stream's bytes precede each cell
        np.cumsum(_CELL_BYTES - self._starts, out=self._before[1:])

    def _reach(self, cell: int, size: int) -> int:
        """Hold the cells with this many stream bytes from a cell on, and return how many bytes precede that cell."""
        count = _CELLS_AT_ONCE
        while True:
            if 0 <= cell - self._first <= len(self._cells):
                start = int(self._before[cell - self._first])
                if start + size <= self._before[-1] or self._first + len(self._cells) == self._file_cells:
                    return start
            self._hold(cell, count)
            count *= 2

    def _cover(self, start: int, size: int) -> tuple[slice, int]:
        """Return the cells that hold these bytes of the stream, and how many stream bytes of the first precede them."""
        first = int(self._before.searchsorted(start, "right")) - 1
        return slice(first, int(self._before.searchsorted(start + size))), start - int(self._before[first])


def _joined(cells: np.ndarray, starts: np.ndarray) -> bytes:
    """Return the bytes of cells from their `starts` on, joined."""
    return cells[np.arange(_CELL_BYTES, dtype=np.uint8) >= starts[:, None]].tobytes()


def _cells(data: bytes | memoryview, layout: CellLayout) -> np.ndarray:
    """Return whole cells as a (cells, 188) view, each from its sync byte on."""
    count = len(data) // layout.cell_bytes
    rows = np.frombuffer(data, np.uint8, count * layout.cell_bytes).reshape(count, layout.cell_bytes)
    return rows[:, layout.lead_bytes : layout.lead_bytes + _CELL_BYTES]


def _carry_stream(cells: np.ndarray, stream_id: int) -> np.ndarray:
    """Whether each cell has the stream's id and a payload."""
    has_id = (cells[:, 0] == _SYNC) & (cells[:, 1] & 0x1F == stream_id >> 8) & (cells[:, 2] == stream_id & 0xFF)
    return np.asarray(has_id & (cells[:, 3] & 0x10 != 0))


def _payload_starts(cells: np.ndarray, stream_id: int) -> np.ndarray:
    """Return where the stream's bytes start in each cell; 188 for a cell that has none."""
    ours = _carry_stream(cells, stream_id)
    starts = np.where(cells[:, 3] & 0x20, cells[:, 4].astype(np.int16) + 5, np.int16(4))  # after an adaptation field
    opening = np.flatnonzero(ours & (cells[:, 1] & 0x40 != 0) & (starts < _CELL_BYTES - 8))
    starts[opening] += 9 + cells[opening, starts[opening] + 8].astype(np.int16)  # after a PES header
    return np.where(ours, np.minimum(starts, _CELL_BYTES), _CELL_BYTES).astype(np.uint8)
