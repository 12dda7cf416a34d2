"""A throw-away DuckDB connection that sees one version of the index and nothing else."""

from __future__ import annotations

import errno
import re
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from importlib import resources

import duckdb
import pyarrow as pa
from duckdb.func import FunctionNullHandling, PythonUDFType

from packlake._common.cores import usable_cores
from packlake._errors import PacklakeError
from packlake._lake.index.later import refuse_if_added_later
from packlake._lake.index.snapshot import Snapshot
from packlake._lake.local import cache_folder
from packlake._lake.schema import visible
from packlake._lake.sql.failures import _UNKNOWN_COLUMN, _reword
from packlake._lake.sql.functions import _bucket, _mentions_macro, _offer_subsets
from packlake._lake.sql.memory import OutOfMemory, may_limit_memory
from packlake._lake.sql.quoting import literal
from packlake._lake.sql.views.samples import PLACED, SHOWS_CUT_VIDEOS, STORED, create_samples_view

Connection = duckdb.DuckDBPyConnection

_SETTINGS: dict[str, str | bool | int | float | list[str]] = {
    "autoinstall_known_extensions": False,
    "autoload_known_extensions": False,
    "python_enable_replacements": False,
}
_OURS_TO_SET = ["threads", "memory_limit", "disabled_optimizers"]  # users' SQL cannot hold a SET
_FRUGAL_MB, _FRUGAL_THREADS = 600, 4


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
                paths = create_samples_view(db, STORED, snapshot, reveal, as_stored, within=within)
            else:
                paths = create_samples_view(db, PLACED, snapshot, reveal, as_stored, placed, within)
                db.execute(f"CREATE VIEW {STORED} AS SELECT * EXCLUDE (_place) FROM {PLACED}")
            db.execute(f"CREATE VIEW samples AS FROM {STORED}")
            paths += create_samples_view(db, "earlier", earlier, reveal, as_stored) if earlier else []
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
