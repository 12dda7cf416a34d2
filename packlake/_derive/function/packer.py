"""Collecting the results of one task of `derive` in packs, ready for a commit."""

from __future__ import annotations

from dataclasses import dataclass, field
from itertools import repeat
from typing import Any

import pyarrow as pa

from packlake._derive.function.feed import BatchFacts
from packlake._lake.derived.table import CACHE_SCHEMA
from packlake._lake.derived.writer import PackedEntries
from packlake._lake.edit.pictures import ColumnPacks, locator_column
from packlake._lake.store.blobs import Blob, checksum
from packlake._lake.store.packs import PackWriter, SealedPack
from packlake._lake.store.storage import Storage
from packlake._load.caches.required import key_bytes

_ENTRIES = pa.schema(map(CACHE_SCHEMA.field, ("key", "id", "hash", "tensors", "fingerprint")))


@dataclass
class TaskResult:
    """All that one task finished, for the caller to commit, also if the task then met an error."""

    packs: list[PackedEntries] = field(default_factory=list)
    """For a cache: the sealed packs with their entries."""
    columns: list[tuple[pa.Table, dict[str, pa.Array]]] = field(default_factory=list)
    """For columns: each batch's ids and hashes, with its values by column."""
    column_packs: list[SealedPack] = field(default_factory=list)
    """The packs that hold the pictures and tensors of `columns`."""
    failed: dict[str, str] = field(default_factory=dict)
    error: BaseException | None = None
    rows: int = 0
    cost: int = 0
    """The sum of `Computation.cost` over the finished batches."""
    seconds: float = 0.0
    size_bytes: int = 0
    """The bytes that went to packs."""
    column_bytes: int = 0
    """The bytes that `columns` take in memory."""


class ResultPacker:
    """Writes a task's entries, pictures and tensors to packs, and lists them in its `TaskResult`."""

    def __init__(self, storage: Storage, name: str, result: TaskResult) -> None:
        self._storage, self._name, self._result = storage, name, result
        self._pack = PackWriter(storage)
        self._rows: list[dict[str, Any]] = []
        self._column_packs = ColumnPacks(storage)
        self._columns: list[tuple[pa.Table, dict[str, Any]]] = []

    def add_columns(self, facts: BatchFacts, columns: dict[str, Any]) -> None:
        """Keep a batch's columns until `finish`. Those that are lists of blobs go to a pack."""
        before = self._column_packs.size
        for name, blobs in columns.items():
            if isinstance(blobs, list):
                columns[name] = list(map(self._column_packs.add, blobs, repeat(name), facts.ids))
        self._columns.append((pa.table({"id": facts.ids, "hash": facts.hashes}), columns))
        in_memory = sum(column.nbytes for column in columns.values() if not isinstance(column, list))
        self._result.column_bytes += in_memory
        self._result.size_bytes += self._column_packs.size - before

    def finish(self, fields: str | None) -> None:
        """Make all packs durable, and hand them on with their rows."""
        self.seal(fields)
        try:
            self._result.column_packs = self._column_packs.seal()
        except BaseException:
            self._column_packs.discard()
            raise
        for samples, columns in self._columns:
            arrays = {
                name: locator_column(values) if isinstance(values, list) else values for name, values in columns.items()
            }
            self._result.columns.append((samples, arrays))

    def add_entries(self, entries: list[bytes], facts: BatchFacts) -> int:
        """Write a batch's entries to the open pack, and return the size that the pack has reached."""
        rows = zip(key_bytes(facts.records), facts.ids, facts.hashes, facts.fingerprints, strict=True)
        for entry, (key, sample_id, digest, fingerprint) in zip(entries, rows, strict=True):
            blob = Blob(entry, checksum(entry), b"", "tensor", "safetensors")
            locator = self._pack.add(blob, id=sample_id, column=self._name)
            self._rows.append(
                dict(zip(_ENTRIES.names, (key.hex(), sample_id, digest, locator, fingerprint), strict=True))
            )
            self._result.size_bytes += len(entry)
        return self._pack.size

    def seal(self, fields: str | None) -> None:
        """Seal the open pack of entries and begin another. `fields` is the JSON that `as_entries` gave."""
        pack, rows, self._pack, self._rows = self._pack, self._rows, PackWriter(self._storage), []
        with pack:
            sealed = pack.seal()
        if sealed and fields:
            self._result.packs.append(PackedEntries(sealed, pa.Table.from_pylist(rows, _ENTRIES), fields))
