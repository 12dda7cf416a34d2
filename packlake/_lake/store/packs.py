"""Filling, sealing and discarding packs. Everything that stores blobs does so through `PackWriter`."""

from __future__ import annotations

from typing import Any, NamedTuple

from packlake._lake.store.blobs import Blob, Locator
from packlake._lake.store.pack_file import PackFile
from packlake._lake.store.storage import Storage

PACK_BYTES = 256 << 20
"""The size at which a pack counts as full."""


class SealedPack(NamedTuple):
    """A durable pack that is not yet committed, as a worker hands it to the process that commits."""

    name: str
    size: int
    started_ms: int
    """The earliest time at which a vacuum can see it, by the clock that a vacuum reads; 0 if one has taken it."""

    def outlives(self, cutoff_before_ms: int, cutoff_ms: int) -> bool:
        """Tell whether no vacuum can be removing it, given the lake's cutoff from before it was begun, and that of now.

        A vacuum lists files before it commits its cutoff, so one that was known before has not seen this pack.
        """
        return self.started_ms > cutoff_ms or (self.started_ms > 0 and cutoff_ms == cutoff_before_ms)


class PackWriter:
    """Puts blobs into a pack, which is begun with the first of them. With `splits`, a full pack is followed by another.

    Locators get their offsets when their pack is sealed. A `with` block seals at its end, and discards all packs if an
    error leaves it, so a commit that names them belongs after the block.
    """

    def __init__(self, storage: Storage, *, splits: bool = False) -> None:
        self.size = 0
        """The bytes of all blobs that were added."""
        self.sealed: list[SealedPack] = []
        self._storage, self._splits = storage, splits
        self._file: PackFile | None = None

    def __enter__(self) -> PackWriter:
        return self

    def __exit__(self, error_type: object, *_: object) -> None:
        if error_type:
            self.discard()
            return
        try:
            self.seal()
        except BaseException:
            self.discard()
            raise

    def add(self, blob: Blob, **described: Any) -> Locator:
        """Add a blob. `described` fills the pack's other columns: id, column, caption, captions and metadata."""
        if self._splits and self._file and self._file.size >= PACK_BYTES:
            self.seal()
        self._file = self._file or PackFile(self._storage)
        locator = self._file.add(blob, described)
        self.size += locator["size"]
        return locator

    def seal(self) -> SealedPack | None:
        """Make all that was added durable. Return the last pack, or None if nothing was added."""
        if file := self._file:
            self.sealed.append(SealedPack(file.name, file.size, file.seal()))
            self._file = None
        return self.sealed[-1] if self.sealed else None

    def discard(self) -> None:
        """Remove the packs, sealed or not. No commit may name them."""
        if self._file:
            self._file.discard()
        for pack in self.sealed:
            self._storage.remove(pack.name)
