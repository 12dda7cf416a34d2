"""The members of tar and zip files. Nothing is extracted, and no member's name is ever used as a path."""

from __future__ import annotations

import bz2
import gzip
import io
import lzma
import posixpath
import re
import tarfile
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import IO, Any, NamedTuple

from packlake._errors import BadSample
from packlake._ingest.find.files import File, Held, Stretch, is_hidden, reason_of
from packlake._ingest.find.items import nfc

_ARCHIVE_NAME = re.compile(r"(?i)(.*?)\.(tar(\.(gz|bz2|xz))?|tgz|zip)")
_DECOMPRESSORS: dict[bytes, Any] = {b"\x1f\x8b\x08": gzip.open, b"BZh9": bz2.open, b"\xfd7zXZ\0": lzma.open}
_ERRORS = (OSError, EOFError, ValueError, OverflowError, RuntimeError, zlib.error, lzma.LZMAError)
_ARCHIVE_ERRORS = (*_ERRORS, tarfile.TarError, zipfile.BadZipFile)
_LONGEST_HEADER_BYTES = 1 << 20
_UTF8_FLAG = 0x800


class Member(NamedTuple):
    name: str
    offset: int
    size: int
    """-1 for a symbolic link, a device and the like."""


def archive_stem(name: str) -> str | None:
    return found[1] if (found := _ARCHIVE_NAME.fullmatch(name)) else None


class Archive:
    """`damage` says why `members` ends early, if it does."""

    def __init__(self, file: File) -> None:
        self.file = file
        self.members: list[Member] = []
        self.damage: str | None = None
        self.comment = ""
        self.is_plain = False
        self._stream: IO[bytes]
        self._zip: zipfile.ZipFile | None = None
        self._zipped: dict[int, zipfile.ZipInfo] = {}

    def get(self, member: Member, limit: int) -> File:
        """Ask in the order of the offsets: a compressed stream has to start again to go back."""
        stretch = Stretch.of(self.file, member.name, member.offset, member.size)
        if self.is_plain:
            return stretch
        held = Held(None, stretch.path, member.size, stretch.stamp, None)
        if 0 <= member.size <= limit:
            try:
                if self._zip:
                    with self._zip.open(self._zipped[member.offset]) as zipped:
                        held.data = zipped.read(member.size + 1)
                else:
                    self._stream.seek(member.offset)
                    held.data = self._stream.read(member.size)
            except _ARCHIVE_ERRORS as error:
                held.data = BadSample(f"it cannot be unpacked ({reason_of(error)})")
        return held

    def _open(self, stack: ExitStack) -> None:
        self._stream = stack.enter_context(self.file.filesystem.open(self.file.path, "rb"))
        head = self._stream.read(8)
        self._stream.seek(0)
        if head.startswith((b"PK\x03\x04", b"PK\x05\x06")):
            self._zip = stack.enter_context(zipfile.ZipFile(self._stream))
            for info in sorted(self._zip.infolist(), key=lambda info: info.header_offset):
                if not info.is_dir():
                    self._zipped[info.header_offset] = info
                    self._add(_zip_name(info), info.header_offset, info.file_size)
            return
        head = re.sub(rb"^BZh\d", b"BZh9", head)
        decompress = next((opener for mark, opener in _DECOMPRESSORS.items() if head.startswith(mark)), None)
        self.is_plain = decompress is None
        if decompress:
            self._stream = stack.enter_context(decompress(self._stream))
        try:
            while self._list_tar():
                pass
        except (EOFError, tarfile.TarError) as error:  # unlike a wrong checksum, these leave the earlier members good
            if not self.members:
                raise
            self.damage = f"it is cut off or damaged after {self.members[-1].name} ({reason_of(error)})"

    def _list_tar(self) -> bool:
        """True if another archive follows, as after `cat`. Python's reader takes damage for the end."""
        with tarfile.open(fileobj=self._stream, mode="r:", encoding="utf-8", tarinfo=_Header) as tar:
            self.comment = tar.pax_headers.get("comment", "")
            by_name: dict[str, Member] | None = None
            while info := tar.next():
                tar.members.clear()  # type: ignore[attr-defined]
                if info.islnk():  # how tar stores a second name for the same bytes
                    if by_name is None or _tidy(info.linkname) not in by_name:
                        by_name = {member.name: member for member in self.members}
                    target = by_name.get(_tidy(info.linkname))
                    self._add(info.name, *(target[1:] if target else (info.offset_data, -1)))
                elif not info.isdir():
                    self._add(info.name, info.offset_data, info.size if info.isreg() and not info.issparse() else -1)
            self._stream.seek(tar.offset)
        if self._stream.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
            raise tarfile.ReadError("it has no end mark")
        while block := self._stream.read(tarfile.BLOCKSIZE):
            if any(block):
                self._stream.seek(-len(block), io.SEEK_CUR)
                return True
        return False

    def _add(self, name: str, offset: int, size: int) -> None:
        name = _tidy(name)
        if name and not any(is_hidden(part) and part != ".." for part in name.split("/")):
            self.members.append(Member(name, offset, size))


@contextmanager
def open_archive(file: File) -> Iterator[Archive]:
    with ExitStack() as stack:
        archive = Archive(file)
        try:
            archive._open(stack)
        except _ARCHIVE_ERRORS as error:
            raise BadSample(f"it cannot be read as a tar or zip file ({reason_of(error)})") from None
        yield archive


class _Header(tarfile.TarInfo):
    @classmethod
    def frombuf(cls, buf: bytes | bytearray, encoding: str, errors: str) -> _Header:
        """Python reads an extended header whole, whatever size it claims, and follows a negative size backwards."""
        header = super().frombuf(buf, encoding, errors)
        if header.size < 0 or (not header.isreg() and header.size > _LONGEST_HEADER_BYTES):
            raise tarfile.ReadError("a header has an impossible size")
        return header


def _tidy(name: str) -> str:
    return nfc(posixpath.normpath(name.replace("\\", "/")).lstrip("/"))


def _zip_name(info: zipfile.ZipInfo) -> str:
    """Many archivers write UTF-8 without saying so."""
    if not info.flag_bits & _UTF8_FLAG:
        with suppress(UnicodeError):
            return info.filename.encode("cp437").decode()
    return info.filename
