"""This machine's files, read so that a failing disk or mount is never taken for a missing or damaged file."""

from __future__ import annotations

import io
import os
import stat
from collections.abc import Iterator
from functools import partial
from typing import Any, BinaryIO

from packlake._lake.local.retry import from_disk


def open_for_reading(path: str) -> BinaryIO:
    """Open a file whose reads are repeated while its disk or mount fails."""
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
    return stat.S_ISDIR(mode_of(entry.path)) if entry.is_symlink() else entry.is_dir()


def mode_of(path: str) -> int:
    """Return the mode bits of a path, or 0 if there is nothing to be seen there."""
    try:
        return from_disk(path, partial(os.stat, path)).st_mode
    except (OSError, ValueError):
        return 0
