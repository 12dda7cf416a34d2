"""The versions of the viewed lake, kept in step with what is stored."""

from __future__ import annotations

import threading
from functools import lru_cache
from typing import Any

from packlake._lake.browse.samples import SampleLookup
from packlake._lake.index.log import log_name
from packlake._lake.index.snapshot import SUBSET_TAG, Snapshot
from packlake._lake.index.snapshot_reader import read_snapshot
from packlake._lake.store.storage import Stat, Storage
from packlake._lake.upkeep.versions import history

_KEPT_VERSIONS, _LISTED_VERSIONS = 4, 200


class Versions:
    """Reads each version once, and forgets all when another lake takes this one's path. Threads may share it."""

    def __init__(self, storage: Storage) -> None:
        self._storage, self._lock = storage, threading.Lock()
        self.generation = 0
        """Counts the times that the lake was replaced. Whatever is remembered of a version has this in its key."""
        self._newest = read_snapshot(storage)
        self._commit = self._stat(self._newest.version)
        self._snapshots = lru_cache(_KEPT_VERSIONS)(lambda _, number: read_snapshot(storage, number))
        self._samples = lru_cache(_KEPT_VERSIONS)(lambda _, number: SampleLookup(self.snapshot(number)))

    def newest(self) -> Snapshot:
        """Return the newest version as it is stored now. While nothing changes, that takes a look at two files."""
        with self._lock:
            is_replaced = self._stat(self._newest.version) != self._commit
            if is_replaced or self._stat(self._newest.version + 1):
                self._newest = read_snapshot(self._storage)
                self._commit = self._stat(self._newest.version)
                self.generation += is_replaced
            return self._newest

    def snapshot(self, number: int) -> Snapshot:
        """Return a version of the lake by its number."""
        newest = self._newest
        return newest if number == newest.version else self._snapshots(self.generation, number)

    def samples(self, number: int) -> SampleLookup:
        """Return a version's samples, to look up by id."""
        return self._samples(self.generation, number)

    def listed(self, shown: int) -> list[dict[str, Any]]:
        """Return the versions to pick from, newest first: the last ones, the tagged ones, and `shown`."""
        newest = self._newest
        rows = {row["version"]: row for row in history(newest, _LISTED_VERSIONS).to_pylist() if row["kept"]}
        for number in {shown, *newest.tags.values()} - rows.keys():
            tags = sorted(name for name, tagged in newest.tags.items() if tagged == number)
            rows[number] = {"version": number, "command": "", "changes": "", "time": None, "tags": tags}
        for row in rows.values():  # subsets are listed by themselves
            row["tags"] = [tag for tag in row["tags"] if not tag.startswith(SUBSET_TAG)]
        return [row | {"time": row["time"] and row["time"].isoformat()} for _, row in sorted(rows.items())[::-1]]

    def _stat(self, number: int) -> Stat | None:
        return self._storage.stat(log_name(number))
