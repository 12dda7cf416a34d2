"""Listing the members of a tar. It has no table of contents, so that takes a pass through all of it."""

from __future__ import annotations

import io
import posixpath
import tarfile
from collections.abc import Callable
from typing import IO, NamedTuple

from packlake._ingest.find.files import File, reason_of
from packlake._ingest.find.names import nfc
from packlake._lake.local import cache_folder

_LONGEST_HEADER_BYTES = 1 << 20
_LONGEST_PADDING_BYTES = 1 << 20


class TarListing(NamedTuple):
    """What one pass through a tar has found. The cache folder keeps it, so its fields keep their order."""

    members: list[tuple[str, int, int]]
    """Each file's name, offset and size. The size is -1 for a symbolic link and the like."""
    comment: str
    is_plain: bool
    """True if the tar is not compressed, so that the offsets are those of its file."""
    damage: str | None
    """What is wrong after the last member, if the tar does not end as it should."""


def open_tar(file: IO[bytes]) -> tarfile.TarFile:
    """Open a tar of any compression. Its `fileobj` is the unpacked stream."""
    return tarfile.TarFile.open(fileobj=file, tarinfo=_Header)


def list_tar(stream: IO[bytes], *, is_plain: bool) -> TarListing:
    """List an unpacked stream, and any further tars that `cat` has joined to the first."""
    members: list[tuple[str, int, int]] = []
    places: dict[str, tuple[int, int]] = {}
    comment = ""
    try:
        while True:
            with tarfile.open(fileobj=stream, mode="r:", encoding="utf-8", tarinfo=_Header) as tar:
                comment = tar.pax_headers.get("comment", "")
                while info := tar.next():
                    tar.members.clear()  # type: ignore[attr-defined]
                    if info.isdir():
                        continue
                    place = info.offset_data, info.size if info.isreg() and not info.issparse() else -1
                    if info.islnk():  # how tar stores a second name for the same bytes
                        place = places.get(member_name(info.linkname), place)
                    places[name := member_name(info.name)] = place
                    members.append((name, *place))
                stream.seek(tar.offset)
            if not _another_tar_follows(stream):
                return TarListing(members, comment, is_plain, None)
    except (EOFError, tarfile.TarError) as error:  # unlike a wrong checksum, these leave the earlier members good
        if not members:
            raise
        return TarListing(members, comment, is_plain, reason_of(error))


def remembered_listing(file: File, make: Callable[[], TarListing | None]) -> TarListing | None:
    """Return what `make` gave for this version of a remote file, so that a rerun need not download it to list it."""
    entry = cache_folder.result_path("tar listing", file.filesystem.unstrip_protocol(file.path), file.stamp)
    listing = cache_folder.fill(entry, lambda _: {"listing": make()})["listing"]
    return listing and TarListing(*listing)


def member_name(written: str) -> str:
    """Return the name of an archive's member as a relative path, with forward slashes and in NFC."""
    return nfc(posixpath.normpath(written.replace("\\", "/")).lstrip("/"))


def _another_tar_follows(stream: IO[bytes]) -> bool:
    """Read past the end mark, which must be there: Python's reader takes damage for the end."""
    if stream.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
        raise tarfile.ReadError("it has no end mark")
    end = stream.tell()
    while block := stream.read(tarfile.BLOCKSIZE):
        if any(block):
            stream.seek(-len(block), io.SEEK_CUR)
            return True
    # tar pads to a whole record, and a very large record is a power of two. Other zeros are a download's reserved room.
    padding = stream.tell() - end
    if padding > _LONGEST_PADDING_BYTES and stream.tell() % (1 << (padding - 1).bit_length()):
        raise tarfile.ReadError(f"its last {padding:,} bytes are zeros, as in an unfinished download")
    return False


class _Header(tarfile.TarInfo):
    """A tar header that refuses impossible sizes."""

    def _proc_member(self, tar: tarfile.TarFile) -> tarfile.TarInfo:
        """Python reads an extended header whole, whatever size it claims, and follows a negative size backwards.

        This is the method that tarfile offers to subclasses. `frombuf` is no longer called from Python 3.14 on.
        """
        if self.size < 0 or (not self.isreg() and self.size > _LONGEST_HEADER_BYTES):
            raise tarfile.ReadError("a header has an impossible size")
        return super()._proc_member(tar)  # type: ignore[misc]
