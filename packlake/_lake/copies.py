"""A computed column of blobs: each made from a sample's media, and emptied when that media changes."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from packlake._errors import PacklakeError
from packlake._lake import schema
from packlake._lake.index import Edit, patch, read_index_file
from packlake._lake.snapshot import Snapshot


def checked_column(snapshot: Snapshot, name: str) -> str:
    """The lake's spelling of a column that is new, or already holds copies."""
    known = schema.find_column(name, snapshot.schema.names)
    if known is None and schema.user_column(schema.clean_name(name)) == name:
        return name
    if (
        known
        and schema.has_mark(field := snapshot.schema.field(known), schema.COMPUTED)
        and field.type == schema.LOCATOR
    ):
        return known
    raise PacklakeError(f'"{name}" cannot hold the copies: that name is taken or not allowed. Choose another --name.')


def originals(snapshot: Snapshot, column: str) -> Iterator[dict[str, Any]]:
    """id, hash, media and the present `copy` of every sample, one index file after another."""
    fields = [snapshot.schema.field(name) for name in ("id", "hash", "media", "_deleted")]
    for name in snapshot.files:
        table = read_index_file(snapshot, name, pa.schema([*fields, (column, schema.LOCATOR)]))
        live = table.filter(pc.invert(pc.fill_null(table["_deleted"], False))).rename_columns({column: "copy"})
        for batch in live.to_batches(4096):
            yield from batch.to_pylist()


def set_copies(edit: Edit, column: str, copies: list[dict[str, Any]]) -> int:
    """From rows of id, hash and copy. Samples that have changed or gone since are passed over; returns the others."""
    checked_column(edit.snapshot, column)
    if column not in edit.schema.names:
        marks = {schema.BLOB: b"true", schema.COMPUTED: b"true"}
        edit.schema = edit.schema.append(pa.field(column, schema.LOCATOR, metadata=marks))
    given = pa.Table.from_pylist(copies, pa.schema({"id": pa.string(), "hash": pa.string(), "copy": schema.LOCATOR}))
    only_ids, total = pa.schema([edit.schema.field("id")]), 0
    for name in edit.snapshot.files:
        places = pc.index_in(read_index_file(edit.snapshot, name, only_ids)["id"], given["id"])
        if places.null_count == len(places):
            continue
        table, theirs = edit.read(name), given.take(places)
        live = pc.invert(pc.fill_null(table["_deleted"], False))
        rows = pc.indices_nonzero(pc.fill_null(pc.and_(pc.equal(table["hash"], theirs["hash"]), live), False))
        edit.replace(name, patch(table, rows.to_numpy(), pa.table({column: theirs["copy"].take(rows)})))
        total += len(rows)
    edit.summary = {"columns": [column], "changed": total}
    return total
