"""Choosing the index files to merge. Every command pays a little for each file, however few rows it has."""

from __future__ import annotations

from collections.abc import Collection

from packlake._lake.index.snapshot import Snapshot

_COMPACTED_ROWS, _COMPACTED_BYTES = 250_000, 64 << 20
# A write that merges on the side should hardly be slower for it.
_ON_THE_SIDE_ROWS, _ON_THE_SIDE_BYTES = 64_000, 16 << 20
_TOLERATED_FILES = 16


def groups_to_compact(snapshot: Snapshot) -> list[list[str]]:
    """Return all small files, oldest first, in groups that each make one file of a good size."""
    groups = _grouped(snapshot, list(snapshot.files), _COMPACTED_ROWS, _COMPACTED_BYTES)
    return [group for group in groups if len(group) > 1]


def due_for_merging(snapshot: Snapshot, taken: Collection[str]) -> list[str]:
    """Return the files that a write should merge on the side, leaving out `taken`. As a rule there are none.

    They are the smallest, and none has most of their rows. So a row's file at least doubles whenever the row is
    copied, and the copying stays in proportion to what is written.
    """
    by_rows = sorted(snapshot.files.keys() - set(taken), key=lambda name: (snapshot.files[name], name))
    groups = _grouped(snapshot, by_rows, _ON_THE_SIDE_ROWS, _ON_THE_SIDE_BYTES)
    if sum(map(len, groups)) < _TOLERATED_FILES:
        return []
    group = groups[0]
    while len(group) > 2 and 2 * snapshot.files[group[-1]] > sum(map(snapshot.files.__getitem__, group)):
        group.pop()
    return group if len(group) > 1 else []


def _grouped(snapshot: Snapshot, names: list[str], most_rows: int, most_bytes: int) -> list[list[str]]:
    """Cut those of the files that are under half of both limits into runs that stay within the limits."""
    groups: list[list[str]] = []
    rows = size = 0
    for name in names:
        if snapshot.files[name] < most_rows // 2 and snapshot.sizes[name] < most_bytes // 2:
            rows, size = rows + snapshot.files[name], size + snapshot.sizes[name]
            if not groups or rows > most_rows or size > most_bytes:
                groups.append([])
                rows, size = snapshot.files[name], snapshot.sizes[name]
            groups[-1].append(name)
    return groups
