"""Gathering checked samples into a pack, and committing their rows once it is durable."""

from __future__ import annotations

import json
from collections import Counter
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from packlake._errors import BadSample, PacklakeError, counted, listed
from packlake._ingest.columns import Columns
from packlake._ingest.items import Item, Source
from packlake._ingest.ledger import Known, Ledger
from packlake._ingest.report import IngestReport
from packlake._ingest.samples import Sample
from packlake._lake.blobs import Locator, range_of
from packlake._lake.index import Edit, Index, create_lake, patch
from packlake._lake.packs import PACK_BYTES, Blob, PackWriter, locator_of
from packlake._lake.ranges import fetch
from packlake._lake.schema import CAPTION_COLUMNS, COMPUTED, has_mark, is_locator, needed_frame_indexes
from packlake._lake.snapshot import Snapshot, is_lake
from packlake._lake.storage import Storage

_GROUP_ROWS = 20_000
_GROUP_TEXT_BYTES = 32 << 20


class _Row(NamedTuple):
    item: Item
    built_in: dict[str, Any]
    own: dict[str, Any]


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
        packed = self._pack.size if self._pack else 0
        return packed >= PACK_BYTES or len(self._rows) >= _GROUP_ROWS or self._text_bytes >= _GROUP_TEXT_BYTES

    def check_name(self, source: Source) -> None:
        if source.named_by_default and (other := self._ledger.other_origin(source.name, source.origin)):
            raise PacklakeError(
                f'The lake already has a source "{source.name}", from {other}. Give {source.origin} another name with '
                f'--source NAME, or pass --source "{source.name}" if it is the same data in a new place.'
            )

    def add(self, item: Item, sample: Sample) -> None:
        values = sample.fields.values
        described = {
            "id": item.id,
            "caption": values["caption"] if isinstance(values.get("caption"), str) else None,
            "captions": [str(text) for text in values["captions"]]
            if isinstance(values.get("captions"), list)
            else None,
            "metadata": json.dumps({k: v for k, v in values.items() if k not in CAPTION_COLUMNS}, ensure_ascii=False),
        }
        locators: dict[str, Any] = {}
        for column, blobs in sample.blobs.items():
            about = (described if column == "media" else {"id": item.id}) | {"column": column}
            placed = [self._place(blob, about) for blob in (blobs if isinstance(blobs, list) else [blobs])]
            locators[column] = placed if isinstance(blobs, list) else placed[0]
        indexes = [
            {"video": video, "blob": self._place(blob, {"id": item.id, "column": "_frame_index"})}
            for video, blob in sample.frame_indexes.items()
        ]
        built_in = sample.built_in | {"media": locators.pop("media"), "_frame_index": indexes or None}
        self._rows.append(_Row(item, built_in, values | locators))
        self._text_bytes += sum(len(str(text)) for text in described.values())

    def commit(self) -> list[Item]:
        """Returns the items that must be packed again, because a vacuum may have removed their bytes."""
        if not self._rows:
            return []
        index, outcome = self._open(), None

        def prepare(edit: Edit) -> None:
            nonlocal outcome
            self._ledger.follow(edit.snapshot)
            outcome = self._write_rows(edit) if self._blobs_are_safe(edit) else None

        if self._pack:
            self._pack.seal()
        self._may_be_committed = True
        index.transact("ingest", prepare)
        self._follow(index)
        again = [] if outcome else [row.item for row in self._rows]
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
        if self._pack and not self._may_be_committed:
            self._pack.discard()
        self._begin()

    def _begin(self) -> None:
        self._pack: PackWriter | None = None
        self._rows: list[_Row] = []
        self._packed: dict[bytes, Locator] = {}
        self._borrowed: list[Locator] = []
        self._text_bytes = 0
        self._begun_at: Snapshot | None = self._index.snapshot if self._index else None
        self._may_be_committed = False

    def _open(self) -> Index:
        if self._index is None:
            if not is_lake(self._storage):
                create_lake(self._storage)
            self._index = Index(self._storage)
            self._begun_at = self._index.snapshot
        self._index.check_commits()
        return self._index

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

    def _place(self, blob: Blob, described: dict[str, Any]) -> Locator:
        """Equal bytes are stored once. A stored copy is read and compared, so a damaged one is never reused."""
        if blob.link:
            return locator_of(blob, *blob.link)
        if blob.digest in self._packed:
            return self._packed[blob.digest]
        stored = self._ledger.stored(blob.checksum)
        if stored and stored[2] == len(blob.data):
            locator = locator_of(blob, *stored[:2])
            with suppress(PacklakeError):
                if fetch(self._storage, range_of(locator)) == blob.data:
                    self._borrowed.append(locator)
                    return locator
        if self._pack is None:
            self._open()
            self._pack = PackWriter(self._storage)
        self._packed[blob.digest] = self._pack.add(blob, **described)
        return self._packed[blob.digest]

    def _blobs_are_safe(self, edit: Edit) -> bool:
        before = self._begun_at or edit.snapshot
        if self._pack and not self._pack.is_safe(before, edit.snapshot):
            return False
        return before.vacuum_cutoff_ms == edit.snapshot.vacuum_cutoff_ms or all(
            self._ledger.stored(locator["checksum"]) == (locator["pack"], locator["offset"], locator["size"])
            for locator in self._borrowed
        )

    def _write_rows(self, edit: Edit) -> _Outcome:
        """Match the rows against the version that the edit starts from: another writer may have been quicker."""
        for source in {row.item.source for row in self._rows}:
            self.check_name(source)
        outcome = _Outcome(Counter(), [], Columns(edit.schema, self._created_columns), [], [])
        new: list[dict[str, Any]] = []
        changed: dict[str, dict[int, dict[str, Any]]] = {}
        for item, built_in, own in self._rows:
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
        edit.summary["sources"] = sorted({row.item.source.name for row in self._rows})
        for name, rows in changed.items():
            _update(edit, name, rows, outcome.columns)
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
