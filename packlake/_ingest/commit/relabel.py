"""Edits that change a row's name or bookkeeping, and none of its values."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import pyarrow as pa

from packlake._ingest.commit.ledger import Ledger
from packlake._ingest.commit.matching import Waiting
from packlake._lake.index.arrays import patch
from packlake._lake.index.commits import Edit

_Updates = dict[str, dict[int, dict[str, Any]]]
"""Index file → row → the values to set, which are of the same columns in every row."""


def take_over(edit: Edit, ledger: Ledger, inputs: Iterable[Waiting]) -> None:
    """Give the rows that these inputs have turned out to be the inputs' ids.

    A tombstone is copied instead, so that the sample stays out under both ids.
    """
    updates: _Updates = defaultdict(dict)
    tombstones = []
    for new in inputs:
        old = ledger.known(new.taken_over) if new.taken_over else None
        if old is None or ledger.known(new.id):  # another writer has been quicker
            continue
        names = {"id": new.id, "key": new.id.partition("/")[2], "_origin": new.source.origin}
        if old.deleted:
            facts = {"source": new.source.name, "hash": new.hash, "_input": new.input, "_stamp": new.stamp}
            tombstones.append(names | facts | {"shard": new.shard if old.shard else None, "_deleted": True})
        elif old.hash == new.hash:
            updates[old.file][old.row] = names | {"_stamp": new.stamp if old.input == new.input else None}
    _apply(edit, updates)
    edit.append(pa.Table.from_pylist(tombstones, edit.schema))
    edit.summary = {"renamed": sum(map(len, updates.values())) + len(tombstones)}


def restamp(edit: Edit, ledger: Ledger, touched: Iterable[tuple[str, str, str, str]]) -> None:
    """Store new stamps for inputs that have not changed. Each comes as its id, `_input`, `_stamp` and `_origin`."""
    updates: _Updates = defaultdict(dict)
    for sample_id, digest, stamp, origin in touched:
        known = ledger.known(sample_id)
        if known and known.input == digest and not known.deleted:
            updates[known.file][known.row] = {"_stamp": stamp, "_origin": origin}
    _apply(edit, updates)
    edit.summary = {"unchanged": sum(map(len, updates.values()))}


def _apply(edit: Edit, updates: _Updates) -> None:
    for name, rows in updates.items():
        edit.replace(name, patch(edit.read(name), list(rows), pa.Table.from_pylist(list(rows.values()))))
