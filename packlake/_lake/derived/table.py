"""The table of a cache: finding, listing and dropping it. It has a row for each entry."""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from packlake._errors import PacklakeError, did_you_mean, listed
from packlake._lake.index.commits import IndexWriter
from packlake._lake.index.edit import IndexEdit
from packlake._lake.index.files import read_index_file
from packlake._lake.index.log import commits_back_from
from packlake._lake.index.snapshot import Snapshot
from packlake._lake.index.snapshot_reader import has_table, read_snapshot
from packlake._lake.schema import BLOB, LOCATOR
from packlake._lake.store.storage import Storage

DERIVED = "derived"
LONE_FIELD = "_value"
"""The name of an entry's only tensor, if its function returned no dict."""
CACHE_SCHEMA = pa.schema(
    [
        pa.field("revision", pa.string(), nullable=False),
        pa.field("key", pa.string(), nullable=False),
        ("id", pa.string()),
        ("hash", pa.string()),
        ("inputs", pa.string()),
        ("fields", pa.string()),
        pa.field("tensors", LOCATOR, metadata={BLOB: b"true"}),
        ("fingerprint", pa.binary()),
    ]
)
PRUNED_FOR = "lake_version"
"""The key, in a commit's summary, of the lake's version whose media decided which entries the commit drops."""


class Revision(NamedTuple):
    """What all entries of a revision have in common, each as JSON."""

    inputs: str
    """What the function was given, and the settings that shaped it."""
    fields: str
    """The name and dtype of each tensor."""

    @property
    def described(self) -> dict[str, Any]:
        """Its `inputs`, parsed. The first release wrote no `given`: a function got `on` and all columns."""
        inputs = json.loads(self.inputs)
        return {"given": sorted([inputs["on"], *inputs.get("columns", ())]), **inputs}

    @property
    def has_released_keys(self) -> bool:
        """Whether it was begun on pixels by the first release, whose keys differ. Those of captions are today's."""
        inputs = json.loads(self.inputs)
        return "given" not in inputs and inputs["on"] == "pixels"


def table_folder_of(name: object) -> str:
    """Return the folder, relative to the lake, of the cache with this name. A bad name is refused."""
    if not isinstance(name, str) or not re.fullmatch(r"[A-Za-z][\w-]{0,63}", name, re.ASCII):
        raise PacklakeError(f'{name!r} cannot name a cache. Start with a letter, and use digits, _ and -: "vae".')
    return f"{DERIVED}/{name}"


def cache_name_of(cache: Snapshot) -> str:
    """Return the name of the cache that this is a version of."""
    return cache.folder.removeprefix(f"{DERIVED}/")


def cache_table_folders(storage: Storage) -> list[str]:
    """Return the folders of all the lake's caches, relative to the lake."""
    folders = (f"{DERIVED}/{name}" for name in sorted(storage.names(DERIVED)))
    return [folder for folder in folders if has_table(storage, folder)]


def read_cache(storage: Storage, name: str) -> Snapshot | None:
    """Return the latest version of a cache, or None if there is no such cache.

    Keys say what an entry was made from, so that version serves every version of the lake.
    """
    folder = table_folder_of(name)
    return read_snapshot(storage, None, folder) if has_table(storage, folder) else None


def before_pruning(cache: Snapshot, revision: str, lake_version: int) -> Iterator[Snapshot]:
    """Yield the kept versions of a cache with entries that only this earlier version of the lake still needs."""
    for commit in commits_back_from(cache.storage, cache.version, cache.folder):
        if commit.version <= cache.oldest_version or commit.summary.get(PRUNED_FOR, lake_version + 1) <= lake_version:
            return
        if commit.command == "drop" and commit.summary.get("revision", revision) == revision:
            return  # before that, the revision's name may have stood for another function
        if PRUNED_FOR in commit.summary:
            yield read_snapshot(cache.storage, commit.version - 1, cache.folder)


def revisions_in(cache: Snapshot, file: str) -> dict[str, Revision]:
    """Return the revisions that have entries in one of a cache's index files, by their names."""
    names = ["revision", *Revision._fields]
    table = read_index_file(cache, file, pa.schema(map(CACHE_SCHEMA.field, names)))
    distinct = table.group_by(names, use_threads=False).aggregate([])
    return {row.pop("revision"): Revision(**row) for row in distinct.to_pylist()}


def stored_revision(cache: Snapshot, revision: str) -> Revision | None:
    """Return how a revision of a cache was made, or None if it has no entries."""
    return next((found for file in reversed(cache.files) if (found := revisions_in(cache, file).get(revision))), None)


def fingerprints_of(cache: Snapshot, revision: str, ids: list[str]) -> dict[str, list[bytes]]:
    """Return the fingerprints of the entries that were made for these samples."""
    found, layout = dict[str, list[bytes]](), pa.schema(map(CACHE_SCHEMA.field, ("revision", "id", "fingerprint")))
    wanted = (pc.field("revision") == revision) & pc.field("id").isin(ids) & pc.field("fingerprint").is_valid()
    for file in cache.files:
        for row in read_index_file(cache, file, layout).filter(wanted).to_pylist():
            found.setdefault(row["id"], []).append(row["fingerprint"])
    return found


def list_caches(storage: Storage) -> list[dict[str, Any]]:
    """Return a row for each revision of each cache: name, revision, on, fields, entries and bytes."""
    from packlake._lake.sql.references import connect_table  # most users of this module need no DuckDB

    found = []
    for folder in cache_table_folders(storage):
        cache = read_snapshot(storage, None, folder)
        with connect_table(cache) as db:
            rows = db.sql(
                "SELECT revision, min(inputs), min(fields), count(*), sum(tensors.size)::BIGINT FROM samples "
                "GROUP BY revision ORDER BY revision"
            ).fetchall()
        found += [
            {
                "name": cache_name_of(cache),
                "revision": revision,
                "on": json.loads(inputs)["on"],
                "fields": json.loads(fields),
                "entries": entries,
                "bytes": size,
            }
            for revision, inputs, fields, entries, size in rows
        ]
    return found


def revisions_named(storage: Storage, name: str, revision: str | None) -> list[dict[str, Any]]:
    """Return the rows of `list_caches` for one revision of a cache, or for all. An unknown name is refused."""
    every = list_caches(storage)
    of_cache = [row for row in every if row["name"] == name]
    if not of_cache:
        names = list(dict.fromkeys(row["name"] for row in every))
        raise PacklakeError(f'This lake has no cache "{name}".{did_you_mean(name, names)} Caches: {listed(names)}.')
    if chosen := [row for row in of_cache if revision in (None, row["revision"])]:
        return chosen
    revisions = listed(row["revision"] for row in of_cache)
    raise PacklakeError(f'The cache "{name}" has no revision "{revision}". Revisions: {revisions}.')


def drop_cache(storage: Storage, name: str, revision: str | None = None) -> int:
    """Drop a cache or a revision, and return how many entries it had. Running jobs can read them until a vacuum."""
    revisions_named(storage, name, revision)
    dropped = 0

    def prepare(edit: IndexEdit) -> None:
        nonlocal dropped
        if revision is None:
            edit.removed, dropped = set(edit.snapshot.files), sum(edit.snapshot.files.values())
        else:
            dropped = remove_entries(edit, lambda _, table: pc.equal(table["revision"], revision))
        edit.summary = {"dropped": dropped} | ({} if revision is None else {"revision": revision})

    IndexWriter(storage, table_folder_of(name)).transact("drop", prepare)
    return dropped


def remove_entries(edit: IndexEdit, choose: Callable[[str, pa.Table], Any]) -> int:
    """Remove entries from a cache, and return how many. `choose` gets each file's name and rows, and gives a mask."""
    removed = 0
    for file in edit.snapshot.files:
        table = edit.read(file)
        kept = table.filter(pc.invert(choose(file, table)))
        if len(kept) < len(table):
            edit.replace(file, kept)
            removed += len(table) - len(kept)
    return removed
