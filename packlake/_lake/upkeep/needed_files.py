"""Proving which files the kept versions of a table need. What cannot be proved stops a vacuum."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from packlake._errors import PacklakeError, StorageFailure, listed
from packlake._lake.column_types import storable_type
from packlake._lake.edit.undoable.records import record_of
from packlake._lake.index.arrays import conform
from packlake._lake.index.files import open_index_file
from packlake._lake.index.log import INDEX, Commit, commits_back_from, table_in_words
from packlake._lake.index.snapshot import SUBSETS_FOLDER, Snapshot
from packlake._lake.index.snapshot_reader import read_snapshot
from packlake._lake.schema import SCHEMA, blob_fields, locators_in
from packlake._lake.store.byte_ranges import is_in_lake
from packlake._lake.store.compressed import files_of
from packlake._lake.store.storage import Stat, Storage
from packlake._lake.store.suspects import ends_of_packs


class _PacksOfFile(NamedTuple):
    """What the locators of one index file point to."""

    named: set[str]
    """The packs that any row names, deleted or not."""
    live_ends: dict[str, int]
    """Pack → where the last blob of a live row ends in it."""


@dataclass
class NeededFiles:
    """Finds the files that each table needs. It remembers commits and index files, so a retry reads only new ones."""

    _logs: dict[str, list[Commit]] = field(default_factory=dict)
    _packs: dict[tuple[str, str], _PacksOfFile] = field(default_factory=dict)

    def for_kept_versions(self, latest: Snapshot, cutoff_ms: int | None) -> tuple[int, set[str]]:
        """Return the version that was current at the cutoff, and the files that it, later ones and the tagged need.

        Without a cutoff that version is the latest. The files are relative to the lake.
        """
        sizes, oldest = dict(latest.sizes), latest.version
        if cutoff_ms is not None:
            log = self._log(latest)
            # A commit is no older than those before it, whatever its writer's clock said.
            recent = (
                commit.version
                for commit in log
                if commit.time_ms > cutoff_ms and commit.version > latest.oldest_version
            )
            first_recent = min(recent, default=latest.version + 1)
            for commit in log:
                oldest = commit.version
                if oldest < first_recent:
                    break
                sizes = commit.removed | sizes
            else:
                raise PacklakeError(
                    f"{table_in_words(latest.storage, latest.folder)} has lost its log before version {oldest}, as by "
                    "Delta's log clean-up, so what running jobs still need is unknown and nothing was removed. "
                    "Vacuum later, or with fewer --keep-days."
                )
        for version in {version for version in latest.tags.values() if version < oldest}:
            sizes |= tagged_snapshot(latest, version).sizes
        kept, needed = replace(latest, sizes=sizes), set[str]()
        for name in sizes:
            needed |= {f"{latest.folder}/{name}", *self._packs_of(kept, name).named}
        return oldest, needed

    def for_undo(self, latest: Snapshot, oldest: int, listing: Mapping[str, Stat]) -> set[str]:
        """Return the records of the edits since a version, and the packs of the samples that those have rejected."""
        records = {
            record: commit.summary.get("rejected")
            for commit in self._log(latest)
            if commit.version > oldest and (record := record_of(commit)) and record in listing
        }
        return {*records, *packs_of_stray_files(latest.storage, filter(records.get, records))}

    def removed_from(self, latest: Snapshot) -> set[str]:
        """Return the files, relative to the lake, that the log shows to have been the table's, whoever wrote them."""
        return {f"{latest.folder}/{name}" for commit in self._log(latest) for name in commit.removed}

    def check_packs(self, latest: Snapshot, listing: Mapping[str, Stat]) -> None:
        """Refuse if a pack of the latest version is missing or cut: an old one may then hold the last copy."""
        ends: dict[str, int] = {}
        for name in latest.files:
            for pack, end in self._packs_of(latest, name).live_ends.items():
                ends[pack] = max(end, ends.get(pack, 0))
        stats = {pack: listing.get(pack) or latest.storage.stat(pack) for pack in ends if is_in_lake(pack)}
        if lost := sorted(pack for pack, stat in stats.items() if not stat or stat.size < ends[pack]):
            remedy = "ingest their sources again or delete them" if latest.folder == INDEX else "derive them again"
            raise PacklakeError(
                f"{table_in_words(latest.storage, latest.folder)} needs {listed(lost, 3)}, which is missing or cut "
                f"off, so nothing was removed. Restore it from a copy; or let packlake verify name the samples, and "
                f"{remedy}."
            )

    def _log(self, latest: Snapshot) -> list[Commit]:
        """Return every commit, newest first. A damaged one may hide rows, even where a checkpoint covers it."""
        known = self._logs.get(latest.folder, [])
        first = known[0].version + 1 if known else None
        self._logs[latest.folder] = [*commits_back_from(latest.storage, latest.version, latest.folder, first), *known]
        return self._logs[latest.folder]

    def _packs_of(self, kept: Snapshot, name: str) -> _PacksOfFile:
        if (kept.folder, name) not in self._packs:
            with open_index_file(kept, name) as parquet:
                main = "media" if kept.folder == INDEX else "tensors"
                if main not in (column.name for column in blob_fields(parquet.schema_arrow)):
                    raise kept.unreadable(name, f'it has no locators in "{main}"')
                self._packs[kept.folder, name] = _packs_in(parquet)
        return self._packs[kept.folder, name]


def tagged_snapshot(latest: Snapshot, version: int) -> Snapshot:
    """Read a tagged version, whose files must be known before anything is dropped."""
    try:
        return read_snapshot(latest.storage, version)
    except StorageFailure:
        raise
    except PacklakeError as error:
        tags = listed(name for name, number in latest.tags.items() if number == version)
        raise PacklakeError(f"{error} To go on without that version, remove its tag: {tags}.") from None


def files_of_subsets(latest: Snapshot, oldest: int) -> set[str]:
    """Return the subset files that SQL can read in the oldest kept version, the latest and the tagged.

    The file of a subset that came and went between the first two is younger than the cutoff.
    """
    kept = [latest, *(tagged_snapshot(latest, version) for version in {oldest, *latest.tags.values()})]
    return {f"{SUBSETS_FOLDER}/{entry['file']}" for snapshot in kept for entry in snapshot.subsets.values()}


def packs_of_stray_files(storage: Storage, files: Iterable[str]) -> set[str]:
    """Return the packs named by files that no log lists: records of edits, or a table under derived/ without one."""

    def read(name: str) -> set[str]:
        with storage.open(name) as file:
            try:
                return _packs_in(pq.ParquetFile(file, page_checksum_verification=True)).named
            except pa.ArrowInvalid as error:
                raise PacklakeError(
                    f"{storage.path(name)} may name packs, and cannot be read: {error} Move it out of the lake."
                ) from None

    names = [name for name in files if name.endswith(".parquet") and "/_delta_log/" not in name]
    return {pack for name in names for pack in storage.ask(partial(read, name))}


def _packs_in(parquet: pq.ParquetFile) -> _PacksOfFile:
    """Return the packs that a file points to, by its own columns: it may have one that the lake has dropped."""
    blobs = [
        pa.field(column.name, storable_type(column.name, column.type)) for column in blob_fields(parquet.schema_arrow)
    ]
    schema, named = pa.schema([*blobs, SCHEMA.field("_deleted")]), set[str]()

    def live_locators() -> Iterator[pa.StructArray]:
        stored = [name for name in schema.names if name in parquet.schema_arrow.names]
        for batch in parquet.iter_batches(columns=stored):
            rows = conform(pa.Table.from_batches([batch]), schema)
            for locators in locators_in(rows):
                # A row may also reach one of our packs as a linked file, by a path that ends alike.
                packs = pc.unique(files_of(locators.field("pack"))).drop_null().to_pylist()
                named.update("/".join(pack.split("/")[-3:]) for pack in packs)
            yield from locators_in(rows.filter(pc.invert(pc.fill_null(rows["_deleted"], False))))

    live_ends = ends_of_packs(live_locators())
    return _PacksOfFile(named, live_ends)
