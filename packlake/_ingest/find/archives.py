"""Tar and zip files, listed like folders. Nothing is extracted, and no member's name is ever used as a path on disk."""

from __future__ import annotations

import io
import lzma
import posixpath
import tarfile
import zipfile
import zlib
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass
from typing import IO, Any

from packlake._errors import BadSample
from packlake._ingest.find.files import Container, Contents, File, Held, Stretch, list_folder, reason_of
from packlake._ingest.find.items import (
    CAPTION_NAMES,
    MAX_SIDECAR_BYTES,
    MEDIA_EXTENSIONS,
    Item,
    archive_stem,
    nfc,
    split_name,
)
from packlake._ingest.report import printable
from packlake._lake.store.packs import MAX_BLOB_BYTES

_ERRORS = (OSError, EOFError, ValueError, OverflowError, RuntimeError, zlib.error, lzma.LZMAError)
_ARCHIVE_ERRORS = (*_ERRORS, tarfile.TarError, zipfile.BadZipFile)
_LONGEST_HEADER_BYTES = 1 << 20
_SCATTERED_BYTES = 512 << 20
_SCATTERED = "its archive keeps the files of a sample too far apart; unpack it, or make it with tar --sort=name"
_UTF8_FLAG = 0x800
_MADE_ON_UNIX = 3


@dataclass(slots=True)
class Member(File):
    """A member of a zip or of a compressed tar. It can be read only through its archive, and on one thread."""

    archive: Archive
    offset: int

    def _fetch(self) -> bytes:
        return self.archive.unpack(self)


class Archive(Container):
    """The members of one archive, as paths below the archive's own. Making it lists them, or raises BadSample."""

    def __init__(self, file: File, encoding: str | None = None) -> None:
        self.file, self._encoding = file, encoding
        self.comment = ""
        self.is_plain = False
        self.unread: list[tuple[str, str]] = []
        """The parts whose members are unknown, each with the reason."""
        self.cut_after: str | None = None
        """The path of the last member before any damage."""
        self._folders: dict[str, dict[str, tuple[int, int] | None]] = {file.path: {}}
        """Folder → name → a file's offset and size (-1 for a symbolic link and the like), or None for a folder."""
        self._repeated: dict[str, int] = {}
        self._opened = ExitStack()
        self._stream: IO[bytes] | None = None
        self._zip: zipfile.ZipFile | None = None
        self._zipped: dict[int, zipfile.ZipInfo] = {}
        try:
            self._list()
        except _ARCHIVE_ERRORS as error:
            self.close()
            raise BadSample(f"it cannot be read as a tar or zip file ({reason_of(error).splitlines()[0]})") from None

    def close(self) -> None:
        """Let go of the file. It is opened again if a member is read."""
        self._opened.close()
        self._stream = self._zip = None

    def isdir(self, path: str) -> bool:
        return path in self._folders

    def contents(self, folder: str) -> Contents:
        return Contents.of(self, folder, ((name, at is None) for name, at in self._folders.get(folder, {}).items()))

    def find(self, path: str) -> File | None:
        folder, _, name = path.rpartition("/")
        if (place := self._folders.get(folder, {}).get(name)) is None:
            return None
        stamp = self.file.stamp and f"{self.file.stamp} {place[0]}"
        if count := self._repeated.get(path):
            return Held(None, path, 0, "", BadSample(f"the archive has {count} members named {name}; rename one"))
        if self.is_plain:
            return Stretch(self.file.filesystem, path, place[1], stamp, self.file, place[0])
        return Member(None, path, place[1], stamp, self, place[0])

    def unpack(self, member: Member) -> bytes:
        """Ask in the order of the offsets where that is possible: a compressed tar has to start again to go back."""
        try:
            stream = self._stream or self._open()
            if self._zip:
                with self._zip.open(self._zipped[member.offset]) as zipped:
                    return zipped.read(member.size + 1)
            stream.seek(member.offset)
            return stream.read(member.size)
        except _ARCHIVE_ERRORS as error:
            raise BadSample(f"it cannot be unpacked ({reason_of(error)})") from None

    @property
    def is_zip(self) -> bool:
        return bool(self._zipped)

    def _open(self) -> IO[bytes]:
        stream = raw = self._opened.enter_context(self.file.open())
        is_zip = raw.read(4) in (b"PK\x03\x04", b"PK\x05\x06")
        raw.seek(0)
        if is_zip:
            self._zip = self._opened.enter_context(zipfile.ZipFile(raw))
        else:  # tarfile knows the compressions
            tar: Any = self._opened.enter_context(tarfile.TarFile.open(fileobj=raw, tarinfo=_Header))
            stream, self.is_plain = tar.fileobj, tar.fileobj is raw
            stream.seek(0)
        self._stream = stream
        return stream

    def _list(self) -> None:
        stream = self._open()
        for info in self._zip.infolist() if self._zip else ():
            self._zipped[info.header_offset] = info
            if not info.is_dir():
                self._add_zipped(info)
        try:
            while not self._zip and self._list_tar(stream):
                pass
        except (EOFError, tarfile.TarError) as error:  # unlike a wrong checksum, these leave the earlier members good
            if self.cut_after is None:
                raise
            last = self.cut_after.removeprefix(f"{self.file.path}/")
            self.unread.append((self.file.path, f"it is cut off or damaged after {last} ({reason_of(error)})"))
        else:
            self.cut_after = None

    def _add_zipped(self, info: zipfile.ZipInfo) -> None:
        """Names are UTF-8 if they are marked so or come from Unix. Windows writes others in its code page."""
        name, encoding = info.filename, (info.create_system != _MADE_ON_UNIX and self._encoding) or "UTF-8"
        try:
            name = name if info.flag_bits & _UTF8_FLAG or name.isascii() else name.encode("cp437").decode(encoding)
        except UnicodeError:
            remedy = "unpack the archive" + ("" if info.create_system == _MADE_ON_UNIX else ", or give --encoding")
            self.unread.append((f"{self.file.path}/{printable(name)}", f"its name is not valid {encoding}; {remedy}"))
        else:
            self._add(name, info.header_offset, info.file_size)

    def _list_tar(self, stream: IO[bytes]) -> bool:
        """True if another archive follows, as after `cat`. Python's reader takes damage for the end."""
        with tarfile.open(fileobj=stream, mode="r:", encoding="utf-8", tarinfo=_Header) as tar:
            self.comment = tar.pax_headers.get("comment", "")
            while info := tar.next():
                tar.members.clear()  # type: ignore[attr-defined]
                if info.islnk():  # how tar stores a second name for the same bytes
                    folder, _, name = self._path_of(info.linkname).rpartition("/")
                    self._add(info.name, *(self._folders.get(folder, {}).get(name) or (info.offset_data, -1)))
                elif not info.isdir():
                    self._add(info.name, info.offset_data, info.size if info.isreg() and not info.issparse() else -1)
            stream.seek(tar.offset)
        if stream.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
            raise tarfile.ReadError("it has no end mark")
        while block := stream.read(tarfile.BLOCKSIZE):
            if any(block):
                stream.seek(-len(block), io.SEEK_CUR)
                return True
        return False

    def _add(self, written: str, offset: int, size: int) -> None:
        path = self.cut_after = self._path_of(written)
        folder, _, name = path.rpartition("/")
        if path.count("/") - self.file.path.count("/") > 100:
            self.unread.append((path[:300], "it lies more than 100 folders deep; unpack the archive"))
            return
        if self._folders.get(folder, {}).get(name):
            self._repeated[path] = self._repeated.get(path, 1) + 1
        place: tuple[int, int] | None = offset, size
        while folder not in self._folders:
            self._folders[folder] = {name: place}
            (folder, _, name), place = folder.rpartition("/"), None
        self._folders[folder][name] = place

    def _path_of(self, written: str) -> str:
        return f"{self.file.path}/" + nfc(posixpath.normpath(written.replace("\\", "/")).lstrip("/"))


class _Header(tarfile.TarInfo):
    def _proc_member(self, tar: tarfile.TarFile) -> tarfile.TarInfo:
        """Python reads an extended header whole, whatever size it claims, and follows a negative size backwards.

        This is the method that tarfile offers to subclasses. `frombuf` is no longer called from Python 3.14 on.
        """
        if self.size < 0 or (not self.isreg() and self.size > _LONGEST_HEADER_BYTES):
            raise tarfile.ReadError("a header has an impossible size")
        return super()._proc_member(tar)  # type: ignore[misc]


class ArchivesBeside:
    """The archives in which a manifest's missing files are looked for, as if each were unpacked where it lies."""

    def __init__(self, encoding: str | None, only: Collection[str] | None = None) -> None:
        self._encoding, self._only = encoding, only
        self.opened: dict[str, Archive] = {}
        self._holders: dict[str, dict[str, list[Archive]]] = {}
        """Folder → the first step of a path → the archives of the folder that have it, or are named so."""

    def find(self, filesystem: Any, folder: str, relative: str) -> File | None:
        """Return the member that a path means, looking in each folder on its way. Raises BadSample if two could be."""
        first, _, rest = nfc(relative).partition("/")
        found = []
        for archive in self._holders_in(filesystem, folder).get(first, ()):
            is_named = first in (archive.file.name, archive_stem(archive.file.name))
            paths = [f"{archive.file.path}/{inside}" for inside in (nfc(relative), rest)[: 1 + is_named]]
            found += [file for path in paths if (file := archive.find(path))][:1]
        if len(found) > 1:
            raise BadSample(f"both {found[0].path} and {found[1].path} could be meant; put the archive's name in front")
        if found or not rest or not filesystem.isdir(f"{folder}/{first}"):
            return found[0] if found else None
        return self.find(filesystem, f"{folder}/{first}", rest)

    def close(self) -> None:
        for archive in self.opened.values():
            archive.close()

    def _holders_in(self, filesystem: Any, folder: str) -> dict[str, list[Archive]]:
        if folder not in self._holders:
            holders = self._holders[folder] = {}
            with suppress(OSError, ValueError):
                contents = list_folder(filesystem, folder)
                for name in archives_to_read(contents, self._only):
                    # The walk reports an archive that cannot be read.
                    with suppress(BadSample), closing(Archive(contents.file(name), self._encoding)) as archive:
                        self.opened[archive.file.path] = archive
                        top = archive.contents(archive.file.path)
                        for step in {*top.files, *top.folders, name, str(archive_stem(name))}:
                            holders.setdefault(step, []).append(archive)
        return self._holders[folder]


def archives_to_read(contents: Contents, only: Collection[str] | None) -> list[str]:
    """An archive beside loose media or a folder of its own name is most likely those same files, packed."""
    names = [name for name in contents.files if archive_stem(name) is not None]
    if only is not None:
        return [name for name in names if name in only]
    if names and any(split_name(name)[1] in MEDIA_EXTENSIONS for name in contents.files):
        return []
    return [name for name in names if archive_stem(name) not in contents.folders]


def with_members_read(items: Iterable[Item]) -> Iterator[Item]:
    """Yield the items with the bytes of their members, which are unpacked in the order in which they lie.

    Items that lie in an archive come last, in the order of their last member: those need not lie side by side.
    """
    by_archive: dict[str, list[tuple[int, Item]]] = {}
    for item in items:
        if packed := [file for file in item.files if isinstance(file, Member | Stretch)]:
            holder = _holder(packed[0])
            last = max(file.offset for file in packed if _holder(file) == holder)
            by_archive.setdefault(holder, []).append((last, item))
        else:
            yield item
    for holder, waiting in by_archive.items():
        waiting.sort(key=lambda pair: pair[0], reverse=True)
        members = [file for _, item in waiting for file in item.files if isinstance(file, Member)]
        stream = _Stream([member for member in members if _holder(member) == holder and not member.archive.is_zip])
        while waiting:
            last, item = waiting.pop()
            stream.read_to(last)
            item.replace_files(stream.as_held)
            yield item
        for archive in {member.archive for member in members}:
            archive.close()


class _Stream:
    """One pass through a compressed tar, which keeps each member until the last sample that needs it has come."""

    def __init__(self, members: list[Member]) -> None:
        self._uses = Counter(member.path for member in members)
        self._coming = sorted({member.path: member for member in members}.values(), key=lambda member: -member.offset)
        self._kept: dict[str, bytes | BadSample] = {}
        self._kept_bytes = 0

    def read_to(self, offset: int) -> None:
        while self._coming and self._coming[-1].offset <= offset:
            member = self._coming.pop()
            data = _unpacked(member) if self._kept_bytes < _SCATTERED_BYTES else BadSample(_SCATTERED)
            self._kept[member.path] = data
            self._kept_bytes += len(data) if isinstance(data, bytes) else 0

    def as_held(self, file: File) -> File:
        if not isinstance(file, Member):
            return file
        data = self._kept[file.path] if file.path in self._kept else _unpacked(file)
        self._uses[file.path] -= 1
        if not self._uses[file.path]:
            del self._kept[file.path]
            self._kept_bytes -= len(data) if isinstance(data, bytes) else 0
        return Held(None, file.path, file.size, file.stamp, data)


def _holder(member: Member | Stretch) -> str:
    return (member.archive.file if isinstance(member, Member) else member.container).path


def _unpacked(member: Member) -> bytes | BadSample:
    """A member that is too large is refused by its size when it is read."""
    is_text = split_name(member.name)[1] in (*CAPTION_NAMES, "json")
    try:
        fits = 0 <= member.size <= (MAX_SIDECAR_BYTES if is_text else MAX_BLOB_BYTES)
        return member.archive.unpack(member) if fits else BadSample("it is too large")
    except BadSample as error:
        return error
