"""Remote media on this machine's disk: one file per byte range, shared by all ranks, under one size limit.

A file starts with the checksum of the rest, so one that a kill has left half written is merely a miss. Room is reserved
before it is used and freed after it is given up, so a kill can make the count too high, and never too low.
"""

from __future__ import annotations

import os
import random
import re
import struct
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import xxhash

from packlake._errors import PacklakeError
from packlake._lake.local import cache_folder

_CACHED_FILE_NAME = re.compile(r"[0-9a-f]{32}\.range")
_TALLY = struct.Struct("<qd")  # bytes in use, and when they were last counted
_RECOUNT_SECONDS = 3600
_CHECK_BYTES = 8
_UNITS = {"": 1, "k": 1e3, "m": 1e6, "g": 1e9, "t": 1e12, "ki": 2**10, "mi": 2**20, "gi": 2**30, "ti": 2**40}

# By process id. Threads queue at this lock first, because waiting for the file lock is polling.
_thread_locks: dict[int, threading.Lock] = {}


class _CachedFile(NamedTuple):
    """One file of the disk cache. A list of them sorts from the least recently used."""

    last_used: float
    size: int
    path: str


def checked_size(size: object) -> int:
    """Return the bytes that a user's `cache_size` stands for."""
    found = re.fullmatch(r"(\d+(?:\.\d+)?) *([kmgt]i?|)b?", str(size).strip().lower())
    if not found:
        raise PacklakeError(f'cache_size must be a number of bytes, or text such as "200GB", not {size!r}.')
    return int(float(found[1]) * _UNITS[found[2]])


class DiskCache:
    """A store of bytes under keys, which are told apart by `ascii()`. Threads and processes can share it."""

    def __init__(self, limit_bytes: int) -> None:
        self._limit, self._folder = limit_bytes, cache_folder.media_folder()

    def __contains__(self, key: object) -> bool:
        return self._path(key).exists()

    def get(self, key: object) -> bytes | None:
        """Return the bytes stored under `key`, or None if they are absent or damaged."""
        path = self._path(key)
        try:
            with path.open("rb", buffering=0) as file:
                check, data = file.read(_CHECK_BYTES), file.read()
        except OSError:
            return None
        cache_folder.touch(path)
        return data if xxhash.xxh3_64_digest(data) == check else None

    def put(self, key: object, data: bytes) -> None:
        """Store `data` under `key`. Failures are ignored: a cache that cannot be written costs only speed."""
        from filelock import FileLock

        path, size = self._path(key), _CHECK_BYTES + len(data)
        if size > self._limit:
            return
        with suppress(OSError):
            with (
                _thread_locks.setdefault(os.getpid(), threading.Lock()),
                FileLock(self._folder / "tally.lock").acquire(poll_interval=0.002),
            ):
                if not path.exists() or path.stat().st_size != size:
                    self._reserve(size)
                    path.parent.mkdir(exist_ok=True)
                    with path.open("wb") as file:
                        file.truncate(size)
            with path.open("r+b") as file:
                file.writelines((xxhash.xxh3_64_digest(data), data))

    def _path(self, key: object) -> Path:
        name = xxhash.xxh3_128_hexdigest(ascii(key).encode())
        return self._folder / name[:2] / f"{name}.range"

    def _reserve(self, size: int) -> None:
        """Add `size` to the bytes in use, evicting as needed. The caller holds the lock."""
        with open(os.open(self._folder / "tally", os.O_RDWR | os.O_CREAT, 0o600), "r+b") as file:
            stored = file.read()
            used, counted = _TALLY.unpack(stored) if len(stored) == _TALLY.size else (self._limit, 0)
            if used + size > self._limit and abs(time.time() - counted) > _RECOUNT_SECONDS:
                used = sum(found.size for subfolder in range(256) for found in self._files(subfolder))
                counted = time.time()
            while used + size > self._limit:
                freed = self._evict(used + size - self._limit)
                used = used - freed if freed else 0
            file.seek(0)
            file.write(_TALLY.pack(max(0, used) + size, counted))

    def _evict(self, needed: int) -> int:
        """Remove files until `needed` bytes are free, and return how many are.

        It takes the least recently used files of one subfolder at a time, which spares listing them all.
        """
        freed = 0
        for subfolder in random.Random().sample(range(256), 256):
            files = sorted(self._files(subfolder))
            for _, size, path in files[: 1 + len(files) // 8]:
                os.unlink(path)
                freed += size
            if freed >= needed:
                break
        return freed

    def _files(self, subfolder: int) -> list[_CachedFile]:
        """List the files that this cache wrote into a subfolder, and no others."""
        try:
            with os.scandir(f"{self._folder}/{subfolder:02x}") as listing:
                return [
                    _CachedFile(file.stat().st_mtime, file.stat().st_size, file.path)
                    for file in listing
                    if _CACHED_FILE_NAME.fullmatch(file.name) and file.is_file(follow_symlinks=False)
                ]
        except FileNotFoundError:
            return []
