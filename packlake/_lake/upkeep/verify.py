"""Reading every blob of a version, and comparing it with its checksum."""

from __future__ import annotations

from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import NamedTuple

import pyarrow as pa

from packlake._errors import counted
from packlake._lake.derived.table import cache_table_folders
from packlake._lake.index.log import check_log
from packlake._lake.index.snapshot import Snapshot
from packlake._lake.index.snapshot_reader import read_snapshot
from packlake._lake.sql.references import connect_table, references_sql
from packlake._lake.store.byte_ranges import ABSENT
from packlake._lake.store.checked_reads import read_checked
from packlake._lake.store.compressed import FILE_SQL, file_of
from packlake._lake.store.suspects import leave_damage_note
from packlake._progress import progress_bar


class Damage(NamedTuple):
    """A blob whose bytes are wrong or missing."""

    id: str
    """The sample that it belongs to."""
    column: str
    """The column that holds it, or `derived/NAME` for an entry of a cache."""
    reason: str
    """What is wrong."""
    pack: str | None = None
    """The pack or linked file in which it lies."""


@dataclass
class VerifyReport:
    """What `verify` found."""

    version: int
    """The version that was checked."""
    samples: int = 0
    """How many samples were checked."""
    cache_entries: int = 0
    """How many entries of caches were checked."""
    blobs: int = 0
    """How many blobs were read."""
    bytes: int = 0
    """The size of those blobs."""
    damaged: list[Damage] = field(default_factory=list)
    """Each blob whose bytes are wrong or missing, with its sample."""
    notes: list[str] = field(default_factory=list)
    """What else was noticed."""


def verify(snapshot: Snapshot, progress: bool | None) -> VerifyReport:
    """Caches have no part in the lake's versions, so it is their latest that is read."""
    storage = snapshot.storage
    caches = [read_snapshot(storage, None, folder) for folder in cache_table_folders(storage)]
    for table in (snapshot, *caches):
        for name in table.files:
            table.check_stored(name)
        check_log(storage, table.version, table.folder)  # also those under a checkpoint
    subsets = snapshot.subset_files()
    for name in subsets.files:
        subsets.check_stored(name)
    entries = sum(rows for cache in caches for rows in cache.files.values())
    with connect_table(snapshot) as db:
        samples, blobs = db.execute(
            f"SELECT (SELECT count(*) FROM samples), count(*) FROM ({references_sql(snapshot.schema)})"
        ).fetchall()[0]
        ((absent,),) = db.execute("SELECT count(*) FROM samples WHERE media.pack = ?", [ABSENT]).fetchall()
        flaws = db.execute(
            "SELECT id, 'id', 'several rows have this id' FROM samples GROUP BY id HAVING count(*) > 1 UNION ALL "
            "SELECT id, 'media', 'it has no locator' FROM samples WHERE media.pack IS NULL"
        ).fetchall()
    with progress_bar("Verifying", lambda: blobs + entries, progress) as advance:
        report = check_blobs(snapshot, advance=advance)
        for cache in caches:
            found = check_blobs(cache, advance=advance)
            report.blobs, report.bytes = report.blobs + found.blobs, report.bytes + found.bytes
            report.damaged += [one._replace(column=cache.folder) for one in found.damaged]
    if absent:
        report.notes.append(f"The lake was exported without the media of {counted(absent, 'sample')}.")
    report.samples, report.cache_entries = samples, entries
    report.damaged = sorted([*report.damaged, *(Damage(*flaw) for flaw in flaws)], key=lambda one: one[:3])
    if not all(leave_damage_note(snapshot.storage, pack) for pack in {one.pack for one in report.damaged if one.pack}):
        report.notes.append("The lake could not be written to. Before healing it, verify it again with that right.")
    return report


def check_blobs(
    snapshot: Snapshot, packs: Collection[str] | None = None, *, advance: Callable[[], None] = lambda: None
) -> VerifyReport:
    """Those in these packs and linked files, or all."""
    report = VerifyReport(snapshot.version)
    tables = {"_files": pa.table({"file": pa.array(packs or (), pa.string())})}
    chosen = "" if packs is None else f"SEMI JOIN _files ON file = {FILE_SQL}"
    with connect_table(snapshot, tables) as db:
        reader = db.sql(
            f'SELECT id, "column", pack, "offset", size, checksum FROM ({references_sql(snapshot.schema)}) '
            f"{chosen} ORDER BY pack"
        ).to_arrow_reader(8192)
        for rows, found in read_checked(snapshot.storage, (row for batch in reader for row in batch.to_pylist())):
            report.blobs += 1
            report.bytes += rows[0]["size"]
            for row in rows:
                advance()
                if isinstance(found, str):
                    report.damaged.append(Damage(row["id"], row["column"], found, file_of(row["pack"])))
    return report
