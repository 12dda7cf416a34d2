"""Tar and zip files, listed like folders. Nothing is extracted, and no member's name is ever used as a path on disk."""

from __future__ import annotations

import lzma
import struct
import tarfile
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from typing import IO, Any

from packlake._errors import BadSample
from packlake._ingest.find.embedded import HeldFile, PlainTarMember
from packlake._ingest.find.files import ArchiveTree, File, Link, RemoteFile, reason_of
from packlake._ingest.find.names import MEDIA_EXTENSIONS, split_name
from packlake._ingest.find.tars import TarListing, list_tar, member_name, open_tar, remembered_listing
from packlake._ingest.report import printable
from packlake._lake.store.byte_ranges import ByteRange, cut_from_span, stored_byte_range
from packlake._lake.store.compressed import CompressedByteRange

_ERRORS = (OSError, EOFError, ValueError, OverflowError, RuntimeError, zlib.error, lzma.LZMAError)
_ARCHIVE_ERRORS = (*_ERRORS, tarfile.TarError, zipfile.BadZipFile)
_UTF8_FLAG = 0x800
_MADE_ON_UNIX = 3
# What stands before each member of a zip. It ends with the lengths of the two fields that follow it.
_LOCAL_HEADER = struct.Struct("<26xHH")
_SAME_CODE_PAGE = ", or give --encoding if its text files are in the same code page as its names"


@dataclass(slots=True)
class StreamedMember(File):
    """A member of a zip or of a compressed tar. It can be read only through its archive, and on one thread."""

    archive: Archive
    offset: int

    def _fetch(self) -> bytes:
        return self.archive.unpack(self)


class Archive(ArchiveTree):
    """The members of one archive, as paths below the archive's own. Making it lists them, or raises BadSample."""

    def __init__(self, file: File, encoding: str | None = None) -> None:
        self.file, self._encoding = RemoteFile.if_remote(file), encoding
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
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        """Let go of the file. It is opened again if a member is read."""
        self._opened.close()
        self._stream = self._zip = None
        self.file.release()

    def isdir(self, path: str) -> bool:
        """Tell whether the archive has members below a path."""
        return path in self._folders

    def entries(self, folder: str) -> Iterator[tuple[str, bool]]:
        """Yield each name in one of its folders, and whether that is a folder's."""
        return ((name, place is None) for name, place in self._folders.get(folder, {}).items())

    def find(self, path: str) -> File | None:
        """Return the member at a path, or None. One whose name occurs twice cannot be read."""
        folder, _, name = path.rpartition("/")
        if (place := self._folders.get(folder, {}).get(name)) is None:
            return None
        stamp = self.file.stamp and f"{self.file.stamp} {place[0]}"
        if count := self._repeated.get(path):
            return HeldFile(None, path, 0, "", BadSample(f"the archive has {count} members named {name}; rename one"))
        if self.is_plain:
            return PlainTarMember(self.file.filesystem, path, place[1], stamp, self.file, place[0])
        return StreamedMember(None, path, place[1], stamp, self, place[0])

    def unpack(self, member: StreamedMember) -> bytes:
        """Return a member's bytes. Ask in the order of the offsets: a compressed tar has to start again to go back."""
        try:
            stream = self._stream or self._open()
            if self._zip:
                with self._zip.open(self._zipped[member.offset]) as zipped:
                    return zipped.read(member.size + 1)
            stream.seek(member.offset)
            return stream.read(member.size)
        except _ARCHIVE_ERRORS as error:
            raise BadSample(f"it cannot be unpacked ({reason_of(error)})") from None

    def link_to(self, member: StreamedMember, data: bytes) -> Link | None:
        """Return where a zip's member lies, if reading there as a lake does gives `data`, its unpacked bytes."""
        info, whole = self._zipped.get(member.offset), self.file.link
        if not (info and whole):
            return None
        with suppress(OSError, struct.error):
            lengths = _LOCAL_HEADER.unpack(self.file.read_part(member.offset, _LOCAL_HEADER.size))
            link = whole[0], member.offset + _LOCAL_HEADER.size + sum(lengths)
            if info.compress_type == zipfile.ZIP_DEFLATED:
                link = CompressedByteRange(*link, info.compress_size, "deflate", len(data)).pack, 0
            stored = stored_byte_range(wanted := ByteRange(*link, len(data)))
            if cut_from_span(self.file.read_part(stored.offset, stored.size), stored, [wanted]) == [data]:
                return link
        return None

    def lies_unpacked_beside(self) -> bool:
        """Tell whether its first media is also where unpacking would put it, as photos/a.jpg of download.zip."""
        paths = (f"{folder}/{name}" for folder, names in self._folders.items() for name in names)
        first = next(
            (
                path
                for path in paths
                if split_name(path)[1] in MEDIA_EXTENSIONS and "/." not in path[len(self.file.path) :]
            ),
            None,
        )
        if first is None or (packed := self.find(first)) is None or first.rpartition("/")[0] == self.file.path:
            return False
        loose = File.find(self.file.filesystem, self.file.path.rpartition("/")[0] + first.removeprefix(self.file.path))
        return loose is not None and loose.size == packed.size

    @property
    def is_zip(self) -> bool:
        """Whether it is a zip that has members."""
        return bool(self._zipped)

    def _open(self) -> IO[bytes]:
        stream = raw = self._opened.enter_context(self.file.open())
        is_zip = raw.read(4) in (b"PK\x03\x04", b"PK\x05\x06")
        raw.seek(0)
        if is_zip:
            self._zip = self._opened.enter_context(zipfile.ZipFile(raw))
        else:  # tarfile knows the compressions
            tar: Any = self._opened.enter_context(open_tar(raw))
            stream, self.is_plain = tar.fileobj, tar.fileobj is raw
            stream.seek(0)
        self._stream = stream
        return stream

    def _list(self) -> None:
        can_remember = isinstance(self.file, RemoteFile) and self.file.stamp
        listing = remembered_listing(self.file, self._list_tar) if can_remember else self._list_tar()
        if listing is None:
            self._list_zip()
            return
        self.comment, self.is_plain = listing.comment, listing.is_plain
        for member in listing.members:
            self._add(*member)
        if listing.damage:
            last = listing.members[-1][0]
            self.cut_after = f"{self.file.path}/{last}"
            self.unread.append((self.file.path, f"it is cut off or damaged after {last} ({listing.damage})"))

    def _list_tar(self) -> TarListing | None:
        """Return None if it is a zip."""
        with _as_bad_archive():
            stream = self._open()
            return None if self._zip else list_tar(stream, is_plain=self.is_plain)

    def _list_zip(self) -> None:
        with _as_bad_archive():
            if not self._stream:
                self._open()
        for info in self._zip.infolist() if self._zip else ():
            self._zipped[info.header_offset] = info
            if not info.is_dir():
                self._add_zipped(info)

    def _add_zipped(self, info: zipfile.ZipInfo) -> None:
        """Add a zip's member. Its name is UTF-8 if it is marked so or comes from Unix, else in Windows' code page."""
        name, encoding = info.orig_filename, (info.create_system != _MADE_ON_UNIX and self._encoding) or "UTF-8"
        try:
            if not (info.flag_bits & _UTF8_FLAG or name.isascii()):
                name = _unicode_path(info) or name.encode("cp437").decode(encoding)
        except UnicodeError:
            remedy = "unpack the archive" + ("" if info.create_system == _MADE_ON_UNIX else _SAME_CODE_PAGE)
            self.unread.append((f"{self.file.path}/{printable(name)}", f"its name is not valid {encoding}; {remedy}"))
        else:
            self._add(member_name(name), info.header_offset, info.file_size)

    def _add(self, relative: str, offset: int, size: int) -> None:
        path = f"{self.file.path}/{relative}"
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


def _unicode_path(info: zipfile.ZipInfo) -> str:
    """Return the name in UTF-8 that WinRAR and others add in the extra field 0x7075, or else an empty text."""
    checksum = zlib.crc32(info.orig_filename.encode("cp437")).to_bytes(4, "little")
    before, _, rest = info.extra.partition(b"\x01" + checksum)  # the field's number and length stand before these
    return rest[: int.from_bytes(before[-2:], "little") - 5].decode() if before[-4:-2] == b"up" else ""


@contextmanager
def _as_bad_archive() -> Iterator[None]:
    try:
        yield
    except _ARCHIVE_ERRORS as error:
        raise BadSample(f"it cannot be read as a tar or zip file ({reason_of(error).splitlines()[0]})") from None
