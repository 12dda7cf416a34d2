"""Saving any number of edits as one commit, and reading samples as they will be once some edits are saved."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import cache, partial
from itertools import pairwise, takewhile
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from packlake._errors import PacklakeError, StorageFailure
from packlake._lake.edit.undoable.actions import BringBack, Clash, EditOutcome, Reject, Retag, SetValue, UserEdit
from packlake._lake.edit.undoable.applying import REJECTED_IN, EditedRows
from packlake._lake.edit.undoable.cells import editable_columns
from packlake._lake.edit.undoable.records import REJECTED, RETURNED, EditLog, RecordWriter
from packlake._lake.index.arrays import patch, take_rows
from packlake._lake.index.commits import IndexWriter
from packlake._lake.index.edit import IndexEdit
from packlake._lake.index.files import read_index_file
from packlake._lake.index.row_reader import read_chosen_rows
from packlake._lake.index.snapshot import Snapshot
from packlake._lake.schema import SCHEMA, with_column

_IDS = pa.schema([SCHEMA.field("id")])
_BOOKKEEPING = [*map(SCHEMA.field, ("id", "hash", "_deleted")), pa.field(REJECTED_IN, pa.string())]
_KEPT_READS = 256
_PIECE_ROWS = 32768  # smaller files would be merged again on the side


class Editor:
    """The editor of one lake. It remembers the ids in the index files it has read. One thread at a time may save."""

    def __init__(self, snapshot: Snapshot) -> None:
        self.log, self.table_id = EditLog(snapshot.storage), snapshot.table_id
        self._storage = snapshot.storage
        self._ids: dict[str, pa.ChunkedArray] = {}
        self._reads: dict[tuple[str, bytes, pa.Schema], pa.Table] = {}

    def save(self, edits: Sequence[UserEdit]) -> tuple[Snapshot, dict[str, EditOutcome]]:
        """Commit these edits in order, on whatever version is the latest. Return the new one, and outcomes by name."""
        index = IndexWriter(self._storage)
        outcomes: dict[str, EditOutcome] = {}
        records: list[RecordWriter] = []

        def prepare(commit: IndexEdit) -> None:
            nonlocal outcomes
            while records:  # of an attempt that another writer got ahead of
                records.pop().discard()
            if commit.snapshot.table_id != self.table_id:
                raise PacklakeError(f"Another lake has taken the place of {self._storage.root}, so nothing was saved.")
            group = _EditGroup(self.log, commit.snapshot, edits)
            if any(isinstance(action, Reject) for edit in group.edits for action in edit.actions):
                commit.schema = with_column(commit.schema, REJECTED_IN, pa.string())
            record = RecordWriter(self._storage, commit.schema)
            try:
                self._write(commit, group, record)
            except BaseException:
                record.discard()
                raise
            records.append(record)
            outcomes = group.outcomes

        index.transact("edit", prepare)
        return index.snapshot, outcomes

    def rows(self, snapshot: Snapshot, ids: Sequence[str], unsaved: Sequence[UserEdit] = ()) -> pa.Table:
        """Return a few samples' `id`, `hash`, `_deleted` and editable columns after these edits, in any order."""
        columns = pa.schema([*_BOOKKEEPING, *editable_columns(snapshot.schema)])
        pieces = [columns.empty_table()]
        for file, places in self.find(snapshot, pa.chunked_array([ids], pa.string())):
            if (piece := self._reads.pop(key := (file, places.tobytes(), columns), None)) is None:
                piece = pa.concat_tables(read_chosen_rows(snapshot, [(file, places)], columns))
            self._reads[key] = piece
            pieces.append(piece)
        for key in list(self._reads)[:-_KEPT_READS]:
            self._reads.pop(key, None)
        return _EditGroup(self.log, snapshot, unsaved).apply(pa.concat_tables(pieces)).rows

    def read(self, snapshot: Snapshot, ids: pa.ChunkedArray, columns: Sequence[str]) -> Iterator[pa.Table]:
        """Yield `id` and some columns of any number of samples, in pieces. Deleted ones are left out."""
        fields = pa.schema(map(snapshot.schema.field, ["id", "_deleted", *columns]))
        for piece in read_chosen_rows(snapshot, self.find(snapshot, ids), fields):
            yield piece.filter(pc.invert(piece["_deleted"].fill_null(False))).drop_columns("_deleted")

    def find(self, snapshot: Snapshot, ids: pa.ChunkedArray) -> list[tuple[str, NDArray[Any]]]:
        """Return the index files that hold any of these ids, tombstones too, each with their rising row numbers."""
        snapshot.paths  # noqa: B018 (downloaded and checked side by side)
        known = self._ids
        self._ids = by_file = {
            file: known[file] if file in known else read_index_file(snapshot, file, _IDS)["id"]
            for file in snapshot.files
        }
        everyone = pa.chunked_array([chunk for column in by_file.values() for chunk in column.chunks], pa.string())
        hits = np.flatnonzero(pc.is_in(everyone, ids).to_numpy())
        starts = np.cumsum([0, *map(len, by_file.values())])
        inside = np.split(hits, np.searchsorted(hits, starts[1:-1]))
        return [(file, rows - start) for file, rows, start in zip(by_file, inside, starts, strict=False) if len(rows)]

    def _write(self, commit: IndexEdit, group: _EditGroup, record: RecordWriter) -> None:
        found, columns, counts = [], set[str](), {REJECTED: 0, RETURNED: 0}
        wanted = pa.chunked_array([chunk for ids in group.ids.values() for chunk in ids.chunks], pa.string())
        for file, places in self.find(commit.snapshot, wanted):
            table = commit.read(file)
            rows = take_rows(table, places)
            found += rows["id"].chunks
            if REJECTED_IN not in rows.schema.names:
                rows = rows.append_column(REJECTED_IN, pa.nulls(len(rows), pa.string()))
            edited = group.apply(rows)
            if pieces := [piece for pieces in edited.records.values() for piece in pieces]:
                record.append(pieces)
                _replace_in_pieces(commit, file, patch(table, places, edited.rows.select(table.schema.names)))
            for piece in pieces:
                if (change := piece["_change"][0].as_py()) in counts:
                    counts[change] += len(piece)
                else:
                    columns.add(piece["_column"][0].as_py())
            del table, rows, edited, pieces
            pa.default_memory_pool().release_unused()
        group.note_missing(pa.chunked_array(found, pa.string()))
        if done := [edit for edit in group.edits if group.outcomes[edit.name].changed]:
            record.finish(
                [(saved.name, saved.title, group.outcomes[saved.name].changed, saved.undoes) for saved in done]
            )
            summary = {"edits": len(done), "columns": sorted(columns), **counts, "record": record.name}
            commit.summary = {key: value for key, value in summary.items() if value}


def _replace_in_pieces(commit: IndexEdit, file: str, rows: pa.Table) -> None:
    """Write a large file again as several, since the next edits are likely to be close by and then rewrite less."""
    bounds = np.linspace(0, len(rows), max(1, len(rows) // _PIECE_ROWS) + 1, dtype=np.int64).tolist()
    for start, stop in pairwise(bounds):
        commit.replace(file, rows.slice(start, stop - start))


class _EditGroup:
    """Edits to apply to one version. Those that it has already, or that it refuses, only have outcomes."""

    def __init__(self, log: EditLog, snapshot: Snapshot, edits: Sequence[UserEdit]) -> None:
        since = min((edit.since for edit in edits), default=snapshot.version)
        saved = {edit.name: edit.samples for edit in log.newest_first(snapshot, since)}
        self.outcomes = {edit.name: EditOutcome(changed=saved.get(edit.name, 0)) for edit in edits}
        self.edits: list[UserEdit] = []
        self.ids: dict[str, pa.ChunkedArray] = {}
        """By edit, the samples that it is about. An undo of another of these edits has none of its own."""
        self._record = cache(partial(_saved_record, log, snapshot))
        for edit in (edit for edit in edits if edit.name not in saved):
            chunks: list[Any] = []
            try:
                if edit.undoes and any(other.undoes == edit.undoes for other in self.edits):
                    raise _already_undone()
                if edit.undoes and edit.undoes not in self.ids:
                    _check_not_undone(log, snapshot, edit.undoes)
                    chunks += [batch["id"] for batch in self._record(edit.undoes)]
            except StorageFailure:
                raise
            except PacklakeError as error:
                self.outcomes[edit.name].refusal = str(error)
                continue
            for action in edit.actions:
                chunks += [[action.id]] if isinstance(action, SetValue | BringBack) else []
                chunks += action.ids.chunks if isinstance(action, Retag) else []
                chunks += action.samples["id"].chunks if isinstance(action, Reject) else []
            self.ids[edit.name] = pa.chunked_array(chunks, pa.string())
            self.edits.append(edit)

    def apply(self, rows: pa.Table) -> EditedRows:
        """Apply all edits to these rows, and add to their outcomes."""
        edited = EditedRows(rows, self._record)
        for edit in self.edits:
            edited.apply(edit, self.outcomes[edit.name])
        return edited

    def note_missing(self, found: pa.ChunkedArray) -> None:
        """Add a clash for each sample that is not among the ids that were found."""
        for name, ids in self.ids.items():
            for sample_id in pc.unique(ids.filter(pc.invert(pc.is_in(ids, found)))).to_pylist():
                self.outcomes[name].add_clash(Clash(sample_id, "It has been renamed or pruned meanwhile."))


def _check_not_undone(log: EditLog, snapshot: Snapshot, name: str) -> None:
    if any(edit.undoes == name for edit in takewhile(lambda edit: edit.name != name, log.newest_first(snapshot))):
        raise _already_undone()


def _saved_record(log: EditLog, snapshot: Snapshot, name: str) -> list[pa.RecordBatch]:
    for edit in log.newest_first(snapshot):
        if edit.name == name:
            return log.rows_of(edit)
    raise PacklakeError("There is nothing to undo: that edit changed nothing, or a vacuum has removed its record.")


def _already_undone() -> PacklakeError:
    return PacklakeError("That edit has been undone already.")
