"""Many blobs at once: their locators as one array, and reading them into the caller's memory."""

from __future__ import annotations

import os
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, cast

import numpy as np
import pyarrow as pa
import xxhash
from numpy.typing import NDArray

from packlake._errors import BadSample
from packlake._lake.store.blobs import Locator, read_blob, will_read
from packlake._lake.store.byte_ranges import ByteRange, address, is_remote, stored_byte_range
from packlake._lake.store.compressed import is_compressed
from packlake._lake.store.storage import Storage

_TEXT, _NUMBER = np.dtype(object), np.dtype(np.int64)
_STORED = {"pack": _TEXT, "offset": _NUMBER, "size": _NUMBER, "checksum": _NUMBER, "kind": _TEXT, "format": _TEXT}
_STORED |= {"width": _NUMBER, "height": _NUMBER, "frames": _NUMBER, "start_frame": _NUMBER}
LOCATORS = np.dtype([("storage", object), *_STORED.items()])
Locators = NDArray[Any]
"""An array of the type `LOCATORS`: the fields of a locator, and the lake that it belongs to.

A NULL number is 0, but a NULL `start_frame` is -1, since a range may start at 0.
"""

# Smaller blobs are read so quickly that announcing them would cost about as much again.
_ANNOUNCED_FROM_BYTES = 32 << 10
_CAN_READ_DIRECTLY = all(hasattr(os, name) for name in ("preadv", "RWF_NOWAIT", "posix_fadvise"))
_WHOLE_FILE = -1
_UNSIGNED = (1 << 64) - 1


def blank_locators(storage: Storage | None, count: int) -> Locators:
    """Return locators of this lake that point to nothing yet, for the caller to fill in."""
    locators = np.zeros(count, LOCATORS)
    locators["storage"], locators["start_frame"] = storage, _WHOLE_FILE
    return locators


def locators_from_arrow(storage: Storage, column: pa.StructArray) -> Locators:
    """Return the locators in a column of the index."""
    locators = blank_locators(storage, len(column))
    for field, values in zip(column.type, column.flatten(), strict=True):
        if values.null_count and _STORED[field.name] == _NUMBER:
            if values.null_count == len(values):
                continue
            values = values.fill_null(_WHOLE_FILE if field.name == "start_frame" else 0)
        locators[field.name] = values.to_numpy(zero_copy_only=False)
    return locators


def locators_from_rows(storages: Sequence[Storage], rows: Sequence[Locator]) -> Locators:
    """Return locators that are given as dicts, each with its lake."""
    pairs = zip(storages, cast(Sequence[dict[str, Any]], rows), strict=True)
    locators = np.array([(storage, *(row[name] or 0 for name in _STORED)) for storage, row in pairs], LOCATORS)
    locators["start_frame"] = [_WHOLE_FILE if row["start_frame"] is None else row["start_frame"] for row in rows]
    return locators


def locator_at(locators: Locators, number: int) -> tuple[Storage, Locator]:
    """Return one locator as the first two arguments of `read_blob` and `read_byte_range`."""
    storage, *fields, start_frame = locators[number].item()
    fields.append(None if start_frame == _WHOLE_FILE else start_frame)
    return storage, cast(Locator, dict(zip(_STORED, fields, strict=True)))


def where_remote(locators: Locators) -> NDArray[np.bool_]:
    """Return a mask of the blobs that are read over the network."""
    remote = {pack: is_remote(storage, pack) for pack, storage in _storages(locators).items()}
    return np.array([remote[pack] for pack in locators["pack"].tolist()], bool)


def any_remote(locators: Locators) -> bool:
    """Tell whether any of these blobs is read over the network."""
    return any(is_remote(storage, pack) for pack, storage in _storages(locators).items())


def stored_bytes(locators: Locators) -> int:
    """Return how much has to be read for these blobs. A page counts once for each blob in it."""
    packs, sizes = locators["pack"].tolist(), locators["size"].tolist()
    if not is_compressed("".join(packs)):
        return sum(sizes)
    return sum(stored_byte_range(ByteRange(pack, 0, size)).size for pack, size in zip(packs, sizes, strict=True))


def announce_blobs(locators: Locators) -> None:
    """Start fetching blobs that `read_blobs` will soon be asked for, so that no decoder waits for disk or network."""
    remote: dict[Storage, list[Locator]] = {}
    with _OpenPacks(locators) as packs:
        for number, (descriptor, offset, size, _) in enumerate(packs.reads):
            if descriptor is None:
                storage, locator = locator_at(locators, number)
                remote.setdefault(storage, []).append(locator)
            elif size >= _ANNOUNCED_FROM_BYTES:
                _advise(descriptor, offset, size)
    for storage, wanted in remote.items():
        will_read(storage, wanted)


def read_blobs(locators: Locators, destinations: Sequence[Sequence[memoryview]]) -> dict[int, BadSample]:
    """Read each blob into its destination, a list of buffers that together have its size, and check it.

    Returns the blobs whose bytes are wrong, by number. Whatever does not come whole and right straight from a local
    file is left to `read_blob`, which tries again and says what is amiss.
    """
    faults, advised = {}, False
    with _OpenPacks(locators) as packs:
        for number, ((descriptor, offset, size, checksum), buffers) in enumerate(
            zip(packs.reads, destinations, strict=True)
        ):
            if descriptor is not None:
                count = 0 if advised else _read_into(descriptor, buffers, offset, os.RWF_NOWAIT)
                if count != size:
                    for later in () if advised else packs.reads[number:]:  # a cold disk gets all requests at once
                        _advise(*later[:3])
                    advised, count = True, _read_into(descriptor, buffers, offset, 0)
                digest = xxhash.xxh3_64()  # as `checksum`, without joining the buffers
                for buffer in buffers:
                    digest.update(buffer)
                if count == size and digest.intdigest() == checksum & _UNSIGNED:
                    continue
            try:
                copy_into(buffers, read_blob(*locator_at(locators, number)))
            except BadSample as error:
                faults[number] = error
    return faults


def copy_into(buffers: Sequence[memoryview], data: bytes) -> None:
    """Copy bytes into buffers that together have their size."""
    rest = memoryview(data)
    for buffer in buffers:
        buffer[:], rest = rest[: len(buffer)], rest[len(buffer) :]


class _OpenPacks:
    """Opens each local file of some blobs once. No file stays open across a fork or a vacuum."""

    reads: list[tuple[int | None, int, int, int]]
    """Per blob: its file's descriptor (None unless it can be read straight from there), offset, size and checksum."""

    def __init__(self, locators: Locators) -> None:
        packs, self._descriptors = locators["pack"].tolist(), dict[str, int | None]()
        for pack, storage in _storages(locators).items():
            self._descriptors[pack] = None
            if _CAN_READ_DIRECTLY and not is_remote(storage, pack) and not is_compressed(pack):
                with suppress(OSError):
                    self._descriptors[pack] = os.open(address(storage, pack).removeprefix("file://"), os.O_RDONLY)
        numbers = (locators[name].tolist() for name in ("offset", "size", "checksum"))
        self.reads = list(zip(map(self._descriptors.get, packs), *numbers, strict=True))

    def __enter__(self) -> _OpenPacks:
        return self

    def __exit__(self, *_: object) -> None:
        for descriptor in self._descriptors.values():
            if descriptor is not None:
                os.close(descriptor)


def _storages(locators: Locators) -> dict[str, Storage]:
    """Return the lake of each pack. Two lakes have a pack of one name only if one is a copy of the other."""
    return dict(zip(locators["pack"].tolist(), locators["storage"].tolist(), strict=True))


def _read_into(descriptor: int, buffers: Sequence[memoryview], offset: int, flags: int) -> int:
    """Read into buffers by one system call, and return how many bytes came. A failure gives none."""
    try:
        return os.preadv(descriptor, buffers, offset, flags)
    except OSError:  # with RWF_NOWAIT also if it is not in memory, or the filesystem cannot say
        return 0


def _advise(descriptor: int | None, offset: int, size: int) -> None:
    """Tell the system that these bytes will be read soon."""
    if descriptor is not None:
        with suppress(OSError):
            os.posix_fadvise(descriptor, offset, size, os.POSIX_FADV_WILLNEED)
