"""A file that has been found, on a disk or a server, and reading it."""

from __future__ import annotations

import gzip
import io
import os
import re
import stat
import zlib
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import IO, Any

from packlake._errors import BadSample
from packlake._ingest.find.names import is_gzipped, without_query
from packlake._lake.local.retry import from_disk
from packlake._lake.remote.streams import Download
from packlake._lake.store.byte_ranges import read_local
from packlake._lake.store.compressed import is_compressed
from packlake._lake.store.pack_file import MAX_BLOB_BYTES
from packlake._lake.store.storage import is_local
from packlake._media.file_bytes import HELD_BYTES, FileBytes

_LONG_VIDEO_ENDINGS = (".mp4", ".m4v", ".mov", ".mkv", ".webm", ".avi", ".ts", ".mts", ".m2ts")

Location = tuple[Any, str]
"""A filesystem and a path in it."""
Link = tuple[str, int]
"""The `pack` and `offset` by which a locator reaches bytes where they lie."""


@dataclass(slots=True)
class File:
    """A file that has been found and not yet read. Subclasses stand for members of archives, cells and blobs.

    `size` is -1 for what is no regular file.
    """

    filesystem: Any
    path: str
    size: int
    stamp: str
    """Changes when the file does; empty where the filesystem cannot tell."""

    @staticmethod
    def at(filesystem: Any, path: str) -> File:
        """Return the file at a path, even if it cannot be examined. That is found out when it is read."""
        return File.find(filesystem, path) or File(filesystem, path, 0, "")

    @staticmethod
    def find(filesystem: Any, path: str) -> File | None:
        """Return the file at a path, or None if there is none."""
        if isinstance(filesystem, ArchiveTree):
            return filesystem.find(path)
        try:
            if is_local(filesystem):  # a rerun does little else, and fsspec's own call costs four times as much
                found = from_disk(path, partial(os.stat, path))
                size = found.st_size if stat.S_ISREG(found.st_mode) else -1
                return File(filesystem, path, size, f"{size} {found.st_mtime_ns} {found.st_ctime_ns}")
            info = filesystem.info(path)
        except (OSError, ValueError):
            return None
        return File.described(filesystem, path, info)

    @staticmethod
    def described(filesystem: Any, path: str, info: Mapping[str, Any]) -> File:
        """Return the file that an entry of fsspec's `info` or `ls` describes."""
        marks = [str(info[key]) for key in ("mtime", "created", "ETag", "LastModified", "blob_id") if info.get(key)]
        size = (info["size"] or 0) if info["type"] == "file" else -1
        return File(filesystem, path, size, " ".join([str(size), *marks]) if marks else "")

    @property
    def name(self) -> str:
        """The last step of its path, without the query of a web address."""
        path = without_query(self.path) if type(self) in (File, RemoteFile) else self.path
        return path.rpartition("/")[2]

    @property
    def link(self) -> Link | None:
        """Its URI and offset, if a lake can point there: not if the address holds a secret or would be misread."""
        if is_gzipped(self.path):
            return None
        uri = self.filesystem.unstrip_protocol(self.path)
        is_plain = is_local(self.filesystem) or uri == origin_of(self.filesystem, self.path)
        is_text = uri == uri.encode(errors="replace").decode()
        return (uri, 0) if is_plain and is_text and not is_compressed(uri) else None

    @property
    def held_size(self) -> int:
        """About how many bytes of this machine's memory and scratch space it takes while it is checked."""
        is_long_video = self.size > HELD_BYTES and self.name.lower().endswith(_LONG_VIDEO_ENDINGS)
        return HELD_BYTES if is_long_video and type(self) is File and is_local(self.filesystem) else max(self.size, 0)

    def is_same_as(self, other: File) -> bool:
        """Tell, without reading, whether both stand for one file."""
        return self.path == other.path

    def is_as_found(self) -> bool:
        """Tell whether this machine finds the file as another one did.

        Mounts of one filesystem agree on a file's size and time to the second, but no more.
        """
        if not self.stamp:
            return self.size <= 0 or File.find(self.filesystem, self.path) is not None
        now = File.find(self.filesystem, self.path)
        if now is None or now.size != self.size:
            return False
        return not is_local(self.filesystem) or now.stamp.split()[1][:-9] == self.stamp.split()[1][:-9]

    def open(self) -> IO[bytes]:
        """Return a stream of the bytes as they are stored. Every archive, table and manifest is opened here."""
        if type(self) is File:
            return self.filesystem.open(self.path, "rb")
        return io.BytesIO(self._stored(MAX_BLOB_BYTES))

    def read(self, limit: int) -> bytes:
        """Return the bytes, unpacked if the name ends in .gz. Raises BadSample if they are more than `limit`."""
        data = self._stored(limit)
        if not is_gzipped(self.path):
            return data
        try:
            data = gzip.GzipFile(fileobj=io.BytesIO(data)).read(limit + 1)
        except (OSError, EOFError, zlib.error) as error:
            raise BadSample(f"it cannot be unpacked ({reason_of(error)})") from None
        if len(data) > limit:
            raise BadSample(f"unpacked, it has more than the limit of {limit >> 20:,} MiB")
        return data

    def in_parts(self) -> FileBytes | None:
        """Return the bytes of a large file without reading them. None if it is small, or can only be read whole."""
        if self.size <= HELD_BYTES or is_gzipped(self.path) or not (found := self._container_and_offset()):
            return None
        container, start = found

        def read(offset: int, size: int) -> bytes:
            try:
                data = container.read_part(start + offset, size)
            except (OSError, ValueError) as error:  # a failing store or disk raises neither
                raise BadSample(f"it cannot be read ({reason_of(error)})") from None
            if len(data) != size:
                raise BadSample("it is cut off, or changed while it was read")
            return data

        return FileBytes(read, self.size)

    def _container_and_offset(self) -> tuple[File, int] | None:
        """Return the file whose `read_part` gives these bytes, and where in it they start."""
        if type(self) is not File:
            return None
        return self if is_local(self.filesystem) else RemoteFile(self.filesystem, self.path, self.size, self.stamp), 0

    def read_part(self, offset: int, size: int) -> bytes:
        """Return a byte range of a local file or a `RemoteFile`, as it is stored. It is short where the file ends."""
        return from_disk(self.path, partial(read_local, self.path, offset, size))

    def check_ranges(self) -> None:
        """Raise a `StorageFailure` if its web server sends only whole files, so that no link into it could be read."""
        if "http" in self.filesystem.protocol:
            with suppress(FileNotFoundError):  # reading it reports that
                self.filesystem.cat_file(self.path, 1, 2)

    def _stored(self, limit: int) -> bytes:
        if self.size > limit:
            raise BadSample(f"it has {self.size / 2**20:,.1f} MiB, and the limit is {limit >> 20:,} MiB")
        if self.size < 0:
            raise BadSample("it is not a regular file")
        try:
            return self._fetch()
        except FileNotFoundError:
            raise BadSample("the file is not there") from None
        except (OSError, ValueError) as error:  # a failing store or disk raises neither
            raise BadSample(f"it cannot be read ({reason_of(error)})") from None

    def hold(self) -> None:
        """Get the bytes now if they lie in an archive that is at hand only until the reader's next item."""

    def release(self) -> None:
        """Let go of the bytes, which will not be asked for again."""

    def _fetch(self) -> bytes:
        if not is_local(self.filesystem):
            return self.filesystem.cat_file(self.path)
        return from_disk(self.path, self._read_from_disk)

    def _read_from_disk(self) -> bytes:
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
class RemoteFile(File):
    """An archive or manifest on a server. All passes through it share one download, which lasts until `release`."""

    _download: Download | None = field(default=None, repr=False, compare=False)

    def __reduce__(self) -> tuple[Any, ...]:
        return RemoteFile, (self.filesystem, self.path, self.size, self.stamp)

    @staticmethod
    def if_remote(file: File) -> File:
        """Return a file on a server as it is now, perhaps hours after it was listed. Other files come unchanged."""
        if type(file) is not File or is_local(file.filesystem):
            return file
        now = File.find(file.filesystem, file.path) or file
        return RemoteFile(now.filesystem, now.path, now.size, now.stamp)

    @property
    def download(self) -> Download:
        """The shared download. It raises `OSError` if the file has been replaced, since its offsets would mislead."""
        if (download := self._download) is None:
            now = File.described(self.filesystem, self.path, self.filesystem.info(self.path))
            is_web = "http" in self.filesystem.protocol  # the mirrors of a web server need not agree on a stamp
            if now.size != self.size or (now.stamp != self.stamp and not is_web):
                raise OSError("it was replaced during the ingest; run it again")
            download = self._download = self.filesystem.begin_download(self.path, self.size or None)
        return download

    def open(self) -> IO[bytes]:
        return self.download.open()

    def read_part(self, offset: int, size: int) -> bytes:
        return self.download.read_between(offset, offset + size)

    def release(self) -> None:
        self._download = None


class ArchiveTree(ABC):
    """The members of an archive. It stands in place of a filesystem, for the paths that lead into one."""

    @abstractmethod
    def isdir(self, path: str) -> bool:
        """Tell whether a path is a folder in the archive."""

    @abstractmethod
    def entries(self, folder: str) -> Iterable[tuple[str, bool]]:
        """Return each name in one of its folders, and whether that is a folder's."""

    @abstractmethod
    def find(self, path: str) -> File | None:
        """Return the member at a path, or None."""


def reason_of(error: BaseException) -> str:
    """Return an error's message, without the number and path that an `OSError` adds."""
    return getattr(error, "strerror", None) or str(error) or type(error).__name__


def address_of(filesystem: Any, path: str) -> str:
    """Return the absolute path or the URL by which `locate` finds a place again. A URL keeps its secrets."""
    return path if is_local(filesystem) else filesystem.unstrip_protocol(path)


def origin_of(filesystem: Any, path: str) -> str:
    """Return a place as the column `_origin` has it: with links resolved, or as a URL without secrets."""
    if isinstance(filesystem, ArchiveTree):
        return path
    if is_local(filesystem):
        return os.path.realpath(path).encode(errors="backslashreplace").decode()
    return re.sub(r"(?<=://)[^/@]*@|\?.*", "", filesystem.unstrip_protocol(path))
