"""Applying edits to some rows in memory. Saving and showing unsaved edits both do it this way, so they agree."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from itertools import count
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from packlake._errors import PacklakeError, StorageFailure
from packlake._lake import schema
from packlake._lake.column_types import common_type, is_list, is_text
from packlake._lake.edit.deleting import tombstone_values
from packlake._lake.edit.undoable.actions import BringBack, Clash, EditOutcome, Reject, Retag, SetValue, UserEdit
from packlake._lake.edit.undoable.cells import Cell, as_cells, editable_columns, from_cells, holds_captions
from packlake._lake.edit.undoable.records import REJECTED, RETURNED, SET
from packlake._lake.edit.undoable.tags import TagChange, has_words, undone_in_caption, undone_in_list
from packlake._lake.index.arrays import conform, patch, take_rows

REJECTED_IN = "_rejected_in"
"""The column in which a tombstone names the edit that made it, so that no undo takes back another deletion.

If the sample has come back and gone again by an undo, that undo's name follows after a space. The last has the row.
"""

_OTHER_MEDIA = "It has other media than the one that was shown."
_DELETED = "It has been rejected or deleted meanwhile."


def retagged(rows: pa.Table, columns: Sequence[str], change: TagChange) -> Iterator[tuple[str, dict[int, Any]]]:
    """Yield each column with its new values by row. Tags are added where a row has text, else to the first column."""
    values = [rows[column].to_pylist() for column in columns]
    is_blank = [not any(map(has_words, texts)) for texts in zip(*values, strict=True)] if change.add else []
    for column, olds in zip(columns, values, strict=True):
        holds_lists, changes = is_list(rows[column].type), {}
        of_captions = holds_captions(column)
        for row, old in enumerate(olds):
            may_add = bool(is_blank) and (column == columns[0] if is_blank[row] else has_words(old))
            if old or may_add:
                if holds_lists:
                    new: Any = change.of_list(old or [], holds_captions=of_captions, may_add=may_add)
                else:
                    new = change.of_caption(old or "", may_add=may_add)
                if new != old:
                    changes[row] = new or None
        yield column, changes


class EditedRows:
    """Some rows of the index, to which edits are applied in turn. Tombstones are among them.

    Their ids are distinct, and they need `id`, `hash`, `_deleted` and `REJECTED_IN`.

    `saved_record` returns the rows that the saved edit of a name has in its record.
    """

    def __init__(self, rows: pa.Table, saved_record: Callable[[str], Sequence[pa.RecordBatch]]) -> None:
        self.rows, self._saved_record = rows, saved_record
        self.records: dict[str, list[pa.Table]] = {}
        """The rows for the record, by edit."""
        self._ids = rows["id"].combine_chunks()
        self._editable = {field.name: field for field in editable_columns(rows.schema)}
        self._name, self._outcome, self._changed = "", EditOutcome(), set[int]()

    def apply(self, edit: UserEdit, outcome: EditOutcome) -> None:
        """Apply an edit to those of its samples that are among these rows, and add to its outcome."""
        self.records[edit.name] = []
        self._name, self._outcome, self._changed = edit.name, outcome, set()
        for action in edit.actions:
            if isinstance(action, SetValue):
                self._set_value(action)
            elif isinstance(action, Reject):
                self._reject_unless_replaced(action.samples)
            elif isinstance(action, Retag):
                self._retag(action)
            elif isinstance(action, BringBack):
                self._bring_back(self._places(pa.array([action.id])).drop_null().to_pylist())
            else:
                self._undo(action.of)
        outcome.changed += len(self._changed)

    def _places(self, ids: pa.Array | pa.ChunkedArray) -> pa.Array | pa.ChunkedArray:
        """Return the row of each id, or null where these rows lack it."""
        return pc.index_in(ids, self._ids)

    def _cells(self, column: str, places: Sequence[int]) -> list[Any]:
        return list(take_rows(self.rows.select([column]), places)[column].to_pylist())

    def _clash(self, place: int, reason: str, *values: Any) -> None:
        self._outcome.add_clash(Clash(self._ids[place].as_py(), reason, *values))

    def _set_value(self, action: SetValue) -> None:
        if (place := self._ids.index(action.id).as_py()) < 0:
            return
        if self.rows["_deleted"][place].as_py():
            self._clash(place, _DELETED)
        elif self.rows["hash"][place].as_py() != action.hash and action.column in self._editable:
            (now,) = as_cells(self.rows[action.column].slice(place, 1)).to_pylist()
            self._clash(place, _OTHER_MEDIA, action.column, now, action.value)
        else:
            self._swap(action.column, [place], [action.seen], [action.value], may_merge=False)

    def _swap(self, column: str, places: list[int], seen: list[Cell], wanted: list[Cell], *, may_merge: bool) -> None:
        """Set values where the lake still has those that were seen."""
        if (field := self._editable.get(column)) is None:
            for place in places:
                self._clash(place, f'The column "{column}" has been dropped.')
            return
        present = as_cells(take_rows(self.rows.select([column]), places)[column]).to_pylist()
        changes: dict[int, Cell] = {}
        for place, is_deleted, now, old, new in zip(
            places, self._cells("_deleted", places), present, seen, wanted, strict=True
        ):
            if is_deleted:
                self._clash(place, _DELETED)
            elif now == new:
                continue
            elif now == old:
                changes[place] = new
            elif may_merge and is_text(field.type) and (merged := _merged(field, new, old, now)):
                changes |= {place: merged} if merged != now else {}
            else:
                self._clash(place, f'Its "{column}" has been changed meanwhile.', column, now, new)
        try:
            values = from_cells(list(changes.values()), field)
        except PacklakeError as error:  # the column has another type by now
            for place in changes:
                self._clash(place, str(error))
        else:
            self._set(column, list(changes), values)

    def _set(self, column: str, places: list[int], values: pa.Array | pa.ChunkedArray) -> None:
        """Set values, and record what they replace."""
        if places:
            old = take_rows(self.rows.select(["id", column]), places)
            cells = {
                "_column": pa.repeat(column, len(old)),
                "_before": as_cells(old[column]),
                "_after": as_cells(values),
            }
            self._record(SET, places, pa.table({"id": old["id"], **cells}))
            self.rows = patch(self.rows, places, pa.table({column: values}))

    def _record(self, change: str, places: list[int], rows: pa.Table) -> None:
        rows = rows.append_column("_edit", pa.repeat(self._name, len(rows)))
        self.records[self._name].append(rows.append_column("_change", pa.repeat(change, len(rows))))
        self._changed.update(places)

    def _live(self, places: pa.Array | pa.ChunkedArray) -> list[int]:
        """Return those of these rows that are no tombstones, in rising order."""
        numbers = np.unique(places.drop_null().to_numpy())
        return list(numbers[~self.rows["_deleted"].fill_null(False).to_numpy()[numbers]].tolist())

    def _retag(self, action: Retag) -> None:
        places = self._live(self._places(action.ids))
        columns = [name for name in action.columns if name in self._editable and is_text(self.rows[name].type)]
        if len(columns) < len(action.columns):
            self._outcome.refusal = "A column that it was to change has been dropped."
        elif places:
            for column, changes in retagged(take_rows(self.rows.select(columns), places), columns, action.change):
                values = pa.array(changes.values(), self.rows[column].type)
                self._set(column, [places[row] for row in changes], values)

    def _reject_unless_replaced(self, samples: pa.Table) -> None:
        places = self._places(samples["id"])
        samples = samples.filter(places.is_valid())
        rows = dict(zip(places.drop_null().to_pylist(), count()))
        live, seen, same = self._live(places), samples["hash"].to_pylist(), []
        for place, now in zip(live, self._cells("hash", live), strict=True):
            if now == seen[rows[place]]:
                same.append(place)
            else:
                self._clash(place, _OTHER_MEDIA)
        if same:
            marks = pa.repeat(self._name, len(same))
            if REJECTED_IN in samples.schema.names:
                earlier = samples[REJECTED_IN].take([rows[place] for place in same])
                marks = pc.binary_join_element_wise(earlier, marks, " ")
            self._record(REJECTED, same, take_rows(self.rows, same))
            emptied = tombstone_values(self.rows.schema, len(same)).drop_columns(REJECTED_IN)
            self.rows = patch(self.rows, same, emptied.append_column(REJECTED_IN, marks))

    def _recorded(self, name: str) -> dict[tuple[str, str | None], pa.Table]:
        """Return an edit's record for these samples, by change and column. It changed each value at most once."""
        pieces: dict[tuple[str, str | None], list[pa.Table]] = defaultdict(list)
        for piece in self.records[name] if name in self.records else self._saved_record(name):
            if len(ours := pa.table(piece.filter(self._places(piece["id"]).is_valid()))):
                for change in pc.unique(ours["_change"]).to_pylist():
                    rows = ours.filter(pc.equal(ours["_change"], change))
                    for column in pc.unique(rows["_column"]).to_pylist() if change == SET else [None]:
                        pieces[change, column] += [rows.filter(pc.equal(rows["_column"], column)) if column else rows]
        return {key: pa.concat_tables(tables) for key, tables in pieces.items()}

    def _undo(self, name: str) -> None:
        recorded = self._recorded(name)
        for change, column in sorted(recorded, key=lambda key: (REJECTED, SET, RETURNED).index(key[0])):
            rows = recorded[change, column]
            places = self._places(rows["id"]).to_pylist()
            if column:
                self._swap(column, places, rows["_after"].to_pylist(), rows["_before"].to_pylist(), may_merge=True)
            elif change == RETURNED:
                self._reject_unless_replaced(rows)
            else:
                self._bring_back(places, name)

    def _bring_back(self, places: list[int], rejected_in: str | None = None) -> None:
        """Give tombstones their rows again: those that this edit made, or else any edit."""
        by_last_edit: dict[str, list[int]] = defaultdict(list)
        for place, is_deleted, mark in zip(
            places, self._cells("_deleted", places), self._cells(REJECTED_IN, places), strict=True
        ):
            if is_deleted and mark and rejected_in in (None, *mark.split()):
                by_last_edit[mark.split()[-1]].append(place)
            elif is_deleted:
                self._clash(place, "Something other than this edit has deleted it.")
        for name, wanted in by_last_edit.items():
            try:
                rows = self._recorded(name)[REJECTED, None]
            except StorageFailure:
                raise
            except (PacklakeError, KeyError):
                rows = self.rows.slice(0, 0)
            row_of = dict(zip(self._places(rows["id"]).to_pylist(), count()))
            for place in (place for place in wanted if place not in row_of):
                self._clash(place, "The record of its rejection is gone. ingest --undelete reads it from its source.")
            if wanted := [place for place in wanted if place in row_of]:
                self._record(RETURNED, wanted, take_rows(self.rows.select(["id", "hash", REJECTED_IN]), wanted))
                # A column that was dropped and has come back as something else gets no value.
                rows = rows.select([field.name for field in self.rows.schema if _fits(rows.schema, field)])
                rows = take_rows(rows, [row_of[place] for place in wanted])
                self.rows = patch(self.rows, wanted, conform(rows, self.rows.schema))


def _fits(recorded: pa.Schema, field: pa.Field) -> bool:
    """Tell whether a record has a column whose values this field can still hold."""
    if field.name not in recorded.names:
        return False
    old = recorded.field(field.name)
    return schema.is_vector(old) == schema.is_vector(field) and common_type(field.type, old.type) == field.type


def _merged(field: pa.Field, before: Cell, after: Cell, now: Cell) -> Cell:
    """Return the text or list `now` without one earlier edit, or None if that cannot be told apart from later ones."""
    if not (after and now):
        return None
    if not is_list(field.type):
        merged = undone_in_caption((before or [""])[0] or "", after[0] or "", now[0] or "")
        return [merged] if merged else None
    if (entries := undone_in_list(before or [], after, now)) is not None or not before:
        return entries
    if not len(before) == len(after) == len(now):
        return None
    entries = [
        old
        if new == present
        else present
        if old in (new, present)
        else undone_in_caption(old or "", new or "", present or "")
        for old, new, present in zip(before, after, now, strict=True)
    ]
    return None if None in entries else entries
