"""Reading a batch's cached entries from a local disk straight into the batch's tensors."""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import Any

import xxhash

from packlake._errors import BadSample
from packlake._lake.store.blobs import Locator
from packlake._lake.store.storage import Storage
from packlake._load.caches.entries import Allocate, blank_entries
from packlake._load.caches.layout import Layout, layout_of

_MOST_LAYOUTS = 8192
_UNSIGNED = (1 << 64) - 1


class Scatter:
    """For one cache. It guesses each entry's layout from its size and bucket, and checks the guess as it reads."""

    def __init__(self, name: str, *, of_text: bool) -> None:
        self._name, self._of_text = name, of_text
        self._layouts: dict[tuple[int, int], Layout] = {}

    def read(
        self, entries: Sequence[tuple[Storage, Locator]], bucket: int, allocate: Allocate
    ) -> dict[str, Any] | None:
        """None if anything is amiss. Reading them one by one then tells what."""
        files: dict[str, int] = {}  # two lakes have a pack of one name only if one is a copy of the other
        try:
            for storage, locator in entries:
                if locator["pack"] not in files:
                    files[locator["pack"]] = os.open(storage.path(locator["pack"]), os.O_RDONLY)
            return self._read([(files[locator["pack"]], locator) for _, locator in entries], bucket, allocate)
        except (OSError, BadSample):
            self._layouts = {}
            return None
        finally:
            for descriptor in files.values():
                os.close(descriptor)

    def _read(self, entries: list[tuple[int, Locator]], bucket: int, allocate: Allocate) -> dict[str, Any]:
        layouts = [self._layout(descriptor, locator, bucket) for descriptor, locator in entries]
        stacked, targets = blank_entries(self._name, layouts, allocate, of_text=self._of_text)
        advised = False
        for place, ((descriptor, locator), layout, parts) in enumerate(zip(entries, layouts, targets, strict=True)):
            header = bytearray(len(layout.header))
            buffers, size = [memoryview(header), *parts], 0
            if not advised:
                try:
                    size = os.preadv(descriptor, buffers, locator["offset"], os.RWF_NOWAIT)
                except OSError:  # it is not in memory, or the filesystem cannot say
                    size = 0
            if size != locator["size"]:
                for other, later in () if advised else entries[place:]:  # the disk gets all requests at once
                    os.posix_fadvise(other, later["offset"], later["size"], os.POSIX_FADV_WILLNEED)
                advised, size = True, os.preadv(descriptor, buffers, locator["offset"])
            digest = xxhash.xxh3_64(header)
            for part in parts:
                digest.update(part)
            if (
                size != locator["size"]
                or header != layout.header
                or digest.intdigest() != locator["checksum"] & _UNSIGNED
            ):
                raise BadSample("it is damaged, or has another layout")
        return stacked

    def _layout(self, descriptor: int, locator: Locator, bucket: int) -> Layout:
        key, known = (0 if self._of_text else bucket, locator["size"]), self._layouts
        if key not in known:
            if len(known) >= _MOST_LAYOUTS:
                known = self._layouts = {}
            data = os.pread(descriptor, locator["size"], locator["offset"])
            if xxhash.xxh3_64_intdigest(data) != locator["checksum"] & _UNSIGNED:
                raise BadSample("it is damaged")
            known[key] = layout_of(data)
        return known[key]


def can_scatter(storage: Storage) -> bool:
    return not storage.is_remote and all(hasattr(os, name) for name in ("preadv", "RWF_NOWAIT", "posix_fadvise"))
