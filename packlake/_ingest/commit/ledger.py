"""What the lake already holds, in a scratch database on disk, so that memory does not grow with the lake."""

from __future__ import annotations

import sqlite3
from collections.abc import Collection, Iterator
from contextlib import suppress
from itertools import groupby, repeat
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from packlake._errors import PacklakeError
from packlake._lake.index.files import read_index_file
from packlake._lake.index.snapshot import Snapshot
from packlake._lake.rows import has_text
from packlake._lake.schema import blob_fields, is_text, locators_in
from packlake._lake.upkeep.suspects import mark_sound, note_name, suspects

# Equal bytes are looked for among this many of the newest samples: a small ingest into a large lake stays quick.
DEDUPLICATED_ROWS = 1_000_000

_TABLES = """
PRAGMA journal_mode = OFF;
PRAGMA synchronous = OFF;
PRAGMA cache_size = -16000;
CREATE TABLE samples (id TEXT PRIMARY KEY, input, stamp, deleted, file, row, source, origin, captioned) WITHOUT ROWID;
CREATE TABLE origins (source, origin, file);
CREATE TABLE blobs (checksum INTEGER PRIMARY KEY, pack, offset, size, file);
CREATE TABLE packs (pack, end, file);
CREATE TABLE damaged (id, name, PRIMARY KEY (id, name)) WITHOUT ROWID;
CREATE TABLE early (id TEXT PRIMARY KEY) WITHOUT ROWID;
CREATE TABLE seen (id TEXT PRIMARY KEY) WITHOUT ROWID;
"""
_MISSING = "FROM samples WHERE source = ? AND origin = ? AND NOT deleted AND id NOT IN seen"


class Known(NamedTuple):
    input: str | None
    stamp: str | None
    deleted: bool
    file: str
    row: int
    damaged: tuple[str, ...] = ()
    """The columns whose blobs are damaged. Then `input` and `stamp` are None, so that its files are read again."""
    input_when_sound: str | None = None


class Ledger:
    def __init__(self, path: str, sources: Collection[str], *, undelete: bool = False) -> None:
        self._undelete = undelete
        self._db = sqlite3.connect(path)
        self._db.executescript(_TABLES)
        self._sources = pa.array(sources, pa.string())
        self._snapshot: Snapshot | None = None
        self._files: set[str] = set()
        self._knows_blobs = self._has_damage = self._has_begun = self._lake_has_changed = False

    def close(self) -> None:
        self._db.close()

    def follow(self, snapshot: Snapshot) -> None:
        """Forget the index files that are gone, and read those that are new."""
        self._snapshot = snapshot
        if self._has_begun and not self._lake_has_changed and self._files != snapshot.files.keys():
            self._db.execute("INSERT INTO early SELECT id FROM samples")
            self._lake_has_changed = True
        if gone := self._files - snapshot.files.keys():
            self._db.execute("CREATE TEMP TABLE gone (file PRIMARY KEY)")
            self._db.executemany("INSERT INTO gone VALUES (?)", zip(gone))
            for table in ("samples", "origins", "blobs", "packs"):
                self._db.execute(f"DELETE FROM {table} WHERE file IN gone")
            self._db.execute("DROP TABLE gone")
            self._files -= gone
        new = [name for name in snapshot.files if name not in self._files]
        for name in new:
            self._load_rows(snapshot, name)
            self._files.add(name)
        if self._knows_blobs:
            self._load_blobs(snapshot, new)

    def find_damage(self, snapshot: Snapshot) -> None:
        """Check the blobs in those packs of our sources that give reason to, which as a rule is none."""
        ends = dict(self._db.execute("SELECT pack, max(end) FROM packs GROUP BY pack"))
        if packs := suspects(snapshot.storage, ends):
            from packlake._lake.upkeep.verify import check_blobs

            damaged = check_blobs(snapshot, sorted(packs)).damaged
            self._db.executemany("INSERT OR IGNORE INTO damaged VALUES (?, ?)", (one[:2] for one in damaged))
            self._has_damage = bool(damaged)
            for pack in packs - {one.pack for one in damaged}:
                mark_sound(snapshot.storage, pack)
                snapshot.storage.remove(note_name(pack))

    def known(self, sample_id: str) -> Known | None:
        found = self._one("SELECT input, stamp, deleted, file, row FROM samples WHERE id = ?", sample_id)
        if not found:
            return None
        known = Known(*found)
        if known.deleted and self._undelete:
            return known._replace(input=None, stamp=None, deleted=False)
        if self._has_damage:
            names = tuple(row[0] for row in self._db.execute("SELECT name FROM damaged WHERE id = ?", (sample_id,)))
            if names:
                return known._replace(input=None, stamp=None, damaged=names, input_when_sound=known.input)
        return known

    def first_sight(self, sample_id: str) -> bool:
        self._has_begun = True
        return self._db.execute("INSERT OR IGNORE INTO seen VALUES (?)", (sample_id,)).rowcount == 1

    def stored(self, checksum: int) -> tuple[str, int, int] | None:
        """Pack, offset and size of a blob with this checksum."""
        if not self._knows_blobs and self._snapshot is not None:  # a run that adds nothing never gets here
            with suppress(PacklakeError):  # a vacuum has removed that version; the commit will read the next
                self._load_blobs(self._snapshot, list(self._snapshot.files))
        return self._one("SELECT pack, offset, size FROM blobs WHERE checksum = ?", checksum)

    def other_origin(self, source: str, origin: str) -> str | None:
        found = self._one("SELECT origin FROM origins WHERE source = ? ORDER BY origin = ? DESC", source, origin)
        return found[0] if found and found[0] != origin else None

    def count_missing(self, source: str, origin: str) -> int:
        return self._one(f"SELECT count(*) {self._missing}", source, origin)[0]

    def missing_rows(self, source: str, origin: str) -> Iterator[tuple[str, list[int]]]:
        found = self._db.execute(f"SELECT file, row {self._missing} ORDER BY file", (source, origin))
        return ((name, [row for _, row in rows]) for name, rows in groupby(found, key=lambda pair: pair[0]))

    def count_uncaptioned(self) -> int:
        return self._one("SELECT count(*) FROM samples WHERE NOT captioned AND NOT deleted AND id IN seen")[0]

    @property
    def _missing(self) -> str:
        """A sample that another writer has added meanwhile may be of a file that is newer than our listing."""
        return _MISSING + (" AND id IN early" if self._lake_has_changed else "")

    def _one(self, query: str, *values: object) -> Any:
        return self._db.execute(query, values).fetchone()

    def _load_rows(self, snapshot: Snapshot, name: str) -> None:
        def read(*names: str) -> pa.Table:
            return read_index_file(snapshot, name, pa.schema([snapshot.schema.field(one) for one in names]))

        if not len(self._sources):
            return
        ours = pc.indices_nonzero(pc.is_in(read("source")["source"], self._sources))
        if not len(ours):
            return
        captions = [field.name for field in snapshot.schema if field.name.startswith("caption") and is_text(field.type)]
        table = read("id", "_input", "_stamp", "_deleted", "source", "_origin", *captions)
        table = table if len(ours) == len(table) else table.take(ours)
        # Only the first version is searched for damage.
        blobs = (
            pa.table({}) if self._has_begun else read(*(one.name for one in blob_fields(snapshot.schema))).take(ours)
        )
        for locators in locators_in(blobs):
            ends = pa.table(
                {"pack": locators.field("pack"), "end": pc.add(locators.field("offset"), locators.field("size"))}
            )
            for last in ends.group_by("pack").aggregate([("end", "max")]).drop_null().to_pylist():
                self._db.execute("INSERT INTO packs VALUES (?, ?, ?)", (last["pack"], last["end_max"], name))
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
        schema = pa.schema([*blob_fields(snapshot.schema), snapshot.schema.field("_deleted")])
        budget = DEDUPLICATED_ROWS
        for name in reversed(names):
            for locators in _locators(read_index_file(snapshot, name, schema)):
                columns = [locators.field(key).to_pylist() for key in ("checksum", "pack", "offset", "size")]
                self._db.executemany("INSERT OR REPLACE INTO blobs VALUES (?, ?, ?, ?, ?)", zip(*columns, repeat(name)))
            if (budget := budget - snapshot.files[name]) <= 0:
                break


def _locators(table: pa.Table) -> Iterator[pa.StructArray]:
    """Those in the lake's own packs: a linked file may change."""
    for locators in locators_in(table.filter(pc.invert(pc.fill_null(table["_deleted"], False)))):
        yield locators.filter(pc.starts_with(locators.field("pack"), "packs/"))
