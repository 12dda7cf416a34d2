"""Changing the index. Every commit is a compare-and-swap on the version that the writer read."""

from __future__ import annotations

import json
import random
import time
import uuid
from collections.abc import Callable, Collection, Iterable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.compute as pc
from deltalake import CommitProperties, PostCommitHookProperties, Schema
from deltalake.exceptions import DeltaError
from deltalake.transaction import AddAction, RemoveAction
from numpy.typing import NDArray

from packlake._errors import PacklakeError
from packlake._lake.index.arrays import conform, patch, take_rows
from packlake._lake.index.checksums import new_name
from packlake._lake.index.durable import explain_panic, last_checkpoint, sync_commit, write_commit
from packlake._lake.index.engines import why_unwritable
from packlake._lake.index.files import encode, read_index_file
from packlake._lake.index.log import (
    INDEX,
    MEND,
    STATE,
    UnreadableLog,
    list_log,
    log_name,
    read_commit,
    state_digest,
    table_in_words,
)
from packlake._lake.index.merging import due_for_merging
from packlake._lake.index.opening import open_table, replay
from packlake._lake.index.snapshot import MIN_WRITER, Snapshot, check_format, format_properties, snapshot_of
from packlake._lake.schema import (
    VECTOR_LENGTH,
    as_seen,
    has_same_columns,
    is_float_list,
    is_vector,
    locators_in,
    with_start_frames,
    with_vectors,
)
from packlake._lake.store.blobs import Locator
from packlake._lake.store.compressed import any_compressed
from packlake._lake.store.packs import MAX_BLOB_BYTES, Blob, PackWriter
from packlake._lake.store.storage import Storage
from packlake._lake.store.vectors import write_vectors

_ATTEMPTS = 100


class Edit:
    """New index files, durable but invisible until they are committed. Set `schema` before writing any."""

    def __init__(self, snapshot: Snapshot) -> None:
        self.snapshot = snapshot
        self.schema = snapshot.schema
        self.summary: dict[str, Any] = {}
        self.added: list[AddAction] = []
        self.removed: set[str] = set()
        self.properties: dict[str, str] = {}
        """Table properties to set. They are a commit of their own, so an edit has either these or files."""
        self.format = snapshot.format
        """The stored format that the added files need. A higher one is committed before them."""
        self.stores_start_frames = snapshot.stores_start_frames
        """Whether locators are stored with `start_frame`. The first range turns it on, and all files are rewritten."""
        self._written: list[str] = []
        self._packs: list[PackWriter] = []

    def read(self, name: str) -> pa.Table:
        try:
            return read_index_file(self.snapshot, name, self.schema)
        except pa.ArrowInvalid as error:
            raise PacklakeError(f"A column cannot be widened without changing its values: {error}") from None

    def settle_lists(self, column: str, mean_length: float | None) -> None:
        """Keep a column in packs if it is new and holds long lists of floats. Call it before writing any file."""
        is_new = column not in self.snapshot.schema.names
        if is_new and is_float_list(self.schema.field(column).type) and (mean_length or 0) >= VECTOR_LENGTH:
            self.schema = with_vectors(self.schema, column)

    def store_vectors(self, stored: pa.Table, values: pa.Table) -> pa.Table:
        """Write the lists of the columns that are kept in packs, and return the values with locators in their place.

        `stored` has the same rows' `id`, and their present locators if they have any. As with index files, a vacuum
        that could remove the packs makes this edit's commit fail.
        """
        for field in (field for field in self.schema if is_vector(field) and field.name in values.schema.names):
            rows = conform(stored, pa.schema([self.schema.field("id"), field]))
            lists = values[field.name].cast(as_seen(field).type)
            locators = write_vectors(self.snapshot.storage, rows, lists, self._packs)
            values = values.set_column(values.schema.get_field_index(field.name), field, locators)
        return values

    def store_blobs(self, blobs: Iterable[Blob], column: str) -> list[Locator]:
        """Write some small blobs into one pack, and return their locators. It is as safe as those of vectors."""
        if not (blobs := list(blobs)):
            return []
        self._packs.append(pack := PackWriter(self.snapshot.storage))
        locators = [pack.add(blob, column=column) for blob in blobs]
        pack.seal()
        return locators

    def patched(self, table: pa.Table, rows: NDArray[Any], values: pa.Table) -> pa.Table:
        """Return the rows of an index file with `values`, which are as SQL sees them, set in some."""
        vectors = [name for name in values.schema.names if is_vector(self.schema.field(name))]
        if vectors:
            values = self.store_vectors(take_rows(table.select(["id", *vectors]), rows), values)
        return patch(table, rows, values)

    def append(self, table: pa.Table) -> None:
        if not len(table):
            return
        table = conform(table, self.schema)
        self.format = max(self.format, format_needed(table))
        if not self.stores_start_frames and has_ranges(table):
            self.stores_start_frames = True
            self._write_added_again()
        content = encode(table.cast(self.stored_schema))
        storage, name = self.snapshot.storage, new_name(content)
        self._written.append(name)
        path = f"{self.snapshot.folder}/{name}"
        with storage.writing(), storage.create(path) as file:
            file.write(content)
        storage.sync(path)
        self.include(name, len(table), len(content))

    def include(self, name: str, rows: int, size: int) -> None:
        """Add an index file that is already there."""
        stats = {"numRecords": rows} if rows else {}  # another engine need not have given the count
        self.added.append(AddAction(name, size, {}, int(time.time() * 1000), True, json.dumps(stats)))

    def replace(self, name: str, table: pa.Table) -> None:
        self.append(table)
        self.removed.add(name)

    def rewrite(self, names: Iterable[str]) -> None:
        """Write these files again, in the edit's schema."""
        for name in names:
            self.replace(name, self.read(name))

    def merge(self, names: Collection[str]) -> None:
        """Write the rows of these files again, as one."""
        self.append(pa.concat_tables(map(self.read, names)))
        self.removed.update(names)

    def discard(self) -> None:
        for pack in self._packs:
            pack.discard()
        for name in self._written:
            self.snapshot.storage.remove(f"{self.snapshot.folder}/{name}")

    @property
    def stored_schema(self) -> pa.Schema:
        """`schema` as the log and the files hold it."""
        return with_start_frames(self.schema, self.stores_start_frames)

    @property
    def is_reshaped(self) -> bool:
        """Whether the stored columns differ in any way from those of the version that the edit starts from."""
        is_alike = self.stores_start_frames == self.snapshot.stores_start_frames
        return not (is_alike and has_same_columns(self.schema, self.snapshot.schema))

    def _write_added_again(self) -> None:
        """Replace the files that this edit has written with ones in its present `stored_schema`."""
        files, self.added = self.added, []
        written = replace(self.snapshot, sizes={file.path: file.size for file in files})
        for file in files:
            self.append(read_index_file(written, file.path, self.schema))
            self.snapshot.storage.remove(f"{self.snapshot.folder}/{file.path}")

    @property
    def is_empty(self) -> bool:
        """New columns alone are not worth a version."""
        keeps_columns = set(self.snapshot.schema.names) <= set(self.schema.names)
        return keeps_columns and not (self.added or self.removed or self.properties)


class Index:
    """A writer's handle on the index, or on a cache's table."""

    snapshot: Snapshot

    def __init__(self, storage: Storage, folder: str = INDEX) -> None:
        self._storage, self._folder = storage, folder
        self._can_commit = self._has_committed = False
        try:
            self._options = storage.delta_options()
            self._open()
        except BaseException as error:
            explain_panic(error)
            raise

    def refresh(self) -> None:
        if (options := self._storage.delta_options()) != self._options:  # credentials have been renewed
            self._options = options
            self._open()
        try:
            self._storage.ask_delta(self._table.update_incremental)
            if self._table.version() != self.snapshot.version:
                self.snapshot = self._read()
        except (DeltaError, OSError, UnreadableLog):
            self._open()

    def check_commits(self) -> None:
        """For a writer to call before it writes packs."""
        if not self._can_commit:
            self._storage.check_commits()
            self._can_commit = True

    def was_vacuumed(self, since: Snapshot) -> bool:
        """Whether a vacuum since then can explain a missing file. Moves on to the latest version."""
        self.refresh()
        return self.snapshot.vacuum_cutoff_ms != since.vacuum_cutoff_ms

    def transact(self, command: str, prepare: Callable[[Edit], None]) -> None:
        """Commit what `prepare` writes. If another writer gets in first, `prepare` runs again on the new version.

        The first commit of a handle also merges small index files once they are many, so that they never pile up.
        """
        for attempt in range(_ATTEMPTS):
            self.refresh()
            edit = Edit(self.snapshot)
            try:
                prepare(edit)
                _rewrite_if_reshaped(edit)
                if edit.is_empty:
                    return
                self.check_commits()
                if edit.added and not self._has_committed and (crowd := due_for_merging(edit.snapshot, edit.removed)):
                    edit.merge(crowd)
            except BaseException as error:
                edit.discard()
                if isinstance(error, PacklakeError) and self.was_vacuumed(edit.snapshot):
                    continue
                raise
            if self._try_commit(command, edit):
                self._has_committed = True
                return
            edit.discard()
            time.sleep(random.SystemRandom().uniform(0, min(2.0, 0.02 * 2**attempt)))
        raise PacklakeError(f"Other writers kept changing the lake {self._storage.root}. Run this again.")

    def _open(self) -> None:
        try:
            self._table = open_table(self._storage, None, self._folder)
            self.snapshot = self._read()
        except UnreadableLog as failure:
            replay(self._storage, None, self._folder, snapshot_of, failure)  # proves that no checkpoint is needed
            for name in (last_checkpoint(self._folder), *list_log(self._storage, self._folder).checkpoints):
                self._storage.delete(name)
            self._table = open_table(self._storage, None, self._folder)
            self.snapshot = self._read()

    def _read(self) -> Snapshot:
        snapshot = snapshot_of(self._storage, self._table, self._folder)
        check_format(self._storage, snapshot.properties, MIN_WRITER)
        if reason := why_unwritable(self._table, snapshot.schema):
            raise PacklakeError(
                f"{table_in_words(self._storage, self._folder)} {reason}, whose rules for writers packlake does not "
                "follow. It can still be read. To change it, undo that with the program that did it."
            )
        return snapshot

    def _try_commit(self, command: str, edit: Edit) -> bool:
        """Commit an edit, after the commits that must come before it. False if another writer has got in between."""
        before, table = edit.snapshot, self._table
        schema, write = Schema.from_arrow(edit.stored_schema), table.create_write_transaction
        set_properties = partial(table.alter.set_table_properties, raise_if_not_exists=False)
        steps = [
            _Step(partial(table.alter.set_column_metadata, column, marks), {"command": MEND, "column": column})
            for column, marks in before.lost_marks.items()
        ]
        if before.lost_properties:
            steps.append(_Step(partial(set_properties, before.lost_properties), {"command": MEND}))
        columns, properties = edit.schema.names, before.properties
        if edit.format > before.format:
            raised = format_properties(edit.format)
            properties = properties | raised
            state = state_digest(before.sizes, before.schema.names, properties)
            steps.append(_Step(partial(set_properties, raised), {"command": command, "format": edit.format}, state))
        if edit.properties:
            change = partial(set_properties, edit.properties)
        elif edit.removed == set(before.files) and edit.is_reshaped:
            # Only an overwrite changes files and schema in one commit.
            change = partial(write, [*edit.added], "overwrite", schema)
        else:
            if new_fields := [field for field in edit.stored_schema if field.name not in before.schema.names]:
                add = partial(table.alter.add_columns, Schema.from_arrow(pa.schema(new_fields)).fields)
                summary = {"command": command, "new_columns": [field.name for field in new_fields]}
                steps.append(_Step(add, summary, state_digest(before.sizes, columns, properties)))
            now = int(time.time() * 1000)
            removals = [RemoveAction(name, True, now, size=before.sizes[name]) for name in edit.removed]
            change = partial(write, [*edit.added, *removals], "append", schema)
        sizes = {name: size for name, size in before.sizes.items() if name not in edit.removed}
        sizes |= {added.path: added.size for added in edit.added}
        state = state_digest(sizes, columns, properties | edit.properties)
        steps.append(_Step(change, {"command": command, **edit.summary}, state))
        for version, step in enumerate(steps, before.version + 1):
            # A step may have gone through without the handle learning so.
            if table.version() != version - 1 or not self._commit(version, step):
                return False
        self.refresh()
        return True

    def _commit(self, version: int, step: _Step) -> bool:
        """False if another writer has taken the version."""
        token = uuid.uuid4().hex
        metadata = {"packlake": step.summary | {"token": token}} | ({STATE: step.state} if step.state else {})
        write = partial(
            step.change,
            commit_properties=CommitProperties(max_commit_retries=0, custom_metadata=metadata),
            post_commithook_properties=PostCommitHookProperties(cleanup_expired_logs=False),
        )
        went_well = write_commit(self._storage, write, partial(self._storage.stat, log_name(version, self._folder)))
        # An error may have come after the commit itself: from a lost reply, or from writing a checkpoint.
        if not went_well and read_commit(self._storage, version, self._folder).token != token:
            return False
        sync_commit(self._storage, self._folder, version)
        return True


class _Step(NamedTuple):
    """One of the commits that an edit takes."""

    change: Callable[..., object]
    summary: dict[str, Any]
    state: str | None = None


def has_ranges(table: pa.Table) -> bool:
    """Tell whether some locator in these rows stands for a range of a video."""
    return any(some.field("start_frame").null_count < len(some) for some in locators_in(table))


def format_needed(table: pa.Table) -> int:
    """Return the lowest stored format that can hold these rows."""
    locators = list(locators_in(table))
    if has_ranges(table) or any((pc.max(some.field("size")).as_py() or 0) > MAX_BLOB_BYTES for some in locators):
        return 3
    return 2 if any(any_compressed(some.field("pack")) for some in locators) else 1


def _rewrite_if_reshaped(edit: Edit) -> None:
    """Delta wants every file in the table's types, so widening or dropping a column rewrites them all."""
    before, now = (
        {(one.name, one.type, as_seen(one).type) for one in side} for side in (edit.snapshot.schema, edit.schema)
    )
    if not edit.is_empty and (before - now or edit.stores_start_frames != edit.snapshot.stores_start_frames):
        edit.rewrite([name for name in edit.snapshot.files if name not in edit.removed])
