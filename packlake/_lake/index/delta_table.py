"""Opening a table with deltalake, also when a checkpoint of its log is damaged."""

from __future__ import annotations

import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

from packlake._errors import PacklakeError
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
from packlake._lake.store.storage import Storage

if TYPE_CHECKING:
    from deltalake import DeltaTable

T = TypeVar("T")

LOG_REMEDY = "Restore its folder _delta_log from a copy."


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
