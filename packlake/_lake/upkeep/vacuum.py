"""Removing the files that no kept version needs.

A file goes only if it is proved to be the lake's, by its name or by the log, and unused (see needed_files.py).
The order is what makes it safe beside other writers: list the files, commit the cutoff, and only then delete.
"""

from __future__ import annotations

import os
import re
import time
from dataclasses import dataclass, field

from packlake._errors import PacklakeError
from packlake._lake.derived.table import DERIVED, cache_table_folders
from packlake._lake.edit.undoable.records import EDITS, RECORD_FILE
from packlake._lake.index.checksums import OUR_FILE
from packlake._lake.index.commits import IndexWriter
from packlake._lake.index.edit import IndexEdit
from packlake._lake.index.log import INDEX
from packlake._lake.index.snapshot import OLDEST_VERSION, SUBSETS_FOLDER, VACUUM_CUTOFF, Snapshot
from packlake._lake.local.threads import RequestThreads
from packlake._lake.store.storage import PROBE_PREFIX, Storage
from packlake._lake.store.suspects import DAMAGE_NOTES, damage_note_of
from packlake._lake.upkeep.needed_files import NeededFiles, files_of_subsets, packs_of_stray_files

_NAMED_BY_US = re.compile(
    rf"packs/\w\w/[0-9a-f]{{32}}\.parquet|{PROBE_PREFIX}[^/]+|{RECORD_FILE.pattern}"
    rf"|({INDEX}|{SUBSETS_FOLDER}|{DERIVED}/[^/]+)/{OUR_FILE.pattern}"
)
_CLOCK_SKEW_MS = 15 * 60_000
_DELETERS = 16


@dataclass
class VacuumReport:
    """What `vacuum` removed, or would remove."""

    files: list[str] = field(default_factory=list)
    """Packs, index files and records of edits, relative to the lake."""
    bytes: int = 0
    """The size of those files."""
    oldest_version: int = 0
    """The oldest version that is kept. Of those before it, only the tagged remain."""
    dry_run: bool = False
    """Whether this was a dry run, which removes nothing."""


def vacuum(storage: Storage, keep_days: float, dry_run: bool, only: set[str] | None = None) -> VacuumReport:
    """Remove unneeded files, as `Lake.vacuum` describes. `only` limits it to those that a dry run has shown."""
    index, report, needed_files = IndexWriter(storage), VacuumReport(), NeededFiles()

    def prepare(edit: IndexEdit) -> None:
        nonlocal report
        snapshot = edit.snapshot
        tops = ("packs", INDEX, SUBSETS_FOLDER, DERIVED, EDITS)
        found = {name: stat for top in tops for name, stat in storage.files(top).items()}
        # After the listing: a cache that is younger than it has none of its files.
        caches = [IndexWriter(storage, folder) for folder in cache_table_folders(storage)]
        tables = [snapshot, *(cache.snapshot for cache in caches)]
        logged = set[str]().union(*map(needed_files.removed_from, tables))
        ours = [name for name in found if _NAMED_BY_US.fullmatch(name) or (name in logged and _is_data(name))]
        times = {name: found[name].modified_ns // 1_000_000 for name in ours}
        now = cutoff = int(time.time() * 1000) - int(keep_days * 86_400_000)
        if not keep_days:  # all that is there, also where the storage's clock is ahead of ours
            cutoff = min(max([now, *times.values()]), now + _CLOCK_SKEW_MS)
        sweep = _Sweep(cutoff, bool(keep_days), needed_files)
        sweep.unneeded = {name for name, at in times.items() if at <= cutoff and (only is None or name in only)}
        oldest, *_ = [sweep.spare(table) for table in tables]
        if any(name.startswith(f"{SUBSETS_FOLDER}/") for name in sweep.unneeded):
            sweep.unneeded -= files_of_subsets(snapshot, oldest)
        known = tuple(f"{table.folder}/" for table in tables)
        stray = [name for name in found if name.startswith(f"{DERIVED}/") and not name.startswith(known)]
        sweep.unneeded -= {*stray, *packs_of_stray_files(storage, stray)}
        sweep.unneeded -= needed_files.for_undo(snapshot, oldest, found)
        for table in tables:
            needed_files.check_packs(table, found)
        _check_inside(storage, sweep.unneeded)
        for cache in caches if sweep.unneeded and not dry_run else ():
            cache.transact("vacuum", lambda change: sweep.announce(change, sweep.spare(change.snapshot)))
        files = sorted(sweep.unneeded)
        report = VacuumReport(files, sum(found[name].size for name in files), snapshot.oldest_version, dry_run)
        if files:
            report.oldest_version = oldest
        if files and not dry_run:
            edit.summary = {"files": len(files), "bytes": report.bytes}
            sweep.announce(edit, oldest)

    index.transact("vacuum", prepare)
    if report.files and not dry_run:
        notes = storage.files(DAMAGE_NOTES).keys() & set(map(damage_note_of, report.files))
        with RequestThreads(_DELETERS if storage.is_remote else 1) as pool:
            list(pool.map(storage.delete, [*report.files, *notes]))
    if not dry_run:
        abort_leftover_uploads(storage, keep_days)
    return report


def abort_leftover_uploads(storage: Storage, keep_days: float) -> None:
    """Free the parts of packs that killed writers were uploading. A writer that is still alive uploads anew."""
    cutoff_ms = int((time.time() - keep_days * 86_400) * 1000)
    storage.abort_uploads(lambda name, began_ms: bool(_NAMED_BY_US.fullmatch(name)) and began_ms <= cutoff_ms)


@dataclass
class _Sweep:
    """One attempt at a vacuum: its cutoff, and the old files that nothing has yet been found to need."""

    cutoff_ms: int
    keeps_recent: bool
    needed_files: NeededFiles
    unneeded: set[str] = field(default_factory=set)

    def spare(self, latest: Snapshot) -> int:
        """Take what a table's kept versions need off the list. Return the oldest of them that is not merely tagged."""
        oldest, needed = self.needed_files.for_kept_versions(latest, self.cutoff_ms if self.keeps_recent else None)
        self.unneeded -= needed
        return oldest

    def announce(self, edit: IndexEdit, oldest: int) -> None:
        """Set the cutoff and the oldest version. Each table needs that, as commits are ordered only within one.

        Writers tell by a change of the cutoff that a vacuum has run, so it always grows.
        """
        cutoff = max(self.cutoff_ms, edit.snapshot.vacuum_cutoff_ms + 1)
        edit.properties = {VACUUM_CUTOFF: str(cutoff), OLDEST_VERSION: str(oldest)}


def _is_data(name: str) -> bool:
    return name.endswith(".parquet") and "/_delta_log/" not in name


def _check_inside(storage: Storage, names: set[str]) -> None:
    """Refuse to remove files behind a link that leaves the lake: a copy of the lake has the same link."""
    if storage.is_remote:
        return
    root = os.path.realpath(storage.root) + os.sep
    for folder in sorted({os.path.dirname(name) for name in names}):
        if not (target := os.path.realpath(storage.path(folder))).startswith(root):
            raise PacklakeError(
                f"{storage.path(folder)} leads through a link to {target}, which another lake may share, so nothing "
                "was removed. Put the files inside the lake, or move the whole lake there and link to that."
            )
