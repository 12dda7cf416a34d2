"""Deleting samples. Each leaves a tombstone, by which ingest knows not to take it in again."""

from __future__ import annotations

from dataclasses import dataclass

import pyarrow as pa

from packlake._lake.edit.locating import ArrowTables, as_condition, rows_by_file
from packlake._lake.index.arrays import patch
from packlake._lake.index.commits import IndexWriter
from packlake._lake.index.edit import IndexEdit
from packlake._lake.sql.engine import connect
from packlake._lake.sql.memory import BATCH_ROWS, with_enough_memory
from packlake._lake.store.storage import Storage

# All else of a deleted sample is emptied, so that a later compact and vacuum leave only what ingest knows it again by.
_IN_A_TOMBSTONE = ("id", "source", "key", "shard", "hash", "_origin", "_input", "_stamp")


@dataclass
class DeleteReport:
    """What `delete` did."""

    deleted: int = 0
    """How many samples were deleted."""
    version: int = 0
    """The lake's version afterwards."""


def tombstone_values(columns: pa.Schema, count: int) -> pa.Table:
    """Return the values that make tombstones of so many rows."""
    values = {field.name: pa.nulls(count, field.type) for field in columns if field.name not in _IN_A_TOMBSTONE}
    return pa.table(values | {"_deleted": pa.repeat(True, count)})


def delete(storage: Storage, where: str, tables: ArrowTables) -> DeleteReport:
    """Make tombstones of the samples that a condition or a SELECT keeps, in one commit."""
    index, report = IndexWriter(storage), DeleteReport()

    def prepare(edit: IndexEdit) -> None:
        report.deleted = 0
        with connect(edit.snapshot, tables, reveal=("_file", "_row"), frugal=True) as db:
            found = db.sql(f"SELECT _file, _row FROM samples WHERE {as_condition(db, where)} ORDER BY _file")
            for name, rows in rows_by_file(found.to_arrow_reader(BATCH_ROWS)):
                tombstones = tombstone_values(edit.schema, len(rows))
                edit.replace(name, patch(edit.read(name), rows["_row"].to_numpy(), tombstones))
                report.deleted += len(rows)
        edit.summary = {"deleted": report.deleted}

    with_enough_memory(index.transact, "delete", prepare)
    report.version = index.snapshot.version
    return report
