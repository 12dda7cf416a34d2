"""This machine's disk as an fsspec filesystem, for the code that takes a path or a URL alike."""

from __future__ import annotations

import os
import stat
from functools import partial
from typing import IO, Any

from fsspec.implementations.local import LocalFileSystem

from packlake._lake.local.disk import mode_of, open_for_reading
from packlake._lake.local.retry import from_disk


class Disk(LocalFileSystem):  # type: ignore[misc]
    """fsspec's local filesystem, with its reads under the retry policy. They end in a `StorageFailure` if need be."""

    def exists(self, path: str, **_: Any) -> bool:
        return bool(mode_of(path))

    def isfile(self, path: str) -> bool:
        return stat.S_ISREG(mode_of(path))

    def isdir(self, path: str) -> bool:
        return stat.S_ISDIR(mode_of(path))

    def info(self, path: Any, **options: Any) -> dict[str, Any]:
        return from_disk(os.fspath(path), partial(super().info, path, **options))

    def ls(self, path: str, detail: bool = False, **options: Any) -> list[Any]:
        """List a folder. `glob`, `find` and `walk` build on this, and would pass over one that raises an `OSError`."""
        return from_disk(path, partial(super().ls, path, detail, **options))

    def _open(self, path: str, mode: str = "rb", **options: Any) -> IO[bytes]:
        if mode != "rb":
            return super()._open(path, mode, **options)
        return open_for_reading(path)


DISK = Disk()
