"""Describing a selection in a few JSON values, and finding its rows again from those."""

from __future__ import annotations

import json
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import pyarrow as pa
import xxhash

from packlake._errors import PacklakeError
from packlake._lake.index.snapshot import Snapshot
from packlake._lake.index.snapshot_reader import read_snapshot
from packlake._lake.selections.selection import Selection, open_subset
from packlake._lake.store.storage import Storage

Description = dict[str, Any]
"""JSON values that describe a selection, a part or a whole dataset in a state."""
# Longer SQL and longer lists of ids are named by a digest, and have to be found among the selections at hand.
_MOST_CHARACTERS = 2000


def describe_selection(selection: Selection, within: Snapshot | None = None) -> Description:
    """Return the steps that made a selection. Its lake and version are left out where they are those of `within`."""
    snapshot, sql, base = selection._snapshot, selection._sql, selection._base
    described: Description = {}
    if within is None or (within.table_id, within.version) != (snapshot.table_id, snapshot.version):
        described = {"lake": snapshot.table_id, "root": snapshot.storage.root, "version": snapshot.version}
    if sql is not None:
        described |= {"sql": sql} if len(sql) <= _MOST_CHARACTERS else {"long_sql": _text_digest(sql)}
    if selection._tables:
        described["tables"] = {
            name: describe_selection(table, snapshot) if isinstance(table, Selection) else _table(selection, name)
            for name, table in selection._tables.items()
        }
    if isinstance(base, Selection):
        described["base"] = describe_selection(base, snapshot)
    elif base is not None:
        described["subset"] = [base.name, base.listed_in.version, base.listed_in.subsets[base.name]["file"]]
    return described


def same_steps(first: Description, second: Description) -> bool:
    """Return whether two selections ask the same of the same lake, whatever its version and their tables hold."""
    if any(first.get(key) != second.get(key) for key in ("lake", "sql", "long_sql")):
        return False
    if "base" in first and "base" in second:
        return same_steps(first["base"], second["base"])
    return ("base" in first, first.get("subset", [])[:1]) == ("base" in second, second.get("subset", [])[:1])


def versions_read(described: Description, root: str = "") -> Iterator[tuple[str, int]]:
    """Yield each lake and version that making a selection again may read, also for its tables and its subset's file."""
    if "lake" in described:
        root = described["root"]
        yield root, described["version"]
    if "subset" in described:
        yield root, described["subset"][1]
    for inner in (described.get("base", {}), *described.get("tables", {}).values()):
        if inner:
            yield from versions_read(inner, root)


class SelectionFinder:
    """A finder makes described selections again, with the lakes, SQL and tables of some that are at hand."""

    def __init__(self, at_hand: Sequence[Selection]) -> None:
        self._at_hand = [inner for selection in at_hand for inner in _with_inner(selection)]

    def with_ids(self, described: Description, ids: str) -> Iterator[Selection]:
        """Yield the selections whose ids have this digest. Those that need no earlier version come first."""
        yield from (selection for selection in self._at_hand if selection._facts["digest"] == ids)
        remade = self._make(described, None)
        if remade._facts["digest"] != ids:
            raise PacklakeError(
                "Its SQL and tables no longer give the same rows. Pass that selection as Loader(earlier=[selection])."
            )
        yield remade

    def _make(self, described: Description, within: Snapshot | None) -> Selection:
        storage = self._storage(described) if "lake" in described or within is None else within.storage
        if "subset" in described:
            name, listed_at, file = described["subset"]
            latest = read_snapshot(storage)
            is_kept = latest.subsets.get(name, {}).get("file") == file
            return open_subset(latest if is_kept else read_snapshot(storage, listed_at), name)
        snapshot = read_snapshot(storage, described["version"]) if "lake" in described or within is None else within
        base = self._make(described["base"], snapshot) if "base" in described else None
        snapshot = snapshot if base is None else base._snapshot
        tables = {
            name: self._table(name, table) if "digest" in table else self._make(table, snapshot)
            for name, table in described.get("tables", {}).items()
        }
        return Selection(snapshot, self._sql(described), tables, base)

    def _storage(self, described: Description) -> Storage:
        """Return a described lake's storage. A remote one needs the options of a lake at hand in the same bucket."""
        snapshots, root = [selection._snapshot for selection in self._at_hand], described["root"]
        same = [at_hand.storage for at_hand in snapshots if at_hand.table_id == described["lake"]]
        if same:
            return next((storage for storage in same if storage.root == root), same[0])
        if "://" not in root:
            return Storage.at(root)
        for storage in (snapshot.storage for snapshot in snapshots):
            if storage.root.split("/")[:3] == root.split("/")[:3]:
                return replace(storage, root=root)
        raise PacklakeError("The dataset no longer reads that lake. Pass a selection of it as Loader(earlier=[…]).")

    def _sql(self, described: Description) -> str | None:
        if "long_sql" not in described:
            return described.get("sql")
        for selection in self._at_hand:
            if selection._sql and _text_digest(selection._sql) == described["long_sql"]:
                return selection._sql
        raise PacklakeError("Its SQL was too long for a state. Pass that selection as Loader(earlier=[selection]).")

    def _table(self, name: str, described: Description) -> pa.Table:
        """Return a described table. One that has only grown at its end serves too; the ids will show if it has not."""
        if "values" in described:
            return pa.table({key: pa.array(texts, pa.string()) for key, texts in described["values"].items()})
        tables = [
            (other, table, _table_digest(selection, other))
            for selection in self._at_hand
            for other, table in selection._tables.items()
            if not isinstance(table, Selection)
        ]
        same = [table for _, table, digest in tables if digest == described["digest"]]
        same += [table.slice(0, described["rows"]) for other, table, _ in tables if other == name]
        if not same:
            raise PacklakeError(
                f'Its table "{name}" was too large for a state. Pass that selection as Loader(earlier=[selection]).'
            )
        return same[0]


def _with_inner(selection: Selection) -> Iterator[Selection]:
    """Yield a selection, and all those that it was made from."""
    yield selection
    for inner in (selection._base, *selection._tables.values()):
        if isinstance(inner, Selection):
            yield from _with_inner(inner)


def _table(selection: Selection, name: str) -> Description:
    """Describe one of a selection's tables by a digest, and by its values too if they are a little text."""
    table: pa.Table = selection._tables[name]
    described = {"digest": _table_digest(selection, name), "rows": len(table)}
    is_text = all(pa.types.is_string(kind) or pa.types.is_large_string(kind) for kind in table.schema.types)
    if is_text and len(table) < _MOST_CHARACTERS and len(json.dumps(values := table.to_pydict())) <= _MOST_CHARACTERS:
        return described | {"values": values}
    return described


def _table_digest(selection: Selection, name: str) -> str:
    return dict(selection._key[-1])[name]


def _text_digest(text: str) -> str:
    return xxhash.xxh3_64_hexdigest(text.encode())
