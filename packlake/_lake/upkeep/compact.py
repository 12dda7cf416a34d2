"""Merging small packs and index files, leaving behind the bytes that no sample needs, and adopting linked media."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import groupby
from typing import NamedTuple

import pyarrow as pa

from packlake._common.tasks import cut_into_tasks
from packlake._errors import PacklakeError
from packlake._lake.derived.table import cache_table_folders
from packlake._lake.index.checksums import checksum_in
from packlake._lake.index.commits import IndexWriter
from packlake._lake.index.edit import IndexEdit, format_needed, has_ranges
from packlake._lake.index.files import read_index_file
from packlake._lake.index.log import INDEX
from packlake._lake.index.small_files import groups_to_compact
from packlake._lake.index.snapshot import Snapshot, format_properties
from packlake._lake.schema import blob_fields
from packlake._lake.sql.memory import batch_rows, with_enough_memory
from packlake._lake.sql.references import connect_table, references_sql
from packlake._lake.store import packs
from packlake._lake.store.blobs import Blob
from packlake._lake.store.byte_ranges import is_linked
from packlake._lake.store.checked_reads import Row, read_checked
from packlake._lake.store.compressed import FILE_SQL, file_of
from packlake._lake.store.packs import PackWriter
from packlake._lake.store.storage import Storage
from packlake._lake.store.suspects import leave_damage_note
from packlake._lake.upkeep.descriptions import DESCRIPTION, description_sql, is_outdated, read_descriptions
from packlake._lake.upkeep.moves import IDENTITY, repoint
from packlake._lake.upkeep.prune import prune

# One commit moves this much. A kill loses no more, and each commit rewrites the index files that it touches.
_ROUND_BYTES, _ROUND_BLOBS = 16 << 30, 400_000
_ATTEMPTS = 10


@dataclass
class CompactReport:
    """What `compact` did. The replaced files stay until a vacuum."""

    packs_replaced: int = 0
    """How many packs the latest version no longer uses."""
    packs_written: int = 0
    """How many took their place."""
    files_adopted: int = 0
    """Linked files whose media has been copied into the lake."""
    index_files_replaced: int = 0
    """How many index files the latest version no longer uses."""
    index_files_written: int = 0
    """How many took their place."""
    cache_entries_dropped: int = 0
    """Entries that were made from media that the lake no longer has, or made twice."""
    damaged: list[str] = field(default_factory=list)
    """Samples whose bytes could not be read, and so were left where they are."""
    version: int = 0
    """The lake's version afterwards."""


class _PackToMove(NamedTuple):
    """A pack, or a linked file that is to be adopted."""

    name: str
    live_bytes: int
    blobs: int


def compact(storage: Storage, rewrite_all: bool, adopt: bool) -> CompactReport:
    """Compact the index and every cache, as `Lake.compact` describes."""
    index, report = IndexWriter(storage), CompactReport()
    with_enough_memory(_compact_table, index, report, rewrite_all=rewrite_all, adopt=adopt)
    index.transact("compact", _drop_start_frames)
    index.transact("compact", _lower_format)
    for folder in cache_table_folders(storage):
        cache = IndexWriter(storage, folder)
        report.cache_entries_dropped += prune(cache)
        _compact_table(cache, report)  # its packs hold no captions or columns
    report.damaged, report.version = sorted(set(report.damaged)), index.snapshot.version
    return report


def _compact_table(
    index: IndexWriter, report: CompactReport, *, rewrite_all: bool = False, adopt: bool = False
) -> None:
    """Move the blobs of one table in rounds of one commit each, and then merge its index files."""
    index.check_commits()
    storage = index.snapshot.storage
    finished: set[str] = set()
    for _ in range(_ATTEMPTS):
        before = index.snapshot
        try:
            chosen = _packs_to_move(before, rewrite_all) + (_linked_files(before) if adopt else [])
            chosen = [pack for pack in chosen if pack.name not in finished]
            if all(_move(index, names, report, finished) for names in _rounds(chosen)):
                break
        except PacklakeError:
            if not index.was_vacuumed(before):
                raise
    else:
        raise PacklakeError(f"A vacuum keeps outrunning the compaction of {storage.root}. Run this again after it.")
    _merge_index_files(index, report)


def _packs_to_move(snapshot: Snapshot, rewrite_all: bool) -> list[_PackToMove]:
    """Return the packs that hold a blob, caption or field that the table has not, and the small ones.

    A small pack is left alone if there is nothing to merge it with.
    """
    outdated, small = [], []
    with connect_table(snapshot) as db:
        reader = db.sql(
            'SELECT * EXCLUDE ("column", checksum, kind, format, width, height, frames, start_frame) '
            f"FROM ({_described_references_sql(snapshot, with_computed=True)}) "
            "WHERE starts_with(pack, 'packs/') ORDER BY pack"
        ).to_arrow_reader(batch_rows(8192))
        references = (row for batch in reader for row in batch.to_pylist())
        for name, of_pack in groupby(references, key=lambda row: row["pack"]):
            rows = list(of_pack)
            sizes, samples = {row["offset"]: row["size"] for row in rows}, {row["id"]: row for row in rows}
            pack = _PackToMove(name, sum(sizes.values()), len(sizes))
            described = [] if rewrite_all else read_descriptions(snapshot.storage, name)
            if len(described) != pack.blobs or any(is_outdated(row, samples.get(row["id"])) for row in described):
                outdated.append(pack)
            elif pack.live_bytes < packs.PACK_BYTES // 2 and pack.blobs < _ROUND_BLOBS // 4:
                small.append(pack)
    return outdated + small if outdated or len(small) > 1 else []


def _linked_files(snapshot: Snapshot) -> list[_PackToMove]:
    """Return the files outside the lake that a version links to."""
    with connect_table(snapshot) as db:
        found = db.sql(
            f"SELECT {FILE_SQL}, sum(size), count(*) FROM ({references_sql(snapshot.schema)}) "
            "WHERE contains(pack, '://') GROUP BY ALL ORDER BY ALL"
        )
        return [_PackToMove(*row) for row in found.fetchall()]


def _locator_tables(snapshot: Snapshot) -> Iterator[pa.Table]:
    """Yield the columns of locators of each index file."""
    return (read_index_file(snapshot, name, pa.schema(blob_fields(snapshot.schema))) for name in snapshot.files)


def _drop_start_frames(edit: IndexEdit) -> None:
    """Store the locators without `start_frame` again once no sample is a range."""
    if edit.stores_start_frames and not any(map(has_ranges, _locator_tables(edit.snapshot))):
        edit.stores_start_frames = False
        edit.rewrite(edit.snapshot.files)


def _lower_format(edit: IndexEdit) -> None:
    """Return to the lowest format that holds the rows. Earlier versions keep their number."""
    snapshot = edit.snapshot
    if snapshot.format > 1 and not snapshot.stores_start_frames:
        needed = max(map(format_needed, _locator_tables(snapshot)), default=1)
        if needed < snapshot.format:
            edit.properties, edit.summary = format_properties(needed), {"format": needed}


def _described_references_sql(snapshot: Snapshot, *, with_computed: bool) -> str:
    """Return `references_sql` with each sample's description. The entries of a cache have none."""
    if snapshot.folder != INDEX:
        return references_sql(snapshot.schema)
    further = description_sql(snapshot.schema, with_computed=with_computed)
    return references_sql(snapshot.schema, *further, "media.start_frame IS NOT NULL AS of_range")


def _rounds(chosen: list[_PackToMove]) -> Iterator[list[str]]:
    """Yield the names of the packs that each commit moves."""
    rounds = cut_into_tasks(
        chosen,
        lambda pack: (pack.live_bytes, pack.blobs),
        lambda _, size, blobs: size >= _ROUND_BYTES or blobs >= _ROUND_BLOBS,
    )
    return ([pack.name for pack in task] for task in rounds)


def _move(index: IndexWriter, names: list[str], report: CompactReport, finished: set[str]) -> bool:
    """Copy the live blobs of these packs, and point the index at the copies. Return False if a vacuum got in."""
    before, written, safe, used = index.snapshot, PackWriter(index.snapshot.storage, splits=True), True, False
    linked = set(filter(is_linked, names))
    try:
        moves, damaged = _copy(before, names, written)
        if damaged and index.was_vacuumed(before):
            return False

        def prepare(edit: IndexEdit) -> None:
            nonlocal safe, used
            safe = edit.may_name(written.sealed, begun_after=before)
            if safe and len(moves):
                repoint(edit, moves)
            used = not edit.is_empty
            edit.summary = {"packs_replaced": len(names) - len(linked), "packs_written": len(written.sealed)}
            edit.summary |= {"files_adopted": len(linked)} if linked else {}

        index.transact("compact", prepare)
    finally:
        if not used:
            written.discard()
    still_needed = {file_of(row["pack"]) for row in damaged}
    for pack_name in still_needed:
        leave_damage_note(before.storage, pack_name)
    if safe:
        finished.update(names, (pack.name for pack in written.sealed))
        report.damaged += [row["id"] for row in damaged]
    if used:
        report.packs_replaced += len(set(names) - linked - still_needed)
        report.files_adopted += len(linked - still_needed)
        report.packs_written += len(written.sealed)
    return safe


def _copy(snapshot: Snapshot, names: list[str], written: PackWriter) -> tuple[pa.Table, list[Row]]:
    """Copy the live blobs of these packs. Return where each went, for `repoint`, and the rows of damaged ones.

    The captions and metadata beside them in the new packs come from the index.
    """
    # Computed columns are left out, or the next computation would outdate every pack.
    sql = _described_references_sql(snapshot, with_computed=False)
    moved, damaged = [], []
    with connect_table(snapshot, {"_files": pa.table({"file": names})}) as db:
        found = db.sql(f"FROM ({sql}) SEMI JOIN _files ON file = {FILE_SQL} ORDER BY pack, id")
        reader = found.to_arrow_reader(batch_rows(8192))
        for rows, data in read_checked(snapshot.storage, (row for batch in reader for row in batch.to_pylist())):
            if isinstance(data, str):
                damaged += rows
                continue
            row = min(rows, key=lambda row: (row.get("of_range"), row["column"] != "media"))
            about: tuple[str, ...] = ("id", "column", *(DESCRIPTION if row["column"] == "media" else ()))
            if row.get("of_range") and row["kind"] in ("video", "frame_index"):
                about = ("column",)  # or deleting one range would have its whole file copied again
            facts = (row[key] for key in ("kind", "format", "width", "height", "frames"))
            blob = Blob(data, row["checksum"], b"", *facts)._replace(start_frame=row["start_frame"])
            old = ":".join(str(row[key]) for key in IDENTITY)
            moved.append((old, written.add(blob, **{key: row[key] for key in about})))
    written.seal()
    columns = {key: [locator[key] for _, locator in moved] for key in ("pack", "offset")}
    return pa.table({"old": [old for old, _ in moved], **columns}), damaged


def _merge_index_files(index: IndexWriter, report: CompactReport) -> None:
    """Merge the small files, and write those again that have no checksum yet."""
    replaced, written = report.index_files_replaced, report.index_files_written

    def prepare(edit: IndexEdit) -> None:
        for group in groups_to_compact(edit.snapshot):
            edit.merge(group)
        edit.rewrite([name for name in edit.snapshot.files if name not in edit.removed and not checksum_in(name)])
        report.index_files_replaced, report.index_files_written = (
            replaced + len(edit.removed),
            written + len(edit.added),
        )
        edit.summary = {"index_files_replaced": len(edit.removed), "index_files_written": len(edit.added)}

    index.transact("compact", prepare)
