"""Bytes that have been found: a file, a stretch of one, or what a stream has already handed over."""

from __future__ import annotations

import gzip
import io
import os
import re
import stat
import zlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import IO, Any

from packlake._errors import BadSample
from packlake._lake.local.disk import is_folder
from packlake._lake.local.retry import from_disk
from packlake._lake.remote.streams import Download
from packlake._lake.store.byte_ranges import read_local
from packlake._lake.store.compressed import is_compressed
from packlake._lake.store.pack_file import MAX_BLOB_BYTES
from packlake._lake.store.storage import is_local
from packlake._media.file_bytes import HELD_BYTES, FileBytes

_CLUTTER = ("__MACOSX", "@eaDir")
_LONG_VIDEO_ENDINGS = (".mp4", ".m4v", ".mov", ".mkv", ".webm", ".avi", ".ts", ".mts", ".m2ts")

Link = tuple[str, int]
"""The `pack` and `offset` by which a locator reaches bytes where they lie."""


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
        if isinstance(filesystem, Container):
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
        path = without_query(self.path) if type(self) in (File, RemoteFile) else self.path
        return path.rpartition("/")[2]

    @property
    def link(self) -> Link | None:
        """URI and offset, if a lake can point there: not if the address holds a secret or would be misread."""
        if is_gzipped(self.path):
            return None
        uri = self.filesystem.unstrip_protocol(self.path)
        is_plain = is_local(self.filesystem) or uri == origin_of(self.filesystem, self.path)
        is_text = uri == uri.encode(errors="replace").decode()
        return (uri, 0) if is_plain and is_text and not is_compressed(uri) else None

    @property
    def held_size(self) -> int:
        """About how much of this machine's memory and scratch space it takes while it is checked."""
        is_long_video = self.size > HELD_BYTES and self.name.lower().endswith(_LONG_VIDEO_ENDINGS)
        return HELD_BYTES if is_long_video and type(self) is File and is_local(self.filesystem) else max(self.size, 0)

    def is_as_found(self) -> bool:
        """On another machine. Mounts of one filesystem agree on a file's size and time to the second, but no more."""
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
        """Return a range of a local file or a `RemoteFile`, as it is stored. It comes short where the file ends."""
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
        """The bytes will not be asked for again."""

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
        """Raises an `OSError` if the file has been replaced: what was learned of it, such as offsets, would mislead."""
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
        return self.download.read_range(offset, offset + size)

    def release(self) -> None:
        self._download = None


@dataclass(slots=True)
class Stretch(File):
    """A member of an uncompressed archive."""

    container: File
    offset: int
    _held: bytes | None = field(default=None, repr=False, compare=False)

    @property
    def link(self) -> Link | None:
        return (whole[0], self.offset) if (whole := self.container.link) and not is_gzipped(self.path) else None

    def _container_and_offset(self) -> tuple[File, int] | None:
        return (self.container, self.offset) if self._held is None else None

    def hold(self) -> None:
        if isinstance(self.container, RemoteFile):
            with suppress(BadSample):  # `read` will report it
                self._held = self._stored(MAX_BLOB_BYTES)

    def release(self) -> None:
        self._held = None

    def _fetch(self) -> bytes:
        if self._held is not None:
            data, self._held = self._held, None
        else:
            data = self.container.read_part(self.offset, self.size)
        if len(data) != self.size:
            raise BadSample("its archive is cut off")
        return data


@dataclass(slots=True)
class Held(File):
    """`path` only names it in messages."""

    data: bytes | BadSample | None
    found_at: Link | None = None
    """Where `data` lies, in an ingest that links."""
    unpack: Callable[[], tuple[bytes | BadSample, Link | None]] | None = field(default=None, repr=False, compare=False)
    """Gives those two when they are first needed, so that a rerun need not unpack what the lake has."""

    @staticmethod
    def of(name: str, data: bytes, stamp: str = "", found_at: Link | None = None) -> Held:
        return Held(None, name, len(data), stamp, data, found_at)

    @property
    def link(self) -> Link | None:
        self.hold()
        return None if is_gzipped(self.path) else self.found_at

    def hold(self) -> None:
        if self.unpack:
            (self.data, self.found_at), self.unpack = self.unpack(), None

    def release(self) -> None:
        self.data = self.unpack = None

    def _fetch(self) -> bytes:
        self.hold()
        if isinstance(self.data, BadSample):
            raise self.data
        assert self.data is not None
        return self.data


@dataclass
class Contents:
    """The names in one folder, of a filesystem or of an archive. Each list is sorted."""

    filesystem: Any
    folder: str
    files: list[str] = field(default_factory=list)
    folders: list[str] = field(default_factory=list)
    hidden: list[str] = field(default_factory=list)
    """Files and folders that are in neither of the other lists."""
    described: dict[str, File] = field(default_factory=dict)
    """The files whose size and time came with their names."""

    @staticmethod
    def of(filesystem: Any, folder: str, entries: Iterable[tuple[str, bool]]) -> Contents:
        """`entries` has each name, and whether it is a folder's."""
        contents = Contents(filesystem, folder)
        for name, leads_on in sorted(set(entries)):
            (contents.hidden if is_hidden(name) else contents.folders if leads_on else contents.files).append(name)
        return contents

    def file(self, name: str) -> File:
        return self.described.get(name) or File.at(self.filesystem, f"{self.folder}/{name}")


class Container(ABC):
    """Stands where a filesystem does, for the paths that lead into an archive."""

    @abstractmethod
    def isdir(self, path: str) -> bool: ...

    @abstractmethod
    def contents(self, folder: str) -> Contents: ...

    @abstractmethod
    def find(self, path: str) -> File | None: ...


def is_gzipped(name: str) -> bool:
    return name.endswith((".gz", ".GZ"))


def without_query(path: str) -> str:
    """Cut the query off a web address. It may hold a token, and is no part of the file's name."""
    return path.partition("?")[0] if path.startswith(("http://", "https://")) else path


def reason_of(error: BaseException) -> str:
    return getattr(error, "strerror", None) or str(error) or type(error).__name__


def address_of(filesystem: Any, path: str) -> str:
    """Return the absolute path or the URL by which `locate` finds a place again. A URL keeps its secrets."""
    return path if is_local(filesystem) else filesystem.unstrip_protocol(path)


def origin_of(filesystem: Any, path: str) -> str:
    if isinstance(filesystem, Container):
        return path
    if is_local(filesystem):
        return os.path.realpath(path).encode(errors="backslashreplace").decode()
    return re.sub(r"(?<=://)[^/@]*@|\?.*", "", filesystem.unstrip_protocol(path))


def is_hidden(name: str) -> bool:
    """Also true for the clutter of archivers and file servers."""
    return (name.startswith(".") and name != "..") or name in _CLUTTER


def list_folder(filesystem: Any, folder: str) -> Contents:
    if isinstance(filesystem, Container):
        return filesystem.contents(folder)
    if is_local(filesystem):
        return from_disk(folder, partial(_list_on_disk, filesystem, folder))
    # Object stores list a folder's own marker.
    infos = [info for info in filesystem.ls(folder, detail=True) if info["name"].rstrip("/") != folder]
    named = [(info["name"].rstrip("/").rpartition("/")[2], info) for info in infos]
    contents = Contents.of(filesystem, folder, ((name, info["type"] == "directory") for name, info in named))
    for name, info in named:
        if info["type"] == "file" and (file := File.described(filesystem, f"{folder}/{name}", info)).stamp:
            contents.described[name] = file
    return contents


def _list_on_disk(filesystem: Any, folder: str) -> Contents:
    with os.scandir(folder or "/") as entries:
        return Contents.of(filesystem, folder, ((entry.name, is_folder(entry)) for entry in entries))
