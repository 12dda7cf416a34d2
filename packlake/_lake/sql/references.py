"""Querying every place in a table that points to a blob, in the index or in a cache's table alike."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace

import pyarrow as pa

from packlake._lake.column_types import is_list
from packlake._lake.index.snapshot import Snapshot
from packlake._lake.schema import SCHEMA, blob_fields
from packlake._lake.sql.engine import Connection, connect
from packlake._lake.sql.quoting import literal, quote
from packlake._lake.store.byte_ranges import ABSENT


def connect_table(
    snapshot: Snapshot,
    tables: Mapping[str, pa.Table] | None = None,
    *,
    reveal: Sequence[str] = ("_frame_index",),
    earlier: Snapshot | None = None,
) -> AbstractContextManager[Connection]:
    """Open a frugal connection in which `samples` holds the rows of the index, or those of a cache."""

    def as_samples(table: Snapshot) -> Snapshot:
        lacking = [SCHEMA.field(name) for name in ("_deleted", "_frame_index") if name not in table.schema.names]
        return replace(table, schema=pa.schema([*table.schema, *lacking]))

    return connect(
        as_samples(snapshot),
        tables,
        reveal=reveal,
        earlier=earlier and as_samples(earlier),
        frugal=True,
        as_stored=True,
    )


def references_sql(schema: pa.Schema, *further: str, with_absent: bool = False) -> str:
    """Return SQL for a row per stored blob: `id`, `column`, the locator's fields, and `further` expressions.

    `with_absent` adds the blobs that an export has left out.
    """
    selects = []
    for field in blob_fields(schema):
        value = f"unnest({quote(field.name)})" if is_list(field.type) else quote(field.name)
        value += ".blob" if field.name == "_frame_index" else ""
        columns = ", ".join(["id", f'{literal(field.name)} AS "column"', *further, f"{value} AS _locator"])
        selects.append(f"SELECT {columns} FROM samples")
    stored = "WHERE _locator.pack " + ("IS NOT NULL" if with_absent else f"!= {literal(ABSENT)}")
    return f"SELECT * EXCLUDE (_locator), _locator.* FROM ({' UNION ALL '.join(selects)}) {stored}"
