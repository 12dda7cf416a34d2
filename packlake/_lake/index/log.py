"""Reading the commits in Delta's log, and noticing damage to it that Delta passes over."""

from __future__ import annotations

import json
import re
from collections.abc import Iterable, Iterator, Mapping
from functools import partial
from typing import Any, NamedTuple

import xxhash

from packlake._errors import PacklakeError
from packlake._lake.local.threads import RequestThreads
from packlake._lake.store.storage import Storage

INDEX = "index"
"""The folder of the samples' table. Each cache of tensors is a table of the same make in another."""
STATE = "packlakeState"
"""The key in a commit's `commitInfo` of the `state_digest` that the table has after it."""
MEND = "mend"
"""The command of a commit that only puts back a property or a mark which another engine has dropped."""

_AT_ONCE = 32


class UnreadableLog(PacklakeError):
    """A table's log is damaged: a commit, or a checkpoint."""


class Commit(NamedTuple):
    """What packlake reads of one commit in a table's log."""

    version: int
    time_ms: int
    command: str
    """The name of our command, or Delta's name for what another program did."""
    summary: dict[str, Any]
    token: str | None
    """The random text by which a writer knows its own commit. Other programs write none."""
    removed: dict[str, int]
    """Index file → its bytes, or 0 where the log does not say."""
    state: str | None
    """The `state_digest` after it. The first release wrote none."""
    changes_metadata: bool


class LogListing(NamedTuple):
    """What the folder of a log holds."""

    commits: list[int]
    """Their versions, in rising order. Delta's clean-up removes the oldest."""
    checkpoints: dict[str, int]
    """File, relative to the lake → its version."""


def log_name(version: int, folder: str = INDEX) -> str:
    """Return the file of a commit, relative to the lake."""
    return f"{folder}/_delta_log/{version:020d}.json"


def list_log(storage: Storage, folder: str) -> LogListing:
    """List the commits and checkpoints of a table."""
    names = storage.names(f"{folder}/_delta_log")
    checkpoints = (name for name in names if re.fullmatch(r"\d{20}\.checkpoint\..*(parquet|json)", name))
    return LogListing(
        sorted(int(name[:20]) for name in names if re.fullmatch(r"\d{20}\.json", name)),
        {f"{folder}/_delta_log/{name}": int(name[:20]) for name in checkpoints},
    )


def state_digest(sizes: Mapping[str, int], columns: Iterable[str], properties: Mapping[str, str]) -> str:
    """Return a digest of a version's files, columns and our properties, by which to tell that a log still gives it."""
    ours = {key: value for key, value in properties.items() if key.startswith("packlake.")}
    return xxhash.xxh3_64_hexdigest(json.dumps([sizes, sorted(columns), ours], sort_keys=True).encode())


def unreadable_index(storage: Storage, reason: object, folder: str = INDEX) -> UnreadableLog:
    """Return the error to raise for a table whose log cannot be read."""
    return UnreadableLog(f"{table_in_words(storage, folder)} cannot be read: {storage.redact(reason)}")


def table_in_words(storage: Storage, folder: str) -> str:
    """Return a table's name as the subject of a message."""
    return f"The {'index' if folder == INDEX else f'table {folder}'} of the lake {storage.root}"


def read_commit(storage: Storage, version: int, folder: str = INDEX) -> Commit:
    """Read one commit. Delta takes an empty file for a commit that changes nothing, and so hides what it held."""
    name = log_name(version, folder)
    try:
        actions = [json.loads(line) for line in storage.read(name).splitlines() if line.strip()]
        info: dict[str, Any] = next((action["commitInfo"] for action in actions if "commitInfo" in action), {})
        summary = dict(info.get("packlake") or {})
        removed = {gone["path"]: gone.get("size") or 0 for action in actions if (gone := action.get("remove"))}
        fault = "is empty" if not actions else "is cut off" if summary and len(actions) == 1 else None
    except FileNotFoundError:
        fault = "is missing"
    except (ValueError, KeyError, TypeError, AttributeError):
        fault = "is damaged"
    if fault:
        remedy = "Restore it from a copy; if it is the last commit, deleting it gives up just that change."
        raise unreadable_index(storage, f"the commit {name} {fault}. {remedy}", folder)
    command = summary.pop("command", "create" if version == 0 else info.get("operation", "unknown"))
    token = summary.pop("token", None)
    if "timestamp" not in info and (stat := storage.stat(name)):
        info["timestamp"] = stat.modified_ns // 1_000_000
    changes_metadata = any("metaData" in action for action in actions)
    return Commit(version, info["timestamp"], command, summary, token, removed, info.get(STATE), changes_metadata)


def commits_back_from(
    storage: Storage, version: int, folder: str = INDEX, first: int | None = None
) -> Iterator[Commit]:
    """Yield the commits from `version` down to `first`, which by default is the oldest that the log still holds."""
    if first is None:
        first = 0 if storage.stat(log_name(0, folder)) else min(list_log(storage, folder).commits, default=version + 1)
    read = partial(read_commit, storage, folder=folder)
    if not storage.is_remote:
        yield from map(read, range(version, first - 1, -1))
        return
    with RequestThreads(_AT_ONCE) as pool:
        for newest in range(version, first - 1, -_AT_ONCE):
            yield from pool.map(read, range(newest, max(first - 1, newest - _AT_ONCE), -1))


def check_log(storage: Storage, version: int, folder: str = INDEX, first: int | None = None) -> None:
    """Raise UnreadableLog for the newest of these commits that is missing or damaged."""
    for _ in commits_back_from(storage, version, folder, first):
        pass
