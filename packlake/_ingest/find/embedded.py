"""Files whose bytes lie inside another file: in an uncompressed tar, or in a cell or a stream that was read."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field

from packlake._errors import BadSample
from packlake._ingest.find.files import File, Link, RemoteFile
from packlake._ingest.find.names import is_gzipped
from packlake._lake.store.pack_file import MAX_BLOB_BYTES


@dataclass(slots=True)
class PlainTarMember(File):
    """A member of an uncompressed tar, which is a byte range of `container`. Any thread can read it."""

    container: File
    offset: int
    _held: bytes | None = field(default=None, repr=False, compare=False)

    @property
    def link(self) -> Link | None:
        """The tar's URI and the member's offset, if a lake can point there."""
        return (whole[0], self.offset) if (whole := self.container.link) and not is_gzipped(self.path) else None

    def _container_and_offset(self) -> tuple[File, int] | None:
        return (self.container, self.offset) if self._held is None else None

    def hold(self) -> None:
        """Read the bytes of a remote tar's member now, while its download is at this place."""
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
class HeldFile(File):
    """Bytes from a table's cell or from an archive's stream. `path` only names them in messages."""

    data: bytes | BadSample | None
    """The bytes, or why they cannot be had. None before they are unpacked and once they are released."""
    found_at: Link | None = None
    """Where `data` lies, in an ingest that links."""
    unpack: Callable[[], tuple[bytes | BadSample, Link | None]] | None = field(default=None, repr=False, compare=False)
    """Gives those two when they are first needed, so that a rerun need not unpack what the lake has."""

    @staticmethod
    def of(name: str, data: bytes, stamp: str = "", found_at: Link | None = None) -> HeldFile:
        """Wrap bytes that are at hand."""
        return HeldFile(None, name, len(data), stamp, data, found_at)

    @property
    def link(self) -> Link | None:
        """The place where the bytes lie, in an ingest that links."""
        self.hold()
        return None if is_gzipped(self.path) else self.found_at

    def is_same_as(self, other: File) -> bool:
        """Compare bytes that are at hand too, since a row with a list of videos gives them all one path."""
        theirs = other.data if isinstance(other, HeldFile) else None
        are_at_hand = isinstance(self.data, bytes) and isinstance(theirs, bytes)
        return self.path == other.path and (not are_at_hand or self.data == theirs)

    def hold(self) -> None:
        """Unpack the bytes now, if that has not been done."""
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
