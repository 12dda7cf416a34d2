"""The blobs and vectors of another lake, as the files and values of an item."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import pyarrow as pa

from packlake._errors import BadSample
from packlake._ingest.find.files import File, Link
from packlake._lake.store.blobs import Locator, open_blob, read_blob
from packlake._lake.store.byte_ranges import BytesLost, is_linked
from packlake._lake.store.compressed import is_compressed
from packlake._lake.store.storage import Storage
from packlake._media.file_bytes import HELD_BYTES, Bytes, FileBytes
from packlake._media.tensors import decode_array


@dataclass(slots=True)
class StoredFile(File):
    """A blob of another lake. `path` only names it in messages, and its checksum tells whether it has changed."""

    storage: Storage
    locator: Locator

    @staticmethod
    def of(storage: Storage, locator: Locator, name: str) -> StoredFile:
        """Wrap a blob, under a name for messages."""
        place = f" {locator['pack']} {locator['offset']}" if is_linked(locator["pack"]) else ""
        return StoredFile(
            None, name, locator["size"], f"{locator['size']} {locator['checksum']}{place}", storage, locator
        )

    @property
    def link(self) -> Link | None:
        """The other lake's own link, if it has one. Its packs are never linked: a vacuum may remove them."""
        return (self.locator["pack"], self.locator["offset"]) if is_linked(self.locator["pack"]) else None

    def is_as_found(self) -> bool:
        return True

    def read(self, limit: int) -> bytes:
        """Return the bytes as they are. A lake has them unpacked, even under an id that ends in .gz."""
        return self._stored(limit)

    def in_parts(self) -> FileBytes | None:
        """Return a long video without reading it, and None for any other blob."""
        is_long = self.size > HELD_BYTES and self.locator["kind"] == "video" and not is_compressed(self.locator["pack"])
        data = self._read_by(open_blob) if is_long else None
        return data if isinstance(data, FileBytes) else None

    def _fetch(self) -> bytes:
        return self._read_by(read_blob)[:]

    def _read_by(self, read: Callable[[Storage, Locator], Bytes]) -> Bytes:
        try:
            return read(self.storage, self.locator)
        except BytesLost as error:
            raise BadSample(error.reason) from None


@dataclass(frozen=True, slots=True)
class StoredVector:
    """A list of numbers in another lake's pack. It is read only for a sample that is new or has changed."""

    file: StoredFile

    def __repr__(self) -> str:
        """Name its content, since this text is a part of the sample's stamp."""
        return f"StoredVector({self.file.stamp})"

    def read(self) -> list[float | None]:
        """Return the numbers, with None for NaN."""
        numbers: list[float | None] = pa.array(
            decode_array(self.file.read(self.file.size)), from_pandas=True
        ).to_pylist()
        return numbers
