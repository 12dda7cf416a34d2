"""This machine's files, read so that a failing disk or mount is never taken for a missing or damaged file."""

from __future__ import annotations

import io
import os
import stat
from collections.abc import Iterator
from functools import partial
from typing import IO, Any

from fsspec.implementations.local import LocalFileSystem

from packlake._lake.local.retry import from_disk


class Disk(LocalFileSystem):  # type: ignore[misc]
    """fsspec's local filesystem, with its reads under the retry policy. They end in a `StorageFailure` if need be."""

    def exists(self, path: str, **_: Any) -> bool:
        return bool(_mode_of(path))

    def isfile(self, path: str) -> bool:
        return stat.S_ISREG(_mode_of(path))

    def isdir(self, path: str) -> bool:
        return stat.S_ISDIR(_mode_of(path))

    def info(self, path: Any, **options: Any) -> dict[str, Any]:
        return from_disk(os.fspath(path), partial(super().info, path, **options))

    def ls(self, path: str, detail: bool = False, **options: Any) -> list[Any]:
        """List a folder. `glob`, `find` and `walk` build on this, and would pass over one that raises an `OSError`."""
        return from_disk(path, partial(super().ls, path, detail, **options))

    def _open(self, path: str, mode: str = "rb", **options: Any) -> IO[bytes]:
        if mode != "rb":
            return super()._open(path, mode, **options)
        return io.BufferedReader(from_disk(path, partial(_RetryingFile, path)))


class _RetryingFile(io.FileIO):
    """A file whose reads are repeated while its disk or mount fails."""

    def readinto(self, buffer: Any) -> Any:
        return from_disk(str(self.name), partial(super().readinto, buffer))

    def readall(self) -> bytes:
        if not self.seekable():  # a pipe
            return super().readall()
        start = self.tell()

        def read_from_start() -> bytes:
            self.seek(start)  # a failed attempt has dropped what it had read
            return io.FileIO.readall(self)

        return from_disk(str(self.name), read_from_start)


def files_below(folder: str) -> Iterator[str]:
    """Yield the paths of the files at any depth below a folder, through links. `os.walk` would hide a failing disk."""

    def entries() -> list[tuple[str, bool]]:
        with os.scandir(folder) as found:
            return [(entry.path, is_folder(entry)) for entry in found]

    try:
        found = from_disk(folder, entries)
    except OSError:  # it is not there, or not ours to read
        return
    for path, leads_on in found:
        yield from files_below(path) if leads_on else [path]


def is_folder(entry: os.DirEntry[str]) -> bool:
    """Tell whether an entry of `os.scandir` is a folder, or a link that leads to one."""
    return DISK.isdir(entry.path) if entry.is_symlink() else entry.is_dir()


def _mode_of(path: str) -> int:
    """Return the mode bits of a path, or 0 if there is nothing to be seen there."""
    try:
        return from_disk(path, partial(os.stat, path)).st_mode
    except (OSError, ValueError):
        return 0


DISK = Disk()
