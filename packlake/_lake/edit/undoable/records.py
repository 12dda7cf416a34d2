"""The records under `edits/`, one for each commit of edits, which hold what is needed to undo each edit."""

from __future__ import annotations

import json
import re
import shutil
import threading
import uuid
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from packlake._errors import PacklakeError, StorageFailure
from packlake._lake.edit.undoable.cells import CELL
from packlake._lake.index.arrays import conform
from packlake._lake.index.log import INDEX, Commit, commits_back_from, list_log, log_name
from packlake._lake.index.snapshot import Snapshot
from packlake._lake.local import cache_folder
from packlake._lake.local.retry import is_disk_fault
from packlake._lake.local.threads import RequestThreads
from packlake._lake.store.storage import Storage

EDITS = "edits"
RECORD_FILE = re.compile(rf"{EDITS}/[0-9a-f]{{32}}\.parquet")
RECORD_COLUMNS = pa.schema(
    [("_edit", pa.string()), ("_change", pa.string()), ("_column", pa.string()), ("_before", CELL), ("_after", CELL)]
)
"""What a record has beside the columns of the index."""
SET, REJECTED, RETURNED = "set", "rejected", "returned"
"""The values of `_change`."""

_LISTING = "packlake.edits"
_ONLY_EDITS = ("edit", "subset", "tag")
_AT_ONCE, _BATCH_ROWS = 32, 16384


class SavedEdit(NamedTuple):
    """An edit that has been committed, and the record `file` that holds its rows."""

    name: str
    title: str
    samples: int
    undoes: str | None
    version: int
    time_ms: int
    file: str


class ListedEdit(NamedTuple):
    """An edit with what has become of it."""

    edit: SavedEdit
    is_undone: bool
    last: str
    """The edit to undo in order to undo or redo this one: its latest undo or redo, or else itself."""


def record_of(commit: Commit) -> str | None:
    """Return the record that a commit names, relative to the lake."""
    file = f"{EDITS}/{commit.summary.get('record')}.parquet"
    return file if RECORD_FILE.fullmatch(file) else None


class RecordWriter:
    """The writer of one record. Its file is begun with its first rows."""

    def __init__(self, storage: Storage, columns: pa.Schema) -> None:
        self.name = uuid.uuid4().hex
        self._storage, self._path = storage, f"{EDITS}/{self.name}.parquet"
        self._schema = pa.schema([*columns, *RECORD_COLUMNS])
        self._writer: pq.ParquetWriter | None = None
        self._open = ExitStack()

    def append(self, pieces: Iterable[pa.Table]) -> None:
        """Write further rows, which may lack columns."""
        rows = pa.concat_tables(conform(piece, self._schema) for piece in pieces)
        with self._storage.writing():
            if self._writer is None:
                file = self._open.enter_context(self._storage.create(self._path))
                options = {"compression": "zstd", "write_page_checksum": True, "write_statistics": False}
                self._writer = self._open.enter_context(pq.ParquetWriter(file, self._schema, **options))
            self._writer.write_table(rows, row_group_size=_BATCH_ROWS)

    def finish(self, listing: list[tuple[str, str, int, str | None]]) -> None:
        """Make the record durable. `listing` has each edit's first four fields of `SavedEdit`, in order."""
        assert self._writer is not None
        with self._storage.writing(), self._open:
            self._writer.add_key_value_metadata({_LISTING: json.dumps(listing)})
        self._storage.sync(self._path)

    def discard(self) -> None:
        """Remove the record, when no commit will name it."""
        with suppress(OSError):
            self._open.close()
        if self._writer is not None:
            self._storage.remove(self._path)


class EditLog:
    """The saved edits of one lake, as far back as they are asked for. It reads each once, and threads may share it."""

    def __init__(self, storage: Storage) -> None:
        self._storage = storage
        self._by_version: dict[int, list[SavedEdit]] = {}
        self._commands: dict[int, str] = {}
        self._first_commit: int | None = None
        self._lock = threading.Lock()

    def newest_first(self, snapshot: Snapshot, since: int = 0) -> Iterator[SavedEdit]:
        """Yield the edits of the versions after `since`. Those before a vacuum's oldest version are gone."""
        if self._first_commit is None:  # Delta's log clean-up removes the oldest
            is_whole = self._storage.stat(log_name(0))
            self._first_commit = 0 if is_whole else min(list_log(self._storage, INDEX).commits, default=0)
        last = max(since + 1, snapshot.oldest_version + 1, self._first_commit)
        for version in range(snapshot.version, last - 1, -1):
            with self._lock:
                if version not in self._by_version:
                    self._read(version, max(last, version - _AT_ONCE + 1))
            yield from reversed(self._by_version[version])

    def has_only_edits(self, snapshot: Snapshot, since: int) -> bool:
        """Tell whether nothing but edits has changed samples after the version `since`."""
        for _ in self.newest_first(snapshot, since):
            pass
        return all(self._commands.get(version + 1) in _ONLY_EDITS for version in range(since, snapshot.version))

    def listed(self, snapshot: Snapshot) -> Iterator[ListedEdit]:
        """Yield the edits, newest first, without the undos and redos."""
        undone_by: dict[str, str] = {}
        for edit in self.newest_first(snapshot):
            if edit.undoes:
                undone_by[edit.undoes] = edit.name
                continue
            last, is_undone = edit.name, False
            while last in undone_by:
                last, is_undone = undone_by.pop(last), not is_undone
            yield ListedEdit(edit, is_undone, last)

    def rows_of(self, edit: SavedEdit) -> list[pa.RecordBatch]:
        """Return the rows that an edit has in its record, mapped from the cache folder."""

        def write(folder: Path) -> cache_folder.Facts:
            with self._reading(edit.file) as file, (folder / "copy").open("w+b") as copy:
                shutil.copyfileobj(file, copy, 16 << 20)
                record = pq.ParquetFile(copy, page_checksum_verification=True)
                with pa.ipc.new_file(str(folder / "rows"), record.schema_arrow) as writer:
                    for batch in record.iter_batches(_BATCH_ROWS):
                        writer.write_batch(batch.filter(pc.equal(batch["_edit"], edit.name)))
            (folder / "copy").unlink()
            return {}

        _, files = cache_folder.fill_and_map(cache_folder.result_path("record of an edit", edit.file, edit.name), write)
        return list(pa.ipc.open_file(files["rows"]).read_all().to_batches())

    def _read(self, newest: int, oldest: int) -> None:
        oldest = max([oldest, *(version + 1 for version in range(oldest, newest) if version in self._by_version)])
        commits = list(commits_back_from(self._storage, newest, first=oldest))
        with RequestThreads(_AT_ONCE if self._storage.is_remote else 1) as pool:
            for commit, edits in zip(commits, pool.map(self._edits_of, commits), strict=True):
                self._commands[commit.version], self._by_version[commit.version] = commit.command, edits

    def _edits_of(self, commit: Commit) -> list[SavedEdit]:
        """Return a commit's edits, or none if its record is lost or damaged: the lake is whole without it."""
        if (name := record_of(commit)) is None:
            return []
        try:
            with self._reading(name) as file:
                listing: list[Any] = json.loads(pq.read_metadata(file).metadata[_LISTING.encode()])
        except _UnreadableRecord:
            return []
        return [SavedEdit._make([*entry[:4], commit.version, commit.time_ms, name]) for entry in listing]

    @contextmanager
    def _reading(self, name: str) -> Iterator[BinaryIO]:
        try:
            with self._storage.ask(partial(self._storage.open, name)) as file:
                yield file
        except (OSError, ValueError, KeyError) as error:
            if is_disk_fault(error):
                raise StorageFailure(f"{self._storage.path(name)} cannot be read: {error}. Check its disk.") from None
            raise _UnreadableRecord(
                f"The record of this edit, {self._storage.path(name)}, cannot be read: {error}. "
                "Restore it from a copy, or go back to an earlier version with restore."
            ) from None


class _UnreadableRecord(PacklakeError):
    """A record is missing or damaged."""
