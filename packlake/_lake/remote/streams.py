"""Remote files as Python streams, in few requests, each of which can be repeated by itself."""

from __future__ import annotations

import io
import os
import tempfile
import threading
import weakref
from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import IO

from packlake._errors import StorageFailure
from packlake._lake.local import cache_folder
from packlake._media.file_bytes import ByteRangeReader

FetchBytes = Callable[[int, int], bytes]
"""Takes a start and an end, and returns the bytes between them, or fewer if the file ends before."""

BLOCK_BYTES = 1 << 20
MOST_KEPT_BYTES = 4 << 30
"""The most that one `Download` keeps on disk."""
_MOST_BLOCKS_A_REQUEST = 32


class Download:
    """One remote file, fetched in blocks as they are asked for and kept in a temporary file.

    So listing a tar and then reading its members costs its bytes once. Requests grow while the reader moves straight
    ahead. Beyond `MOST_KEPT_BYTES` the oldest blocks make room. Many threads can read at once.
    """

    def __init__(self, fetch: FetchBytes, size: int) -> None:
        """Read a file of `size` bytes through `fetch`, which may answer with the whole file, as simple servers do."""
        self.size, self._fetch = size, fetch
        self._lock = threading.Lock()
        self._slots: OrderedDict[int, int] = OrderedDict()
        """Block number → its place in the temporary file, in blocks; oldest first."""
        self._free_slot: int | None = None
        """The place of a block that has made room, until another has been written there."""
        self._next_block, self._blocks_a_request = 0, 1
        self._file: IO[bytes] | None = None

    @staticmethod
    def of_bytes(data: bytes) -> Download:
        """Return a download of a file that has been fetched already."""
        return Download(lambda start, end: data[start:end], len(data))

    def open(self) -> IO[bytes]:
        """Return a seekable stream of the file. All streams share the blocks."""
        return io.BufferedReader(ByteRangeReader(self.read_between, self.size))

    def read_between(self, start: int, end: int) -> bytes:
        """Return the bytes from `start` to `end`. Raises an `OSError` if the file was removed or its size changed."""
        end, pieces = min(end, self.size), []
        last = (end - 1) // BLOCK_BYTES
        while start < end:
            block, inside = divmod(start, BLOCK_BYTES)
            with self._lock, _scratch_space():
                if block not in self._slots:
                    self._fetch_from(block, last - block + 1)
                assert self._file
                self._file.seek(self._slots[block] * BLOCK_BYTES + inside)
                pieces.append(self._file.read(min(end - start, BLOCK_BYTES - inside)))
            start = (block + 1) * BLOCK_BYTES
        return b"".join(pieces)

    def _fetch_from(self, first: int, needed: int) -> None:
        """Fetch the block `first` by one request, with those after it that are `needed` or are likely to be."""
        most = min(_MOST_BLOCKS_A_REQUEST, MOST_KEPT_BYTES // BLOCK_BYTES)
        self._blocks_a_request = min(most, 2 * self._blocks_a_request if first == self._next_block else 1)
        wanted = range(first, first + min(most, max(needed, self._blocks_a_request)))
        self._next_block = next((block for block in wanted if block in self._slots), wanted.stop)
        start, end = first * BLOCK_BYTES, min(self._next_block * BLOCK_BYTES, self.size)
        try:
            data = memoryview(self._fetch(start, end))
        except FileNotFoundError as error:
            raise _FileChanged(*error.args) from None
        if len(data) == self.size > end - start:  # the whole file came, so as much is kept as there is room for
            start = 0 if self.size <= MOST_KEPT_BYTES else start
            data = data[start : start + MOST_KEPT_BYTES]
        elif len(data) != end - start:
            raise _FileChanged("its size changed while it was read")
        for at in range(0, len(data), BLOCK_BYTES):
            self._keep((start + at) // BLOCK_BYTES, data[at : at + BLOCK_BYTES])

    def _keep(self, block: int, data: memoryview) -> None:
        """Write a block into the temporary file, in place of the oldest if that is full."""
        if self._file is None:
            self._file = tempfile.TemporaryFile(dir=cache_folder.scratch_folder())  # noqa: SIM115 (it lasts as long as self)
            weakref.finalize(self, self._file.close)
        if block in self._slots:
            self._slots.move_to_end(block)
            return
        if len(self._slots) * BLOCK_BYTES >= MOST_KEPT_BYTES:
            self._free_slot = self._slots.popitem(last=False)[1]
        slot = len(self._slots) if self._free_slot is None else self._free_slot
        self._file.seek(slot * BLOCK_BYTES)
        self._file.write(data)
        self._slots[block], self._free_slot = slot, None


class _FileChanged(OSError):
    """The remote file was removed or replaced after it was opened."""


class Upload(io.BufferedWriter):
    """A stream to a temporary file, which `send` uploads when the stream is closed without an error."""

    def __init__(self, send: Callable[[str], None]) -> None:
        with _scratch_space():
            descriptor, self._path = tempfile.mkstemp(dir=cache_folder.scratch_folder())
        super().__init__(io.FileIO(descriptor, "w"))
        self._send = send

    def close(self) -> None:
        if self.closed:
            return
        try:
            with _scratch_space():
                super().close()
            self._send(self._path)
        finally:
            self._discard()

    def __exit__(self, error_type: object, *_: object) -> None:
        self._discard() if error_type else self.close()

    def __del__(self) -> None:
        """Discard a stream that nobody closed, which is unfinished. The base class would upload it."""
        if hasattr(self, "_path"):
            self._discard()

    def _discard(self) -> None:
        with suppress(OSError):
            super().close()
        with suppress(OSError):
            os.unlink(self._path)


@contextmanager
def _scratch_space() -> Iterator[None]:
    """Keep a full cache folder from being taken for a fault of the remote file."""
    try:
        yield
    except _FileChanged:
        raise
    except OSError as error:
        raise StorageFailure(
            f"A temporary file cannot be kept in {cache_folder.scratch_folder()}: {error.strerror or error}. "
            "Set PACKLAKE_CACHE to a folder on a local disk with room."
        ) from None
