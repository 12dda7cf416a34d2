"""What the lake already holds, in a scratch database on disk, so that memory does not grow with the lake."""

from __future__ import annotations

import sqlite3
from collections.abc import Collection, Iterator
from itertools import groupby, repeat
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from packlake._lake.index import read_index_file
from packlake._lake.rows import has_text
from packlake._lake.schema import is_list, is_locator, is_text
from packlake._lake.snapshot import Snapshot

# Equal bytes are looked for among this many of the newest samples: a small ingest into a large lake stays quick.
DEDUPLICATED_ROWS = 1_000_000

_TABLES = """
PRAGMA journal_mode = OFF;
PRAGMA synchronous = OFF;
PRAGMA cache_size = -16000;
CREATE TABLE samples (id TEXT PRIMARY KEY, input, stamp, deleted, file, row, source, origin, captioned) WITHOUT ROWID;
CREATE TABLE origins (source, origin, file);
CREATE TABLE blobs (checksum INTEGER PRIMARY KEY, pack, offset, size, file);
CREATE TABLE seen (id TEXT PRIMARY KEY) WITHOUT ROWID;
"""
_MISSING = "FROM samples WHERE source = ? AND origin = ? AND NOT deleted AND id NOT IN seen"


class Known(NamedTuple):
    input: str | None
    stamp: str | None
    deleted: bool
    file: str
    row: int


class Ledger:
    def __init__(self, path: str, sources: Collection[str], *, undelete: bool = False) -> None:
        self._undelete = undelete
        self._db = sqlite3.connect(path)
        self._db.executescript(_TABLES)
        self._sources = pa.array(sources, pa.string())
        self._snapshot: Snapshot | None = None
        self._files: set[str] = set()
        self._knows_blobs = False

    def close(self) -> None:
        self._db.close()

    def follow(self, snapshot: Snapshot) -> None:
        """Forget the index files that are gone, and read those that are new."""
        self._snapshot = snapshot
        if gone := self._files - snapshot.files.keys():
            self._db.execute("CREATE TEMP TABLE gone (file PRIMARY KEY)")
            self._db.executemany("INSERT INTO gone VALUES (?)", zip(gone))
            for table in ("samples", "origins", "blobs"):
                self._db.execute(f"DELETE FROM {table} WHERE file IN gone")
            self._db.execute("DROP TABLE gone")
        new = [name for name in snapshot.files if name not in self._files]
        for name in new:
            self._load_rows(snapshot, name)
        self._files = set(snapshot.files)
        if self._knows_blobs:
            self._load_blobs(snapshot, new)

    def known(self, sample_id: str) -> Known | None:
        found = self._one("SELECT input, stamp, deleted, file, row FROM samples WHERE id = ?", sample_id)
        known = Known._make(found) if found else None
        return (
            known._replace(input=None, stamp=None, deleted=False)
            if known and known.deleted and self._undelete
            else known
        )

    def first_sight(self, sample_id: str) -> bool:
        return self._db.execute("INSERT OR IGNORE INTO seen VALUES (?)", (sample_id,)).rowcount == 1

    def stored(self, checksum: int) -> tuple[str, int, int] | None:
        """Pack, offset and size of a blob with this checksum."""
        if not self._knows_blobs and self._snapshot is not None:  # a run that adds nothing never gets here
            self._load_blobs(self._snapshot, list(self._snapshot.files))
        return self._one("SELECT pack, offset, size FROM blobs WHERE checksum = ?", checksum)

    def other_origin(self, source: str, origin: str) -> str | None:
        found = self._one("SELECT origin FROM origins WHERE source = ? ORDER BY origin = ? DESC", source, origin)
        return found[0] if found and found[0] != origin else None

    def count_missing(self, source: str, origin: str) -> int:
        return self._one(f"SELECT count(*) {_MISSING}", source, origin)[0]

    def missing_rows(self, source: str, origin: str) -> Iterator[tuple[str, list[int]]]:
        found = self._db.execute(f"SELECT file, row {_MISSING} ORDER BY file", (source, origin))
        return ((name, [row for _, row in rows]) for name, rows in groupby(found, key=lambda pair: pair[0]))

    def count_uncaptioned(self) -> int:
        return self._one("SELECT count(*) FROM samples WHERE NOT captioned AND NOT deleted AND id IN seen")[0]

    def _one(self, query: str, *values: object) -> Any:
        return self._db.execute(query, values).fetchone()

    def _load_rows(self, snapshot: Snapshot, name: str) -> None:
        def read(*names: str) -> pa.Table:
            return read_index_file(snapshot, name, pa.schema([snapshot.schema.field(one) for one in names]))

        ours = pc.indices_nonzero(pc.is_in(read("source")["source"], self._sources))
        if not len(ours):
            return
        captions = [field.name for field in snapshot.schema if field.name.startswith("caption") and is_text(field.type)]
        table = read("id", "_input", "_stamp", "_deleted", "source", "_origin", *captions).take(ours)
        table = table.append_column("_row", ours).append_column("_captioned", pa.array(has_text(table, captions)))
        for batch in table.to_batches(8192):
            first = [batch[column].to_pylist() for column in ("id", "_input", "_stamp")]
            deleted = pc.fill_null(batch["_deleted"], False).to_pylist()
            rest = [batch[column].to_pylist() for column in ("_row", "source", "_origin", "_captioned")]
            rows = zip(*first, deleted, repeat(name), *rest)
            self._db.executemany("INSERT OR REPLACE INTO samples VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?)", rows)
        for pair in table.group_by(["source", "_origin"]).aggregate([]).to_pylist():
            self._db.execute("INSERT INTO origins VALUES (?, ?, ?)", (pair["source"], pair["_origin"], name))

    def _load_blobs(self, snapshot: Snapshot, names: list[str]) -> None:
        self._knows_blobs = True
        schema = pa.schema([field for field in snapshot.schema if is_locator(field.type) or field.name == "_deleted"])
        budget = DEDUPLICATED_ROWS
        for name in reversed(names):
            for locators in _locators(read_index_file(snapshot, name, schema)):
                columns = [locators.field(key).to_pylist() for key in ("checksum", "pack", "offset", "size")]
                self._db.executemany("INSERT OR REPLACE INTO blobs VALUES (?, ?, ?, ?, ?)", zip(*columns, repeat(name)))
            if (budget := budget - snapshot.files[name]) <= 0:
                break


def _locators(table: pa.Table) -> Iterator[pa.StructArray]:
    """Those in the lake's own packs: a linked file may change."""
    live = table.filter(pc.invert(pc.fill_null(table["_deleted"], False))).drop_columns("_deleted")
    for batch in live.to_batches(8192):
        for column in batch.columns:
            locators = (column.flatten() if is_list(column.type) else column).drop_null()
            yield locators.filter(pc.starts_with(locators.field("pack"), "packs/"))
