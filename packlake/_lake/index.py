"""Changing the index. Every commit is a compare-and-swap on the version that the writer read."""

from __future__ import annotations

import json
import random
import time
import uuid
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from deltalake import CommitProperties, DeltaTable, Schema
from deltalake.exceptions import DeltaError
from deltalake.transaction import AddAction, RemoveAction

from packlake._errors import PacklakeError
from packlake._lake.schema import FORMAT_VERSION, SCHEMA
from packlake._lake.snapshot import (
    MIN_READER,
    MIN_WRITER,
    Snapshot,
    check_format,
    is_lake,
    is_panic,
    log_name,
    open_table,
    snapshot_of,
)
from packlake._lake.storage import Storage

_ATTEMPTS = 100
_ROW_GROUP_ROWS = 65536
_CLUTTER = {".DS_Store", "Thumbs.db", "desktop.ini", "lost+found"}


def check_usable(storage: Storage) -> None:
    """Refuse a path that is neither a lake nor free to become one."""
    if storage.filesystem.isfile(storage.root):
        raise PacklakeError(f"{storage.root} is a file, not a lake. The lake comes first: packlake ingest LAKE SOURCE")
    names = set(storage.names()) - _CLUTTER
    unborn = names <= {"index"} and set(storage.names("index")) <= {"_delta_log"}
    if not unborn and not is_lake(storage):
        raise PacklakeError(
            f"{storage.root} is not a lake and is not empty, so it was left alone. "
            "The lake comes first (packlake ingest LAKE SOURCE), and a new one needs a new or empty folder."
        )


def create_lake(storage: Storage) -> None:
    check_usable(storage)
    properties = {
        MIN_READER: str(FORMAT_VERSION),
        MIN_WRITER: str(FORMAT_VERSION),
        "delta.enableExpiredLogCleanup": "false",  # the clean-up would take old versions with it
    }
    with storage.writing():
        storage.filesystem.makedirs(storage.path("index"), exist_ok=True)
    try:
        DeltaTable.create(
            storage.path("index"),
            SCHEMA,
            configuration=properties,
            raise_if_key_not_exists=False,
            commit_properties=CommitProperties(max_commit_retries=0),
        )
    except BaseException as error:
        _explain_panic(error)
        if not isinstance(error, DeltaError | OSError):
            raise
        if not is_lake(storage):  # else another writer was quicker
            raise _cannot_commit(storage, error) from error
    storage.sync(log_name(0))


def read_index_file(snapshot: Snapshot, name: str, schema: pa.Schema) -> pa.Table:
    """The file's rows in `schema`, with nulls for the columns that are younger than the file."""
    with snapshot.storage.open(f"index/{name}") as file:
        parquet = pq.ParquetFile(file)
        return conform(parquet.read([name for name in schema.names if name in parquet.schema_arrow.names]), schema)


def conform(table: pa.Table, schema: pa.Schema) -> pa.Table:
    columns = [
        table[field.name].cast(field.type) if field.name in table.schema.names else pa.nulls(len(table), field.type)
        for field in schema
    ]
    return pa.table(columns, schema=schema)


def patch(table: pa.Table, positions: Sequence[int], values: pa.Table) -> pa.Table:
    """Set the columns of `values` in the rows at `positions`."""
    take = np.arange(len(table))
    take[positions] = len(table) + np.arange(len(values))
    for name in values.schema.names:
        field = table.schema.field(name)
        both = pa.chunked_array([*table[name].chunks, *values[name].cast(field.type).chunks], field.type)
        table = table.set_column(table.schema.get_field_index(name), field, both.take(take))
    return table


class Edit:
    """New index files, durable but invisible until they are committed. Set `schema` before writing any."""

    def __init__(self, snapshot: Snapshot) -> None:
        self.snapshot = snapshot
        self.schema = snapshot.schema
        self.summary: dict[str, Any] = {}
        self.added: list[AddAction] = []
        self.removed: set[str] = set()

    def read(self, name: str) -> pa.Table:
        try:
            return read_index_file(self.snapshot, name, self.schema)
        except pa.ArrowInvalid as error:
            raise PacklakeError(f"A column cannot be widened without changing its values: {error}") from None

    def append(self, table: pa.Table) -> None:
        storage, name = self.snapshot.storage, f"part-{uuid.uuid4().hex}.parquet"
        action = AddAction(name, 0, {}, int(time.time() * 1000), True, json.dumps({"numRecords": len(table)}))
        self.added.append(action)
        with storage.writing(), storage.create(f"index/{name}") as file:
            pq.write_table(conform(table, self.schema), file, compression="zstd", row_group_size=_ROW_GROUP_ROWS)
            action.size = file.tell()
        storage.sync(f"index/{name}")

    def replace(self, name: str, table: pa.Table) -> None:
        self.append(table)
        self.removed.add(name)

    def discard(self) -> None:
        for action in self.added:
            self.snapshot.storage.remove(f"index/{action.path}")


class Index:
    """A writer's handle."""

    def __init__(self, storage: Storage) -> None:
        self._storage = storage
        try:
            self._table = open_table(storage)
            self.snapshot = self._read()
        except BaseException as error:
            _explain_panic(error)
            raise

    def refresh(self) -> None:
        self._table.update_incremental()
        if self._table.version() != self.snapshot.version:
            self.snapshot = self._read()

    def transact(self, command: str, prepare: Callable[[Edit], None]) -> None:
        """Commit what `prepare` writes. If another writer gets in first, `prepare` runs again on the new version."""
        for attempt in range(_ATTEMPTS):
            self.refresh()
            edit = Edit(self.snapshot)
            try:
                prepare(edit)
                _rewrite_if_retyped(edit)
            except BaseException:
                edit.discard()
                raise
            if not edit.added or self._try_commit(command, edit):
                return
            edit.discard()
            time.sleep(random.SystemRandom().uniform(0, min(2.0, 0.02 * 2**attempt)))
        raise PacklakeError(f"Other writers kept changing the lake {self._storage.root}. Run this again.")

    def _read(self) -> Snapshot:
        snapshot = snapshot_of(self._storage, self._table)
        check_format(self._storage, snapshot.properties, MIN_WRITER)
        return snapshot

    def _try_commit(self, command: str, edit: Edit) -> bool:
        before = edit.snapshot
        read_version = before.version
        new_fields = [field for field in edit.schema if field.name not in before.schema.names]
        schema = Schema.from_arrow(edit.schema)
        actions: list[AddAction | RemoveAction]
        try:
            if edit.removed == set(before.files) and edit.schema != before.schema:
                # Only an overwrite changes files and schema in one commit.
                actions, mode = [*edit.added], "overwrite"
            else:
                if new_fields:
                    names = {"columns": [field.name for field in new_fields]}
                    fields = Schema.from_arrow(pa.schema(new_fields)).fields
                    self._table.alter.add_columns(fields, commit_properties=_properties(command, names))
                    read_version += 1
                    self._storage.sync(log_name(read_version))
                    if self._table.version() != read_version:
                        return False
                now = int(time.time() * 1000)
                actions, mode = [*edit.added, *(RemoveAction(name, True, now) for name in edit.removed)], "append"
            self._table.create_write_transaction(
                actions, mode, schema, commit_properties=_properties(command, edit.summary)
            )
        except (DeltaError, OSError) as error:
            if not self._storage.filesystem.isfile(self._storage.path(log_name(read_version + 1))):
                raise _cannot_commit(self._storage, error) from error
            # The error may have come after the commit itself, from writing a checkpoint.
            with self._storage.open(log_name(read_version + 1)) as log:
                if edit.added[0].path.encode() not in log.read():
                    return False
        self._storage.sync(log_name(read_version + 1))
        self.refresh()
        return True


def _rewrite_if_retyped(edit: Edit) -> None:
    """Delta wants every file in the table's types, so widening a column rewrites them all."""
    if edit.added and any(edit.schema.field(field.name).type != field.type for field in edit.snapshot.schema):
        for name in edit.snapshot.files:
            if name not in edit.removed:
                edit.replace(name, edit.read(name))


def _properties(command: str, summary: Mapping[str, Any]) -> CommitProperties:
    return CommitProperties(max_commit_retries=0, custom_metadata={"packlake": {"command": command, **summary}})


def _cannot_commit(storage: Storage, error: BaseException) -> PacklakeError:
    return PacklakeError(
        f"Cannot commit to the lake {storage.root}: {error}. It needs free space and a filesystem with hard links."
    )


def _explain_panic(error: BaseException) -> None:
    if is_panic(error):
        raise PacklakeError(
            "Delta Lake cannot write in a process that was forked after its parent had opened a lake. "
            'Write from the parent, or start the process with the "spawn" method.'
        ) from error
