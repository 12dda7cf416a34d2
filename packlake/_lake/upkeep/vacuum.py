"""Removing the files that no kept version needs.

The order is what makes it safe beside other writers: list the files, commit the cutoff, and only then delete.
"""

from __future__ import annotations

import re
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from functools import partial

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from packlake._lake.derived.table import DERIVED, cache_folders
from packlake._lake.index.commits import Edit, Index
from packlake._lake.index.log import commits_back_from
from packlake._lake.index.snapshot import INDEX, OLDEST_VERSION, VACUUM_CUTOFF, Snapshot, read_snapshot
from packlake._lake.schema import blob_fields, locators_in
from packlake._lake.store.storage import PROBE_PREFIX, Storage
from packlake._lake.upkeep.suspects import NOTES, note_name

_OURS = re.compile(
    rf"packs/\w\w/[0-9a-f]{{32}}\.parquet|({INDEX}|{DERIVED}/[^/]+)/part-[^/]+\.parquet|{PROBE_PREFIX}[^/]+"
)
_CLOCK_SKEW_MS = 15 * 60_000
_DELETERS = 16


@dataclass
class VacuumReport:
    """What `vacuum` removed, or would remove."""

    files: list[str] = field(default_factory=list)
    """Packs and index files, relative to the lake."""
    bytes: int = 0
    oldest_version: int = 0
    """Of the versions before it, only the tagged remain."""
    dry_run: bool = False


def vacuum(storage: Storage, keep_days: float, dry_run: bool, only: set[str] | None = None) -> VacuumReport:
    """`only` limits it to the files that a dry run has shown."""
    index, report = Index(storage), VacuumReport()
    packs_of: dict[str, set[str]] = {}  # by index file, so that a retry reads only the new ones

    def prepare(edit: Edit) -> None:
        nonlocal report
        snapshot = edit.snapshot
        found = {name: stat for top in ("packs", INDEX, DERIVED) for name, stat in storage.files(top).items()}
        now = cutoff = int(time.time() * 1000) - int(keep_days * 86_400_000)
        times = {name: stat.modified_ns // 1_000_000 for name, stat in found.items() if _OURS.fullmatch(name)}
        if not keep_days:  # all that is there, also where the storage's clock is ahead of ours
            cutoff = min(max([now, *times.values()]), now + _CLOCK_SKEW_MS)
        sweep = _Sweep(cutoff, bool(keep_days), packs_of)
        sweep.unneeded = {name for name, at in times.items() if at <= cutoff and (only is None or name in only)}
        oldest = sweep.spare(snapshot)
        # After the listing: a cache that is younger than it has none of its files.
        caches = [Index(storage, folder) for folder in cache_folders(storage)]
        ours = tuple(f"{cache.snapshot.folder}/" for cache in caches)
        foreign = [name for name in found if name.startswith(f"{DERIVED}/") and not name.startswith(ours)]
        sweep.unneeded -= {*foreign, *_packs_of_tables(storage, foreign)}
        for cache in caches:
            sweep.spare(cache.snapshot)
        for cache in caches if sweep.unneeded and not dry_run else ():
            cache.transact("vacuum", lambda own: sweep.announce(own, sweep.spare(own.snapshot)))
        files = sorted(sweep.unneeded)
        report = VacuumReport(files, sum(found[name].size for name in files), snapshot.oldest_version, dry_run)
        if files:
            report.oldest_version = oldest
        if files and not dry_run:
            edit.summary = {"files": len(files), "bytes": report.bytes}
            sweep.announce(edit, oldest)

    index.transact("vacuum", prepare)
    if report.files and not dry_run:
        notes = storage.files(NOTES).keys() & set(map(note_name, report.files))
        with ThreadPoolExecutor(_DELETERS if storage.is_remote else 1) as pool:
            list(pool.map(storage.delete, [*report.files, *notes]))
    return report


@dataclass
class _Sweep:
    cutoff_ms: int
    keeps_recent: bool
    packs_of: dict[str, set[str]]
    unneeded: set[str] = field(default_factory=set)

    def spare(self, latest: Snapshot) -> int:
        """Take what a table's kept versions need off the list. Returns the oldest of them that is not merely tagged."""
        oldest, kept = _kept(latest, self.cutoff_ms if self.keeps_recent else None)
        for name in kept.sizes:
            if name not in self.packs_of:
                self.packs_of[name] = _packs_in_index_file(kept, name)
            self.unneeded -= {f"{kept.folder}/{name}", *self.packs_of[name]}
        return oldest

    def announce(self, edit: Edit, oldest: int) -> None:
        """In every table, since a commit is ordered only against those of its own.

        Writers tell by a change of the cutoff that a vacuum has run, so it always grows.
        """
        cutoff = max(self.cutoff_ms, edit.snapshot.vacuum_cutoff_ms + 1)
        edit.properties = {VACUUM_CUTOFF: str(cutoff), OLDEST_VERSION: str(oldest)}


def _kept(latest: Snapshot, cutoff_ms: int | None) -> tuple[int, Snapshot]:
    """The version that was current at the cutoff, and the index files of it, of later ones and of the tagged."""
    sizes, oldest = dict(latest.sizes), latest.version
    if cutoff_ms is not None:
        for commit in commits_back_from(latest.storage, latest.version, latest.folder):
            oldest = commit.version
            if commit.time_ms <= cutoff_ms or oldest <= latest.oldest_version:
                break
            sizes = commit.removed | sizes
    for version in {version for version in latest.tags.values() if version < oldest}:
        sizes |= read_snapshot(latest.storage, version).sizes
    return oldest, replace(latest, sizes=sizes)


def _packs_in_index_file(kept: Snapshot, name: str) -> set[str]:
    """By the file's own columns: it may have one that the lake has dropped since."""
    try:
        with pa.OSFile(kept.path_of(name)) as file:
            return _packs_in(pq.ParquetFile(file, page_checksum_verification=True))
    except (OSError, pa.ArrowInvalid) as error:
        raise kept.unreadable(name, error) from None


def _packs_of_tables(storage: Storage, files: list[str]) -> set[str]:
    """A table under derived/ that has lost its log, or is another program's, keeps its blobs."""

    def read(name: str) -> set[str]:
        with storage.open(name) as file:
            return _packs_in(pq.ParquetFile(file))

    names = [name for name in files if name.endswith(".parquet") and "/_delta_log/" not in name]
    return {pack for name in names for pack in storage.ask(partial(read, name))}


def _packs_in(parquet: pq.ParquetFile) -> set[str]:
    table = parquet.read([field.name for field in blob_fields(parquet.schema_arrow)])
    return {pack for locators in locators_in(table) for pack in pc.unique(locators.field("pack")).to_pylist()}
