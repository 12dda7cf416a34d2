"""Reading all that a version has stored, and comparing it with its checksums."""

from __future__ import annotations

from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import NamedTuple

import pyarrow as pa

from packlake._common.progress import progress_bar
from packlake._errors import counted
from packlake._lake.derived.table import cache_table_folders
from packlake._lake.edit.undoable.records import record_of
from packlake._lake.index.checksums import DamagedFile
from packlake._lake.index.log import check_log, commits_back_from
from packlake._lake.index.snapshot import MEND_SUBSET, Snapshot
from packlake._lake.index.snapshot_reader import read_snapshot
from packlake._lake.index.table_file import TableFile
from packlake._lake.sql.references import connect_table, references_sql
from packlake._lake.store.byte_ranges import ABSENT
from packlake._lake.store.checked_reads import read_checked
from packlake._lake.store.compressed import FILE_SQL, file_of
from packlake._lake.store.suspects import leave_damage_note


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
    damaged_files: dict[str, str] = field(default_factory=dict)
    """Each missing or damaged file of a subset or of a record of edits, with what is wrong and how to mend it."""


def verify(snapshot: Snapshot, progress: bool | None) -> VerifyReport:
    """Check a version, as `Lake.verify` describes. Caches have no part in versions, so their latest is read."""
    storage = snapshot.storage
    caches = [read_snapshot(storage, None, folder) for folder in cache_table_folders(storage)]
    for table in (snapshot, *caches):
        _check_index_files(table)
    for cache in caches:
        check_log(storage, cache.version, cache.folder)
    damaged_files = _damaged_subsets(snapshot) | _damaged_records(snapshot)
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
            report.damaged += [damage._replace(column=cache.folder) for damage in found.damaged]
    if absent:
        report.notes.append(f"The lake was exported without the media of {counted(absent, 'sample')}.")
    report.samples, report.cache_entries, report.damaged_files = samples, entries, damaged_files
    report.damaged = sorted([*report.damaged, *(Damage(*flaw) for flaw in flaws)], key=lambda damage: damage[:3])
    if not all(
        leave_damage_note(snapshot.storage, pack) for pack in {damage.pack for damage in report.damaged if damage.pack}
    ):
        report.notes.append("The lake could not be written to. Before healing it, verify it again with that right.")
    return report


def check_blobs(
    snapshot: Snapshot, packs: Collection[str] | None = None, *, advance: Callable[[], None] = lambda: None
) -> VerifyReport:
    """Read the blobs that a table has in these packs and linked files, or all, and report the damaged ones."""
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


def _check_index_files(table: Snapshot) -> None:
    """Raise for a damaged index file: without it, no blob can be checked."""
    for name in table.files:
        if reason := _why_damaged(table.index_file(name)):
            raise table.unreadable(name, reason)


def _damaged_subsets(snapshot: Snapshot) -> dict[str, str]:
    files = {name: snapshot.subset_file(name) for name in snapshot.subsets}
    return {
        f"{file.folder}/{file.name}": f'The subset "{name}" cannot be read: {reason}. {MEND_SUBSET}'
        for name, file in files.items()
        if (reason := _why_damaged(file))
    }


def _damaged_records(snapshot: Snapshot) -> dict[str, str]:
    """Check the records of the edits that can still be undone. On the way it checks every commit of the index."""
    storage, damaged = snapshot.storage, {}
    for commit in commits_back_from(storage, snapshot.version):
        if commit.version > snapshot.oldest_version and (record := record_of(commit)):
            (folder, name), stat = record.split("/"), storage.stat(record)
            file = stat and TableFile(storage, snapshot.table_id, folder, name, stat.size, None)
            if reason := _why_damaged(file) if file else "it is missing":
                damaged[record] = commit.version, reason
    # A vacuum after this version may have removed some, as it should.
    oldest = (snapshot if not damaged or snapshot.is_latest() else read_snapshot(storage)).oldest_version
    return {
        record: f"The edits of version {version} cannot be undone, since their record cannot be read: {reason}. "
        "Restore it from a copy. No sample is affected, and a vacuum past that version ends the need for it."
        for record, (version, reason) in damaged.items()
        if version > oldest
    }


def _why_damaged(file: TableFile) -> str | None:
    try:
        file.check_stored()
    except DamagedFile as error:
        return str(error)
    return None
