"""Creating the view of a version's samples from its index files."""

from __future__ import annotations

import glob
from collections.abc import Mapping, Sequence
from itertools import accumulate

import pyarrow as pa
from duckdb import DuckDBPyConnection

from packlake._lake.column_types import holds_floats
from packlake._lake.index.checksums import checksum_in
from packlake._lake.index.snapshot import Snapshot
from packlake._lake.schema import SHOTS, VIDEO_FLAGS, as_seen, has_shots, is_vector, visible
from packlake._lake.sql.functions import create_function
from packlake._lake.sql.quoting import literal, quote
from packlake._lake.sql.views.caption_fits import digest_sql, fitted_columns
from packlake._lake.sql.views.duplicates import dedupe_columns, find_successors

STORED = "_stored_samples"
"""The rows of `samples` in no certain order, whatever that view has been made into."""
PLACED = "_placed_samples"
"""The same with `_place`, for those who ask `connect` for it."""
SHOWS_CUT_VIDEOS = "_shows_cut_videos()"
"""A macro that is true. Once it is replaced by false, `samples` lacks the videos that have been cut into shots."""
NO_VIDEO_FLAG = "CASE WHEN {kind} != 'video' THEN false END"
"""What SQL sees in one of `VIDEO_FLAGS` where nothing is stored."""


def computed_on_reading(schema: pa.Schema) -> list[str]:
    """Return the columns in which SQL may see other values than are stored, besides NULL for NaN."""
    return [*VIDEO_FLAGS, *(best for _, best in dedupe_columns(schema)), *(fit for fit, *_ in fitted_columns(schema))]


def create_samples_view(
    db: DuckDBPyConnection,
    view: str,
    snapshot: Snapshot,
    reveal: Sequence[str],
    as_stored: bool,
    placed: Mapping[str, int] | None = None,
    within: pa.Table | None = None,
) -> list[str]:
    """Create the view of a version's live rows, and return the paths that DuckDB must be allowed to read for it."""
    # The empty table supplies the columns that no file holds yet.
    db.register(f"_{view}_schema", snapshot.schema.empty_table())
    rows = f"SELECT *, NULL::VARCHAR AS _file, NULL::BIGINT AS _row FROM _{view}_schema"
    paths = snapshot.paths
    patterns = list(map(glob.escape, paths))  # DuckDB takes every path for a pattern
    # Files that have a checksum were written without NaN. Statistics do not tell of it, so DuckDB must be warned.
    may_hold_nan = not all(map(checksum_in, snapshot.files))
    if paths:
        prefix = paths[0].removesuffix(next(iter(snapshot.files)))
        rows += (
            f" UNION ALL BY NAME SELECT *, substr(_path, {len(prefix) + 1}) AS _file, file_row_number AS _row"
            f" FROM read_parquet([{', '.join(map(literal, patterns))}], union_by_name = true,"
            f" hive_partitioning = false, filename = '_path', can_have_nan = {may_hold_nan})"
        )
    values = {name: quote(name) for name in [*visible(snapshot.schema), *reveal]}
    for field in snapshot.schema:
        if field.name in values and may_hold_nan:
            values[field.name] = _without_nan(quote(field.name), field.type)
        if field.name in VIDEO_FLAGS and field.type == pa.bool_():
            values[field.name] = f"coalesce({quote(field.name)}, {NO_VIDEO_FLAG.format(kind='kind')})"
    for fit, captions, digest in fitted_columns(snapshot.schema):
        now = digest_sql(snapshot.schema.field(captions)) if captions in values else "NULL"
        values[fit] = f"CASE WHEN {quote(digest)} = {now} THEN {values[fit]} END"
    if placed is not None:
        names, starts = ", ".join(map(literal, placed)), list(accumulate(placed.values(), initial=0))
        values["_place"] = f"({starts}::BIGINT[])[list_position([{names}]::VARCHAR[], _file)] + _row"
    columns = ", ".join(f"{value} AS {quote(name)}" for name, value in values.items())
    rows = f"SELECT {columns} FROM ({rows}) WHERE _deleted IS NOT true"
    for number, (group, best) in enumerate(dedupe_columns(snapshot.schema)):
        if len(successors := find_successors(db, snapshot, rows, quote(group), quote(best))):
            db.register(name := f"_{view}_successors_{number}", successors)
            rows = f"SELECT * REPLACE ({quote(best)} OR id IN (FROM {name}) AS {quote(best)}) FROM ({rows})"
    if has_shots(snapshot.schema):
        rows = f"FROM ({rows}) WHERE {SHOWS_CUT_VIDEOS} OR {SHOTS} IS NULL"
    if within is not None:  # before the vectors, so that only those of these rows are read
        db.register("_within", within)
        rows = f"FROM ({rows}) SEMI JOIN _within USING (id)"
    vectors = [] if as_stored else [field for field in snapshot.schema if is_vector(field) and field.name in values]
    if readers := [
        _vector_reader(db, f"_{view}_vectors_{number}", snapshot, stored) for number, stored in enumerate(vectors)
    ]:
        rows = f"SELECT * REPLACE ({', '.join(readers)}) FROM ({rows})"
    if within is not None and len(within.schema) > 1:
        owners = dict.fromkeys(values, "_lake") | dict.fromkeys(within.schema.names, "_within")
        columns = ", ".join(f"{owner}.{quote(name)}" for name, owner in owners.items())
        rows = f"SELECT {columns} FROM ({rows}) AS _lake JOIN _within USING (id)"
    db.execute(f"CREATE VIEW {view} AS {rows}")
    return list(dict.fromkeys([*paths, *patterns]))


def _vector_reader(db: DuckDBPyConnection, function: str, snapshot: Snapshot, stored: pa.Field) -> str:
    """Create the function that reads a column's vectors, and return the SQL of that column.

    DuckDB leaves out the calls whose results no part of a query uses.
    """
    from packlake._lake.index.vectors import read_vectors

    field = as_seen(stored)
    locator, result = db.from_arrow(pa.schema([stored, field.with_name("_seen")]).empty_table()).types

    def read(locators: pa.ChunkedArray) -> pa.ChunkedArray:
        return read_vectors(snapshot.storage, field, locators)

    create_function(db, function, read, [locator], result)
    return f"{function}({quote(field.name)}) AS {quote(field.name)}"


def _without_nan(value: str, kind: pa.DataType) -> str:
    """Return SQL for a value with NULL in place of each NaN, which DuckDB would rank above every number."""
    if not holds_floats(kind):
        return value
    if pa.types.is_floating(kind):
        return f"CASE WHEN isnan({value}) THEN NULL ELSE {value} END"
    if pa.types.is_list(kind):
        return f"list_transform({value}, lambda _item: {_without_nan('_item', kind.value_type)})"
    fields = (f"{quote(field.name)} := {_without_nan(f'{value}[{literal(field.name)}]', field.type)}" for field in kind)
    return f"CASE WHEN {value} IS NOT NULL THEN struct_pack({', '.join(fields)}) END"
