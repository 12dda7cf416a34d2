"""Keeping the cache folder small. Only what has a name of packlake's making, and is not in use, is removed."""

from __future__ import annotations

import math
import os
import re
import shutil
import sys
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import pyarrow as pa

ROOM_BYTES = 20 * 10**9
"""The room for all results together, unless more are in use. On a small disk it is a quarter of the room."""

_WEEK, _HOUR = 7 * 86400, 3600
_BYTES_PER_SWEEP = 64 << 20
_RESULT = re.compile(r"(?P<series>[0-9a-f]{32}-)?[0-9a-f]{32}(?P<ending>\.lock|\.draft)?")
# Temporary folders, and files that wait to be uploaded.
_SCRATCH = re.compile(r"tmp\w{8}|relayed|(packs|index|derived|subsets|edits)-.*[0-9a-f]{32}.*")

_next_sweep, _bytes_written = -math.inf, 0


def map_file(path: Path) -> pa.Buffer:
    """Map a file of a result. The result is not removed while any process has the buffer, or a part of it."""
    with pa.memory_map(str(path)) as file:
        _lock(file.fileno(), alone=False)  # the lock belongs to the open file, which the mapping keeps open
        return file.read_buffer()


def remove_earlier(result: Path) -> None:
    """Remove the other results of this result's series."""
    if series := result.name.rpartition("-")[0]:
        for name in os.listdir(result.parent):
            if name.startswith(series) and (found := _RESULT.fullmatch(name)) and not found["ending"]:
                _remove_unless_mapped(result.parent / name)


def sweep_if_due(written: Path, scratch: Path, size: int) -> None:
    """Sweep now and then, and not after each result: a remote index can fill thousands in a row."""
    global _next_sweep, _bytes_written
    _bytes_written += size
    if _bytes_written >= _BYTES_PER_SWEEP or time.monotonic() >= _next_sweep:
        _next_sweep, _bytes_written = time.monotonic() + _HOUR, 0
        sweep(written.parent, scratch, room_bytes=ROOM_BYTES, spare=written)


def sweep(results: Path, scratch: Path, *, room_bytes: int, spare: Path | None = None) -> None:
    """Remove what has lain unused for a week, and then the least recently used results until the rest fit."""
    for path in scratch.iterdir():
        if _SCRATCH.fullmatch(path.name) and min((_age(inner) for inner in _tree(path)), default=0) > _WEEK:
            _remove(path)
    found = []
    for path in results.iterdir():
        if not (name := _RESULT.fullmatch(path.name)):
            continue
        if not name["ending"]:
            found.append((_age(path), _size(path), bool(name["series"]), path))
        elif _age(path) > _WEEK:
            _remove(path)
    used = sum(size for _, size, _, _ in found)
    room_bytes = min(room_bytes, (used + shutil.disk_usage(results).free) // 4)
    for age, size, is_mapped_in_use, path in sorted(found, reverse=True):
        # Results outside a series are read by their paths, so only their age tells that nobody needs them.
        is_surplus = used > room_bytes and (is_mapped_in_use or age > _HOUR)
        if path != spare and (age > _WEEK or is_surplus) and _remove_unless_mapped(path):
            used -= size


def _remove_unless_mapped(result: Path) -> bool:
    for path in _tree(result):
        with suppress(OSError), path.open("r+b") as file:
            if not _lock(file.fileno(), alone=True):
                return False
    _remove(result)
    return True


def _lock(descriptor: int, *, alone: bool) -> bool:
    """Lock a file, or return False if another holds it. Windows needs no lock, as it deletes no mapped file."""
    if sys.platform != "win32":
        import fcntl

        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB if alone else fcntl.LOCK_SH)
        except OSError:
            return False
    return True


def _tree(path: Path) -> Iterator[Path]:
    yield path
    for folder, folders, files in os.walk(path):
        yield from (Path(folder, name) for name in (*folders, *files))


def _age(path: Path) -> float:
    try:
        return time.time() - path.lstat().st_mtime
    except OSError:
        return 0


def _size(result: Path) -> int:
    try:
        return sum(path.lstat().st_size for path in _tree(result))
    except OSError:
        return 0


def _remove(path: Path) -> None:
    with suppress(OSError):
        shutil.rmtree(path) if path.is_dir() else path.unlink()
