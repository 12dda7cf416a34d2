"""History, tags, going back to a version, and what differs between two."""

from __future__ import annotations

import json
import re
from dataclasses import replace
from datetime import UTC, datetime
from itertools import islice
from typing import Any

import pyarrow as pa

from packlake._errors import PacklakeError, listed
from packlake._lake.column_types import common_type, is_list
from packlake._lake.index.commits import IndexWriter
from packlake._lake.index.edit import IndexEdit
from packlake._lake.index.log import commits_back_from
from packlake._lake.index.snapshot import SUBSET_TAG, TAGS, Snapshot
from packlake._lake.index.snapshot_reader import read_snapshot
from packlake._lake.schema import VIDEO_FLAGS, is_locator, visible
from packlake._lake.sql.engine import connect
from packlake._lake.sql.quoting import literal, quote
from packlake._lake.sql.views.samples import NO_VIDEO_FLAG
from packlake._lake.store.storage import Storage

_HISTORY = pa.schema(
    [
        ("version", pa.int64()),
        ("time", pa.timestamp("ms", tz="UTC")),
        ("command", pa.string()),
        ("changes", pa.string()),
        ("tags", pa.list_(pa.string())),
        ("kept", pa.bool_()),
    ]
)


def history(snapshot: Snapshot, limit: int | None) -> pa.Table:
    """Return a row for each commit up to this version, newest first, as `Lake.history` describes."""
    latest = read_snapshot(snapshot.storage)
    rows = [
        {
            "version": commit.version,
            "time": datetime.fromtimestamp(commit.time_ms / 1000, UTC),
            "command": commit.command,
            "changes": "; ".join(_in_words(*item) for item in sorted(commit.summary.items()) if item[0] != "record"),
            "tags": sorted(name for name, version in latest.tags.items() if version == commit.version),
            "kept": latest.keeps(commit.version),
        }
        for commit in islice(commits_back_from(snapshot.storage, snapshot.version), limit)
    ]
    return pa.Table.from_pylist(rows, _HISTORY)


def _in_words(name: str, value: Any) -> str:
    shown = listed(value) if isinstance(value, list) else f"{value:,}" if isinstance(value, int) else value
    return f"{name.replace('_', ' ')}: {shown}"


def tag(storage: Storage, name: str, version: int | str, remove: bool) -> int:
    """Name a version or remove a tag. Return the version that the tag names, or named."""
    if str(name).startswith(SUBSET_TAG):
        raise PacklakeError(f'The tag "{name}" belongs to a subset, and goes with it: see packlake subset.')
    if not isinstance(name, str) or not re.fullmatch(r"\w[\w.+-]{0,99}", name) or name.isdecimal():
        raise PacklakeError(f'{name!r} cannot name a tag. Use letters, digits and . _ + -, and not a number: "v1".')
    number = 0

    def prepare(edit: IndexEdit) -> None:
        nonlocal number
        tags = edit.snapshot.tags
        number = edit.snapshot.resolve(name if remove else version)
        if remove:
            del tags[name]
        elif tags.setdefault(name, number) != number:
            raise PacklakeError(
                f'The tag "{name}" already names version {tags[name]}. To move it, remove it first (--remove).'
            )
        if tags != edit.snapshot.tags:
            edit.properties = {TAGS: json.dumps(tags, sort_keys=True)}
            edit.summary = {"removed" if remove else "tagged": f"{name} (version {number})"}

    IndexWriter(storage).transact("tag", prepare)
    return number


def restore(storage: Storage, version: int | str) -> int:
    """Commit the rows and columns of a version again. Delta's own restore would roll back tags and the cutoff too."""

    def prepare(edit: IndexEdit) -> None:
        now = edit.snapshot
        old = read_snapshot(storage, now.resolve(version))
        if gone := [name for name in old.files if name not in now.files and not storage.stat(f"index/{name}")]:
            raise old.unreadable(gone[0], "it is missing")
        edit.schema, edit.format, edit.stores_start_frames = old.schema, old.format, old.stores_start_frames
        edit.removed = now.files.keys() - old.files.keys()
        for name in old.files:
            if name not in now.files:
                edit.include(name, old.files[name], old.sizes[name])
            elif edit.is_reshaped:
                edit.rewrite([name])  # a change of columns replaces all files, and cannot bring one back
        edit.summary = {"to_version": old.version}

    index = IndexWriter(storage)
    index.transact("restore", prepare)
    return index.snapshot.version


def diff(old: Snapshot, new: Snapshot) -> pa.Table:
    """Return the samples that differ between two versions. Only the index files that they do not share are read."""

    def without_shared(side: Snapshot, other: Snapshot) -> Snapshot:
        return replace(side, files={name: rows for name, rows in side.files.items() if name not in other.files})

    tests = []
    for name in dict.fromkeys([*visible(new.schema), *visible(old.schema)]):
        types = [side.schema.field(name).type if name in side.schema.names else None for side in (old, new)]
        values = [_comparable(view, name, kind) for view, kind in zip(("earlier", "samples"), types, strict=True)]
        if name in VIDEO_FLAGS and set(types) == {None, pa.bool_()}:  # the first video changes no image
            side = types.index(None)
            values[side] = NO_VIDEO_FLAG.format(kind=f"{('earlier', 'samples')[side]}.kind")
        if None not in types and common_type(*types) is None:
            differs = f"{values[0]} IS NOT NULL OR {values[1]} IS NOT NULL"
        else:
            differs = " IS DISTINCT FROM ".join(values)
        tests.append(f"CASE WHEN {differs} THEN {literal(name)} END")
    with connect(without_shared(new, old), earlier=without_shared(old, new), as_stored=True) as db:
        return db.sql(
            "FROM (SELECT id, "
            "CASE WHEN earlier.id IS NULL THEN 'added' "
            "WHEN samples.id IS NULL THEN 'removed' ELSE 'changed' END AS change,"
            f" CASE WHEN earlier.id = samples.id THEN [name FOR name IN [{', '.join(tests)}] IF name IS NOT NULL] "
            "ELSE [] END AS columns FROM samples FULL JOIN earlier USING (id)) "
            "WHERE change != 'changed' OR len(columns) > 0 ORDER BY id"
        ).to_arrow_table()


def _comparable(view: str, name: str, kind: pa.DataType | None) -> str:
    """Return SQL for a column's value in which a blob that has only moved is the same blob."""
    column = f"{view}.{quote(name)}"
    if kind is None:
        return "NULL"
    if is_locator(kind):
        identity = "[{0}.checksum, {0}.start_frame]"
        if is_list(kind):
            return f"[{identity.format('locator')} FOR locator IN {column}]"
        return f"CASE WHEN {column}.checksum IS NOT NULL THEN {identity.format(column)} END"
    return column
