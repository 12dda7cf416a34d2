"""Getting one commit through deltalake and onto the disk, and saying why when that fails."""

from __future__ import annotations

import re
from collections.abc import Callable

from deltalake.exceptions import DeltaError

from packlake._errors import PacklakeError, StorageFailure
from packlake._lake.index.delta_table import is_panic
from packlake._lake.index.log import log_name
from packlake._lake.local.retry import TryAgain
from packlake._lake.store.storage import Storage

_VERSION_TAKEN = re.compile(r"already exists|Invalid table version|Failed to commit transaction: \d")


def write_commit(storage: Storage, write: Callable[[], object], is_taken: Callable[[], object]) -> bool:
    """Call `write` until its version exists. Return False if it failed, so that the version may be another writer's."""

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
