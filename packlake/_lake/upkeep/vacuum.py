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

from packlake._lake.index import Edit, Index
from packlake._lake.log import commits_back_from
from packlake._lake.schema import blob_fields, locators_in
from packlake._lake.snapshot import OLDEST_VERSION, VACUUM_CUTOFF, Snapshot, read_snapshot
from packlake._lake.storage import PROBE_PREFIX, Storage
from packlake._lake.upkeep.suspects import NOTES, note_name

_OURS = re.compile(rf"packs/\w\w/[0-9a-f]{{32}}\.parquet|index/part-[^/]+\.parquet|{PROBE_PREFIX}[^/]+")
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
        found = {
            name: stat
            for folder in ("packs", "index")
            for name, stat in storage.files(folder).items()
            if _OURS.fullmatch(name)
        }
        now = cutoff = int(time.time() * 1000) - int(keep_days * 86_400_000)
        if not keep_days:  # all that is there, also where the storage's clock is ahead of ours
            cutoff = min(max([now, *(stat.modified_ns // 1_000_000 for stat in found.values())]), now + _CLOCK_SKEW_MS)
        oldest, kept = _kept(snapshot, cutoff if keep_days else None)
        needed = {f"index/{name}" for name in kept.sizes} | _packs_of_caches(storage)
        for name in kept.sizes:
            if name not in packs_of:
                packs_of[name] = _packs_in_index_file(kept, name)
            needed |= packs_of[name]
        files = sorted(
            name
            for name, stat in found.items()
            if name not in needed and stat.modified_ns // 1_000_000 <= cutoff and (only is None or name in only)
        )
        report = VacuumReport(files, sum(found[name].size for name in files), snapshot.oldest_version, dry_run)
        if files:
            report.oldest_version = oldest
        if files and not dry_run:
            edit.summary = {"files": len(files), "bytes": report.bytes}
            # Writers tell by a change of the cutoff that a vacuum has run, so it always grows.
            edit.properties = {
                VACUUM_CUTOFF: str(max(cutoff, snapshot.vacuum_cutoff_ms + 1)),
                OLDEST_VERSION: str(oldest),
            }

    index.transact("vacuum", prepare)
    if report.files and not dry_run:
        notes = storage.files(NOTES).keys() & set(map(note_name, report.files))
        with ThreadPoolExecutor(_DELETERS if storage.is_remote else 1) as pool:
            list(pool.map(storage.delete, [*report.files, *notes]))
    return report


def _kept(latest: Snapshot, cutoff_ms: int | None) -> tuple[int, Snapshot]:
    """The version that was current at the cutoff, and the index files of it, of later ones and of the tagged."""
    sizes, oldest = dict(latest.sizes), latest.version
    if cutoff_ms is not None:
        for commit in commits_back_from(latest.storage, latest.version):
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


def _packs_of_caches(storage: Storage) -> set[str]:
    """The tables under derived/ keep their blobs in packs too."""

    def read(name: str) -> set[str]:
        with storage.open(name) as file:
            return _packs_in(pq.ParquetFile(file))

    names = [name for name in storage.files("derived") if name.endswith(".parquet") and "/_delta_log/" not in name]
    return {pack for name in names for pack in storage.ask(partial(read, name))}


def _packs_in(parquet: pq.ParquetFile) -> set[str]:
    table = parquet.read([field.name for field in blob_fields(parquet.schema_arrow)])
    return {pack for locators in locators_in(table) for pack in pc.unique(locators.field("pack")).to_pylist()}
