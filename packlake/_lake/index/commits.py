"""Committing changes to a table. Every commit is a compare-and-swap on the version that the writer read."""

from __future__ import annotations

import random
import time
import uuid
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import pyarrow as pa
from deltalake import CommitProperties, DeltaTable, PostCommitHookProperties, Schema
from deltalake.exceptions import DeltaError
from deltalake.transaction import RemoveAction

from packlake._errors import PacklakeError
from packlake._lake.index.delta_table import (
    explain_panic,
    last_checkpoint,
    open_table,
    replay,
    sync_commit,
    write_commit,
)
from packlake._lake.index.edit import IndexEdit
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
from packlake._lake.index.other_engines import why_unwritable
from packlake._lake.index.small_files import due_for_merging
from packlake._lake.index.snapshot import MIN_WRITER, Snapshot, check_format, format_properties
from packlake._lake.index.snapshot_reader import snapshot_of
from packlake._lake.schema import (
    as_seen,
)
from packlake._lake.store.storage import Storage

_ATTEMPTS = 100


class IndexWriter:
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
        """Move `snapshot` on to the latest version."""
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
        """Refuse a storage that cannot commit safely. A writer calls this before it spends time on packs."""
        if not self._can_commit:
            self._storage.check_commits()
            self._can_commit = True

    def was_vacuumed(self, since: Snapshot) -> bool:
        """Move on to the latest version, and tell whether a vacuum since an earlier one can explain a missing file."""
        self.refresh()
        return self.snapshot.vacuum_cutoff_ms != since.vacuum_cutoff_ms

    def transact(self, command: str, prepare: Callable[[IndexEdit], None]) -> None:
        """Commit what `prepare` writes. If another writer gets in first, `prepare` runs again on the new version.

        The first commit of a handle also merges small index files once they are many, so that they never pile up.
        """
        for attempt in range(_ATTEMPTS):
            self.refresh()
            edit = IndexEdit(self.snapshot)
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
        """Open the table anew. Damaged checkpoints are removed if the commits alone give the same."""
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
        """Return the version that the handle is at, unless packlake must not write to it."""
        snapshot = snapshot_of(self._storage, self._table, self._folder)
        check_format(self._storage, snapshot.properties, MIN_WRITER)
        if reason := why_unwritable(self._table, snapshot.schema):
            raise PacklakeError(
                f"{table_in_words(self._storage, self._folder)} {reason}, whose rules for writers packlake does not "
                "follow. It can still be read. To change it, undo that with the program that did it."
            )
        return snapshot

    def _try_commit(self, command: str, edit: IndexEdit) -> bool:
        """Commit an edit, after the commits that must come before it. Return False if another writer got in."""
        table = self._table
        for version, step in enumerate(_steps_of(table, command, edit), edit.snapshot.version + 1):
            # A step may have gone through without the handle learning so.
            if table.version() != version - 1 or not self._commit(version, step):
                return False
        self.refresh()
        return True

    def _commit(self, version: int, step: _Step) -> bool:
        """Make one commit durable as this version. Return False if another writer has taken the version."""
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


def _steps_of(table: DeltaTable, command: str, edit: IndexEdit) -> list[_Step]:
    """Return the commits of an edit: first any that mend, raise the format or add columns, and then its own."""
    before = edit.snapshot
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
    return steps


def _rewrite_if_reshaped(edit: IndexEdit) -> None:
    """Rewrite all files if the edit widens or drops a column: Delta wants every file in the table's types."""
    before, now = (
        {(field.name, field.type, as_seen(field).type) for field in schema}
        for schema in (edit.snapshot.schema, edit.schema)
    )
    if not edit.is_empty and (before - now or edit.stores_start_frames != edit.snapshot.stores_start_frames):
        edit.rewrite([name for name in edit.snapshot.files if name not in edit.removed])
