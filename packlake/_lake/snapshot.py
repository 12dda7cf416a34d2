"""One version of the index, as plain data."""

from __future__ import annotations

import os
import pickle
import subprocess
import sys
from dataclasses import dataclass
from typing import TYPE_CHECKING

import pyarrow as pa

from packlake._errors import PacklakeError
from packlake._lake.schema import FORMAT_VERSION
from packlake._lake.storage import Storage

if TYPE_CHECKING:
    from deltalake import DeltaTable

MIN_READER, MIN_WRITER = "packlake.minReaderVersion", "packlake.minWriterVersion"
VACUUM_CUTOFF = "packlake.vacuumCutoff"

_forked_after_delta = False


def _note_fork() -> None:
    global _forked_after_delta
    _forked_after_delta = "deltalake" in sys.modules


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_note_fork)


@dataclass(frozen=True)
class Snapshot:
    storage: Storage
    table_id: str
    version: int
    schema: pa.Schema
    files: dict[str, int]
    """Index file → its rows, tombstones included; oldest first."""
    properties: dict[str, str]

    @property
    def paths(self) -> list[str]:
        return [self.storage.path(f"index/{name}") for name in self.files]

    @property
    def vacuum_cutoff_ms(self) -> int:
        return int(self.properties.get(VACUUM_CUTOFF, 0))


def log_name(version: int) -> str:
    return f"index/_delta_log/{version:020d}.json"


def is_lake(storage: Storage) -> bool:
    return storage.filesystem.isfile(storage.path(log_name(0))) or storage.filesystem.isfile(
        storage.path("index/_delta_log/_last_checkpoint")
    )


def read_snapshot(storage: Storage, version: int | None = None) -> Snapshot:
    if not is_lake(storage):
        raise PacklakeError(f"There is no lake at {storage.root}. Make one with: packlake ingest LAKE SOURCE")
    if not _forked_after_delta:
        try:
            return snapshot_of(storage, open_table(storage, version))
        except BaseException as error:
            if not is_panic(error):  # a panic: forked before packlake was imported
                raise
    return _read_in_subprocess(storage, version)


def is_panic(error: BaseException) -> bool:
    """deltalake panics in a child that was forked after its parent had used it. A panic is no `Exception`."""
    return type(error).__name__ == "PanicException"


def open_table(storage: Storage, version: int | None = None) -> DeltaTable:
    from deltalake import DeltaTable

    if version is not None and not storage.filesystem.isfile(storage.path(log_name(version))):
        latest = open_table(storage).version()
        raise PacklakeError(f"The lake {storage.root} has no version {version}. Its latest is {latest}.")
    try:
        return DeltaTable(storage.path("index"), version=version)
    except Exception as error:
        raise PacklakeError(f"The index of the lake {storage.root} cannot be read: {error}") from error


def snapshot_of(storage: Storage, table: DeltaTable) -> Snapshot:
    metadata = table.metadata()
    properties = dict(metadata.configuration)
    check_format(storage, properties, MIN_READER)
    added = pa.table(table.get_add_actions()).select(["modification_time", "path", "num_records"])
    files = sorted(zip(*(column.to_pylist() for column in added.columns), strict=True))
    schema = pa.schema(table.schema().to_arrow())
    rows = {name: count or 0 for _, name, count in files}
    return Snapshot(storage, str(metadata.id), table.version(), schema, rows, properties)


def check_format(storage: Storage, properties: dict[str, str], which: str) -> None:
    needed = properties.get(which, "")
    if not needed.isdecimal():
        raise PacklakeError(f"{storage.root} holds a Delta table that is not a packlake index. Choose another folder.")
    if int(needed) > FORMAT_VERSION:
        raise PacklakeError(
            f"{'Reading' if which == MIN_READER else 'Writing to'} the lake {storage.root} needs stored format "
            f"{needed}, and this packlake knows format {FORMAT_VERSION}. Upgrade packlake."
        )


def _read_in_subprocess(storage: Storage, version: int | None) -> Snapshot:
    script = f"from {__name__} import _answer_parent; _answer_parent()"
    done = subprocess.run(
        [sys.executable, "-P", "-c", script],
        input=pickle.dumps((storage, version)),
        capture_output=True,
        env=os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))},
    )
    if done.returncode:
        raise PacklakeError(f"The index of the lake {storage.root} cannot be read: {done.stderr.decode()[-2000:]}")
    answer = pickle.loads(done.stdout)
    if isinstance(answer, PacklakeError):
        raise answer
    return answer


def _answer_parent() -> None:
    answer: Snapshot | PacklakeError
    try:
        answer = read_snapshot(*pickle.load(sys.stdin.buffer))
    except PacklakeError as error:
        answer = error
    pickle.dump(answer, sys.stdout.buffer)
