"""The parts of a mix in one exported lake: which writes a shared sample, and the subsets that give each back."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from packlake._errors import PacklakeError, listed, warn
from packlake._export.samples import columns_to_export
from packlake._lake.column_types import is_list
from packlake._lake.index.snapshot import Snapshot
from packlake._lake.index.snapshot_reader import read_snapshot
from packlake._lake.index.subsets import save_subset
from packlake._lake.schema import BUILT_IN, is_locator
from packlake._lake.selections.selection import Selection, open_subset
from packlake._lake.store.storage import Storage


@dataclass
class ExportedPart:
    """One selection of an export, which may share samples with the others."""

    selection: Selection
    is_shared: NDArray[np.bool_]
    """For each row: whether an earlier part writes that sample."""
    own_columns: set[str] = field(default_factory=set)
    """The columns in which its values for such samples differ from the written ones. Its subset keeps them."""


def assign_samples(selections: Sequence[Selection], used: Collection[str]) -> list[ExportedPart]:
    """Give each sample to the first part that has it. `used` are the columns that training reads."""
    parts: list[ExportedPart] = []
    for selection in selections:
        part, ids = (
            ExportedPart(selection, np.zeros(len(selection), bool)),
            selection._rows.ids().cast(pa.large_string()),
        )
        for earlier in parts:
            places = pc.index_in(ids, earlier.selection._rows.ids().cast(pa.large_string())).fill_null(-1).to_numpy()
            rows = np.flatnonzero((places >= 0) & ~earlier.is_shared[places])
            part.is_shared[rows] = True
            if len(rows):
                part.own_columns |= _differing(selection, rows, earlier.selection, places[rows], used)
        parts.append(part)
    return parts


def save_subsets(storage: Storage, parts: Sequence[ExportedPart]) -> list[Selection]:
    """Save each part as the subset "part-N" of the exported lake, and return those, with the parts' options.

    The subsets that the parts were made from keep their names, with those of their rows that were exported.
    """
    exported = read_snapshot(storage)
    for name, subset in {name: subset for part in parts for name, subset in _subsets_behind(part.selection)}.items():
        ids = subset._rows.read(["id"])
        written = pa.concat_arrays([part.selection._rows.ids().cast(ids["id"].type) for part in parts])
        _save(exported, name, subset, ids.filter(pc.is_in(ids["id"], written)))
    for number, part in enumerate(parts):
        rows, differing = part.selection._rows.read(["id"]), sorted(part.own_columns)
        for name in differing:
            rows = rows.append_column(name, _values(part.selection, name, exported.schema.field(name).type))
        _save(exported, f"part-{number}", part.selection, rows)
    latest = read_snapshot(storage)
    return [open_subset(latest, f"part-{number}")._used_as(part.selection) for number, part in enumerate(parts)]


def warn_of_other_rows(storage: Storage, parts: Sequence[ExportedPart]) -> None:
    """Warn where a part's own SQL gives something else in the exported lake, as one with a LIMIT or a quantile may."""
    exported = read_snapshot(storage)
    others = [f'"part-{number}"' for number, part in enumerate(parts) if not _gives_the_same(part, exported)]
    if others:
        warn(
            f"In the exported lake, the SQL of {listed(others)} no longer gives the same rows and values. "
            f"For the same batches use lake.subset({others[0]}) there, in place of that SQL and its repeats."
        )


def _differing(
    selection: Selection, rows: NDArray[np.intp], other: Selection, places: NDArray[np.intp], used: Collection[str]
) -> set[str]:
    """Return the columns in which some rows differ from the rows of the same ids in another selection."""
    names = {*selection._facts["computed"], *other._facts["computed"]}
    if (selection._snapshot.table_id, selection._snapshot.files) != (other._snapshot.table_id, other._snapshot.files):
        names |= {"hash", *(set(used) - BUILT_IN)}
    found = set()
    for name in sorted(names & {*used, *columns_to_export(selection), *other._facts["computed"]}):
        ours, theirs = _comparable(selection, rows, name), _comparable(other, places, name)
        if _are_equal(ours, theirs):
            continue
        schemas = [side._rows.schema for side in (selection, other) if name in side._rows.schema.names]
        if name == "hash" or any(is_locator(schema.field(name).type) for schema in schemas):
            first = next(n for n, pair in enumerate(zip(ours, theirs, strict=True)) if not pair[0].equals(pair[1]))
            raise PacklakeError(
                f'Two parts have a sample "{selection._rows.ids()[int(rows[first])]}", each with another '
                f"{'picture' if name == 'hash' else name}, and a lake has each id once. Export them one at a time."
            )
        found.add(name)
    return found


def _comparable(selection: Selection, rows: NDArray[np.intp], name: str) -> pa.Array:
    """Return a column's values in some rows, with a blob's checksum in its place."""
    if name not in selection._rows.schema.names:
        return pa.nulls(len(rows))
    values = selection._rows.take_batch(rows, [name])[name]
    if is_locator(values.type) and is_list(values.type):
        return pa.array([blobs and [blob["checksum"] for blob in blobs] for blobs in values.to_pylist()])
    return pc.struct_field(values, "checksum") if is_locator(values.type) else values


def _are_equal(ours: pa.Array, theirs: pa.Array) -> bool:
    """Compare by value, since a lake stores SQL's narrow whole numbers in a wider type."""
    return bool(ours.equals(theirs) or (ours.type != theirs.type and ours.to_pylist() == theirs.to_pylist()))


def _values(selection: Selection, name: str, kind: pa.DataType) -> pa.Array | pa.ChunkedArray:
    return (
        selection._rows.read([name])[name] if name in selection._rows.schema.names else pa.nulls(len(selection), kind)
    )


def _save(exported: Snapshot, name: str, selection: Selection, rows: pa.Table) -> None:
    """Save a subset without its SQL. That may be private, and so stands only in the file of the export's origin."""
    record = selection._subset_record()
    columns = [column for column in record["columns"] if column in exported.schema.names]
    save_subset(exported, name, rows, record | {"sql": None, "columns": columns, "excluded": []}, True)


def _subsets_behind(selection: Selection) -> list[tuple[str, Selection]]:
    """Return the named subsets that a selection narrows, or that its SQL names."""
    base, snapshot = selection._base, selection._snapshot
    named = [(name, open_subset(snapshot, name)) for name in snapshot.subsets if f"'{name}'" in (selection._sql or "")]
    if isinstance(base, Selection):
        return named + _subsets_behind(base)
    return named + ([(base.name, open_subset(base.listed_in, base.name))] if base else [])


def _gives_the_same(part: ExportedPart, exported: Snapshot) -> bool:
    selection = part.selection
    try:
        again = _made_from(exported, selection)
        names = {*selection._facts["computed"], *part.own_columns} & set(exported.schema.names)
        rows = np.arange(len(selection))
        return again._facts["digest"] == selection._facts["digest"] and all(
            _are_equal(_comparable(again, rows, name), _comparable(selection, rows, name)) for name in names
        )
    except PacklakeError:  # as for a column that was not exported
        return False


def _made_from(exported: Snapshot, selection: Selection) -> Selection:
    """Return what the steps of a selection give when they start from the exported lake."""
    base = selection._base
    if base is not None and not isinstance(base, Selection):
        return open_subset(exported, base.name)
    tables = {
        name: _made_from(exported, table)
        if isinstance(table, Selection) and table._snapshot.table_id == selection._snapshot.table_id
        else table
        for name, table in selection._tables.items()
    }
    return Selection(exported, selection._sql, tables, None if base is None else _made_from(exported, base))
