"""Pointing locators at the new places of their blobs."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import pyarrow as pa
import pyarrow.compute as pc

from packlake._lake.column_types import is_list
from packlake._lake.index.arrays import with_items
from packlake._lake.index.edit import IndexEdit
from packlake._lake.index.files import read_index_file
from packlake._lake.schema import LOCATOR, blob_fields, locators_in
from packlake._lake.sql.quoting import literal
from packlake._lake.sql.references import connect_table, references_sql
from packlake._lake.store.byte_ranges import ABSENT

IDENTITY = ("pack", "offset", "checksum")
"""What names a blob's old place. A linked file may have held other bytes at the same place before."""


def follow_moved_videos(edit: IndexEdit) -> None:
    """Take the ranges that no ingest has made, such as shots, to where an ingest has put their video."""
    with connect_table(edit.snapshot, reveal=("_frame_index", "_origin")) as db:
        references = references_sql(edit.schema, "source", "_origin IS NOT NULL AS is_ingested", with_absent=True)
        moves = db.sql(
            "WITH places AS ("
            '  SELECT source, pack, "offset", size, checksum, bool_or(is_ingested) AS is_ingested'
            f" FROM ({references}) WHERE kind IN ('video', 'frame_index') GROUP BY ALL"
            f"), kept AS (FROM places WHERE is_ingested AND pack != {literal(ABSENT)}) "
            "SELECT DISTINCT ON (old) concat_ws(':', lost.pack, lost.\"offset\", lost.checksum) AS old,"
            ' kept.pack, kept."offset" FROM places AS lost JOIN kept USING (source, size, checksum) '
            'WHERE (lost.pack, lost."offset") NOT IN (SELECT (pack, "offset") FROM kept) ORDER BY ALL'
        ).to_arrow_table()
    if len(moves):
        repoint(edit, moves)
        edit.summary = {"blobs_followed": len(moves)}


def repoint(edit: IndexEdit, moves: pa.Table) -> None:
    """Give the `pack` and `offset` in `moves` to each locator whose `IDENTITY`, joined by colons, is its `old`."""
    blob_columns = pa.schema(blob_fields(edit.schema))
    old_packs = pc.unique(pc.replace_substring_regex(moves["old"], r":\d+:-?\d+$", ""))
    for name in edit.snapshot.files:
        locators = locators_in(read_index_file(edit.snapshot, name, blob_columns))
        if any(pc.any(pc.is_in(found.field("pack"), old_packs)).as_py() for found in locators):
            table = edit.read(name)
            for column in blob_columns:
                chunks = [_map_locators(chunk, partial(_moved, moves)) for chunk in table[column.name].chunks]
                place = table.schema.get_field_index(column.name)
                table = table.set_column(place, column, pa.chunked_array(chunks, column.type))
            edit.replace(name, table)


def _moved(moves: pa.Table, locators: pa.StructArray) -> pa.StructArray:
    """Return the locators with their new places, where `moves` has one."""
    fields = dict(zip(LOCATOR.names, locators.flatten(), strict=True))
    old = pc.binary_join_element_wise(*(fields[key].cast(pa.string()) for key in IDENTITY), ":")
    new = moves.take(pc.index_in(old, moves["old"].combine_chunks()))
    fields |= {key: pc.coalesce(new[key].combine_chunks(), fields[key]) for key in ("pack", "offset")}
    return pa.StructArray.from_arrays(list(fields.values()), fields=list(LOCATOR), mask=locators.is_null())


def _map_locators(array: pa.Array, change: Callable[[pa.StructArray], pa.StructArray]) -> pa.Array:
    """Return the same values, with `change` applied to the locators at whatever depth they lie."""
    if array.type == LOCATOR:
        return change(array)
    if is_list(array.type):
        return with_items(array, _map_locators(array.flatten(), change))
    if pa.types.is_struct(array.type):
        children = [_map_locators(child, change) for child in array.flatten()]
        return pa.StructArray.from_arrays(children, fields=list(array.type), mask=array.is_null())
    return array
