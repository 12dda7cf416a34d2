"""Reading one blob: a byte range of a pack, checked against its checksum."""

from __future__ import annotations

import os
import time
from collections.abc import Iterable
from contextlib import suppress
from typing import TypedDict

import xxhash

from packlake._errors import BadSample, PacklakeError
from packlake._lake.storage import Storage, locate

_RETRY_PAUSES_SECONDS = (0.05, 0.5, 2.0)


class Locator(TypedDict):
    pack: str
    offset: int
    size: int
    checksum: int
    kind: str
    format: str
    width: int | None
    height: int | None
    frames: int | None


def checksum(data: bytes) -> int:
    """XXH3-64, read as a signed number because Delta has no unsigned ones."""
    return int.from_bytes(xxhash.xxh3_64_digest(data), signed=True)


def read_blob(storage: Storage, locator: Locator) -> bytes:
    """Raises BadSample if the bytes are not those that were stored, and PacklakeError if they cannot be read."""
    data = read_range(storage, locator, 0, locator["size"])
    if checksum(data) != locator["checksum"]:
        raise BadSample(f"its bytes in {locator['pack']} do not match their checksum")
    return data


def will_read(storage: Storage, locators: Iterable[Locator]) -> None:
    """Start fetching blobs that `read_blob` will soon be asked for, so that no decoder waits for the disk."""
    if not hasattr(os, "posix_fadvise"):
        return
    for locator in locators:
        if "://" not in locator["pack"]:
            with suppress(OSError):  # the read itself reports it
                descriptor = os.open(storage.path(locator["pack"]), os.O_RDONLY)
                try:
                    os.posix_fadvise(descriptor, locator["offset"], locator["size"], os.POSIX_FADV_WILLNEED)
                finally:
                    os.close(descriptor)


def read_range(storage: Storage, locator: Locator, offset: int, size: int) -> bytes:
    """Part of a blob, unchecked."""
    pack = locator["pack"]
    path = pack if "://" in pack else storage.path(pack)
    pauses = iter(_RETRY_PAUSES_SECONDS)
    while True:
        try:
            data = _read(path, locator["offset"] + offset, size)
        except FileNotFoundError:
            raise PacklakeError(f"The pack {path} is missing. Restore it from a copy of the lake.") from None
        except OSError as error:
            if (pause := next(pauses, None)) is None:
                raise PacklakeError(f"The pack {path} cannot be read: {error}. Check its disk or mount.") from error
            time.sleep(pause)
            continue
        if len(data) != size:
            raise PacklakeError(f"The pack {path} is shorter than the index says. Restore it from a copy of the lake.")
        return data


def _read(path: str, offset: int, size: int) -> bytes:
    if "://" in path or not hasattr(os, "pread"):
        filesystem, path = locate(path)
        return filesystem.cat_file(path, offset, offset + size)
    # Three system calls. fsspec's file object costs several times as much as the read itself.
    descriptor = os.open(path, os.O_RDONLY)
    try:
        data = os.pread(descriptor, size, offset)
        while len(data) < size and (more := os.pread(descriptor, size - len(data), offset + len(data))):
            data += more
        return data
    finally:
        os.close(descriptor)
