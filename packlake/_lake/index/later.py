"""Explaining a column that a subset or another old version lacks, and the lake has now."""

from __future__ import annotations

from packlake._errors import PacklakeError
from packlake._lake.column_names import find_column
from packlake._lake.index.log import INDEX
from packlake._lake.index.snapshot import Snapshot
from packlake._lake.index.snapshot_reader import read_snapshot
from packlake._lake.schema import visible


def refuse_if_added_later(snapshot: Snapshot, column: object) -> None:
    """Raise an error that says so if this version lacks a column of the latest one."""
    if snapshot.folder != INDEX or find_column(str(column), snapshot.schema.names):
        return
    if found := find_column(str(column), visible(read_snapshot(snapshot.storage).schema)):
        raise PacklakeError(
            f'The column "{found}" was added after version {snapshot.version}, which these rows are of. For the same '
            "samples as they are now, write lake.select(\"id IN (FROM earlier)\", tables={'earlier': selection})."
        ) from None
