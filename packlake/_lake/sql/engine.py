"""A throw-away DuckDB connection that sees one version of the index and nothing else."""

from __future__ import annotations

import errno
import glob
import json
import re
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import lru_cache
from importlib import resources
from itertools import accumulate

import duckdb
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from duckdb.func import FunctionNullHandling, PythonUDFType

from packlake._cores import usable_cores
from packlake._errors import PacklakeError, did_you_mean, listed
from packlake._lake.index.checksums import checksum_in
from packlake._lake.index.later import refuse_if_added_later
from packlake._lake.index.snapshot import Snapshot
from packlake._lake.index.vectors import read_vectors
from packlake._lake.local import cache_folder
from packlake._lake.schema import (
    SHOTS,
    VIDEO_FLAGS,
    as_seen,
    caption_columns,
    has_shots,
    holds_floats,
    is_list,
    is_vector,
    visible,
)
from packlake._lake.sql.duplicates import dedupe_columns, find_successors
from packlake._lake.sql.fits import digest_sql, fitted_columns
from packlake._lake.sql.memory import OutOfMemory, may_limit_memory
from packlake._plan.buckets import Buckets, assign_buckets

Connection = duckdb.DuckDBPyConnection

STORED = "_stored_samples"
"""The rows of `samples` in no certain order, whatever that view has been made into."""
PLACED = "_placed_samples"
"""The same with `_place`, for those who ask `connect` for it."""
SHOWS_CUT_VIDEOS = "_shows_cut_videos()"
"""A macro that is true. Once it is replaced by false, `samples` lacks the videos that have been cut into shots."""
NO_VIDEO_FLAG = "CASE WHEN {kind} != 'video' THEN false END"
"""What SQL sees in one of `VIDEO_FLAGS` where nothing is stored."""

_SETTINGS: dict[str, str | bool | int | float | list[str]] = {
    "autoinstall_known_extensions": False,
    "autoload_known_extensions": False,
    "python_enable_replacements": False,
}
_OURS_TO_SET = ["threads", "memory_limit", "disabled_optimizers"]  # users' SQL cannot hold a SET
_FRUGAL_MB, _FRUGAL_THREADS = 600, 4
_UNKNOWN_COLUMN = re.compile(
    r'(?:Referenced column|does not have a column named|Column) "?([^"\n]+?)"?(?: not found|\n|$)'
)


def quote(name: str) -> str:
    return '"' + name.replace('"', '""') + '"'


def literal(text: str) -> str:
    return "'" + text.replace("'", "''") + "'"


def guarded(sql: str) -> str:
    """Users' SQL as a table. query() takes nothing but a SELECT, and DuckDB may write to every file it may read."""
    return f"query({literal(sql)})"


@contextmanager
def connect(
    snapshot: Snapshot,
    tables: Mapping[str, pa.Table] | None = None,
    *,
    reveal: Sequence[str] = (),
    placed: Mapping[str, int] | None = None,
    within: pa.Table | None = None,
    earlier: Snapshot | None = None,
    frugal: bool = False,
    as_stored: bool = False,
    settings: Mapping[str, str] | None = None,
) -> Iterator[Connection]:
    """With the view `samples`, the macros and `tables`. DuckDB's errors leave as PacklakeError.

    `reveal` adds reserved columns to `samples`; `_file` and `_row` say where in the index a sample lies.
    `placed` has all index files with their rows, and adds the view `PLACED`, whose `_place` counts through those.
    `within` confines `samples` to the rows with its ids, and its other columns replace theirs or join them.
    `earlier` is a second version, seen as `earlier`. With `frugal`, large joins and sorts spill to disk early.
    With `as_stored`, columns of vectors hold their locators. Otherwise they are read for the rows that need them.
    `settings` are DuckDB's own, and replace ours.
    """
    tables = tables or {}
    with (
        tempfile.TemporaryDirectory(dir=cache_folder.scratch_folder()) as spill,
        duckdb.connect(config=_SETTINGS) as db,
    ):
        try:
            db.execute(f"SET temp_directory = {literal(spill)}; SET TimeZone = 'UTC'; SET enable_progress_bar = false")
            if frugal and may_limit_memory.get():
                threads = min(usable_cores(), _FRUGAL_THREADS)
                db.execute(f"SET threads = {threads}; SET memory_limit = '{_FRUGAL_MB + 100 * threads}MB'")
            for name, value in (settings or {}).items():
                db.execute(f"SET {name} = {literal(value)}")
            db.execute(f"CREATE MACRO {SHOWS_CUT_VIDEOS} AS true")
            if placed is None:
                paths = _create_view(db, STORED, snapshot, reveal, as_stored, within=within)
            else:
                paths = _create_view(db, PLACED, snapshot, reveal, as_stored, placed, within)
                db.execute(f"CREATE VIEW {STORED} AS SELECT * EXCLUDE (_place) FROM {PLACED}")
            db.execute(f"CREATE VIEW samples AS FROM {STORED}")
            paths += _create_view(db, "earlier", earlier, reveal, as_stored) if earlier else []
            paths += _offer_subsets(db, snapshot)
            db.execute(f"SET allowed_paths = [{', '.join(map(literal, paths))}]::VARCHAR[]")
            db.create_function(
                "_bucket",
                _bucket,
                ["BIGINT", "BIGINT", "VARCHAR"],
                "VARCHAR",
                type=PythonUDFType.ARROW,
                null_handling=FunctionNullHandling.SPECIAL,
            )
            db.execute(resources.files(__package__).joinpath("macros.sql").read_text("utf-8"))
            db.execute(_mentions_macro(snapshot.schema))
            for name, table in tables.items():
                db.register(name, table)
            db.execute(f"SET Calendar = 'gregorian'; SET allowed_configs = {_OURS_TO_SET}")
            db.execute("SET enable_external_access = false; SET lock_configuration = true")
            yield db
        except (duckdb.Error, OSError, pa.ArrowInvalid) as error:  # a failing stream raises the latter two
            if re.search("No space left|quota exceeded|max_temp_directory_size", str(error)) and not settings:
                raise cache_folder.unusable(OSError(errno.ENOSPC, "")) from None
            columns = visible(snapshot.schema) + [name for table in tables.values() for name in table.schema.names]
            columns += [] if within is None else within.schema.names
            if (unknown := _UNKNOWN_COLUMN.search(str(error))) and unknown[1] not in columns:
                refuse_if_added_later(snapshot, unknown[1])
            failure = (
                OutOfMemory if re.search("Out of Memory Error|maximum total string size", str(error)) else PacklakeError
            )
            raise failure(_reword(str(error), list(dict.fromkeys(columns)))) from None


def computed_on_reading(schema: pa.Schema) -> list[str]:
    """Return the columns in which SQL may see other values than are stored, besides NULL for NaN."""
    return [*VIDEO_FLAGS, *(best for _, best in dedupe_columns(schema)), *(fit for fit, *_ in fitted_columns(schema))]


def _create_view(
    db: Connection,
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
    if readers := [_reader(db, f"_{view}_vectors_{number}", snapshot, one) for number, one in enumerate(vectors)]:
        rows = f"SELECT * REPLACE ({', '.join(readers)}) FROM ({rows})"
    if within is not None and len(within.schema) > 1:
        owners = dict.fromkeys(values, "_lake") | dict.fromkeys(within.schema.names, "_within")
        columns = ", ".join(f"{owner}.{quote(name)}" for name, owner in owners.items())
        rows = f"SELECT {columns} FROM ({rows}) AS _lake JOIN _within USING (id)"
    db.execute(f"CREATE VIEW {view} AS {rows}")
    return list(dict.fromkeys([*paths, *patterns]))


def _offer_subsets(db: Connection, snapshot: Snapshot) -> list[str]:
    """Create the table macro `subset(name)`, and return the paths that it may read. A file is fetched at first use."""

    def locate(names: pa.ChunkedArray) -> pa.Array:
        return pa.array([glob.escape(snapshot.subset_path(name)) for name in names.to_pylist()])

    db.create_function(
        "_subset_file",
        locate,
        ["VARCHAR"],
        "VARCHAR",
        type=PythonUDFType.ARROW,
        null_handling=FunctionNullHandling.SPECIAL,
    )
    db.execute(
        "CREATE MACRO subset(name) AS TABLE SELECT id FROM read_parquet(_subset_file(name), hive_partitioning = false)"
    )
    paths = [snapshot.subset_path(name, fetch=False) for name in snapshot.subsets]
    return [*paths, *map(glob.escape, paths)]


def _mentions_macro(schema: pa.Schema) -> str:
    """Return the SQL that creates `mentions(id, words)`, which searches all caption columns of this schema.

    A macro sees no columns but its arguments, so it looks the captions up. Its table seems to depend on an argument,
    which keeps DuckDB from opening the index files merely to check the definition.
    """
    texts = [
        f"array_to_string({quote(name)}, chr(10))" if is_list(schema.field(name).type) else quote(name)
        for name in caption_columns(schema)
    ]
    found = " OR ".join(f"contains(lower({text}), lower(_words))" for text in texts) or "false"
    table = f"query_table(if(_words IS NULL, '{STORED}', '{STORED}'))"
    return f"CREATE MACRO mentions(_id, _words) AS _id IN (SELECT id FROM {table} WHERE {found})"


def _reader(db: Connection, function: str, snapshot: Snapshot, stored: pa.Field) -> str:
    """Create the function that reads a column's vectors, and return the SQL of that column.

    DuckDB leaves out the calls whose results no part of a query uses.
    """
    field = as_seen(stored)
    locator, result = db.from_arrow(pa.schema([stored, field.with_name("_seen")]).empty_table()).types

    def read(locators: pa.ChunkedArray) -> pa.ChunkedArray:
        return read_vectors(snapshot.storage, field, locators)

    db.create_function(
        function, read, [locator], result, type=PythonUDFType.ARROW, null_handling=FunctionNullHandling.SPECIAL
    )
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


def _bucket(widths: pa.ChunkedArray, heights: pa.ChunkedArray, options: pa.ChunkedArray) -> pa.Array:
    """The loader's own code, so that the two cannot disagree."""
    sizes = [pc.fill_null(side, 0).to_numpy() for side in (widths, heights)]
    chosen = np.zeros((2, len(widths)), dtype=np.int64)
    for text in pc.unique(options).to_pylist():
        rows = pc.equal(options, text).to_numpy(zero_copy_only=False) & (sizes[0] > 0) & (sizes[1] > 0)
        chosen[:, rows] = assign_buckets(_buckets(text), sizes[0][rows], sizes[1][rows])
    return pc.binary_join_element_wise(*(pa.array(side, mask=side == 0).cast(pa.string()) for side in chosen), "x")


@lru_cache(maxsize=64)
def _buckets(options: str) -> Buckets:
    return Buckets(**json.loads(options))


def _reword(message: str, columns: list[str]) -> str:
    if (found := _UNKNOWN_COLUMN.search(message)) and found[1] not in columns:
        name = found[1]
        hint = did_you_mean(name, columns) or " If it is text, put it in single quotes."
        return f'Column "{name}" is not in this lake.{hint} Columns: {listed(columns, 40)}.'
    if ours := re.search(r"PacklakeError: (.*)", message):
        return ours[1]
    if found := re.search(r"(?:No files found|Cannot open file).*?([\w.-]+\.parquet)", message):
        return f"The index file {found[1]} is missing. If a vacuum has just removed it, run this again."
    if found := re.search(r"not provided for the following .*parameters: (\w+)", message):
        return f"The SQL has the placeholder ${found[1]}, and params (--param) lacks its value."
    if re.search(r"No function matches .*?(~~|like|lower|upper|regexp_|_with)\S*\(VARCHAR\[\]", message):
        return (
            "The SQL uses a list of texts, such as `captions`, as one text. mentions(id, 'cat') searches all captions; "
            "for one list, write array_to_string(captions, ' ') ILIKE '%cat%'."
        )
    if found := re.search(r"Subquery returns (\d+) columns - expected 1", message):
        return f"A subquery gives {found[1]} columns where one is needed. Name it, as in id IN (SELECT id FROM …)."
    if "Permission Error" in message:
        return "SQL reads only `samples`. To use another file, pass it in tables= (for packlake query, --table)."
    return "The SQL failed. " + re.sub(r"\s*LINE \d+:.*", "", message, flags=re.DOTALL).strip()
