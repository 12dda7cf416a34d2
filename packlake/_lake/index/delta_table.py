"""Calling deltalake to open a table or to write one commit, and getting round or explaining its failures."""

from __future__ import annotations

import re
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

from packlake._errors import PacklakeError, StorageFailure
from packlake._lake.index.log import (
    INDEX,
    UnreadableLog,
    check_log,
    list_log,
    log_name,
    table_in_words,
    unreadable_index,
)
from packlake._lake.local import cache_folder
from packlake._lake.local.retry import TryAgain
from packlake._lake.store.storage import Storage

if TYPE_CHECKING:
    from deltalake import DeltaTable

T = TypeVar("T")

LOG_REMEDY = "Restore its folder _delta_log from a copy."

_VERSION_TAKEN = re.compile(r"already exists|Invalid table version|Failed to commit transaction: \d")


def replay(
    storage: Storage,
    version: int | None,
    folder: str,
    read: Callable[[Storage, DeltaTable, str], T],
    failure: UnreadableLog,
) -> T:
    """Read a version from the commits alone, after `failure` with the checkpoints, which only repeat the commits.

    It returns only if every commit is there. Otherwise its error names the file at fault, if that can be told.
    """
    from deltalake import DeltaTable
    from deltalake.exceptions import DeltaError

    log = list_log(storage, folder)
    last = max([0, *log.commits, *log.checkpoints.values()]) if version is None else version
    checkpoints = sorted(name for name, number in log.checkpoints.items() if number <= last)
    if checkpoints and log.commits[:1] != [0]:
        check_log(storage, last, folder, log.checkpoints[checkpoints[-1]] + 1)
        raise UnreadableLog(f"{failure} Its checkpoint {checkpoints[-1]} may be damaged: restore that from a copy.")
    if log.commits[:1] > [last]:
        raise UnreadableLog(f"{table_in_words(storage, folder)} has lost version {last} to Delta's log clean-up.")
    check_log(storage, last, folder, 0)
    with tempfile.TemporaryDirectory(dir=cache_folder.scratch_folder()) as copy:
        Path(copy, "_delta_log").mkdir()
        for number in range(last + 1):
            Path(copy + log_name(number, "")).write_bytes(storage.read(log_name(number, folder)))
        try:
            return read(storage, DeltaTable(copy), folder)
        except DeltaError:
            raise UnreadableLog(f"{str(failure).rstrip('.')}. {LOG_REMEDY}") from None


def is_panic(error: BaseException) -> bool:
    """Tell whether this is deltalake's panic, as in a child that was forked after its use. It is no `Exception`."""
    return type(error).__name__ == "PanicException"


def open_table(storage: Storage, version: int | None = None, folder: str = INDEX) -> DeltaTable:
    """Open a version of a table, by default the latest. Raises `UnreadableLog` if deltalake cannot."""
    from deltalake import DeltaTable

    try:
        return storage.ask_delta(partial(DeltaTable, storage.path(folder), version, storage.delta_options()))
    except PacklakeError:
        raise
    except Exception as error:
        raise unreadable_index(storage, error, folder) from None


def write_commit(storage: Storage, write: Callable[[], object], is_taken: Callable[[], object]) -> bool:
    """Call `write` until its version exists. Return False if it failed, so that the version may be another writer's."""
    from deltalake.exceptions import DeltaError

    def attempt() -> bool:
        try:
            write()
        except (DeltaError, OSError) as error:
            if is_taken():
                return False
            if storage.is_remote and _VERSION_TAKEN.search(str(error)):
                raise TryAgain("a commit met a conflict (409), yet no other writer has made one") from None
            raise
        return True

    try:
        return storage.ask_delta(attempt)
    except (DeltaError, OSError) as error:
        raise _cannot_commit(storage, error) from None


def last_checkpoint(folder: str) -> str:
    """Return the file, relative to the lake, in which Delta notes a table's newest checkpoint."""
    return f"{folder}/_delta_log/_last_checkpoint"


def sync_commit(storage: Storage, folder: str, version: int) -> None:
    """Make a commit outlast a power cut, with the checkpoint that Delta writes now and then."""
    if not storage.is_remote:
        checkpoint = log_name(version, folder).replace(".json", ".checkpoint.parquet")
        for name in (checkpoint, last_checkpoint(folder)) if storage.stat(checkpoint) else ():
            storage.sync(name)
        storage.sync(log_name(version, folder))


def _cannot_commit(storage: Storage, error: BaseException) -> StorageFailure:
    return StorageFailure(
        f"Cannot commit to the lake {storage.root}: {storage.redact(error)}. "
        "What was committed is safe; mend the cause and run this again."
    )


def explain_panic(error: BaseException) -> None:
    """Raise a PacklakeError if `error` is deltalake's panic after a fork."""
    if is_panic(error):
        raise PacklakeError(
            "Delta Lake cannot write in a process that was forked after its parent had opened a lake. "
            'Write from the parent, or start the process with the "spawn" method.'
        ) from error
