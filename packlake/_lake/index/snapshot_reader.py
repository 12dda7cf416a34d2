"""Reading one version of a table from its log, and refusing what packlake would misread."""

from __future__ import annotations

import os
import pickle
import subprocess
import sys
from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING

import pyarrow as pa

from packlake._errors import PacklakeError, StorageFailure
from packlake._lake.index import checksums, other_engines
from packlake._lake.index.delta_table import LOG_REMEDY, is_panic, open_table, replay
from packlake._lake.index.log import (
    INDEX,
    MEND,
    Commit,
    UnreadableLog,
    commits_back_from,
    list_log,
    log_name,
    read_commit,
    state_digest,
    table_in_words,
    unreadable_index,
)
from packlake._lake.index.snapshot import (
    MIN_READER,
    OLDEST_VERSION,
    SUBSETS,
    TAGS,
    VACUUM_CUTOFF,
    Snapshot,
    check_format,
)
from packlake._lake.local import cache_folder
from packlake._lake.remote.secrets import dumps_for_worker
from packlake._lake.schema import with_start_frames
from packlake._lake.store.storage import Storage

if TYPE_CHECKING:
    from deltalake import DeltaTable

_Reading = Callable[[Storage, "DeltaTable", str], "Snapshot"]

_forked_after_delta = False


def _note_fork() -> None:
    global _forked_after_delta
    _forked_after_delta = "deltalake" in sys.modules


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_note_fork)


def is_lake(storage: Storage) -> bool:
    """Tell whether there is a lake at this place."""
    return has_table(storage, INDEX)


def has_table(storage: Storage, folder: str) -> bool:
    """Tell whether a folder of the lake holds a Delta table."""
    return bool(storage.stat(log_name(0, folder), first=True) or list_log(storage, folder).commits)


def read_snapshot(storage: Storage, version: int | str | None = None, folder: str = INDEX) -> Snapshot:
    """Read the latest version of a table, or one by its number or tag. It works in a forked child too."""
    if folder == INDEX and not is_lake(storage):
        raise PacklakeError(f"There is no lake at {storage.root}. Make one with: packlake ingest LAKE SOURCE")
    if not _forked_after_delta:
        try:
            return _read_version(storage, version, folder)
        except BaseException as error:
            if not is_panic(error):  # a panic: forked before packlake was imported
                raise
    return _read_in_subprocess(storage, version, folder)


def _read_version(storage: Storage, version: int | str | None, folder: str) -> Snapshot:
    """Read a version in this process. An earlier one still opens when the latest is refused."""
    if version is not None:
        is_tag = isinstance(version, str) and not version.isdecimal()
        version = _through_log(storage, None, folder, _with_lost_properties if is_tag else _as_logged).resolve(version)
    return _through_log(storage, version, folder, snapshot_of)


def _through_log(storage: Storage, version: int | None, folder: str, read: _Reading) -> Snapshot:
    """Open a version with Delta and `read` it, from the commits alone if a checkpoint is damaged."""
    try:
        return read(storage, open_table(storage, version, folder), folder)
    except UnreadableLog as failure:
        return replay(storage, version, folder, read, failure)


def snapshot_of(storage: Storage, table: DeltaTable, folder: str = INDEX) -> Snapshot:
    """Return the version that `table` is at, unless its log is damaged or packlake would misread it."""
    snapshot = _as_logged(storage, table, folder)
    ours, later = _last_commit_of_ours(snapshot)
    snapshot = _mended(snapshot, ours, later)
    reason = other_engines.why_unreadable(table, snapshot.files, snapshot.schema, is_cache=folder != INDEX)
    is_vouched_for = ours and ours.state and not later  # its writer has looked
    if (
        not (reason or is_vouched_for)
        and folder == INDEX
        and not all(map(checksums.OUR_FILE.fullmatch, snapshot.files))
    ):
        reason = other_engines.why_not_locators(snapshot.schema) or _why_not_samples(snapshot)
    if reason and is_vouched_for:  # so it was not like this
        raise unreadable_index(storage, f"its log is damaged, for it {reason}. {LOG_REMEDY}", folder)
    if reason:
        remedy = "Undo that with the program that did it."
        if ours and later:
            remedy += (
                f' In deltalake, DeltaTable("{storage.path(folder)}").restore({ours.version}) returns to the last '
                "version that packlake wrote."
            )
        raise PacklakeError(f"{table_in_words(storage, folder)} {reason}. {remedy}")
    return snapshot


def _why_not_samples(snapshot: Snapshot) -> str | None:
    """Look at the rows that another engine has written, once on each machine."""
    result = cache_folder.result_path("rows of other engines", snapshot.table_id, sorted(snapshot.files))
    return cache_folder.fill(result, lambda _: {"reason": other_engines.why_not_samples(snapshot.paths)})["reason"]


def _with_lost_properties(storage: Storage, table: DeltaTable, folder: str) -> Snapshot:
    """Return the version that `table` is at, with the tags that another engine has rolled back."""
    snapshot = _as_logged(storage, table, folder)
    return _mended(snapshot, *_last_commit_of_ours(snapshot))


def _as_logged(storage: Storage, table: DeltaTable, folder: str) -> Snapshot:
    """Return what Delta says of the version that `table` is at."""
    try:
        metadata = table.metadata()
        added = pa.table(storage.ask_delta(table.get_add_actions)).select(
            ["modification_time", "path", "num_records", "size_bytes"]
        )
        files = sorted(zip(*(column.to_pylist() for column in added.columns), strict=True))
        schema = pa.schema(table.schema().to_arrow())
    except StorageFailure:
        raise
    except Exception as error:
        raise unreadable_index(storage, error, folder) from None
    properties = dict(metadata.configuration)
    rows = {name: count or 0 for _, name, count, _ in files}
    sizes = {name: size for _, name, _, size in files}
    check_format(storage, properties, MIN_READER)
    seen = with_start_frames(schema)
    snapshot = Snapshot(storage, str(metadata.id), table.version(), seen, rows, properties, sizes, folder)
    return replace(snapshot, stores_start_frames=schema != with_start_frames(schema, False))


def _last_commit_of_ours(snapshot: Snapshot) -> tuple[Commit | None, list[Commit]]:
    """Check the log, and return packlake's last commit and those of other programs since, newest first.

    As a rule that takes one read, since each of our commits has a digest of the version that it makes.
    """
    storage, folder = snapshot.storage, snapshot.folder
    newest = read_commit(storage, snapshot.version, folder)
    if newest.state:
        if newest.state != state_digest(snapshot.sizes, snapshot.schema.names, snapshot.properties):
            reason = f"its log no longer gives what version {newest.version} held. {LOG_REMEDY}"
            raise unreadable_index(storage, reason, folder)
        return newest, []
    log = list_log(storage, folder)
    checkpoint = max((number for number in log.checkpoints.values() if number <= snapshot.version), default=-1)
    ours, later = None, []
    for commit in commits_back_from(storage, snapshot.version, folder, log.commits[0]):
        if not ours and commit.token and commit.command != MEND:
            ours = commit
        elif not ours:
            later.append(commit)
        if ours and commit.version <= checkpoint + 1:
            break
    return ours, later


def _mended(snapshot: Snapshot, ours: Commit | None, later: list[Commit]) -> Snapshot:
    """Return a version with the properties and marks that other engines have dropped since our last commit.

    Delta's restore rolls back the tags and a vacuum's cutoff, and an overwrite may drop the marks of columns.
    """
    if not ours or not any(commit.changes_metadata for commit in later):
        return snapshot
    before = _through_log(snapshot.storage, ours.version, snapshot.folder, _as_logged)
    names = before.properties.keys() & {TAGS, SUBSETS, VACUUM_CUTOFF, OLDEST_VERSION}
    lost = {name: before.properties[name] for name in names if snapshot.properties.get(name) != before.properties[name]}
    is_restored = any(commit.command == "RESTORE" for commit in later)  # then the marks are those of that version
    marks = {} if is_restored else other_engines.lost_marks(before.schema, snapshot.schema)
    schema = other_engines.with_marks(snapshot.schema, marks)
    return replace(
        snapshot, schema=schema, properties=snapshot.properties | lost, lost_properties=lost, lost_marks=marks
    )


def _read_in_subprocess(storage: Storage, version: int | str | None, folder: str) -> Snapshot:
    """Read a version in a fresh interpreter, since deltalake panics in a child forked after it was used."""
    script = f"from {__name__} import _answer_parent; _answer_parent()"
    done = subprocess.run(
        [sys.executable, "-P", "-c", script],
        input=dumps_for_worker((storage, version, folder)),
        capture_output=True,
        env=os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))},
    )
    if done.returncode:
        raise unreadable_index(storage, done.stderr.decode()[-2000:], folder)
    answer = pickle.loads(done.stdout)
    if isinstance(answer, PacklakeError):
        raise answer
    return answer


def _answer_parent() -> None:
    """Serve `_read_in_subprocess`: the question comes on stdin, with the secrets, and the answer goes to stdout."""
    answer: Snapshot | PacklakeError
    try:
        answer = read_snapshot(*pickle.load(sys.stdin.buffer))
    except PacklakeError as error:
        answer = error
    pickle.dump(answer, sys.stdout.buffer)
