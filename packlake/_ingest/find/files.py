"""Bytes that have been found: a file, a stretch of one, or what a stream has already handed over."""

from __future__ import annotations

import os
import re
import stat
from dataclasses import dataclass
from typing import Any

from packlake._errors import BadSample
from packlake._lake.store.storage import is_local

_CLUTTER = ("__MACOSX", "@eaDir")


@dataclass(slots=True)
class File:
    filesystem: Any
    path: str
    size: int
    stamp: str
    """Changes when the file does; empty where the filesystem cannot tell."""

    @staticmethod
    def at(filesystem: Any, path: str) -> File:
        """A file that cannot be examined is found out when it is read."""
        return File.find(filesystem, path) or File(filesystem, path, 0, "")

    @staticmethod
    def find(filesystem: Any, path: str) -> File | None:
        try:
            if is_local(filesystem):  # a rerun does little else, and fsspec's own call costs four times as much
                found = os.stat(path)
                size = found.st_size if stat.S_ISREG(found.st_mode) else -1
                return File(filesystem, path, size, f"{size} {found.st_mtime_ns} {found.st_ctime_ns}")
            info = filesystem.info(path)
        except (OSError, ValueError):
            return None
        marks = [str(info[key]) for key in ("mtime", "created", "ETag", "LastModified") if info.get(key)]
        size = (info["size"] or 0) if info["type"] == "file" else -1
        return File(filesystem, path, size, " ".join([str(size), *marks]) if marks else "")

    @property
    def name(self) -> str:
        return self.path.rpartition("/")[2]

    @property
    def link(self) -> tuple[str, int] | None:
        """URI and offset, if a lake can point there: not if the address holds a secret or would be misread."""
        uri = self.filesystem.unstrip_protocol(self.path)
        is_plain = is_local(self.filesystem) or uri == origin_of(self.filesystem, self.path)
        return (uri, 0) if is_plain and "::" not in uri and uri == uri.encode(errors="replace").decode() else None

    def is_as_found(self) -> bool:
        """On another machine. Mounts of one filesystem agree on a file's size and time to the second, but no more."""
        if not self.stamp:
            return self.size <= 0 or File.find(self.filesystem, self.path) is not None
        now = File.find(self.filesystem, self.path)
        if now is None or now.size != self.size:
            return False
        return not is_local(self.filesystem) or now.stamp.split()[1][:-9] == self.stamp.split()[1][:-9]

    def read(self, limit: int) -> bytes:
        if self.size > limit:
            raise BadSample(f"it has {self.size / 2**20:,.1f} MiB, and the limit is {limit >> 20:,} MiB")
        if self.size < 0:
            raise BadSample("it is not a regular file")
        try:
            return self._fetch()
        except FileNotFoundError:
            raise BadSample("the file is not there") from None
        except (BadSample, MemoryError):
            raise
        except Exception as error:  # remote filesystems raise their clients' own errors
            raise BadSample(f"it cannot be read ({reason_of(error)})") from None

    def release(self) -> None:
        """The bytes will not be asked for again."""

    def _fetch(self) -> bytes:
        if not is_local(self.filesystem):
            return self.filesystem.cat_file(self.path)
        # fsspec's own call, and Python's, give the GIL away three times as often.
        descriptor = os.open(self.path, os.O_RDONLY | getattr(os, "O_BINARY", 0))
        try:
            if len(data := os.read(descriptor, self.size + 1)) == self.size:
                return data
            with open(descriptor, "rb", closefd=False) as file:  # it has changed, or the system gave only a part
                return data + file.read()
        finally:
            os.close(descriptor)


@dataclass(slots=True)
class Stretch(File):
    """A member of an uncompressed archive."""

    container: File
    offset: int

    @staticmethod
    def of(container: File, name: str, offset: int, size: int) -> Stretch:
        stamp = container.stamp and f"{container.stamp} {offset}"
        return Stretch(container.filesystem, f"{container.path}/{name}", size, stamp, container, offset)

    @property
    def link(self) -> tuple[str, int] | None:
        return (whole[0], self.offset) if (whole := self.container.link) else None

    def _fetch(self) -> bytes:
        end = self.offset + self.size
        data = self.filesystem.cat_file(self.container.path, start=self.offset, end=end) if self.size else b""
        if len(data) != self.size:
            raise BadSample("its archive is cut off, or its server cannot send parts of a file")
        return data


@dataclass(slots=True)
class Held(File):
    """`path` only names it in messages."""

    data: bytes | BadSample | None

    @staticmethod
    def of(name: str, data: bytes, stamp: str = "") -> Held:
        return Held(None, name, len(data), stamp, data)

    @property
    def link(self) -> None:
        return None

    def release(self) -> None:
        self.data = None

    def _fetch(self) -> bytes:
        if isinstance(self.data, BadSample):
            raise self.data
        assert self.data is not None
        return self.data


def reason_of(error: BaseException) -> str:
    return getattr(error, "strerror", None) or str(error) or type(error).__name__


def origin_of(filesystem: Any, path: str) -> str:
    if is_local(filesystem):
        return os.path.realpath(path).encode(errors="backslashreplace").decode()
    return re.sub(r"(?<=://)[^/@]*@|\?.*", "", filesystem.unstrip_protocol(path))


def is_hidden(name: str) -> bool:
    """Also true for the clutter of archivers and file servers."""
    return name.startswith(".") or name in _CLUTTER


def list_folder(filesystem: Any, folder: str) -> tuple[list[str], list[str]]:
    """The names of its files and of its folders, each sorted and without hidden ones."""
    found: tuple[set[str], set[str]] = set(), set()
    if is_local(filesystem):
        with os.scandir(folder or "/") as entries:
            for entry in entries:
                found[os.path.isdir(entry) if entry.is_symlink() else entry.is_dir()].add(entry.name)
    else:
        for info in filesystem.ls(folder, detail=True):
            if (path := info["name"].rstrip("/")) != folder:  # object stores list a folder's own marker
                found[info["type"] == "directory"].add(path.rpartition("/")[2])
    files, folders = (sorted(name for name in names if not is_hidden(name)) for names in found)
    return files, folders


def list_names(filesystem: Any, folder: str) -> list[str]:
    files, folders = list_folder(filesystem, folder)
    return sorted(files + folders)
