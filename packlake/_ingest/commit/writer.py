"""Committing the rows of checked samples, once their packs are durable."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from typing import TypeVar

import numpy as np

from packlake._errors import PacklakeError, counted, listed
from packlake._ingest.check.samples import CheckedSample
from packlake._ingest.commit import relabel
from packlake._ingest.commit.ledger import Ledger
from packlake._ingest.commit.matching import WaitingItem
from packlake._ingest.commit.missing import PrunableRows
from packlake._ingest.commit.packer import PackedRows, Packer, has_digest
from packlake._ingest.commit.rows import EditOutcome, RowWriter
from packlake._ingest.find.items import Item, Source
from packlake._ingest.report import IngestReport
from packlake._lake.index.arrays import take_rows
from packlake._lake.index.commits import IndexWriter
from packlake._lake.index.edit import IndexEdit
from packlake._lake.index.new_table import create_lake
from packlake._lake.index.snapshot_reader import is_lake
from packlake._lake.schema import has_shots
from packlake._lake.store.blobs import Locator
from packlake._lake.store.packs import PACK_BYTES
from packlake._lake.store.storage import Storage

T = TypeVar("T")

# Until it is committed, a row takes some 4 kB and several times its text.
_GROUP_ROWS = 10_000
_GROUP_TEXT_BYTES = 16 << 20
# New stamps spare later runs the reading of files that were only touched. Fewer than this are not worth a version.
_RESTAMPED_ROWS = 1000
_BYTES_PER_TOUCH = 1 << 20  # a large file counts as several
_FIELD_NOTES = {
    "beyond_healing": "Still damaged, for this ingest does not supply them: {}.",
    "replaced": "Annotations gave way to a changed input: {}. The earlier version still has them.",
    "doubtful": "Kept, though the source has changed, since annotate or --attach may have set them: {}.",
}


class LakeWriter:
    """Packs samples and commits their rows, a group at a time. It creates the lake when the first pack begins."""

    def __init__(self, storage: Storage, ledger: Ledger, report: IngestReport, attached: Mapping[str, str]) -> None:
        """`attached` maps each column that the run was asked to attach to the name of its rule."""
        self._storage, self._ledger, self._report = storage, ledger, report
        self._index = IndexWriter(storage) if is_lake(storage) else None
        if self._index:
            self._follow(self._index, find_damage=True)
        self._rows = RowWriter(ledger, attached)
        self._healed = self._touched = 0
        self._has_checked_again = False
        self._noted_fields: dict[str, list[str]] = {kind: [] for kind in _FIELD_NOTES}
        ledger.scratch.execute("CREATE TABLE touched (id, input, stamp, origin)")
        self._begin()

    @property
    def is_full(self) -> bool:
        """Whether enough has been added for a commit."""
        return self._packer.size >= PACK_BYTES or (
            sum(len(packed.rows) for packed in self._uncommitted) >= _GROUP_ROWS
            or sum(packed.text_bytes for packed in self._uncommitted) >= _GROUP_TEXT_BYTES
        )

    def check_name(self, source: Source) -> None:
        """Refuse a source whose default name the lake has given to data from another place."""
        if source.named_by_default and (other := self._ledger.other_origin(source.name, source.origin)):
            raise PacklakeError(
                f'The lake already has a source "{source.name}", from {other}. Give {source.origin} another name with '
                f'--source NAME, or pass --source "{source.name}" if it is the same data in a new place.'
            )

    def ask(self, question: Callable[[], T]) -> T:
        """Call something that reads through the ledger. If a vacuum has removed its version, move on to the latest."""
        while True:
            try:
                return question()
            except PacklakeError:
                if not (self._index and self._ledger.snapshot and self._index.was_vacuumed(self._ledger.snapshot)):
                    raise
                self._follow(self._index)

    def saw(self, item: Item) -> None:
        """Note an input, whether or not it will be opened."""
        self._rows.columns_in_use.update(map(str.lower, item.texts))

    def touch(self, item: Item, stamp: str | None) -> None:
        """Note an input that was opened, and is as the lake has it."""
        if stamp and (known := self.ask(partial(self._ledger.known, item.id))):
            facts = item.id, known.input, stamp, item.source.origin
            self._ledger.scratch.execute("INSERT INTO touched VALUES (?, ?, ?, ?)", facts)
            self._touched += 1 + item.size // _BYTES_PER_TOUCH
            self._has_checked_again = self._has_checked_again or self.ask(partial(self._is_unrecorded, item.id))

    def add(self, item: Item, sample: CheckedSample) -> None:
        """Pack a sample for the next commit."""
        self._packer.add(item, sample)

    def adopt(self, packed: PackedRows) -> None:
        """Take what a worker has packed. It could not know of equal bytes that others were packing meanwhile."""
        is_needed = False
        for digest, locator in packed.placed.items():
            if first := self._adopted.get(digest):
                locator["pack"], locator["offset"] = first["pack"], first["offset"]
            elif not self._packer.borrow(locator, partial(has_digest, digest)):
                self._adopted[digest], is_needed = locator, True
        if packed.pack and not is_needed:
            self._storage.remove(packed.pack.name)
            packed.pack = None
        self._uncommitted.append(packed)

    def commit(self) -> list[Item]:
        """Commit what was added. Return the items to pack again, because a vacuum may have removed their bytes."""
        rows = [row for packed in self._uncommitted for row in packed.rows]
        if not rows:
            return []
        self.open()
        outcome = None

        def prepare(edit: IndexEdit) -> None:
            nonlocal outcome
            for source in {row.item.source for row in rows}:
                self.check_name(source)
            is_safe = all(self._is_safe(packed, edit) for packed in self._uncommitted)
            outcome = self._rows.write(edit, [row.with_ranges() for row in rows]) if is_safe else None

        self._packer.seal()
        self._may_be_committed = True
        self._transact(prepare)
        again = [] if outcome else [row.item for row in rows]
        self._may_be_committed = bool(outcome and self._record(outcome))
        self.abandon()
        return again

    def take_over(self, waiting: Callable[[], Iterable[WaitingItem]]) -> Iterator[WaitingItem]:
        """Give rows the ids of the inputs that they have turned out to be. Yield the inputs that are still to write."""
        self._transact(lambda edit: relabel.take_over(edit, self._ledger, waiting()))
        return self._unsettled((new, new.id) for new in waiting())

    def prune(self, choose: Callable[[], PrunableRows]) -> PrunableRows:
        """Remove the samples whose files are gone. They leave no tombstone, so a file that returns is taken in."""
        chosen = PrunableRows({}, [])

        def prepare(edit: IndexEdit) -> None:
            nonlocal chosen
            chosen = choose()
            for name, rows in chosen.rows.items():
                table = edit.read(name)
                edit.replace(name, take_rows(table, np.delete(np.arange(len(table)), rows)))
            edit.summary = {"pruned": chosen.total}

        self._transact(prepare)
        return chosen

    def finish(self) -> None:
        """Store new stamps where that pays, and complete the report."""
        report, touched = self._report, partial(self._ledger.scratch.execute, "SELECT * FROM touched")
        if self._touched >= _RESTAMPED_ROWS or self._has_checked_again:
            self._transact(lambda edit: relabel.restamp(edit, self._ledger, touched()))
        self._follow_videos()
        if self._ledger.has_rows_without_origin:
            self._follow_moved_videos()
        report.without_caption += self.ask(self._ledger.count_uncaptioned)
        if self._healed:
            report._note(f"Healed {counted(self._healed, 'damaged sample')}.")
        for kind, fields in self._noted_fields.items():
            if fields:
                report._note(_FIELD_NOTES[kind].format(listed(fields)))

    def abandon(self) -> None:
        """Drop what has not been committed."""
        if not self._may_be_committed:
            self._packer.discard()
            for packed in self._uncommitted[1:]:
                if packed.pack:
                    self._storage.remove(packed.pack.name)
        self._begin()

    def open(self) -> IndexWriter:
        """Create the lake if need be, so that packs may be written from now on."""
        if self._index is None:
            if not is_lake(self._storage):
                create_lake(self._storage)
            self._index = IndexWriter(self._storage)
            self._packer.packed.cutoff_ms = self._index.snapshot.vacuum_cutoff_ms
        self._index.check_commits()
        return self._index

    def _follow_videos(self) -> None:
        """Keep shots in step with the videos that this run, or an interrupted one, has changed, pruned or renamed."""
        removed = 0

        def prepare(edit: IndexEdit) -> None:
            from packlake._lake.edit.shots import follow_videos  # which loads DuckDB

            nonlocal removed
            removed = follow_videos(edit)

        if self._index and has_shots(self._index.snapshot.schema):
            self._transact(prepare)
        if removed:
            self._report._note(
                f"Removed {counted(removed, 'shot')} of videos that have changed or gone. "
                "To cut the changed ones again, run packlake shots."
            )

    def _follow_moved_videos(self) -> None:
        from packlake._lake.upkeep.moves import follow_moved_videos  # most ingests need not load DuckDB

        self._transact(follow_moved_videos)

    def _is_unrecorded(self, sample_id: str) -> bool:
        known = self._ledger.known(sample_id)
        return known is not None and not known.deleted and self._ledger.is_unrecorded(known)

    def _begin(self) -> None:
        cutoff_ms = self._index.snapshot.vacuum_cutoff_ms if self._index else 0
        self._packer = Packer(self._storage, self._ledger.blobs, cutoff_ms, self.open)
        self._uncommitted = [self._packer.packed]
        self._adopted: dict[bytes, Locator] = {}
        self._may_be_committed = False

    def _transact(self, prepare: Callable[[IndexEdit], None]) -> None:
        """Commit an edit, with the ledger at the version that the edit starts from."""

        def follow_and_prepare(edit: IndexEdit) -> None:
            self._ledger.follow(edit.snapshot)
            prepare(edit)

        if self._index:
            self._index.transact("ingest", follow_and_prepare)
            self._follow(self._index)

    def _unsettled(self, inputs: Iterable[tuple[WaitingItem, str | None]]) -> Iterator[WaitingItem]:
        """Count the inputs whose row, of the given id, is deleted or has all their fields. Yield the others."""
        for new, row_id in inputs:
            known = self.ask(partial(self._ledger.known, row_id)) if row_id else None
            if known and known.deleted:
                self._report.deleted += 1
            elif known and known.input == new.input:
                self._report.updated += 1
            else:
                yield new

    def _follow(self, index: IndexWriter, *, find_damage: bool = False) -> None:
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

    def _is_safe(self, packed: PackedRows, edit: IndexEdit) -> bool:
        """Tell whether no vacuum can have removed the pack or the borrowed blobs of these rows."""
        cutoff_ms = edit.snapshot.vacuum_cutoff_ms
        if packed.pack and not packed.pack.outlives(packed.cutoff_ms, cutoff_ms):
            return False
        return packed.cutoff_ms == cutoff_ms or all(
            (locator["pack"], locator["offset"], locator["size"]) in self._ledger.blobs.places(locator["checksum"])
            for locator in packed.borrowed
        )

    def _record(self, outcome: EditOutcome) -> bool:
        """Add an edit to the report. Return True if it wrote any row."""
        for what, count in outcome.counts.items():
            setattr(self._report, what, getattr(self._report, what) + count)
        for row, reason in outcome.rejected:
            self._report._reject(row.item.name, reason)
        for column, note in outcome.columns.notes.items():
            if not any(other.startswith(f'"{column}" is stored as text') for other in self._report.notes):
                self._report._note(note)
        self._healed += len(outcome.healed)
        for kind, fields in self._noted_fields.items():
            fields += getattr(outcome, kind)
        self._rows.created_columns = outcome.columns.created
        return outcome.has_rows
