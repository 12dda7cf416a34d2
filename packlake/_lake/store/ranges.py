"""Fetching byte ranges of packs and linked files, from where they are stored."""

from __future__ import annotations

import os
import time
from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any, NamedTuple

from packlake._errors import PacklakeError, StorageFailure
from packlake._lake.remote.options import protocol_of
from packlake._lake.remote.retry import retrying
from packlake._lake.store.storage import Storage, locate

_RETRY_PAUSES_SECONDS = (0.05, 0.5, 2.0)
# Reading through a gap of this size costs less than another request.
_MAX_GAP_BYTES = 128 << 10
_MAX_SPAN_BYTES = 8 << 20
_HEAL = "Ingest its sources again, or restore it from a copy; `packlake verify` names the samples."


class Range(NamedTuple):
    pack: str
    offset: int
    size: int


class Lost(PacklakeError):
    """The bytes are not there, so trying again is of no use."""

    def __init__(self, message: str, reason: str = "") -> None:
        super().__init__(message)
        self.reason = reason


def is_linked(pack: str) -> bool:
    return "://" in pack


def is_remote(storage: Storage, pack: str) -> bool:
    return protocol_of(pack) != "file" if is_linked(pack) else storage.is_remote


def address(storage: Storage, pack: str) -> str:
    return pack if is_linked(pack) else storage.path(pack)


def merged(ranges: Iterable[Range]) -> Iterator[tuple[Range, list[Range]]]:
    """Spans that cover neighbouring ranges, each with the ranges inside it."""
    span: Range | None = None
    inside: list[Range] = []
    for one in sorted(set(ranges)):
        if span and span.pack == one.pack and one.offset <= span.offset + span.size + _MAX_GAP_BYTES:
            size = max(span.size, one.offset + one.size - span.offset)
            if size <= _MAX_SPAN_BYTES:
                span = span._replace(size=size)
                inside.append(one)
                continue
        if span:
            yield span, inside
        span, inside = one, [one]
    if span:
        yield span, inside


def cut(data: bytes, span: Range, inner: Range) -> bytes:
    return data[inner.offset - span.offset : inner.offset - span.offset + inner.size]


def fetch(storage: Storage, wanted: Range) -> bytes:
    """Exactly these bytes, from no cache."""
    path, remote = address(storage, wanted.pack), is_remote(storage, wanted.pack)
    if not wanted.size:
        return b""
    try:
        if remote:
            data = retrying(partial(_get, *locate(path, storage.options), wanted))
        else:
            data = _read_patiently(path.removeprefix("file://"), wanted)
    except FileNotFoundError:
        raise _lost(storage, wanted.pack, "is missing") from None
    except PacklakeError:
        raise
    except Exception as error:
        check = "the connection and credentials" if remote else "its disk or mount"
        raise StorageFailure(storage.redact(f"The pack {path} cannot be read: {error}. Check {check}.")) from None
    if data is None or len(data) != wanted.size:
        raise _lost(storage, wanted.pack, "is shorter than the index says")
    return data


def _lost(storage: Storage, pack: str, fault: str) -> Lost:
    path = storage.redact(address(storage, pack))
    if is_linked(pack):
        reason = f"linked file {path} has changed since it was ingested: it {fault}"
        return Lost(f"The {reason}. Put it back as it was, or ingest it again.", f"its {reason}")
    return Lost(f"The pack {path} {fault}. {_HEAL}", f"its pack {pack} {fault}")


def _get(filesystem: Any, path: str, wanted: Range) -> bytes | None:
    """None if the file itself ends too early. A reply of the wrong length raises, and so is asked for again."""
    end = wanted.offset + wanted.size
    try:
        data = filesystem.cat_file(path, start=wanted.offset, end=end)
        if len(data) == wanted.size:
            return data
        failure = OSError(f"{len(data):,} bytes came for a range of {wanted.size:,}")
    except (FileNotFoundError, PermissionError):
        raise
    except OSError as error:  # among them, a range that starts past the end
        failure = error
    if (size := filesystem.size(path)) is not None and size < end:
        return None
    raise failure


def _read_patiently(path: str, wanted: Range) -> bytes:
    for pause in _RETRY_PAUSES_SECONDS:
        try:
            return read_local(path, wanted.offset, wanted.size)
        except FileNotFoundError:
            raise
        except OSError:
            time.sleep(pause)
    return read_local(path, wanted.offset, wanted.size)


def read_local(path: str, offset: int, size: int) -> bytes:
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
