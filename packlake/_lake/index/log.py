"""Reading the commits in Delta's log."""

from __future__ import annotations

import json
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, NamedTuple

from packlake._lake.index.snapshot import INDEX, log_name, unreadable_index
from packlake._lake.store.storage import Storage

_AT_ONCE = 32


class Commit(NamedTuple):
    version: int
    time_ms: int
    command: str
    """Ours, or Delta's name for what another program did."""
    summary: dict[str, Any]
    token: str | None
    """By which a writer knows its own commit."""
    removed: dict[str, int]
    """Index file → its bytes, or 0 where the log does not say."""


def read_commit(storage: Storage, version: int, folder: str = INDEX) -> Commit:
    name = log_name(version, folder)
    try:
        actions = [json.loads(line) for line in storage.read(name).splitlines() if line.strip()]
    except (FileNotFoundError, ValueError):
        raise unreadable_index(storage, f"{name} is missing or damaged; restore it from a copy.", folder) from None
    info: dict[str, Any] = next((action["commitInfo"] for action in actions if "commitInfo" in action), {})
    summary = dict(info.get("packlake") or {})
    command = summary.pop("command", "create" if version == 0 else info.get("operation", "unknown"))
    token = summary.pop("token", None)
    removed = {one["path"]: one.get("size") or 0 for action in actions if (one := action.get("remove"))}
    if "timestamp" not in info and (stat := storage.stat(name)):
        info["timestamp"] = stat.modified_ns // 1_000_000
    return Commit(version, info["timestamp"], command, summary, token, removed)


def commits_back_from(storage: Storage, version: int, folder: str = INDEX) -> Iterator[Commit]:
    read = partial(read_commit, storage, folder=folder)
    with ThreadPoolExecutor(_AT_ONCE if storage.is_remote else 1) as pool:
        for newest in range(version, -1, -_AT_ONCE):
            yield from pool.map(read, range(newest, max(-1, newest - _AT_ONCE), -1))
