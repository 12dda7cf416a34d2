"""What the lake holds of the sources being ingested, and which of its ids this run has seen.

Only hashes of the ids are read for every row. The rest of an index file is read when one of its rows is asked for.
"""

from __future__ import annotations

import sqlite3
from array import array
from collections.abc import Callable, Collection, Iterator
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from packlake._ingest.check.samples import PROBED_COLUMNS
from packlake._ingest.commit.blobs import StoredBlobs
from packlake._ingest.commit.lookup import (
    Int64Array,
    RowLookup,
    are_among,
    digest_key,
    digest_keys,
    set_aside,
    text_keys,
)
from packlake._ingest.commit.supplied import SUPPLIED
from packlake._ingest.find.items import Source
from packlake._lake.column_types import is_string, is_text
from packlake._lake.index.arrays import has_text, take_rows
from packlake._lake.index.files import read_index_file
from packlake._lake.index.snapshot import Snapshot
from packlake._lake.schema import blob_fields, locators_in
from packlake._lake.store.suspects import clear_suspicion, ends_of_packs, suspect_packs

_TABLES = """
PRAGMA journal_mode = OFF;
PRAGMA synchronous = OFF;
PRAGMA cache_size = -16000;
CREATE TABLE damaged (id, name, PRIMARY KEY (id, name)) WITHOUT ROWID;
CREATE TABLE seen (id TEXT PRIMARY KEY) WITHOUT ROWID;
"""
_KNOWN_COLUMNS = ("id", "_input", "_stamp", "_deleted", "hash", "shard", "_origin")


class KnownRow(NamedTuple):
    """A row of the index: a sample, or the tombstone of a deleted one."""

    id: str
    input: str | None
    stamp: str | None
    deleted: bool
    hash: str | None
    shard: str | None
    origin: str | None
    file: str
    row: int
    damaged: tuple[str, ...] = ()
    """The columns whose blobs are damaged. Then `input` and `stamp` are None, so that its files are read again."""
    input_when_sound: str | None = None


class Ledger:
    """Looks up the lake's rows of this run's sources by id or hash, and remembers the ids that the run has seen.

    Its methods may read index files, and so fail if a vacuum has removed the version that it follows.
    """

    def __init__(self, path: str, sources: Collection[str], *, undelete: bool = False) -> None:
        self.scratch = sqlite3.connect(path)
        """A database on disk for what grows with the input."""
        self.scratch.executescript(_TABLES)
        self.blobs = StoredBlobs()
        self.undelete = undelete
        self.snapshot: Snapshot | None = None
        self._sources = pa.array(sources, pa.string())
        self._ids, self._hashes = RowLookup(), RowLookup()
        self._hashes_are_of: Snapshot | None = None
        self._ids_at_start: RowLookup | None = None
        self._seen_keys, self._further_old_keys = array("q"), array("q")
        self._origins: dict[str, list[tuple[str, str]]] = {}
        """Index file → the sources and origins of our rows in it."""
        self._tables: dict[str, list[pa.ChunkedArray]] = {}
        self._details: dict[str, pa.Table] = {}
        self._has_damage = False

    def close(self) -> None:
        """Close the scratch database."""
        self.scratch.close()

    def follow(self, snapshot: Snapshot) -> None:
        """Forget the index files that are gone, and read the ids of those that are new."""
        self.snapshot = snapshot
        self.blobs.follow(snapshot)
        for name in self._origins.keys() - snapshot.files.keys():
            del self._origins[name]
            self._tables.pop(name, None)
            self._details.pop(name, None)
        self._ids.follow(snapshot.files, self._read_ids)

    def begin(self) -> None:
        """Mark the start of the listing. A row that another writer adds later may be of a file that it misses."""
        self._ids_at_start = self._ids.copy()

    def count_as_old(self, sample_id: str) -> None:
        """Note the id that this run gives a row which was there at the start, so that it can be found missing."""
        self._further_old_keys.append(hash(sample_id))

    @property
    def began_empty(self) -> bool:
        """Whether the lake had no row of these sources when the listing began."""
        return not self._ids_at_start

    @property
    def has_rows_without_origin(self) -> bool:
        """Whether our sources have samples that no ingest has made, such as shots."""
        return any(origin is None for pairs in self._origins.values() for _, origin in pairs)

    def find_damage(self, snapshot: Snapshot) -> None:
        """Check the blobs in those packs of our sources that give reason to, which as a rule is none."""
        tables = self.our_rows(*(field.name for field in blob_fields(snapshot.schema)))
        ends = ends_of_packs(locators for table, _ in tables for locators in locators_in(table))
        if packs := suspect_packs(snapshot.storage, ends):
            from packlake._lake.upkeep.verify import check_blobs

            damaged = check_blobs(snapshot, sorted(packs)).damaged
            self.scratch.executemany("INSERT OR IGNORE INTO damaged VALUES (?, ?)", (blob[:2] for blob in damaged))
            self._has_damage = bool(damaged)
            for pack in packs - {blob.pack for blob in damaged}:
                clear_suspicion(snapshot.storage, pack)

    def known(self, sample_id: str) -> KnownRow | None:
        """Return the row with this id, or None."""
        found = (self._row(name, row) for name, row in self._ids.find(hash(sample_id)))
        return next((known for known in found if known.id == sample_id), None)

    def probed(self, known: KnownRow) -> dict[str, Any]:
        """Return what the check of a sample's media has found, by column."""
        details = self._details_of(known.file)
        return {name: details[name][known.row].as_py() for name in PROBED_COLUMNS}

    def is_unrecorded(self, known: KnownRow) -> bool:
        """Return True for a row without `_supplied`, which the first release has checked and written."""
        return not self._details_of(known.file)[SUPPLIED][known.row].as_py()

    def with_hash(self, media_hash: str) -> list[KnownRow]:
        """Return the rows of our sources that have these media bytes, in the order of their ids."""
        if self._hashes_are_of is not self.snapshot:
            self._hashes.follow(self._our_files(), self._read_hashes)
            self._hashes_are_of = self.snapshot
        found = (self._row(name, row) for name, row in self._hashes.find(digest_key(media_hash)))
        return sorted((known for known in found if known.hash == media_hash), key=lambda known: known.id)

    def first_sight(self, sample_id: str) -> bool:
        """Note that an input has claimed this id. Return False if an earlier one has."""
        self._seen_keys.append(hash(sample_id))
        return self.scratch.execute("INSERT OR IGNORE INTO seen VALUES (?)", (sample_id,)).rowcount == 1

    def was_seen(self, sample_id: str) -> bool:
        """Tell whether an input of this run has claimed this id."""
        return bool(self.scratch.execute("SELECT 1 FROM seen WHERE id = ?", (sample_id,)).fetchone())

    def other_origin(self, source: str, origin: str) -> str | None:
        """Return where the lake has a source of this name from, unless it has it from `origin`."""
        origins = [place for pairs in self._origins.values() for name, place in pairs if name == source and place]
        return origins[0] if origins and origin not in origins else None

    def missing(self, source: Source, *columns: str) -> Iterator[tuple[str, pa.Table]]:
        """Yield index files with the samples of this source that no input has claimed: `_row` and `columns`."""
        at_start, was_seen = self._ids_at_start or RowLookup(), self._seen_test()
        further = np.sort(np.array(self._further_old_keys, np.int64))
        unclaimed = self._ids.rows_where(lambda keys: ~was_seen(keys) & (at_start.has(keys) | are_among(keys, further)))
        for name, rows in unclaimed:
            if (source.name, source.origin) in self._origins[name]:
                table = take_rows(self._read(name, "source", "_origin", "_deleted", *columns), rows)
                is_ours = pc.and_(pc.equal(table["source"], source.name), pc.equal(table["_origin"], source.origin))
                table = table.append_column("_row", pa.array(rows)).filter(pc.and_not(is_ours, table["_deleted"]))
                yield name, table.select(["_row", *columns])

    def count_uncaptioned(self) -> int:
        """Count the samples without a caption among those that an input has claimed."""
        fields = self.snapshot.schema if self.snapshot else ()
        captions = [field.name for field in fields if field.name.startswith("caption") and is_text(field.type)]
        count = 0
        for name, rows in self._ids.rows_where(self._seen_test()):
            rows = rows[~self._read(name, "_deleted")["_deleted"].to_numpy()[rows]]
            for column in captions:  # as a rule the first is enough, and the long ones are never read
                if len(rows):
                    rows = rows[~has_text(self._read(name, column), [column])[rows]]
            count += len(rows)
        return count

    def our_rows(self, *columns: str) -> Iterator[tuple[pa.Table, Int64Array]]:
        """Yield, for each index file, these columns of the rows of our sources, and the rows' numbers."""
        return (self._ours(name, *columns) for name in self._our_files())

    def all_rows(self, *columns: str) -> Iterator[pa.Table]:
        """Yield these columns of each index file, whatever its sources."""
        return (self._read(name, *columns) for name in self._origins)

    def tombstones(self, *columns: str) -> Iterator[pa.Table]:
        """Yield these columns of the tombstones of our sources, for each index file that has any."""
        for name in self._our_files():
            if pc.any(self._read(name, "_deleted")["_deleted"]).as_py():
                table, _ = self._ours(name, "_deleted", *columns)
                yield table.filter(table["_deleted"])

    def _details_of(self, name: str) -> pa.Table:
        if name not in self._details:
            table = self._read(name, SUPPLIED, *PROBED_COLUMNS)
            self._details[name] = set_aside(table.set_column(0, SUPPLIED, table[SUPPLIED].is_valid()))
        return self._details[name]

    def _our_files(self) -> dict[str, None]:
        return dict.fromkeys(name for name, origins in self._origins.items() if origins)

    def _seen_test(self) -> Callable[[Int64Array], NDArray[np.bool_]]:
        seen = np.sort(np.array(self._seen_keys, np.int64))
        return lambda keys: are_among(keys, seen)

    def _read(self, name: str, *columns: str) -> pa.Table:
        """Read columns of an index file. `_deleted` has no nulls. A column that the lake lacks is all null."""
        assert self.snapshot is not None
        schema = self.snapshot.schema
        fields = [schema.field(column) for column in columns if column in schema.names]
        stored = pa.schema([field for field in fields if field.name != "shard" or is_string(field.type)])
        table = read_index_file(self.snapshot, name, stored)
        arrays = dict(zip(table.schema.names, table.columns, strict=True))
        if "_deleted" in arrays:
            arrays["_deleted"] = pc.fill_null(arrays["_deleted"], False)
        return pa.table({column: arrays.get(column, pa.nulls(len(table))) for column in columns})

    def _ours(self, name: str, *columns: str) -> tuple[pa.Table, Int64Array]:
        table = self._read(name, *dict.fromkeys(("source", *columns)))
        rows = np.flatnonzero(pc.is_in(table["source"], self._sources).to_numpy())
        return (table if len(rows) == len(table) else take_rows(table, rows)).select(columns), rows

    def _read_ids(self, name: str) -> tuple[Int64Array, Int64Array]:
        table, rows = self._ours(name, "source")
        if not len(rows):
            self._origins[name] = []
            return rows, rows
        table, rows = self._ours(name, "id", "source", "_origin")
        pairs = table.group_by(["source", "_origin"]).aggregate([]).to_pylist()
        self._origins[name] = [(pair["source"], pair["_origin"]) for pair in pairs]
        return text_keys(table["id"]), rows

    def _read_hashes(self, name: str) -> tuple[Int64Array, Int64Array]:
        table, rows = self._ours(name, "hash")
        return digest_keys(table["hash"]), rows

    def _row(self, name: str, row: int) -> KnownRow:
        if name not in self._tables:
            self._tables[name] = set_aside(self._read(name, *_KNOWN_COLUMNS)).columns
        known = KnownRow._make([*(column[row].as_py() for column in self._tables[name]), name, row, (), None])
        if known.deleted and self.undelete:
            return known._replace(input=None, stamp=None, deleted=False)
        if self._has_damage:
            names = tuple(row[0] for row in self.scratch.execute("SELECT name FROM damaged WHERE id = ?", (known.id,)))
            if names:
                return known._replace(input=None, stamp=None, damaged=names, input_when_sound=known.input)
        return known
