"""Edits that change a row's name or bookkeeping, and none of its values."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from itertools import compress, count
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from packlake._ingest.commit.ledger import KnownRow, Ledger
from packlake._ingest.commit.matching import WaitingItem
from packlake._lake.index.arrays import patch, take_rows
from packlake._lake.index.edit import IndexEdit

_Updates = dict[str, dict[int, dict[str, Any]]]
"""Index file → row → the values to set, which are of the same columns in every row."""


def take_over(edit: IndexEdit, ledger: Ledger, inputs: Iterable[WaitingItem]) -> None:
    """Give the rows that these inputs have turned out to be the inputs' ids.

    A tombstone is copied instead, so that the sample stays out under both ids, unless its id has another picture now.
    A row that is in the way, and whose own picture is gone, gets an id such as `photos/1.jpg-1f3c9b7e`.
    """
    moves: list[tuple[KnownRow, WaitingItem]] = []
    with_other_media = set()
    for new in inputs:
        if new.is_id_in_use:
            with_other_media.add(new.id)
        old = ledger.known(new.taken_over) if new.taken_over else None
        # Another writer may have been quicker.
        if old and old.hash in (None, new.hash) and (new.is_id_in_use or not ledger.known(new.id)):
            moves.append((old, new))
    leaving = {old.id for old, _ in moves if not old.deleted or old.id in with_other_media}
    updates: _Updates = defaultdict(dict)
    tombstones = []
    for old, new in moves:
        if new.id not in leaving and (in_the_way := ledger.known(new.id)):
            ids = (f"{new.id}-{(in_the_way.hash or '')[:8]}{number or ''}" for number in count())
            aside = next(sample_id for sample_id in ids if not ledger.known(sample_id))
            updates[in_the_way.file][in_the_way.row] = _names(aside, in_the_way.origin) | {"_stamp": None}
            ledger.count_as_old(aside)
        names = _names(new.id, new.source.origin)
        if old.id in leaving:
            updates[old.file][old.row] = names | {"_stamp": new.stamp if old.input == new.input else None}
        else:
            facts = {"source": new.source.name, "hash": new.hash, "_input": new.input, "_stamp": new.stamp}
            tombstones.append(names | facts | {"shard": new.shard if old.shard else None, "_deleted": True})
    for name, rows in updates.items():
        edit.replace(name, _out_of_namesake_groups(_patched(edit, name, rows), list(rows)))
    edit.append(pa.Table.from_pylist(tombstones, edit.schema))
    edit.summary = {"renamed": sum(map(len, updates.values())) + len(tombstones)}


def restamp(edit: IndexEdit, ledger: Ledger, touched: Iterable[tuple[str, str, str, str]]) -> None:
    """Store new stamps for inputs that have not changed. Each comes as its id, `_input`, `_stamp` and `_origin`."""
    updates: _Updates = defaultdict(dict)
    for sample_id, digest, stamp, origin in touched:
        known = ledger.known(sample_id)
        if known and known.input == digest:
            updates[known.file][known.row] = {"_stamp": stamp, "_origin": origin}
    for name, rows in updates.items():
        edit.replace(name, _patched(edit, name, rows))
    edit.summary = {"unchanged": sum(map(len, updates.values()))}


def _names(sample_id: str, origin: str | None) -> dict[str, Any]:
    return {"id": sample_id, "key": sample_id.partition("/")[2], "_origin": origin}


def _patched(edit: IndexEdit, name: str, rows: dict[int, dict[str, Any]]) -> pa.Table:
    return patch(edit.read(name), list(rows), pa.Table.from_pylist(list(rows.values())))


def _out_of_namesake_groups(table: pa.Table, renamed: list[int]) -> pa.Table:
    """Ungroup each duplicate that has got the id which its group is named by. SQL would take it for a demoted best."""
    from packlake._lake.sql.views.duplicates import dedupe_columns  # which loads DuckDB

    for group, best in dedupe_columns(table.schema):
        rows = take_rows(table.select(["id", group, best]), renamed)
        is_namesake = pc.and_not(pc.equal(rows["id"], rows[group]), rows[best]).to_pylist()
        if found := list(compress(renamed, is_namesake)):
            table = patch(table, found, pa.table(dict.fromkeys((group, best), pa.nulls(len(found)))))
    return table
