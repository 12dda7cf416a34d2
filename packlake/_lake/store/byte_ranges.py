"""Fetching byte ranges of packs and linked files, from where they are stored."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import partial
from mmap import mmap
from typing import NamedTuple

from packlake._errors import BadSample, PacklakeError, StorageFailure
from packlake._lake.local.retry import from_disk
from packlake._lake.remote.options import protocol_of
from packlake._lake.store.compressed import SEPARATOR, CompressedByteRange, file_of, is_compressed
from packlake._lake.store.storage import Storage, locate

# Reading through a gap of this size costs less than another request.
_MAX_GAP_BYTES = 128 << 10
_MAX_SPAN_BYTES = 8 << 20
_HEAL = "Ingest its sources again, or restore it from a copy; `packlake verify` names the samples."
ABSENT = f"{SEPARATOR}absent"
"""The `pack` of a blob that an export has left out. Like every `pack` with that separator, it needs stored format 2."""
WHY_ABSENT = "the lake that holds it was exported without its media"
"""Why a sample with such a blob cannot be read. `GET_ABSENT` is the remedy."""
GET_ABSENT = (
    "Such a lake trains from its caches, with Dataset(media=None, derived=…). "
    "For the media, use the lake that it came from, or ingest that into this one."
)


class ByteRange(NamedTuple):
    """Some bytes of a file, or of a `CompressedByteRange` once that is expanded."""

    pack: str
    offset: int
    size: int


class BytesLost(PacklakeError):
    """Some bytes are not in their file, so trying again is of no use. `reason` says so of a sample."""

    def __init__(self, message: str, reason: str = "") -> None:
        super().__init__(message)
        self.reason = reason


def is_absent(pack: str) -> bool:
    """Tell whether a locator's `pack` says that an export has left the blob out."""
    return pack == ABSENT


def is_linked(pack: str) -> bool:
    """Tell whether a locator's `pack` names a file outside the lake."""
    return "://" in pack


def is_in_lake(file: str) -> bool:
    """Tell whether the `file_of` a locator lies in the lake. That of an absent blob is empty."""
    return bool(file) and not is_linked(file)


def is_remote(storage: Storage, pack: str) -> bool:
    """Tell whether reading from a locator's `pack` takes a request over the network."""
    return protocol_of(pack) != "file" if is_linked(pack) else storage.is_remote


def address(storage: Storage, pack: str) -> str:
    """Return the path or URL of the file that a locator's `pack` lies in."""
    return file_of(pack) if is_linked(pack) else storage.path(pack)


def stored_byte_range(wanted: ByteRange) -> ByteRange:
    """Return what has to be fetched of a file for these bytes. That is nothing if the locator is malformed."""
    if not is_compressed(wanted.pack):
        return wanted
    with suppress(BadSample):
        return ByteRange(*CompressedByteRange.of(wanted.pack)[:3])
    return ByteRange(file_of(wanted.pack), 0, 0)


def merge_into_spans(
    byte_ranges: Iterable[ByteRange], gap_bytes: int = _MAX_GAP_BYTES
) -> Iterator[tuple[ByteRange, list[ByteRange]]]:
    """Yield spans, each with the byte ranges inside it. A span is what one request fetches for near neighbours."""
    span: ByteRange | None = None
    inside: list[ByteRange] = []
    for stored, wanted in sorted((stored_byte_range(each), each) for each in set(byte_ranges)):
        if span and span.pack == stored.pack and stored.offset <= span.offset + span.size + gap_bytes:
            size = max(span.size, stored.offset + stored.size - span.offset)
            if size <= _MAX_SPAN_BYTES or (stored == span and stored != wanted):  # a page is fetched once
                span = span._replace(size=size)
                inside.append(wanted)
                continue
        if span:
            yield span, inside
        span, inside = stored, [wanted]
    if span:
        yield span, inside


def cut_from_span(data: bytes | mmap, span: ByteRange, inside: Iterable[ByteRange]) -> list[bytes]:
    """Return the bytes of some byte ranges, given those of their span. Damage gives wrong or too few bytes."""
    blobs, last, expanded = [], None, memoryview(b"")
    for wanted in inside:
        stored = stored_byte_range(wanted)
        in_span = slice(stored.offset - span.offset, stored.offset - span.offset + stored.size)
        if stored is wanted or not stored.size:
            blobs.append(data[in_span])
            continue
        compressed = CompressedByteRange.of(wanted.pack)
        if stored != last:
            last, expanded = stored, compressed.expand(memoryview(data)[in_span])
        blobs.append(compressed.blob_in(expanded, wanted.offset, wanted.size))
    return blobs


def fetch(storage: Storage, wanted: ByteRange) -> bytes:
    """Return exactly these bytes of a file, from no cache.

    Raises `BytesLost` if the file is missing or ends too early, and `StorageFailure` if its store or disk fails.
    """
    path = address(storage, wanted.pack)
    if not wanted.size:
        return b""
    try:
        if is_remote(storage, wanted.pack):
            filesystem, path = locate(path, storage.options)
            data = filesystem.cat_file(path, wanted.offset, wanted.offset + wanted.size)
        else:
            data = from_disk(path, partial(read_local, path.removeprefix("file://"), wanted.offset, wanted.size))
    except (FileNotFoundError, NotADirectoryError):
        raise _lost(storage, wanted.pack, "is missing") from None
    except OSError as error:
        raise StorageFailure(f"The pack {path} cannot be read: {error}. Check its disk and permissions.") from None
    if len(data) != wanted.size:
        raise _lost(storage, wanted.pack, "is shorter than the index says")
    return data


def _lost(storage: Storage, pack: str, fault: str) -> BytesLost:
    path = storage.redact(address(storage, pack))
    if is_linked(pack):
        reason = f"linked file {path} has changed since it was ingested: it {fault}"
        return BytesLost(f"The {reason}. Put it back as it was, or ingest it again.", f"its {reason}")
    return BytesLost(f"The pack {path} {fault}. {_HEAL}", f"its pack {pack} {fault}")


def read_local(path: str, offset: int, size: int) -> bytes:
    """Return some bytes of a local file, or fewer if it ends before."""
    if not hasattr(os, "pread"):
        with open(path, "rb") as file:
            file.seek(offset)
            return file.read(size)
    # Three system calls. fsspec's file object costs several times as much as the read itself.
    descriptor = os.open(path, os.O_RDONLY)
    try:
        data = os.pread(descriptor, size, offset)
        while len(data) < size and (more := os.pread(descriptor, size - len(data), offset + len(data))):
            data += more
        return data
    finally:
        os.close(descriptor)
