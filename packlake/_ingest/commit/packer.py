"""Putting checked samples' bytes into a pack. It commits nothing, so it runs on Ray's workers too."""

from __future__ import annotations

import json
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from packlake._errors import PacklakeError
from packlake._ingest.check.samples import CheckedSample
from packlake._ingest.commit.blobs import StoredBlobs
from packlake._ingest.find.items import Item
from packlake._lake.schema import CAPTION_COLUMNS, COMPUTED, has_mark, is_long_list
from packlake._lake.store.blobs import Blob, Locator, byte_range_of, digest_and_checksum, fetch_blob, locator_of
from packlake._lake.store.packs import PackWriter, SealedPack
from packlake._lake.store.storage import Storage
from packlake._media.file_bytes import Bytes

_to_json = json.JSONEncoder(ensure_ascii=False, default=str).encode


class PackedRow(NamedTuple):
    """The row of a sample whose bytes have been placed."""

    item: Item
    built_in: dict[str, Any]
    fields: dict[str, Any]
    """The values of the user's columns, with locators for the blobs."""
    digests: dict[int, str]
    """Checksum → SHA-256, for the blobs among `fields`."""
    ranges: dict[tuple[str, int], dict[str, int | None]]
    """By column and place in it: the `start_frame` and `frames` of each video."""

    def with_ranges(self) -> PackedRow:
        """Return the row as it is stored. Until their pack is sealed, the ranges of one file share its locator."""
        if not self.ranges:
            return self
        values = self.fields | {"media": self.built_in["media"]}
        for (column, place), frames in self.ranges.items():
            if isinstance(values[column], list):
                values[column] = [
                    locator | frames if at == place else locator for at, locator in enumerate(values[column])
                ]
            else:
                values[column] = values[column] | frames
        return self._replace(built_in=self.built_in | {"media": values.pop("media")}, fields=values)


@dataclass
class PackedRows:
    """Rows, and where their bytes are. The locators here are the very objects that the rows hold."""

    cutoff_ms: int
    """The vacuum cutoff of a version that was read before any of the bytes were placed."""
    rows: list[PackedRow] = field(default_factory=list)
    pack: SealedPack | None = None
    placed: dict[bytes, Locator] = field(default_factory=dict)
    """The blobs of the pack, by their digest."""
    borrowed: list[Locator] = field(default_factory=list)
    """Blobs that the lake had already."""
    text_bytes: int = 0


class Packer:
    """Fills one pack, and stores equal bytes once. `before_writing` is called before the pack's file is begun."""

    def __init__(
        self, storage: Storage, stored: StoredBlobs, cutoff_ms: int, before_writing: Callable[[], object] = lambda: None
    ) -> None:
        self.packed = PackedRows(cutoff_ms)
        self._storage, self._stored, self._before_writing = storage, stored, before_writing
        self._pack = PackWriter(storage)
        self._borrowed: dict[bytes, Locator] = {}

    @property
    def size(self) -> int:
        """The bytes of the blobs in the pack so far."""
        return self._pack.size

    def add(self, item: Item, sample: CheckedSample) -> None:
        """Place a sample's blobs, and add its row to `packed`."""
        values = sample.fields.values
        computed = [name for name, column in (item.declared or {}).items() if has_mark(column, COMPUTED)]
        left_out = {*CAPTION_COLUMNS, *computed}
        described = {
            "id": item.id,
            "caption": values["caption"] if isinstance(values.get("caption"), str) else None,
            "captions": [str(text) for text in values["captions"]]
            if isinstance(values.get("captions"), list)
            else None,
            "metadata": _to_json({k: v for k, v in values.items() if k not in left_out and not is_long_list(v)}),
        }
        locators: dict[str, Any] = {}
        digests: dict[int, str] = {}
        ranges: dict[tuple[str, int], dict[str, int | None]] = {}
        # A pack names no range beside its video, or deleting that range would have the whole file copied again.
        owner = {} if item.times else {"id": item.id}
        for column, blobs in sample.blobs.items():
            about = (described if column == "media" and owner else owner) | {"column": column}
            listed = blobs if isinstance(blobs, list) else [blobs]
            placed = [self._place(blob, about) for blob in listed]
            digests |= {blob.checksum: blob.digest.hex() for blob in listed if column != "media"}
            locators[column] = placed if isinstance(blobs, list) else placed[0]
            for place, blob in enumerate(listed):
                if blob.kind == "video":
                    ranges[column, place] = {"start_frame": blob.start_frame, "frames": blob.frames}
        indexes = [
            {"video": video, "blob": self._place(blob, owner | {"column": "_frame_index"})}
            for video, blob in sample.frame_indexes.items()
        ]
        built_in = sample.built_in | {"media": locators.pop("media"), "_frame_index": indexes or None}
        self.packed.rows.append(PackedRow(item, built_in, values | locators, digests, ranges))
        self.packed.text_bytes += sum(len(str(text)) for text in described.values())

    def seal(self) -> PackedRows:
        """Make the pack durable, and return it with its rows."""
        self.packed.pack = self._pack.seal()
        return self.packed

    def discard(self) -> None:
        """Delete the pack."""
        self._pack.discard()

    def borrow(self, locator: Locator, is_same: Callable[[Bytes], bool]) -> bool:
        """Point a locator at the lake's copy of its bytes, and tell whether there is one.

        The copy is read and compared, so a damaged one is never reused.
        """
        for pack, offset, size in self._stored.places(locator["checksum"])[-1:]:
            copy: Locator = {**locator, "pack": pack, "offset": offset}
            with suppress(PacklakeError):
                if size == locator["size"] and is_same(fetch_blob(self._storage, byte_range_of(copy))):
                    locator.update(copy)
                    self.packed.borrowed.append(locator)
                    return True
        return False

    def _place(self, blob: Blob, described: dict[str, Any]) -> Locator:
        """Return a blob's locator: its link, the place of equal bytes, or a new place in the pack."""
        if blob.link:
            return locator_of(blob, *blob.link)
        placed = self.packed.placed
        if blob.digest in self._borrowed:
            return self._borrowed[blob.digest]
        if blob.digest not in placed:
            locator = locator_of(blob, "", -1)
            if self.borrow(locator, lambda data: data == blob.data or has_digest(blob.digest, data)):
                return self._borrowed.setdefault(blob.digest, locator)
            if not placed:
                self._before_writing()
            placed[blob.digest] = self._pack.add(blob, **described)
        return placed[blob.digest]


def has_digest(digest: bytes, data: Bytes) -> bool:
    """Tell whether these bytes have this SHA-256."""
    return digest_and_checksum(data)[0] == digest
