"""The layout of one pack: a plain Parquet file in which every blob is one contiguous byte range."""

from __future__ import annotations

import os
import struct
import uuid
from collections.abc import Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from itertools import chain
from typing import Any, BinaryIO

import pyarrow as pa
import pyarrow.parquet as pq
import xxhash

from packlake._errors import BadSample, PacklakeError
from packlake._lake.store.blobs import Blob, Locator, checksum, locator_of
from packlake._lake.store.storage import Storage
from packlake._lake.store.suspects import mark_sound
from packlake._lake.store.thrift import page_start, with_pages
from packlake._media.file_bytes import HELD_BYTES, FileBytes, chunks

# A Parquet page must stay under 2 GiB, and readers hold it in memory. Only videos may be larger.
MAX_BLOB_BYTES = 1 << 30
_ROW_GROUP_BYTES = 4 << 20
_ROW_GROUP_ROWS = 4096
_COPIED_BLOB_BYTES = 32 << 10
_LENGTH_BYTES, _TAIL_BYTES = 4, 8

PACK_SCHEMA = pa.schema(
    [
        pa.field("media", pa.binary(), nullable=False),
        ("id", pa.string()),
        ("column", pa.string()),
        ("kind", pa.string()),
        ("format", pa.string()),
        ("width", pa.int64()),
        ("height", pa.int64()),
        ("frames", pa.int64()),
        ("caption", pa.string()),
        ("captions", pa.list_(pa.string())),
        ("metadata", pa.string()),
    ]
)


class PackFile:
    """A pack that is being written, for `PackWriter`. Its locators get their offsets in `seal`."""

    def __init__(self, storage: Storage) -> None:
        name = uuid.uuid4().hex
        self.name = f"packs/{name[:2]}/{name}.parquet"
        self.size = 0
        self._storage = storage
        self._file = storage.create(self.name)
        self._started_ms = os.fstat(self._file.fileno()).st_mtime_ns // 1_000_000
        others = [name for name in PACK_SCHEMA.names[1:] if name != "captions"] + ["captions.list.element"]
        self._sink = pa.PythonFile(self._file, "w")
        with storage.writing():
            self._writer = pq.ParquetWriter(
                self._sink,
                PACK_SCHEMA,
                use_dictionary=False,
                compression={"media": "none"} | dict.fromkeys(others, "zstd"),
                write_statistics=False,
                data_page_size=2 * MAX_BLOB_BYTES - 1,  # one page per row group: no page header between two blobs
                write_batch_size=_ROW_GROUP_ROWS,
            )
        self._groups: list[list[Locator]] = [[]]
        """By row group: the locators of its values. The last group is still in `_rows`."""
        self._pages: dict[int, tuple[int, int]] = {}
        """By row group: the offset and size of the page that was written for it in chunks."""
        self._rows: list[dict[str, Any]] = []
        self._buffered_bytes = 0
        self._syncer = ThreadPoolExecutor(1, "packlake-sync")
        self._syncing: Future[None] | None = None

    def add(self, blob: Blob, described: Mapping[str, Any]) -> Locator:
        """Add a blob, with the values of the pack's other columns, and return its locator."""
        size = len(blob.data)
        if self._buffered_bytes + size > _ROW_GROUP_BYTES or len(self._rows) == _ROW_GROUP_ROWS:
            self._flush()
            self._sync_early()
        locator = locator_of(blob, self.name, -1)
        row = {**locator, **described} | ({} if blob.start_frame is None else {"frames": None})
        if isinstance(blob.data, FileBytes) or size > MAX_BLOB_BYTES:
            self._add_in_chunks(blob, locator, row)
        else:
            self._rows.append(row | {"media": blob.data})
            self._groups[-1].append(locator)
        texts = (described.get("caption"), described.get("metadata"), *(described.get("captions") or ()))
        self._buffered_bytes += size + sum(map(len, filter(None, texts))) if self._rows else 0
        self.size += size
        return locator

    def seal(self) -> int:
        """Finish the file, check it and make it durable. Return its `SealedPack.started_ms`."""
        self._flush()
        self._syncer.shutdown()
        with self._storage.writing():
            if self._syncing:
                self._syncing.result()
            self._writer.close()
            self._file.close()
        try:
            self._finish()
        except PacklakeError as error:
            if self._storage.is_remote or not isinstance(error.__cause__, FileNotFoundError):
                raise
            return 0  # a vacuum has taken the file
        if not self._storage.is_remote:
            return self._started_ms
        stored = self._storage.stat(self.name)
        return stored.modified_ns // 1_000_000 if stored else 0

    def discard(self) -> None:
        """Stop writing, and remove the file."""
        self._syncer.shutdown()
        for closable in (self._writer, self._file):
            with suppress(OSError, ValueError):
                closable.close()
        self._storage.remove(self.name)

    def _finish(self) -> None:
        """Find the offsets of the closed file's blobs, and make it durable."""
        draft = self._storage.draft(self.name)
        with self._storage.writing(), open(draft, "r+b" if self._pages else "rb") as file:
            if self._pages:
                _point_at_pages(file, self._pages)
            footer = pq.read_metadata(file)
            for number, locators in enumerate(self._groups[:-1]):
                self._locate(file, footer.row_group(number).column(0), locators)
        mark_sound(self._storage, self.name)
        self._storage.sync(self.name)

    def _add_in_chunks(self, blob: Blob, locator: Locator, row: dict[str, Any]) -> None:
        """Copy a large blob without holding it, in front of a row group of its own whose value is empty.

        It is written as a page, which `_finish` makes that row group's. One that is too large for a Parquet value is
        written bare, and readers pass over it.
        """
        self._flush()
        is_value, start = locator["size"] <= MAX_BLOB_BYTES, self._sink.tell()
        header = page_start(locator["size"]) if is_value else b""
        for chunk in chain([header], _checked_chunks(blob)):
            with self._storage.writing():
                self._sink.write(chunk)
            self._sync_early()
        locator["offset"] = start + len(header)
        if is_value:
            self._pages[len(self._groups) - 1] = start, len(header) + locator["size"]
            self._groups[-1].append(locator)
        self._rows.append(row | {"media": b""})
        self._flush()

    def _flush(self) -> None:
        """Write the buffered rows as one row group."""
        if self._rows:
            with self._storage.writing():
                self._writer.write_table(_pack_table(self._rows))
            self._groups.append([])
            self._rows, self._buffered_bytes = [], 0

    def _sync_early(self) -> None:
        """Start an fsync on the side, so that `seal` has little to wait for.

        The system tells of a failed write only once, so the result of each fsync is looked at.
        """
        if self._storage.is_remote or (self._syncing and not self._syncing.done()):
            return
        with self._storage.writing():
            if self._syncing:
                self._syncing.result()
        self._syncing = self._syncer.submit(os.fsync, self._file.fileno())

    def _locate(self, file: BinaryIO, chunk: pq.ColumnChunkMetaData, locators: list[Locator]) -> None:
        """Give the locators of one row group their offsets, and check that each blob reads back from there.

        Each PLAIN value is a length and then the bytes, and the values end where the column chunk ends.
        """
        at = chunk.data_page_offset + chunk.total_compressed_size
        for locator in reversed(locators):
            locator["offset"] = at - locator["size"]
            at = locator["offset"] - _LENGTH_BYTES
            file.seek(locator["offset"])
            size = locator["size"]
            data = (
                file.read(size) if size <= HELD_BYTES else FileBytes(partial(_read_at, file, locator["offset"]), size)
            )
            if checksum(data) != locator["checksum"]:
                raise PacklakeError(
                    f"The pack {self._storage.path(self.name)} does not read back as it was written, so it was not "
                    f"committed. Check the disk; if it is sound, report this with pyarrow's version ({pa.__version__})."
                )


def _point_at_pages(file: BinaryIO, pages: Mapping[int, tuple[int, int]]) -> None:
    """Write a finished pack's footer again, so that these pages hold the media of their row groups."""
    file.seek(-_TAIL_BYTES, os.SEEK_END)
    length = int.from_bytes(file.read(_LENGTH_BYTES), "little")
    start = file.seek(-_TAIL_BYTES - length, os.SEEK_END)
    footer = with_pages(file.read(length), pages)
    file.seek(start)
    file.write(footer + len(footer).to_bytes(_LENGTH_BYTES, "little") + b"PAR1")
    file.truncate()


def _read_at(file: BinaryIO, start: int, offset: int, size: int) -> bytes:
    file.seek(start + offset)
    return file.read(size)


def _checked_chunks(blob: Blob) -> Iterator[bytes]:
    """Yield a blob's bytes. Those that are read again from their file must still be the ones that were checked."""
    if not isinstance(blob.data, FileBytes):
        yield blob.data
        return
    digest = xxhash.xxh3_64()
    for chunk in chunks(blob.data):
        digest.update(chunk)
        yield chunk
    if int.from_bytes(digest.digest(), signed=True) != blob.checksum:
        raise BadSample("its file changed while it was being copied; run this again")


def _pack_table(rows: list[dict[str, Any]]) -> pa.Table:
    """Return rows in `PACK_SCHEMA`. A large blob is not copied: it is an array over the bytes that it came in."""
    blobs = [row["media"] for row in rows]
    if len(blobs) > _ROW_GROUP_BYTES // _COPIED_BLOB_BYTES:
        media = pa.array(blobs, pa.binary())
    else:
        buffers = ([None, pa.py_buffer(struct.pack("=ii", 0, len(blob))), pa.py_buffer(blob)] for blob in blobs)
        media = pa.chunked_array([pa.Array.from_buffers(pa.binary(), 1, of_blob) for of_blob in buffers])
    others = [pa.array([row.get(field.name) for row in rows], field.type) for field in list(PACK_SCHEMA)[1:]]
    return pa.table([media, *others], schema=PACK_SCHEMA)
