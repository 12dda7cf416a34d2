"""This machine's cache folder: results that one process writes and all ranks and workers map."""

from __future__ import annotations

import hashlib
import json
import os
import shutil
import socket
import time
from collections.abc import Callable
from contextlib import suppress
from functools import cache, lru_cache
from pathlib import Path
from typing import Any

from filelock import FileLock

from packlake import __version__
from packlake._errors import PacklakeError

_UNUSED_SECONDS = 7 * 86400
_FACTS = "facts.json"


def scratch_folder() -> Path:
    """For temporary files that may be large: the system's own is often held in memory."""
    return _folder("scratch")


def media_folder() -> Path:
    """For the disk cache of remote media, which keeps its own order."""
    return _folder("media")


def entry(*key: object) -> Path:
    """Where the result with this key lies, whether or not it has been written."""
    text = repr((__version__, _boot_id() or socket.gethostname(), *key))
    return _folder("entries") / hashlib.sha256(text.encode()).hexdigest()[:32]


def lock_file(*key: object) -> Path:
    """Return the path of a lock that this user's processes on this machine share."""
    return entry(*key).with_suffix(".lock")


def fill(path: Path, write: Callable[[Path], dict[str, Any]]) -> dict[str, Any]:
    """The facts that `write` returned when it filled the entry's folder. Only one process runs it."""
    try:
        if not (path / _FACTS).exists():
            with FileLock(path.with_suffix(".lock")):
                if not (path / _FACTS).exists():
                    _write(path, write)
        touch(path)
        return json.loads((path / _FACTS).read_text())
    except OSError as error:
        raise _unusable(path.parent, error) from error


def touch(path: Path) -> None:
    """Keep an entry for another week."""
    with suppress(OSError):
        os.utime(path)


def _write(path: Path, write: Callable[[Path], dict[str, Any]]) -> None:
    _evict(path.parent, int(time.time() // 3600))
    draft = path.with_suffix(".draft")
    for stale in (path, draft):
        shutil.rmtree(stale, ignore_errors=True)
    draft.mkdir()
    try:
        (draft / _FACTS).write_text(json.dumps(write(draft)))
        if not _boot_id():
            for name in draft.iterdir():
                with name.open("r+b") as file:
                    os.fsync(file.fileno())
        draft.rename(path)
    finally:
        shutil.rmtree(draft, ignore_errors=True)


@lru_cache(maxsize=1)
def _evict(folder: Path, hour: int) -> None:
    """Once an hour, for a remote index can fill thousands of entries in a row."""
    for path in (*folder.iterdir(), *scratch_folder().iterdir()):
        with suppress(OSError):
            if path.stat().st_mtime < time.time() - _UNUSED_SECONDS:
                shutil.rmtree(path) if path.is_dir() else path.unlink()


@cache
def _boot_id() -> str:
    """Part of every key, so that no entry outlives a power cut and none has to wait for the disk."""
    try:
        return Path("/proc/sys/kernel/random/boot_id").read_text()
    except OSError:
        return ""


def _folder(name: str) -> Path:
    shared = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "packlake"
    path = Path(os.environ.get("PACKLAKE_CACHE") or shared).expanduser().absolute() / f"packlake-{name}"
    try:
        path.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise _unusable(path, error) from error
    return path


def _unusable(folder: Path, error: OSError) -> PacklakeError:
    return PacklakeError(
        f"The cache folder {folder.parent} cannot be used: {error.strerror or error}. "
        "Set PACKLAKE_CACHE to a folder on a local disk with room."
    )
