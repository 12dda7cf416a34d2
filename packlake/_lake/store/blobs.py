"""Blobs and their locators, and reading one: a byte range of a pack or linked file, checked by its checksum.

`locators.py` reads a batch of them at once, and `checked_reads.py` reads past all caches.
"""

from __future__ import annotations

import hashlib
import os
import threading
from collections.abc import Iterable, Mapping
from contextlib import suppress
from functools import partial
from mmap import mmap
from typing import NamedTuple, TypedDict

import xxhash

from packlake._errors import BadSample
from packlake._lake.remote.ahead import read_ahead
from packlake._lake.remote.disk_cache import DiskCache
from packlake._lake.remote.held import is_held, take_held
from packlake._lake.store.byte_ranges import (
    GET_ABSENT,
    WHY_ABSENT,
    ByteRange,
    BytesLost,
    address,
    cut_from_span,
    fetch,
    is_absent,
    is_linked,
    is_remote,
    merge_into_spans,
    stored_byte_range,
)
from packlake._lake.store.compressed import CompressedByteRange, file_of, is_compressed
from packlake._lake.store.storage import Storage
from packlake._media.file_bytes import HELD_BYTES, Bytes, FileBytes, chunks

# With a disk cache, byte ranges of a blob are fetched in blocks, so that the next epoch's window finds its bytes too.
_BLOCK_BYTES = 8 << 20


class _LastExpanded(threading.local):
    """The compressed bytes that this thread expanded last. Its next read is often of the same page or video."""

    key: object = None
    data = memoryview(b"")


_last_expanded = _LastExpanded()


class Locator(TypedDict):
    """Where a blob lies, and what it is. The index stores one for each blob."""

    pack: str
    """A pack, relative to the lake; the URI of a linked file; a `CompressedByteRange.pack`; or `ABSENT`."""
    offset: int
    size: int
    checksum: int
    kind: str
    format: str
    width: int | None
    height: int | None
    frames: int | None
    start_frame: int | None
    """Where a range starts in its video; None for a whole file."""


class Blob(NamedTuple):
    """Bytes that are to be stored, with what their locator will say of them."""

    data: Bytes
    checksum: int
    digest: bytes
    """The SHA-256, by which equal bytes are stored once. It is empty where nobody looks for those."""
    kind: str
    format: str
    width: int | None = None
    height: int | None = None
    frames: int | None = None
    link: tuple[str, int] | None = None
    """The `pack` and `offset` at which the bytes already lie, if they are to stay there."""
    start_frame: int | None = None
    """Where a range starts. Then `frames` is the range's, and all else the file's."""

    @classmethod
    def of(
        cls,
        data: Bytes,
        kind: str,
        format: str,
        width: int | None = None,
        height: int | None = None,
        frames: int | None = None,
    ) -> Blob:
        """Return the blob of these bytes, with its digests."""
        digest, checksum = digest_and_checksum(data)
        return cls(data, checksum, digest, kind, format, width, height, frames)


def locator_of(blob: Blob, pack: str, offset: int) -> Locator:
    """Return the locator of a blob's bytes. Ranges of one file share it, and so it has no `start_frame`."""
    return Locator(
        pack=pack,
        offset=offset,
        size=len(blob.data),
        checksum=blob.checksum,
        kind=blob.kind,
        format=blob.format,
        width=blob.width,
        height=blob.height,
        frames=blob.frames,
        start_frame=None,
    )


def checksum(data: Bytes) -> int:
    """Return the XXH3-64 of some bytes, as a signed number because Delta has no unsigned ones."""
    if not isinstance(data, FileBytes):
        return int.from_bytes(xxhash.xxh3_64_digest(data), signed=True)
    digest = xxhash.xxh3_64()
    for chunk in chunks(data):
        digest.update(chunk)
    return int.from_bytes(digest.digest(), signed=True)


def digest_and_checksum(data: Bytes) -> tuple[bytes, int]:
    """Return the SHA-256 and the `checksum`, from one pass."""
    long, short = hashlib.sha256(), xxhash.xxh3_64()
    for chunk in chunks(data) if isinstance(data, FileBytes) else [data]:
        long.update(chunk)
        short.update(chunk)
    return long.digest(), int.from_bytes(short.digest(), signed=True)


def fetch_blob(storage: Storage, wanted: ByteRange) -> Bytes:
    """Return a blob's bytes from no cache, unchecked. Those of a large one are fetched as they are asked for."""
    if wanted.size <= HELD_BYTES:
        return fetch(storage, wanted)
    return FileBytes(
        lambda offset, size: fetch(storage, ByteRange(wanted.pack, wanted.offset + offset, size)), wanted.size
    )


def open_blob(storage: Storage, locator: Locator) -> Bytes:
    """Do what `read_blob` does, without holding a large blob: that is checked now, and read again when it is used."""
    if locator["size"] <= HELD_BYTES or is_compressed(locator["pack"]):
        return read_blob(storage, locator)
    if checksum(data := fetch_blob(storage, byte_range_of(locator))) != locator["checksum"]:
        raise BadSample(describe_mismatch(storage, locator["pack"]))
    return data


def byte_range_of(locator: Locator) -> ByteRange:
    """Return the bytes that a locator points to."""
    return ByteRange(locator["pack"], locator["offset"], locator["size"])


def describe_mismatch(storage: Storage, pack: str) -> str:
    """Return why a sample is bad whose blob in this pack or linked file fails its checksum."""
    if is_linked(pack):
        file = storage.redact(file_of(pack))
        return f"its linked file {file} has changed since it was ingested: a checksum does not match"
    return f"its bytes in {pack} do not match their checksum"


def read_blob(storage: Storage, locator: Locator) -> bytes:
    """Return a blob's checked bytes: from what was fetched ahead, from the disk cache, or else from its file.

    Raises `BadSample` if they are not those that were stored, `BytesLost` if their file is missing or cut off, and
    `StorageFailure` if its store or disk fails.
    """
    whole, expected = byte_range_of(locator), locator["checksum"]
    if is_absent(whole.pack):
        raise BytesLost(
            f"The lake {storage.root} was exported without this {locator['kind']}. {GET_ABSENT}", WHY_ABSENT
        )
    if remote := is_remote(storage, whole.pack):
        key = blob_key(storage, whole, expected)
        data = read_ahead().take(key) or take_held(key)
        if data is None and storage.cache_bytes:
            data = DiskCache(storage.cache_bytes).get(key)
        if data is not None and checksum(data) == expected:
            return data
    compressed = is_compressed(whole.pack)
    # The damage may have been done on the way, or to bytes that were expanded before the file was put right.
    for attempt in range(1 + remote + compressed):
        data = _expanded(storage, whole, afresh=attempt > 0) if compressed else fetch(storage, whole)
        if checksum(data) == expected:
            if remote and storage.cache_bytes:
                DiskCache(storage.cache_bytes).put(key, data)
            return data
    raise BadSample(describe_mismatch(storage, whole.pack))


def will_read(storage: Storage, locators: Iterable[Locator]) -> None:
    """Start fetching blobs that `read_blob` will soon be asked for, so that no decoder waits for disk or network."""
    wanted: dict[ByteRange, int] = {}
    for locator in locators:
        if is_remote(storage, locator["pack"]):
            wanted[byte_range_of(locator)] = locator["checksum"]
        elif hasattr(os, "posix_fadvise"):
            with suppress(OSError):  # the read itself reports it
                descriptor = os.open(address(storage, locator["pack"]).removeprefix("file://"), os.O_RDONLY)
                try:
                    os.posix_fadvise(descriptor, *stored_byte_range(byte_range_of(locator))[1:], os.POSIX_FADV_WILLNEED)
                finally:
                    os.close(descriptor)
    if not wanted:
        return
    ahead, cached = read_ahead(), DiskCache(storage.cache_bytes) if storage.cache_bytes else ()
    keys = {blob: blob_key(storage, blob, expected) for blob, expected in wanted.items()}
    lacking = (blob for blob, key in keys.items() if not (key in ahead or is_held(key) or key in cached))
    places = {blob: place for place, blob in enumerate(lacking)}
    for span, inside in sorted(merge_into_spans(places), key=lambda pair: min(places[blob] for blob in pair[1])):
        request = partial(_fetch_span, storage, span, {blob: wanted[blob] for blob in inside})
        ahead.expect([keys[blob] for blob in inside], span.size, request)


def read_byte_range(
    storage: Storage, locator: Locator, offset: int, size: int, *, block_bytes: int = _BLOCK_BYTES
) -> bytes:
    """Return some bytes of a blob, unchecked. A blob that lies compressed has to be read whole."""
    pack, start = locator["pack"], locator["offset"]
    if is_compressed(pack):
        return read_blob(storage, locator)[offset : offset + size]
    if not (storage.cache_bytes >= 2 * min(block_bytes, locator["size"]) and is_remote(storage, pack)):
        return fetch(storage, ByteRange(pack, start + offset, size))
    if locator["size"] <= block_bytes:
        with suppress(BadSample):  # these bytes may be sound all the same
            return read_blob(storage, locator)[offset : offset + size]
        return fetch(storage, ByteRange(pack, start + offset, size))
    cached, pieces = DiskCache(storage.cache_bytes), []
    for at in range(offset - offset % block_bytes, offset + size, block_bytes):
        block = ByteRange(pack, start + at, min(block_bytes, locator["size"] - at))
        key = blob_key(storage, block, locator["checksum"])
        if (data := cached.get(key)) is None:
            cached.put(key, data := fetch(storage, block))
        pieces.append(data[max(0, offset - at) : offset + size - at])
    return b"".join(pieces)


def _expanded(storage: Storage, wanted: ByteRange, *, afresh: bool) -> bytes:
    """Return the bytes of a blob that lies compressed. With `afresh`, the last expansion is not trusted."""
    compressed, last = CompressedByteRange.of(wanted.pack), _last_expanded
    stored = ByteRange(*compressed[:3])
    key = (*compressed[:5], None if is_remote(storage, stored.pack) else _change_mark(stored.pack))
    if afresh or key != last.key:
        last.key, last.data = None, memoryview(b"")  # a page may be large, so the old one goes first
        last.key, last.data = key, compressed.expand(fetch(storage, stored))
    return compressed.blob_in(last.data, wanted.offset, wanted.size)


def _change_mark(uri: str) -> tuple[int, int] | None:
    """Return something that differs once a local file has been written to or removed."""
    with suppress(OSError):  # the read itself reports it
        found = os.stat(uri.removeprefix("file://"))
        return found.st_size, found.st_ctime_ns
    return None


def blob_key(storage: Storage, wanted: ByteRange, expected: int) -> tuple[str, int, int, int]:
    """Return the name of some remote bytes, in memory and in the disk cache."""
    return address(storage, wanted.pack), wanted.offset, wanted.size, expected


def _fetch_span(storage: Storage, span: ByteRange, checksums: Mapping[ByteRange, int]) -> list[bytes]:
    return cut_and_cache(storage, fetch(storage, span), span, checksums)


def cut_and_cache(
    storage: Storage, data: bytes | mmap, span: ByteRange, checksums: Mapping[ByteRange, int]
) -> list[bytes]:
    """Return some blobs, given the bytes of a span that covers them. The sound ones go into the disk cache."""
    blobs = cut_from_span(data, span, checksums)
    if storage.cache_bytes:
        cached = DiskCache(storage.cache_bytes)
        for (wanted, expected), blob in zip(checksums.items(), blobs, strict=True):
            if checksum(blob) == expected:
                cached.put(blob_key(storage, wanted, expected), blob)
    return blobs
