"""Committing the values of computed columns every so often. `columns.py` has an example."""

from __future__ import annotations

import time
from collections.abc import Iterator, Mapping
from dataclasses import replace
from types import TracebackType
from typing import Any, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from filelock import FileLock
from numpy.typing import NDArray

from packlake._errors import PacklakeError
from packlake._lake import schema
from packlake._lake.column_names import find_column
from packlake._lake.column_types import is_list, is_unknown
from packlake._lake.edit.computations.columns import (
    check_command,
    checked_column,
    columns_of,
    computed_field,
    owned_by,
    receipt_column,
)
from packlake._lake.edit.computations.filling import checked_fill, filled_column
from packlake._lake.edit.computations.pending import FRAME_INDEXES, OTHER_TYPE, PendingValues
from packlake._lake.edit.locating import rows_by_file
from packlake._lake.edit.widening import with_room_for
from packlake._lake.index.arrays import conform, mean_length, patch, take_rows
from packlake._lake.index.commits import IndexWriter
from packlake._lake.index.edit import IndexEdit
from packlake._lake.index.snapshot import Snapshot
from packlake._lake.local import cache_folder
from packlake._lake.sql.engine import connect
from packlake._lake.sql.memory import BATCH_ROWS
from packlake._lake.store.packs import SealedPack

COMMIT_SECONDS = 60.0
# A commit rewrites each index file that it touches. Where that takes long, commits become rarer.
_WORK_PER_COMMIT = 20


def next_commit(started: float) -> float:
    """Return when to commit again, after a commit that has just ended. Both times are those of `time.monotonic`."""
    now = time.monotonic()
    return now + max(COMMIT_SECONDS, _WORK_PER_COMMIT * (now - started)) if COMMIT_SECONDS else now


class ComputedWriter:
    """Stores one process's values of the computation `name`. Any number of ranks may each have one at once.

    Leaving the `with` block commits the rest, also after an error. Samples that have changed or gone meanwhile are
    passed over. What waits for a commit lies on disk, so memory stays flat.

    Args:
        command: for the lake's history. No other command may use this `name`.
        revision: what `unfinished` and `finished_rows` will count as done. None leaves no receipts.
        remedy: ends the message about a column that is taken.
        is_partial: leave the computation's other columns as they are, where `add` would empty them.
        fill: a column of text that gets the values of the column `name`, wherever no one else has written any.
    """

    def __init__(
        self,
        index: IndexWriter,
        command: str,
        name: str,
        revision: str | None,
        remedy: str = "Choose another name.",
        *,
        is_partial: bool = False,
        fill: str | None = None,
    ) -> None:
        checked_column(pa.schema([]), name, str(name), remedy)
        check_command(index.snapshot.schema, name, command, remedy)
        index.check_commits()
        self.stored = self.passed_over = 0
        self._index, self._command, self._name, self._revision, self._remedy = index, command, name, revision, remedy
        self._before, self._is_partial = index.snapshot, is_partial
        self._fill = None if fill is None else checked_fill(index.snapshot.schema, fill, name)
        self._pending = PendingValues(name, revision, remedy)
        self._packs: list[SealedPack] = []
        self._hints: set[str] = set()
        """The index files that held the pending samples when they were read."""
        self._renamed: dict[str, str] = {}
        """An index file as `unfinished` named it → the one that has replaced it."""
        self._due = time.monotonic() + COMMIT_SECONDS

    @property
    def columns(self) -> list[str]:
        """The visible columns that the lake has of this computation."""
        return columns_of(self._index.snapshot.schema, self._name)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: TracebackType | None) -> None:
        try:
            self.commit()
        except PacklakeError as second:
            if error is None:
                raise
            error.add_note(f"The newest results could not be committed either: {second}")
        finally:
            self._clear()

    def add(self, samples: pa.Table, values: Mapping[str, pa.Array], *packs: SealedPack | None) -> None:
        """Take values, and commit if it is time. Those that cannot be stored raise here, and the earlier ones stay.

        Args:
            samples: `id` and `hash` as they were when the media was read, and perhaps `_file`. Of two rows for one
                sample, the later counts. Where the values are videos, `_frame_index` has their frame indexes.
            values: column → one value per sample, of any type that `storable_type` takes, or locators. The
                computation's other columns become NULL for these samples.
            packs: all that those locators point into, begun after this object was made.
        """
        if len(samples):
            self._pending.add(self._index.snapshot.schema, samples, values)
            self._packs += filter(None, packs)
            if "_file" in samples.schema.names:
                self._hints.update(pc.unique(samples["_file"]).to_pylist())
            try:
                self._pending.set_aside()
            except OSError:
                self.commit()
        # A column of nothing but empty lists has no type yet.
        if time.monotonic() >= self._due and not any(map(is_unknown, self._pending.types.values())):
            self.commit()

    def commit(self) -> None:
        """Store all that was added."""
        pieces, started, stored, renamed = self._pending.pieces(), time.monotonic(), 0, dict[str, str]()
        if not pieces:
            return

        def prepare(edit: IndexEdit) -> None:
            nonlocal stored, renamed
            if not edit.may_name(self._packs, begun_after=self._before):
                raise PacklakeError(
                    f"A vacuum may have removed the newest results. Run {self._command} again; it goes on from here."
                )
            stored, renamed = self._write(edit, pieces)

        try:
            # Ranks that end together would each redo their commit as often as another wins.
            with FileLock(cache_folder.lock_file("commit", self._before.table_id)):
                self._index.transact(self._command, prepare)
        except Exception:
            self._clear()
            raise
        self._renamed = renamed | {first: renamed.get(last, last) for first, last in self._renamed.items()}
        self.stored += stored
        self.passed_over += sum(map(len, pieces)) - stored
        self._clear()
        self._due = next_commit(started)

    def _clear(self) -> None:
        self._pending.clear()
        self._packs, self._hints = [], set()

    def _write(self, edit: IndexEdit, pieces: list[pa.Table]) -> tuple[int, dict[str, str]]:
        """Write the values into the index files. Return how many rows were stored, and the files' new names."""
        spellings = self._extend(edit)
        written = spellings.values() if self._is_partial else owned_by(edit.schema, self._name)
        layout = schema.seen_schema(pa.schema(map(edit.schema.field, written)))
        pieces = [piece.rename_columns([spellings.get(name, name) for name in piece.schema.names]) for piece in pieces]
        for column in layout.names:
            edit.settle_lists(column, mean_length([piece[column] for piece in pieces if column in piece.schema.names]))
        stored, renamed = 0, {}
        for file, found in self._find(edit.snapshot, pieces):
            stored += len(found)
            numbers, places = found["_piece"].to_numpy(), found["_place"].to_numpy()
            starts = np.flatnonzero(np.diff(numbers, prepend=-1))
            parts = zip(numbers[starts], np.split(places, starts[1:]), strict=True)
            given, rows = [take_rows(pieces[number], in_piece) for number, in_piece in parts], found["_row"].to_numpy()
            old = edit.read(file)
            values = pa.concat_tables(conform(piece, layout) for piece in given)
            if self._fill and (copy := find_column(self._name, layout.names)):
                before = take_rows(old.select(list({self._fill, copy, "captions"})), rows)
                values = values.append_column(self._fill, filled_column(before, self._fill, copy, values[copy]))
            new, names = edit.patched(old, rows, values), values.schema.names
            if self._pending.has_frame_indexes:
                new = _with_frame_indexes(new, rows, pa.concat_tables(piece.select([FRAME_INDEXES]) for piece in given))
            if edit.schema != edit.snapshot.schema or not new.select(names).equals(old.select(names)):
                edit.replace(file, new)
                renamed[file] = edit.added[-1].path
        edit.summary = {"columns": columns_of(edit.schema, self._name), "changed": stored}
        return stored, renamed

    def _extend(self, edit: IndexEdit) -> dict[str, str]:
        """Add or widen the columns, as another writer may just have done, and return the lake's spellings."""
        spellings = {}
        receipt = {} if self._revision is None else {receipt_column(self._name): pa.string()}
        for given, kind in (self._pending.types | receipt).items():
            column = given if given in receipt else checked_column(edit.schema, given, self._name, self._remedy)
            if column in edit.schema.names:
                edit.schema = with_room_for(edit.schema, column, kind, OTHER_TYPE)
            else:
                field = computed_field(column, _settled(kind), self._name, self._command)
                fills = {schema.FILLS: self._fill} if self._fill and column == self._name else {}
                edit.schema = edit.schema.append(field.with_metadata(field.metadata | fills))
            spellings[given] = column
        return spellings

    def _find(self, snapshot: Snapshot, pieces: list[pa.Table]) -> Iterator[tuple[str, pa.Table]]:
        """Yield each index file that holds some of the unchanged samples, with their `_row`, `_piece` and `_place`."""
        given = pa.concat_tables(
            piece.select(["id", "hash"])
            .append_column("_piece", pa.repeat(pa.scalar(number, pa.int32()), len(piece)))
            .append_column("_place", pa.array(np.arange(len(piece), dtype=np.int32)))
            for number, piece in enumerate(pieces)
        )
        hinted = {self._renamed.get(file, file) for file in self._hints}
        if hinted and hinted <= snapshot.files.keys():  # else someone has rewritten one, and all are searched
            snapshot = replace(snapshot, files={file: rows for file, rows in snapshot.files.items() if file in hinted})
        with connect(snapshot, {"_given": given}, reveal=("_file", "_row"), frugal=True) as db:
            found = db.sql(
                "SELECT _file, _row, _piece, _place FROM samples JOIN _given USING (id, hash) "
                "ORDER BY _file, _piece, _place"
            )
            yield from rows_by_file(found.to_arrow_reader(BATCH_ROWS))


def _with_frame_indexes(table: pa.Table, rows: NDArray[Any], added: pa.Table) -> pa.Table:
    """Give some rows of an index file these further frame indexes, and drop those whose video they no longer hold."""
    have_videos = table[FRAME_INDEXES].is_valid().to_numpy()[rows]
    rows, blobs = rows[have_videos], table.select([field.name for field in schema.blob_fields(table.schema)])
    pairs = zip(take_rows(blobs, rows).to_pylist(), added[FRAME_INDEXES].filter(have_videos).to_pylist(), strict=True)
    kept = [schema.needed_frame_indexes([*row.pop(FRAME_INDEXES), *(new or ())], row.values()) for row, new in pairs]
    return patch(table, rows, pa.table({FRAME_INDEXES: pa.array(kept, table[FRAME_INDEXES].type)})) if kept else table


def _settled(kind: pa.DataType) -> pa.DataType:
    """Return the type to store, in which lists that were all empty become lists of text."""
    return pa.list_(_settled(kind.value_type)) if is_list(kind) else pa.string() if kind == pa.null() else kind
