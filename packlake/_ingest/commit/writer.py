"""Committing the rows of checked samples, once their packs are durable."""

from __future__ import annotations

import hashlib
from collections import Counter
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from packlake._errors import BadSample, PacklakeError, counted, listed
from packlake._ingest.check.samples import Sample
from packlake._ingest.commit.columns import Columns
from packlake._ingest.commit.ledger import Known, Ledger
from packlake._ingest.commit.packer import Packed, Packer, Row
from packlake._ingest.find.items import Item, Source
from packlake._ingest.report import IngestReport
from packlake._lake.index.arrays import patch
from packlake._lake.index.commits import Edit, Index, create_lake
from packlake._lake.index.snapshot import is_lake
from packlake._lake.schema import COMPUTED, has_mark, is_locator, needed_frame_indexes
from packlake._lake.store.blobs import Locator
from packlake._lake.store.packs import PACK_BYTES
from packlake._lake.store.storage import Storage

_GROUP_ROWS = 20_000
_GROUP_TEXT_BYTES = 32 << 20


class _Outcome(NamedTuple):
    counts: Counter[str]
    rejected: list[tuple[str, BadSample]]
    columns: Columns
    healed: list[str]
    beyond_healing: list[str]


class Writer:
    def __init__(self, storage: Storage, ledger: Ledger, report: IngestReport) -> None:
        self._storage, self._ledger, self._report = storage, ledger, report
        self._index = Index(storage) if is_lake(storage) else None
        if self._index:
            self._follow(self._index, find_damage=True)
        self._healed, self._healed_note = 0, ""
        self._created_columns: set[str] = set()
        self._begin()

    @property
    def is_full(self) -> bool:
        return self._packer.size >= PACK_BYTES or (
            sum(len(part.rows) for part in self._parts) >= _GROUP_ROWS
            or sum(part.text_bytes for part in self._parts) >= _GROUP_TEXT_BYTES
        )

    def check_name(self, source: Source) -> None:
        if source.named_by_default and (other := self._ledger.other_origin(source.name, source.origin)):
            raise PacklakeError(
                f'The lake already has a source "{source.name}", from {other}. Give {source.origin} another name with '
                f'--source NAME, or pass --source "{source.name}" if it is the same data in a new place.'
            )

    def add(self, item: Item, sample: Sample) -> None:
        self._packer.add(item, sample)

    def adopt(self, part: Packed) -> None:
        """Take what a worker has packed. It could not know of equal bytes that others were packing meanwhile."""
        is_needed = False
        for digest, locator in part.placed.items():
            if first := self._adopted.get(digest):
                locator["pack"], locator["offset"] = first["pack"], first["offset"]
            elif not self._packer.borrow(locator, partial(_has_digest, digest)):
                self._adopted[digest], is_needed = locator, True
        if part.pack and not is_needed:
            self._storage.remove(part.pack.name)
            part.pack = None
        self._parts.append(part)

    def commit(self) -> list[Item]:
        """Returns the items that must be packed again, because a vacuum may have removed their bytes."""
        rows = [row for part in self._parts for row in part.rows]
        if not rows:
            return []
        index, outcome = self.open(), None

        def prepare(edit: Edit) -> None:
            nonlocal outcome
            self._ledger.follow(edit.snapshot)
            outcome = self._write_rows(edit, rows) if all(self._is_safe(part, edit) for part in self._parts) else None

        self._packer.seal()
        self._may_be_committed = True
        index.transact("ingest", prepare)
        self._follow(index)
        again = [] if outcome else [row.item for row in rows]
        self._may_be_committed = bool(outcome and self._record(outcome))
        self.abandon()
        return again

    def prune(self, source: Source) -> None:
        """Remove the samples whose files are gone. They leave no tombstone, so a file that returns is taken in."""

        def prepare(edit: Edit) -> None:
            self._ledger.follow(edit.snapshot)
            gone = 0
            for name, rows in self._ledger.missing_rows(source.name, source.origin):
                table = edit.read(name)
                edit.replace(name, table.take(np.delete(np.arange(len(table)), rows)))
                gone += len(rows)
            edit.summary = {"pruned": gone}

        if self._index:
            self._index.transact("ingest", prepare)
            self._follow(self._index)

    def abandon(self) -> None:
        """Drop what has not been committed."""
        if not self._may_be_committed:
            self._packer.discard()
            for part in self._parts[1:]:
                if part.pack:
                    self._storage.remove(part.pack.name)
        self._begin()

    def open(self) -> Index:
        """Packs may be written from now on."""
        if self._index is None:
            if not is_lake(self._storage):
                create_lake(self._storage)
            self._index = Index(self._storage)
            self._packer.packed.cutoff_ms = self._index.snapshot.vacuum_cutoff_ms
        self._index.check_commits()
        return self._index

    def _begin(self) -> None:
        cutoff_ms = self._index.snapshot.vacuum_cutoff_ms if self._index else 0
        self._packer = Packer(self._storage, self._ledger, cutoff_ms, self.open)
        self._parts = [self._packer.packed]
        self._adopted: dict[bytes, Locator] = {}
        self._may_be_committed = False

    def _follow(self, index: Index, *, find_damage: bool = False) -> None:
        while True:
            snapshot = index.snapshot
            try:
                self._ledger.follow(snapshot)
                if find_damage:
                    self._ledger.find_damage(snapshot)
                break
            except PacklakeError:
                if not index.was_vacuumed(snapshot):
                    raise
        self._report.version = index.snapshot.version

    def _is_safe(self, part: Packed, edit: Edit) -> bool:
        cutoff_ms = edit.snapshot.vacuum_cutoff_ms
        if part.pack and not part.pack.outlives(part.cutoff_ms, cutoff_ms):
            return False
        return part.cutoff_ms == cutoff_ms or all(
            self._ledger.stored(locator["checksum"]) == (locator["pack"], locator["offset"], locator["size"])
            for locator in part.borrowed
        )

    def _write_rows(self, edit: Edit, rows: list[Row]) -> _Outcome:
        """Match the rows against the version that the edit starts from: another writer may have been quicker."""
        for source in {row.item.source for row in rows}:
            self.check_name(source)
        outcome = _Outcome(Counter(), [], Columns(edit.schema, self._created_columns), [], [])
        new: list[dict[str, Any]] = []
        changed: dict[str, dict[int, dict[str, Any]]] = {}
        for item, built_in, own in rows:
            known = self._ledger.known(item.id)
            if known and (known.deleted or known.input == built_in["_input"]):
                outcome.counts["deleted" if known.deleted else "unchanged"] += 1
                continue
            if known and known.damaged and (mended := _mended(edit, known, built_in | own, outcome)) is not None:
                outcome.counts["updated" if mended else "unchanged"] += 1
                if mended:
                    changed.setdefault(known.file, {})[known.row] = mended
                continue
            try:
                row = built_in | outcome.columns.admit(item.media.path, own)
            except BadSample as error:
                outcome.rejected.append((item.media.path, error))
                continue
            outcome.counts["updated" if known else "added"] += 1
            if known:
                changed.setdefault(known.file, {})[known.row] = row
            else:
                new.append(row)
        edit.schema = outcome.columns.schema
        edit.summary = {"added": outcome.counts["added"], "updated": outcome.counts["updated"]}
        edit.summary["sources"] = sorted({row.item.source.name for row in rows})
        for name, updates in changed.items():
            _update(edit, name, updates, outcome.columns)
        if new:
            edit.append(outcome.columns.table(new))
        return outcome

    def _record(self, outcome: _Outcome) -> int:
        """Returns how many rows were written."""
        for what, count in outcome.counts.items():
            setattr(self._report, what, getattr(self._report, what) + count)
        for name, reason in outcome.rejected:
            self._report._reject(name, reason)
        for column, note in outcome.columns.notes.items():
            if not any(other.startswith(f'"{column}" is stored as text') for other in self._report.notes):
                self._report._note(note)
        if outcome.healed:
            self._healed += len(outcome.healed)
            self._report.notes[:] = [note for note in self._report.notes if note != self._healed_note]
            self._healed_note = f"Healed {counted(self._healed, 'damaged sample')}."
            self._report._note(self._healed_note)
        if outcome.beyond_healing:
            self._report._note(
                f"Still damaged, for this ingest does not supply them: {listed(outcome.beyond_healing)}."
            )
        self._created_columns = outcome.columns.created
        return outcome.counts["added"] + outcome.counts["updated"]


def _has_digest(digest: bytes, data: bytes) -> bool:
    return hashlib.sha256(data).digest() == digest


def _mended(edit: Edit, known: Known, row: dict[str, Any], outcome: _Outcome) -> dict[str, Any] | None:
    """What to set for a damaged sample: just its damaged blobs, so that annotations stay. None if its files changed."""
    supplied = {name.lower(): value for name, value in row.items()}
    mended = {}
    for column in known.damaged:
        if column not in edit.schema.names:
            continue
        if supplied.get(column.lower()) is not None or has_mark(edit.schema.field(column), COMPUTED):
            mended[column] = supplied.get(column.lower())
        else:
            outcome.beyond_healing.append(f"{column} of {row['id']}")
    if mended:
        outcome.healed.append(row["id"])
    return mended if known.input_when_sound == row["_input"] else None


def _update(edit: Edit, name: str, rows: dict[int, dict[str, Any]], columns: Columns) -> None:
    """Set only what ingest supplied. What was computed from the old media goes with it."""
    table = edit.read(name)
    computed = dict.fromkeys(field.name for field in edit.schema if has_mark(field, COMPUTED))
    blob_columns = [field.name for field in edit.schema if is_locator(field.type)]
    merged = []
    for old, new in zip(table.take(list(rows)).to_pylist(), rows.values(), strict=True):
        row = old | (computed if old["hash"] != new.get("hash", old["hash"]) else {}) | new
        # A video that an earlier run attached stays, and so must its frame index.
        indexes = (*(old["_frame_index"] or ()), *(new.get("_frame_index") or ()))
        merged.append(row | {"_frame_index": needed_frame_indexes(indexes, map(row.get, blob_columns))})
    edit.replace(name, patch(table, list(rows), columns.table(merged)))
