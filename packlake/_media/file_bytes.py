"""The bytes of a file that may be too large to hold: they are sliced like `bytes`, and read as they are asked for."""

from __future__ import annotations

import io
from collections.abc import Callable, Iterator
from typing import Any

ReadBytes = Callable[[int, int], bytes]
"""`read(offset, size)` returns those bytes of a file."""

HELD_BYTES = 64 << 20
"""A blob that is larger is handled as `FileBytes` wherever it can be."""
_BUFFER_BYTES, _CHUNK_BYTES = 1 << 20, 8 << 20


class FileBytes:
    """A file of `size` bytes that is sliced like `bytes`. It reads ahead, and keeps the last megabyte or so."""

    def __init__(self, read: ReadBytes, size: int) -> None:
        self.read, self._size = read, size
        self._buffer = 0, b""

    def __len__(self) -> int:
        return self._size

    def __getitem__(self, part: slice) -> bytes:
        start, stop, _ = part.indices(self._size)
        if stop <= start:
            return b""
        offset, data = self._buffer
        if not offset <= start <= stop <= offset + len(data):
            if stop - start >= _BUFFER_BYTES:
                return self.read(start, stop - start)
            offset, data = self._buffer = start, self.read(start, min(_BUFFER_BYTES, self._size - start))
        return data[start - offset : stop - offset]


Bytes = bytes | FileBytes
"""A file's bytes, whether they are held in memory or not."""


def chunks(data: Bytes, chunk_bytes: int = _CHUNK_BYTES) -> Iterator[bytes]:
    """Yield all the bytes, in pieces of which only the last may be smaller."""
    return (data[start : start + chunk_bytes] for start in range(0, len(data), chunk_bytes))


def reader_of(data: Bytes) -> ReadBytes:
    """Return a function that reads from these bytes. Past their end it gives fewer than it is asked for."""
    return lambda offset, size: data[offset : offset + size]


def open_bytes(data: Bytes) -> Any:
    """Return a seekable stream of the bytes."""
    if isinstance(data, FileBytes):
        return ByteRangeReader(lambda start, end: data[start:end], len(data))
    return io.BytesIO(data)


class ByteRangeReader(io.RawIOBase):
    """A seekable stream of `size` bytes, which `read_range(start, end)` gives."""

    def __init__(self, read_range: Callable[[int, int], bytes], size: int) -> None:
        self._read_range, self.size, self._position = read_range, size, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        if (position := offset + (0, self._position, self.size)[whence]) < 0:
            raise OSError("it points before its own start")
        self._position = position
        return position

    def readall(self) -> bytes:
        return self._take(self.size)

    def readinto(self, buffer: Any) -> int:
        data = self._take(len(buffer))
        buffer[: len(data)] = data
        return len(data)

    def _take(self, count: int) -> bytes:
        data = self._read_range(self._position, min(self._position + count, self.size))
        self._position += len(data)
        return data
