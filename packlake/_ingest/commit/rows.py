"""Writing the rows of packed samples into an edit: new ones are appended, and known ones get what has changed."""

from __future__ import annotations

import json
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import pyarrow as pa

from packlake._errors import BadSample, PacklakeError
from packlake._ingest.commit.columns import ColumnFitter
from packlake._ingest.commit.ledger import KnownRow, Ledger
from packlake._ingest.commit.missing import is_list_of_samples
from packlake._ingest.commit.packer import PackedRow
from packlake._ingest.commit.supplied import (
    FOLDER,
    LIST,
    SUPPLIED,
    SuppliedRecord,
    has_same_digests,
    is_blob,
    is_unchanged,
    merge_input,
    record_of,
    record_text,
)
from packlake._ingest.commit.unrecorded import RecordInference
from packlake._lake.column_types import is_float_list
from packlake._lake.index.arrays import patch, take_rows
from packlake._lake.index.edit import IndexEdit
from packlake._lake.index.snapshot import Snapshot
from packlake._lake.index.vectors import read_vectors
from packlake._lake.schema import COMPUTED, FILLS, as_seen, has_mark, is_locator, is_vector, needed_frame_indexes


@dataclass
class EditOutcome:
    """What an edit does, for the report once it is committed. A field is named as in "caption of photos/1.jpg"."""

    columns: ColumnFitter
    counts: Counter[str] = field(default_factory=Counter)
    has_rows: bool = False
    """Whether the edit writes any row."""
    rejected: list[tuple[PackedRow, BadSample]] = field(default_factory=list)
    healed: list[str] = field(default_factory=list)
    beyond_healing: list[str] = field(default_factory=list)
    replaced: list[str] = field(default_factory=list)
    """Fields in which a person's value gave way to a changed input."""
    doubtful: list[str] = field(default_factory=list)
    """Fields that keep a value which differs from the source's, since the lake does not say who set it."""


class RowWriter:
    """Writes packed rows into edits, and remembers between commits which columns this run has made and filled."""

    def __init__(self, ledger: Ledger, attached: Mapping[str, str]) -> None:
        """`attached` maps each column that the run was asked to attach to the name of its rule."""
        self._ledger = ledger
        self._attached = {column.lower(): rule for column, rule in attached.items()}
        self._inference: tuple[Snapshot, RecordInference] | None = None
        self.created_columns: set[str] = set()
        self.columns_in_use: set[str] = set()
        """The columns that some input of this run fills, in lower case."""

    def write(self, edit: IndexEdit, rows: list[PackedRow]) -> EditOutcome:
        """Match the rows against the version that the edit starts from: another writer may have been quicker."""
        outcome = EditOutcome(ColumnFitter(edit.schema, self.created_columns))
        outcome.columns.expect(row.fields for row in rows)
        self.columns_in_use.update(name.lower() for name in {name for row in rows for name in row.fields})
        pairs = [(row, self._ledger.known(row.item.id)) for row in rows]
        stored = _stored_rows(edit, [known for row, known in pairs if known and not self._is_settled(row, known)])
        new: list[dict[str, Any]] = []
        changed: dict[str, dict[int, dict[str, Any]]] = defaultdict(dict)
        for row, known in pairs:
            try:
                if known is None:
                    values = outcome.columns.admit(row.item.name, row.fields, row.item.declared)
                    new.append(row.built_in | values | {SUPPLIED: record_text(record_of(values, self._attached))})
                    outcome.counts["added"] += 1
                elif self._is_settled(row, known):
                    outcome.counts["deleted" if known.deleted else "unchanged"] += 1
                elif changes := self._changes(edit, row, known, stored[known.id], outcome):
                    # A folder takes back a sample that a list has added to, so that reruns need not open its files.
                    old = stored[known.id]
                    is_same = not known.damaged and _is_only_another_input(old, changes)
                    if not is_same or _kind_of_input(row.item.source.origin) == FOLDER:
                        changed[known.file][known.row] = _updated(edit, old, changes)
                    outcome.counts["unchanged" if is_same else "updated"] += 1
                else:
                    outcome.counts["unchanged"] += 1
            except BadSample as error:
                outcome.rejected.append((row, error))
        outcome.columns.reserve(SUPPLIED)
        edit.schema = outcome.columns.schema
        written = [*new, *(row for updates in changed.values() for row in updates.values())]
        outcome.has_rows = bool(written)
        for column in (stored_column.name for stored_column in edit.schema if is_float_list(stored_column.type)):
            if lengths := [len(row[column]) for row in written if row.get(column) is not None]:
                edit.settle_lists(column, sum(lengths) / len(lengths))
        edit.summary = {"added": outcome.counts["added"], "updated": outcome.counts["updated"]}
        edit.summary["sources"] = sorted({row.item.source.name for row in rows})
        for name, updates in changed.items():
            edit.replace(
                name, patch(edit.read(name), list(updates), outcome.columns.table(edit, list(updates.values())))
            )
        if new:
            edit.append(outcome.columns.table(edit, new))
        return outcome

    def _is_settled(self, row: PackedRow, known: KnownRow) -> bool:
        is_same_input = known.input == row.built_in["_input"]
        return known.deleted or (is_same_input and self._ledger.probed(known).items() <= row.built_in.items())

    def _changes(
        self, edit: IndexEdit, row: PackedRow, known: KnownRow, old: dict[str, Any], outcome: EditOutcome
    ) -> dict[str, Any]:
        """Return the values to set in a known sample's row."""
        if known.damaged and (mended := _mended(edit, known, row.built_in | row.fields, outcome)) is not None:
            return mended
        before, doubtful = self._record(edit.snapshot, old, row)
        if _has_other_media(old, row.built_in):  # computed columns are emptied, so those of another lake are new again
            emptied = _emptied_with_media(edit.snapshot.schema, old)
            before, old = {name: digest for name, digest in before.items() if name not in emptied}, old | emptied
        # A column that a person has dropped comes back only with a changed value.
        dropped = {name: row.fields[name] for name in row.fields.keys() - old.keys()}
        dropped = {name: value for name, value in dropped.items() if is_unchanged(before, name, value)}
        kept = {name: value for name, value in row.fields.items() if name not in dropped}
        values = outcome.columns.admit(row.item.name, kept, row.item.declared) | dropped
        source = row.item.source
        # Another list may add fields to the samples of a folder, and rows from Python may name just some fields.
        is_overlay = old["_origin"] != source.origin and any(map(is_list_of_samples, (old["_origin"], source.origin)))
        is_complete = not is_overlay and (source.whole or not is_list_of_samples(source.origin))
        looked_for = [column for column, rule in self._attached.items() if rule not in row.item.empty_attachments]
        at_stake = [name for name in {*before, *values} if not is_unchanged(before, name, values.get(name))]
        stored = _with_lists(edit.snapshot, old, at_stake)
        kinds = _kind_of_input(old["_origin"]), _kind_of_input(source.origin)
        merged = merge_input(stored, before, values, looked_for, is_complete=is_complete, kinds=kinds)
        outcome.replaced += [f"{column} of {known.id}" for column in merged.replaced if not old["_deleted"]]
        outcome.doubtful += [f"{column} of {known.id}" for column in doubtful]
        return row.built_in | merged.values

    def _record(self, snapshot: Snapshot, old: dict[str, Any], row: PackedRow) -> tuple[SuppliedRecord, list[str]]:
        """Return what ingest last supplied for this row, and the columns for which that is in doubt."""
        if old["_deleted"]:
            return {}, []
        if old.get(SUPPLIED):
            return json.loads(old[SUPPLIED]), []
        if self._inference is None or self._inference[0] is not snapshot:
            self._inference = snapshot, RecordInference(snapshot)
        supplied = [column.name for column in snapshot.schema if not has_mark(column, COMPUTED)]
        return self._inference[1].infer(_with_lists(snapshot, old, supplied), row, self._attached, self.columns_in_use)


def _kind_of_input(origin: str | None) -> str:
    return LIST if is_list_of_samples(origin) else FOLDER


def _is_only_another_input(old: Mapping[str, Any], changes: Mapping[str, Any]) -> bool:
    """Return True if a list brings nothing new to a folder's sample, or a folder to a list's."""
    if not (old["_origin"] and old.get(SUPPLIED)) or _kind_of_input(old["_origin"]) == _kind_of_input(
        changes["_origin"]
    ):
        return False
    changed = changes.keys() - {"_origin", "_input", "_stamp", SUPPLIED}
    records = json.loads(old[SUPPLIED]), json.loads(changes[SUPPLIED])
    return has_same_digests(*records) and all(_is_stored_as(changes[name], old.get(name)) for name in changed)


def _is_stored_as(value: Any, stored: Any) -> bool:
    """Compare a value with the index's, in which a struct may have further fields that are NULL."""
    if isinstance(value, dict) and isinstance(stored, dict):
        return all(_is_stored_as(value.get(name), stored.get(name)) for name in value.keys() | stored.keys())
    if isinstance(value, list) and isinstance(stored, list):
        return len(value) == len(stored) and all(map(_is_stored_as, value, stored))
    return bool(value == stored)


def _stored_rows(edit: IndexEdit, wanted: list[KnownRow]) -> dict[str, dict[str, Any]]:
    """Read these rows of the index, by id."""
    by_file: dict[str, list[int]] = defaultdict(list)
    for known in wanted:
        by_file[known.file].append(known.row)
    return {row["id"]: row for name, rows in by_file.items() for row in take_rows(edit.read(name), rows).to_pylist()}


def _with_lists(snapshot: Snapshot, row: dict[str, Any], columns: Iterable[str]) -> dict[str, Any]:
    """Return a stored row in which those of these columns that hold vectors have their lists, and not locators."""
    row = dict(row)
    for column in (snapshot.schema.field(name) for name in columns if isinstance(row.get(name), dict)):
        if is_vector(column):
            with suppress(PacklakeError):  # a damaged one counts as a person's value
                locators = pa.array([row[column.name]], column.type)
                row[column.name] = read_vectors(snapshot.storage, as_seen(column), locators)[0].as_py()
    return row


def _mended(edit: IndexEdit, known: KnownRow, row: dict[str, Any], outcome: EditOutcome) -> dict[str, Any] | None:
    """Return new locators for just the damaged blobs of a sample, or None if its input has changed as well."""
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


def _emptied_with_media(schema: pa.Schema, row: Mapping[str, Any]) -> dict[str, None]:
    """Return None for each computed column, and for a caption that is still what one of them has filled in."""
    computed = [column for column in schema if has_mark(column, COMPUTED)]
    copies = {column.metadata[FILLS].decode(): row.get(column.name) for column in computed if has_mark(column, FILLS)}
    filled = [name for name, text in copies.items() if text is not None and row.get(name) == text]
    return dict.fromkeys([*(column.name for column in computed), *filled])


def _has_other_media(old: Mapping[str, Any], new: Mapping[str, Any]) -> bool:
    """The same bytes are other media once they count as an animation, are turned upright, or give another track."""
    return any(old[name] != new.get(name, old[name]) for name in ("hash", "kind", "width", "height", "frames"))


def _updated(edit: IndexEdit, old: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
    """Return the whole row with its changes. What was computed from the old media goes with that media."""
    row = dict(old)
    if _has_other_media(old, changes):
        row |= _emptied_with_media(edit.schema, old)
    row |= changes
    # A video that an earlier run attached stays, and so must its frame index.
    if indexes := (*(old["_frame_index"] or ()), *(changes.get("_frame_index") or ())):
        known_blobs = (row[column.name] for column in edit.schema if is_locator(column.type))
        new_blobs = (value for name, value in changes.items() if name not in old and is_blob(value))
        row["_frame_index"] = needed_frame_indexes(indexes, [*known_blobs, *new_blobs])
    return row
