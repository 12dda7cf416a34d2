"""Making a lake or a cache's table, in a place that is free for it."""

from __future__ import annotations

import os
from contextlib import suppress
from functools import partial

import pyarrow as pa
from deltalake import CommitProperties, DeltaTable

from packlake._errors import PacklakeError
from packlake._lake.index.delta_table import explain_panic, sync_commit, write_commit
from packlake._lake.index.log import INDEX
from packlake._lake.index.snapshot import format_properties
from packlake._lake.index.snapshot_reader import has_table, is_lake
from packlake._lake.schema import SCHEMA, with_start_frames
from packlake._lake.store.storage import PROBE_PREFIX, Storage, sync_path

_CLUTTER = {".DS_Store", "Thumbs.db", "desktop.ini", "lost+found"}


def check_usable(storage: Storage) -> None:
    """Refuse a path that is neither a lake nor free to become one."""
    if is_lake(storage):
        return
    if os.path.isfile(storage.root):
        raise PacklakeError(f"{storage.root} is a file, not a lake. The lake comes first: packlake ingest LAKE SOURCE")
    names = set(storage.names()) - _CLUTTER
    inside = [name for name in storage.names("index") if not f"index/{name}".startswith(PROBE_PREFIX)]
    unborn = names <= {"index"} and set(inside) <= {"_delta_log"}
    if not unborn and not is_lake(storage):
        raise PacklakeError(
            f"{storage.root} is not a lake and is not empty, so it was left alone. "
            "The lake comes first (packlake ingest LAKE SOURCE), and a new one needs a new or empty folder."
        )


def create_lake(storage: Storage) -> None:
    """Make an empty lake, unless another writer does so at the same time."""
    check_usable(storage)
    create_table(storage, INDEX, SCHEMA)
    if not storage.is_remote:
        with suppress(OSError):  # the folder around the lake need not be ours to open
            sync_path(os.path.dirname(storage.root))


def create_table(storage: Storage, folder: str, schema: pa.Schema) -> None:
    """Make an empty Delta table of stored format 1 in a folder of the lake."""
    properties = {
        **format_properties(1),
        "delta.enableExpiredLogCleanup": "false",  # the clean-up would take old versions with it
    }
    storage.check_commits()
    create = partial(
        DeltaTable.create,
        storage.path(folder),
        with_start_frames(schema, False),
        configuration=properties,
        storage_options=storage.delta_options(),
        raise_if_key_not_exists=False,
        commit_properties=CommitProperties(max_commit_retries=0),
    )
    try:
        write_commit(storage, create, partial(has_table, storage, folder))  # another writer's table is as good
    except BaseException as error:
        explain_panic(error)
        raise
    sync_commit(storage, folder, 0)
