"""Ingest on Ray. The driver decides what is to be read, and commits; workers read, check and write packs.

A shard goes to the workers twice: to be listed, and, once the driver has chosen from the list, to be packed. So its
media never passes through the driver.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass, field, replace
from itertools import chain, groupby, pairwise, tee
from typing import Any, NamedTuple, cast

from packlake._common.cores import usable_cores
from packlake._common.tasks import cut_into_tasks
from packlake._errors import BadSample, PacklakeError
from packlake._ingest.check.checking import WantedItem, check_items, group_by_file, record_outcome
from packlake._ingest.commit.blobs import DEDUPLICATED_ROWS, StoredBlobs
from packlake._ingest.commit.matching import digests_of
from packlake._ingest.commit.packer import PackedRows, Packer
from packlake._ingest.find.archives_beside import ArchivesBeside
from packlake._ingest.find.embedded import HeldFile, PlainTarMember
from packlake._ingest.find.files import File, origin_of
from packlake._ingest.find.items import Item, Settings
from packlake._ingest.find.scan import Shard
from packlake._ingest.layouts.shards import shard_items
from packlake._ingest.report import IngestReport, printable
from packlake._lake.index.commits import IndexWriter
from packlake._lake.store.packs import PACK_BYTES
from packlake._lake.store.storage import Storage, is_local

# A task makes a pack. The first are small, so that a small job is spread too, and they grow with the work done.
_FIRST_TASK_BYTES, _TASK_SHARE = 8 << 20, 32
_LEAST_ITEM_BYTES = 64 << 10
_SENT_BYTES = 64 << 20
# Every piece of a compressed shard or a table reads it from its start, so there are few.
_PIECE_BYTES, _MOST_PIECES = 1 << 30, 8
_CHANGED = "its shard changed during the ingest; run it again"


@dataclass
class TaskResult:
    """What a worker returns for one task: the items of a shard that it has listed, or what it has packed."""

    report: IngestReport = field(default_factory=IngestReport)
    unseen: list[File] = field(default_factory=list)
    """Files that the worker does not find as the driver found them."""
    items: list[Item] = field(default_factory=list)
    """The items of a shard that was listed, without their bytes."""
    complete: bool = True
    """False if a part of that shard could not be listed."""
    packed: list[PackedRows] = field(default_factory=list)
    unchanged: list[Item] = field(default_factory=list)
    rejected: list[Item] = field(default_factory=list)
    count: int = 0
    """How many items were opened."""


class IngestDriver(NamedTuple):
    """Hands shards and items to the workers, and takes what they report into `report`."""

    run: Callable[[Iterable[Any]], Iterator[TaskResult]]
    report: IngestReport

    def items(self, found: Iterable[Item | Shard]) -> Iterator[Item]:
        """Yield the items in their order, with each shard's in its place, as a worker has listed them."""
        for kind, group in groupby(found, type):
            if kind is Item:
                yield from cast(Iterator[Item], group)
                continue
            shards, sent = tee(cast(Iterator[Shard], group))
            for shard, done in zip(shards, self.run(map(_detached, sent)), strict=True):
                shard.scan.complete &= self._taken(done).complete
                yield from map(shard.scan.attachments.add_to, done.items)

    def packed(self, wanted: Iterable[WantedItem], before_writing: Callable[[], object]) -> Iterator[TaskResult]:
        """Have the workers check and pack the items. `before_writing` is called before the first task goes out."""

        def tasks() -> Iterator[list[WantedItem]]:
            for number, task in enumerate(_tasks(wanted)):
                if not number:
                    before_writing()
                yield task

        return map(self._taken, self.run(tasks()))

    def _taken(self, done: TaskResult) -> TaskResult:
        for file in done.unseen:
            if (now := File.find(file.filesystem, file.path)) and now.stamp == file.stamp:  # else it has just changed
                raise PacklakeError(
                    f"A Ray worker does not find {printable(origin_of(file.filesystem, file.path))} as this machine "
                    "does. Keep the sources in object storage, or on a filesystem that every machine has at this path."
                )
        self.report._absorb(done.report)
        return done


def _detached(shard: Shard) -> Shard:
    """Return a shard without what stays on the driver."""
    attachments, archives = shard.scan.attachments.for_archives(), ArchivesBeside(shard.scan.settings.encoding)
    scan = replace(shard.scan, attachments=attachments, archives=archives, report=IngestReport(), complete=True)
    return shard._replace(scan=scan)


def _tasks(wanted: Iterable[WantedItem]) -> Iterator[list[WantedItem]]:
    """Cut the items into tasks, each of which fills about one pack or reads one piece of a shard."""
    done_bytes = 0

    def sizes_of(pair: tuple[list[WantedItem], list[WantedItem]]) -> tuple[int, int]:
        """Return the bytes that a group's items count as, and those that go to the worker with the task."""
        (item, _), *further_ranges = pair[0]
        sent = 0 if item.place_in_shard else sum(file.size for file in _held_files(item))
        return max(item.size, _LEAST_ITEM_BYTES) + len(further_ranges) * _LEAST_ITEM_BYTES, sent

    def is_full(task: list[tuple[list[WantedItem], list[WantedItem]]], size: int, sent: int) -> bool:
        last, following = (group[0][0].place_in_shard if group else None for group in task[-1])
        if last and following and last[0] is following[0]:
            return size >= max(_PIECE_BYTES, last[0].file.size // _MOST_PIECES) or sent >= _SENT_BYTES
        return size >= min(PACK_BYTES, max(_FIRST_TASK_BYTES, done_bytes // _TASK_SHARE)) or sent >= _SENT_BYTES

    groups = group_by_file(wanted, lambda file: file.hold() if isinstance(file, HeldFile) else None)
    for task in cut_into_tasks(pairwise(chain(groups, [[]])), sizes_of, is_full):
        done_bytes += sum(sizes_of(pair)[0] for pair in task)
        yield [item for group, _ in task for item in group]


class IngestWorker:
    """Runs the tasks of one Ray worker: listing a shard, or checking and packing items."""

    def __init__(self, storage: Storage, settings: Settings, threads: int | None) -> None:
        self._storage, self._settings, self._threads = storage, settings, threads or usable_cores()
        self._index: IndexWriter | None = None
        self._stored: StoredBlobs | None = None
        self._rows_at_first = 0

    def __call__(self, task: Shard | list[WantedItem]) -> TaskResult:
        return self._list(task) if isinstance(task, Shard) else self._pack(task)

    def _list(self, shard: Shard) -> TaskResult:
        done, afresh = TaskResult(shard.scan.report, _found_otherwise([shard.file])), _detached(shard)
        for number, item in enumerate(shard_items(*shard)):
            if item.numbered and not item.fault:
                try:
                    item.digests = digests_of(item, self._settings)
                except BadSample as error:
                    item.fault = str(error)
            for file in _held_files(item):
                file.release()
                item.place_in_shard = afresh, number
            done.items.append(item)
        done.complete = shard.scan.complete
        return done

    def _pack(self, task: list[WantedItem]) -> TaskResult:
        done, packer = TaskResult(count=len(task)), self._packer()
        files = [file for item, _ in task for file in item.files if file.filesystem and is_local(file.filesystem)]
        files += [item.place_in_shard[0].file for item, _ in task if item.place_in_shard]
        try:
            with closing(check_items(_refilled(task), self._settings, self._threads)) as outcomes:
                for item, outcome in outcomes:
                    if isinstance(outcome, BadSample):  # a look at each remote file would double the requests
                        files += item.files
                        done.rejected.append(item)
                    elif outcome is None:
                        done.unchanged.append(item)
                    record_outcome(item, outcome, done.report, packer.add)
                    if packer.size >= PACK_BYTES and not item.is_continued:
                        done.packed.append(packer.seal())
                        packer = self._packer()
            done.packed.append(packer.seal())
        except BaseException:
            packer.discard()
            raise
        done.unseen = _found_otherwise(files)
        return done

    def _packer(self) -> Packer:
        """Return a packer that knows the blobs which have been committed by now, among the newest rows."""
        self._index = self._index or IndexWriter(self._storage)
        self._index.refresh()
        snapshot = self._index.snapshot
        rows = sum(snapshot.files.values())
        if self._stored is None or rows > self._rows_at_first + DEDUPLICATED_ROWS:
            self._stored, self._rows_at_first = StoredBlobs(), rows
        self._stored.follow(snapshot)
        return Packer(self._storage, self._stored, snapshot.vacuum_cutoff_ms)


def _refilled(task: list[WantedItem]) -> Iterator[WantedItem]:
    """Yield a task's items with the bytes that were let go when their shard was listed."""
    shard: Shard | None = None
    again: Iterator[tuple[int, Item]] = iter(())
    for item, stored in task:
        if item.place_in_shard:
            if item.place_in_shard[0] is not shard:
                shard = item.place_in_shard[0]
                again = enumerate(shard_items(*shard) if shard.file.is_as_found() else ())
            fresh = next((candidate for number, candidate in again if number == item.place_in_shard[1]), None)
            found = _held_by_path(fresh) if fresh and fresh.key == (item.listed_key or item.key) else {}
            for file in found.values():
                file.hold()
            for name, file in _held_by_path(item).items():
                is_same = name in found and found[name].size == file.size
                file.data = found[name].data if is_same else BadSample(_CHANGED)
                file.found_at = found[name].found_at if is_same else None
            item.place_in_shard = None
        yield item, stored


def _held_files(item: Item) -> list[HeldFile]:
    return [file for file in item.files if isinstance(file, HeldFile)]


def _held_by_path(item: Item) -> dict[tuple[str, int], HeldFile]:
    """Return an item's held files by their path and a number, since the entries of a list share a path."""
    named: dict[tuple[str, int], HeldFile] = {}
    for path, files in groupby(sorted(_held_files(item), key=lambda file: file.path), lambda file: file.path):
        named |= {(path, number): file for number, file in enumerate(files)}
    return named


def _found_otherwise(files: Iterable[File]) -> list[File]:
    """Return the files that this machine does not find as the driver did."""
    whole = (
        file.container if isinstance(file, PlainTarMember) else file for file in files if not isinstance(file, HeldFile)
    )
    return [file for file in {file.path: file for file in whole}.values() if not file.is_as_found()]
