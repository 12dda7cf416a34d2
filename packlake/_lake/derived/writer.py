"""Adding entries to a cache."""

from __future__ import annotations

import json
from collections.abc import Sequence
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from packlake._errors import PacklakeError
from packlake._lake.derived.table import (
    CACHE_SCHEMA,
    Revision,
    cache_name_of,
    remove_entries,
    revisions_in,
    table_folder_of,
)
from packlake._lake.index.arrays import patch
from packlake._lake.index.commits import IndexWriter
from packlake._lake.index.edit import IndexEdit
from packlake._lake.index.files import read_index_file
from packlake._lake.index.new_table import create_table
from packlake._lake.index.snapshot import Snapshot
from packlake._lake.index.snapshot_reader import has_table
from packlake._lake.schema import locators_in
from packlake._lake.sql.references import connect_table
from packlake._lake.store.checked_reads import read_checked
from packlake._lake.store.packs import SealedPack
from packlake._lake.store.storage import Storage
from packlake._lake.store.suspects import clear_suspicion, ends_of_packs, suspect_packs


class PackedEntries(NamedTuple):
    """Entries in a pack that is durable, and that no commit names yet."""

    pack: SealedPack
    rows: pa.Table
    """The key, id, hash, tensors and fingerprint of each entry."""
    fields: str
    """As `Revision.fields`."""


class CacheWriter:
    """Commits entries to one revision of a cache, which it makes if need be. It first drops damaged entries.

    Make it before the packs that it is to commit: by the version that it reads now, it tells if they are safe.
    """

    def __init__(self, storage: Storage, name: str, revision: str, inputs: str) -> None:
        if not has_table(storage, table_folder_of(name)):
            create_table(storage, table_folder_of(name), CACHE_SCHEMA)
        self._index = IndexWriter(storage, table_folder_of(name))
        self._revision, self._inputs = revision, inputs
        self._revisions: dict[str, dict[str, Revision]] = {}  # by file
        self._index.check_commits()
        self._check_revision(self._index.snapshot, None)
        self._drop_damaged()
        self._before = self._index.snapshot

    @property
    def snapshot(self) -> Snapshot:
        """The version of the cache that this writer has seen last."""
        return self._index.snapshot

    def commit(self, packs: Sequence[PackedEntries]) -> int:
        """Commit entries, and return how many were stored. The others lie in packs that a vacuum may have taken."""
        safe: list[PackedEntries] = []

        def prepare(edit: IndexEdit) -> None:
            safe[:] = [packed for packed in packs if edit.may_name([packed.pack], begun_after=self._before)]
            if safe:
                fields = safe[0].fields
                self._check_revision(edit.snapshot, fields)
                for packed in safe:
                    self._refuse_if_different(Revision(self._inputs, fields), packed.fields)
                rows = pa.concat_tables(packed.rows for packed in safe)
                for column, text in (("revision", self._revision), ("inputs", self._inputs), ("fields", fields)):
                    rows = rows.append_column(column, pa.repeat(text, len(rows)))
                _add_fingerprints(edit)
                edit.append(rows)
                edit.summary = {"revision": self._revision, "added": len(rows)}

        self._index.transact("derive", prepare)
        return sum(len(packed.rows) for packed in safe)

    def rename(self, entries: pa.Table) -> None:
        """Give the entries whose key is an `old_key` of this table the `key` and `fingerprint` beside it."""

        def prepare(edit: IndexEdit) -> None:
            _add_fingerprints(edit)
            for file in edit.snapshot.files:
                table = edit.read(file)
                places = pc.if_else(
                    pc.equal(table["revision"], self._revision), pc.index_in(table["key"], entries["old_key"]), None
                )
                if len(rows := pc.indices_nonzero(places.is_valid()).to_numpy()):
                    edit.replace(file, patch(table, rows, entries.drop_columns("old_key").take(places.drop_null())))
            edit.summary = {"revision": self._revision, "renamed": len(entries)}

        self._index.transact("derive", prepare)

    def _check_revision(self, cache: Snapshot, fields: str | None) -> None:
        """Refuse to go on if the cache has this revision with other inputs, or with other `fields` if given."""
        for file in reversed(cache.files):
            if file not in self._revisions:
                self._revisions[file] = revisions_in(cache, file)
            if stored := self._revisions[file].get(self._revision):
                self._refuse_if_different(stored, fields)
                self._inputs = stored.inputs  # the same, but perhaps as the first release wrote it
                return

    def _refuse_if_different(self, stored: Revision, fields: str | None) -> None:
        """Raise if this run differs from a stored revision, which must not mix the results of two treatments."""
        before = stored.described | {"fields": json.loads(stored.fields)}
        now = stored._replace(inputs=self._inputs).described | {"fields": json.loads(fields or stored.fields)}
        if before != now:
            which = next(key for key in ("on", "given", *now, *before) if before.get(key) != now.get(key))
            name, was, wanted = cache_name_of(self.snapshot), json.dumps(before.get(which)), json.dumps(now.get(which))
            which = "inputs" if which == "given" else which
            raise PacklakeError(
                f'Revision "{self._revision}" of the cache "{name}" was made with {which}={was}, and this run has '
                f"{which}={wanted}. Go back to that, choose another revision, or drop this one (packlake drop)."
            )

    def _drop_damaged(self) -> None:
        """Drop the damaged entries in suspect packs, so that they are made again. As a rule no pack is suspect."""
        cache, layout = self.snapshot, pa.schema([CACHE_SCHEMA.field("tensors")])
        ends = ends_of_packs(
            found for file in cache.files for found in locators_in(read_index_file(cache, file, layout))
        )
        if not (packs := sorted(suspect_packs(cache.storage, ends))):
            return
        with connect_table(cache, {"_packs": pa.table({"pack": packs})}) as db:
            reader = db.sql("FROM (SELECT tensors.* FROM samples) SEMI JOIN _packs USING (pack) ORDER BY pack")
            rows = (row for batch in reader.to_arrow_reader(8192) for row in batch.to_pylist())
            damaged = [sharing[0] for sharing, found in read_checked(cache.storage, rows) if isinstance(found, str)]
        places = pa.array([f"{row['pack']}:{row['offset']}" for row in damaged], pa.string())

        def is_damaged(_: str, table: pa.Table) -> pa.ChunkedArray:
            pack, offset = (pc.struct_field(table["tensors"], name).cast(pa.string()) for name in ("pack", "offset"))
            return pc.is_in(pc.binary_join_element_wise(pack, offset, ":"), places)

        def prepare(edit: IndexEdit) -> None:
            edit.summary = {"damaged": remove_entries(edit, is_damaged)}

        if damaged:
            self._index.transact("derive", prepare)
        for pack in packs:
            clear_suspicion(cache.storage, pack)


def _add_fingerprints(edit: IndexEdit) -> None:
    """Add the column `fingerprint`, which the tables of the first release lack."""
    if "fingerprint" not in edit.schema.names:
        edit.schema = edit.schema.append(CACHE_SCHEMA.field("fingerprint"))
