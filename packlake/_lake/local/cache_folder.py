"""This machine's cache folder: results that one process writes and all ranks and workers map.

A result is a folder of files with their checksums. One that fails them is made again. Only its user can read it.
"""

from __future__ import annotations

import errno
import hashlib
import json
import os
import shutil
import socket
import time
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import pyarrow as pa
import xxhash

from packlake._common.version import __version__
from packlake._errors import StorageFailure
from packlake._lake.local import eviction

Facts = dict[str, Any]
"""What the writer of a result tells its readers beside the files. It is stored as JSON."""
_Manifest = dict[str, Any]
"""What a result holds: its `facts`, and its `files` with their checksums."""

_FORMAT = 5
"""Part of every key. Raise it when the same key would now give another result."""
_MANIFEST, _CHECKED = "record", "checked"
_SUBFOLDERS = ("entries", "scratch", "media")
# A larger result is read in full by one process an hour, and whenever the system says that a file was written to.
_ALWAYS_CHECKED_BYTES, _TRUSTED_SECONDS = 1 << 20, 3600


class CacheFull(StorageFailure):
    """The disk of the cache folder has no room."""


def scratch_folder() -> Path:
    """Return the folder for temporary files that may be large. The system's own is often held in memory."""
    return _folder("scratch")


def media_folder() -> Path:
    """Return the folder of the disk cache of remote media, which evicts by its own rules."""
    return _folder("media")


def result_path(*key: object, series: object = None) -> Path:
    """Return where the result with this key lies, whether or not it has been written.

    Keys are told apart by their `repr`. Writing a result of a `series` removes the others of that series, except those
    held by `fill_and_map`.
    """
    return _folder("entries") / (_digest(*key) if series is None else f"{_digest(series)}-{_digest(*key)}")


def lock_file(*key: object) -> Path:
    """Return the path of a lock that this user's processes on this machine share."""
    return result_path(*key).with_suffix(".lock")


def fill(path: Path, write: Callable[[Path], Facts]) -> Facts:
    """Have `write` fill a result's folder unless that is there and sound, and return the facts that it returned.

    Of all processes that ask at once, only one runs it. It gets an empty folder, which then becomes `path`.
    """
    facts: Facts = _fill(path, write)["facts"]
    return facts


def fill_and_map(path: Path, write: Callable[[Path], Facts]) -> tuple[Facts, dict[str, pa.Buffer]]:
    """Do what `fill` does, and map the result's files by their names. It stays while any process has one of those."""
    manifest = _fill(path, write)
    try:
        return manifest["facts"], {name: eviction.map_file(path / name) for name in manifest["files"]}
    except FileNotFoundError:  # another process has removed it in between
        return fill_and_map(path, write)


def touch(path: Path) -> None:
    """Note that a result has just been used, so that others are removed before it."""
    with suppress(OSError):
        os.utime(path)


def unusable(error: OSError) -> StorageFailure:
    """Return the error to raise when a file in the cache folder cannot be written."""
    kind = CacheFull if error.errno in (errno.ENOSPC, errno.EDQUOT) else StorageFailure
    return kind(
        f"The cache folder {_root()} cannot be used: {os.strerror(error.errno) if error.errno else error}. "
        "Set PACKLAKE_CACHE to a folder of your own on a local disk with room."
    )


def _fill(path: Path, write: Callable[[Path], Facts]) -> _Manifest:
    from filelock import FileLock

    try:
        if (manifest := _read(path, may_read_all=False)) is None:
            with FileLock(path.with_suffix(".lock")):
                if (manifest := _read(path, may_read_all=True)) is None:
                    manifest = _write_with_room(path, write)
    except OSError as error:
        raise unusable(error) from error
    touch(path)
    return manifest


def _read(path: Path, *, may_read_all: bool) -> _Manifest | None:
    """Return the result's manifest, or None if it is missing or damaged, or may be."""
    try:
        checksum, _, text = (path / _MANIFEST).read_bytes().partition(b"\n")
        if checksum.decode(errors="replace") != xxhash.xxh3_64_hexdigest(text):
            return None
        manifest = json.loads(text)
        stamp, size = _stamp(path, manifest["files"])
        if size > _ALWAYS_CHECKED_BYTES and _was_checked(path, stamp):
            return manifest
        if size > _ALWAYS_CHECKED_BYTES and not may_read_all:
            return None
        if any(_checksum(path / name) != expected for name, expected in manifest["files"].items()):
            return None
    except OSError:
        return None
    _note_checked(path, stamp, size)
    return manifest


def _write_with_room(path: Path, write: Callable[[Path], Facts]) -> _Manifest:
    """Write a result. If the disk is full, remove all that is not in use and try once more."""
    eviction.remove_earlier(path)
    with suppress(CacheFull):
        return _write(path, write)
    eviction.sweep(path.parent, scratch_folder(), room_bytes=0)
    return _write(path, write)


def _write(path: Path, write: Callable[[Path], Facts]) -> _Manifest:
    """Write a result as a draft and rename that, so that nobody sees half of it."""
    draft = path.with_suffix(".draft")
    for stale in (path, draft):
        shutil.rmtree(stale, ignore_errors=True)
    try:
        draft.mkdir()
        facts = write(draft)
        files = {file.relative_to(draft).as_posix(): _checksum(file) for file in draft.rglob("*") if file.is_file()}
        text = json.dumps({"facts": facts, "files": files}).encode()
        (draft / _MANIFEST).write_bytes(xxhash.xxh3_64_hexdigest(text).encode() + b"\n" + text)
        if not _boot_id():
            for name in (*files, _MANIFEST):
                with (draft / name).open("r+b") as file:
                    os.fsync(file.fileno())
        draft.rename(path)
    except OSError as error:
        raise unusable(error) from error
    finally:
        shutil.rmtree(draft, ignore_errors=True)
    stamp, size = _stamp(path, files)
    _note_checked(path, stamp, size)
    eviction.sweep_if_due(path, scratch_folder(), size)
    return json.loads(text)  # as every later reader gets them, with lists for tuples


def _stamp(path: Path, files: dict[str, str]) -> tuple[bytes, int]:
    """Return text that changes with any write to these files, and their size."""
    stats = [(path / name).stat() for name in files]
    stamp = repr([(stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for stat in stats])
    return stamp.encode(), sum(stat.st_size for stat in stats)


def _was_checked(path: Path, stamp: bytes) -> bool:
    try:
        return (path / _CHECKED).stat().st_mtime > time.time() - _TRUSTED_SECONDS and (
            (path / _CHECKED).read_bytes() == stamp
        )
    except FileNotFoundError:
        return False


def _note_checked(path: Path, stamp: bytes, size: int) -> None:
    if size > _ALWAYS_CHECKED_BYTES:
        with suppress(OSError):
            (path / _CHECKED).write_bytes(stamp)


def _checksum(path: Path) -> str:
    digest = xxhash.xxh3_64()
    with path.open("rb") as file:
        while piece := file.read(1 << 18):
            digest.update(piece)
    return digest.hexdigest()


def _digest(*key: object) -> str:
    text = repr((__version__, _FORMAT, _boot_id() or socket.gethostname(), *key))
    return hashlib.sha256(text.encode()).hexdigest()[:32]


@cache
def _boot_id() -> str:
    """Return the id of this boot, or nothing. It is in every key, so no result outlives a power cut or needs fsync."""
    try:
        return Path("/proc/sys/kernel/random/boot_id").read_text()
    except OSError:
        return ""


def _root() -> Path:
    usual = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "packlake"
    return Path(os.environ.get("PACKLAKE_CACHE") or usual).expanduser().absolute()


def _folder(name: str, tries: int = 5) -> Path:
    """Return one of the three private subfolders, and make it if need be.

    The folder that PACKLAKE_CACHE names may be anyone's, as /tmp is, so its own permissions are left alone.
    """
    root = _root()
    path = root / f"packlake-{name}"
    try:
        if not path.is_dir() or path.stat().st_mode & 0o077:
            root.mkdir(0o700, parents=True, exist_ok=True)
            path.mkdir(0o700, exist_ok=True)
            ours = [root / f"packlake-{subfolder}" for subfolder in _SUBFOLDERS]
            ours += [] if os.environ.get("PACKLAKE_CACHE") else [root]
            for folder in filter(Path.is_dir, ours):
                folder.chmod(0o700)
    except OSError as error:
        if tries > 1 and isinstance(error, FileNotFoundError | FileExistsError):  # it is being emptied right now
            return _folder(name, tries - 1)
        raise unusable(error) from error
    return path
