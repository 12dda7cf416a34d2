"""Every place in the index that points to a blob."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import AbstractContextManager
from dataclasses import replace
from itertools import groupby
from typing import Any

import pyarrow as pa

from packlake._lake.index.arrays import with_items
from packlake._lake.index.snapshot import Snapshot
from packlake._lake.remote.retry import RequestThreads
from packlake._lake.schema import LOCATOR, SCHEMA, blob_fields, is_list
from packlake._lake.sql.engine import Connection, connect, literal, quote
from packlake._lake.store.blobs import checksum, fetch_blob, mismatch
from packlake._lake.store.compressed import file_of
from packlake._lake.store.ranges import ABSENT, Lost, Range, cut, fetch, merged, stored_range
from packlake._lake.store.storage import Storage
from packlake._media.file_bytes import HELD_BYTES, Bytes

Row = dict[str, Any]
_READERS = 8
_AHEAD_BYTES = 128 << 20  # one page of a linked file may hold a thousand pictures


def connect_table(
    snapshot: Snapshot,
    tables: Mapping[str, pa.Table] | None = None,
    *,
    reveal: Sequence[str] = ("_frame_index",),
    earlier: Snapshot | None = None,
) -> AbstractContextManager[Connection]:
    """A frugal connection in which `samples` holds the rows of the index, or those of a cache."""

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


def references_sql(schema: pa.Schema, *further: str) -> str:
    """A row per stored blob of a sample: `id`, `column`, the locator's fields, and `further` expressions."""
    parts = []
    for field in blob_fields(schema):
        value = f"unnest({quote(field.name)})" if is_list(field.type) else quote(field.name)
        value += ".blob" if field.name == "_frame_index" else ""
        columns = ", ".join(["id", f'{literal(field.name)} AS "column"', *further, f"{value} AS _locator"])
        parts.append(f"SELECT {columns} FROM samples")
    stored = f"WHERE _locator.pack != {literal(ABSENT)}"
    return f"SELECT * EXCLUDE (_locator), _locator.* FROM ({' UNION ALL '.join(parts)}) {stored}"


def rows_by_pack(reader: pa.RecordBatchReader) -> Iterator[tuple[str, list[Row]]]:
    """Gather a stream that is sorted by `pack`."""
    rows = (row for batch in reader for row in batch.to_pylist())
    return ((pack, list(own)) for pack, own in groupby(rows, key=lambda row: row["pack"]))


def range_in(row: Row) -> Range:
    return Range(row["pack"], row["offset"], row["size"])


def read_checked(storage: Storage, rows: Iterable[Row]) -> Iterator[tuple[list[Row], Bytes | str]]:
    """Each blob once, with the rows that point to it: its bytes, or what is wrong with them. No cache is asked."""

    def read(span: Range, inside: list[list[Row]]) -> list[tuple[list[Row], Bytes | str]]:
        wanted = [range_in(own[0]) for own in inside]
        try:
            is_large = span.size > HELD_BYTES and wanted[0] == span
            blobs = (
                [fetch_blob(storage, one) for one in wanted] if is_large else cut(fetch(storage, span), span, wanted)
            )
            return [
                (own, blob if checksum(blob) == own[0]["checksum"] else mismatch(storage, span.pack))
                for own, blob in zip(inside, blobs, strict=True)
            ]
        except Lost as error:
            if len(inside) == 1 or error.reason.endswith("is missing"):
                return [(own, error.reason) for own in inside]
            return [result for own in inside for result in read(stored_range(range_in(own[0])), [own])]

    waiting: deque[tuple[Future[list[tuple[list[Row], Bytes | str]]], int]] = deque()
    with RequestThreads(_READERS) as pool:
        for _, of_pack in groupby(rows, key=lambda row: file_of(row["pack"])):
            sharing: dict[Range, dict[int, list[Row]]] = {}
            for row in of_pack:
                sharing.setdefault(range_in(row), {}).setdefault(row["checksum"], []).append(row)
            for span, inside in merged(sharing):
                blobs = [own for one in inside for own in sharing[one].values()]
                waiting.append((pool.submit(read, span, blobs), span.size))
                while len(waiting) > _READERS or sum(size for _, size in list(waiting)[1:]) > _AHEAD_BYTES:
                    yield from waiting.popleft()[0].result()
        while waiting:
            yield from waiting.popleft()[0].result()


def map_locators(array: pa.Array, change: Callable[[pa.StructArray], pa.StructArray]) -> pa.Array:
    """The same values, with `change` applied to the locators at whatever depth they lie."""
    if array.type == LOCATOR:
        return change(array)
    if is_list(array.type):
        return with_items(array, map_locators(array.flatten(), change))
    if pa.types.is_struct(array.type):
        children = [map_locators(child, change) for child in array.flatten()]
        return pa.StructArray.from_arrays(children, fields=list(array.type), mask=array.is_null())
    return array
