"""A throw-away DuckDB connection that sees one version of the index and nothing else."""

from __future__ import annotations

import errno
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

import duckdb
import pyarrow as pa

from packlake._common.cores import usable_cores
from packlake._lake.index.snapshot import Snapshot
from packlake._lake.local import cache_folder
from packlake._lake.schema import visible
from packlake._lake.sql.failures import as_our_error, is_disk_full
from packlake._lake.sql.functions import create_macros, subset_paths
from packlake._lake.sql.memory import may_limit_memory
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
    """Yield a connection with the view `samples`, the macros and `tables`. DuckDB's errors leave as `PacklakeError`.

    Args:
        reveal: hidden columns to add to `samples`. `_file` and `_row` say where in the index a sample lies.
        placed: all index files with their rows. It adds the view `PLACED`, whose `_place` counts through those.
        within: confines `samples` to the rows with its ids. Its other columns replace theirs or join them.
        earlier: a second version, which SQL sees as `earlier`.
        frugal: let large joins and sorts spill to disk early.
        as_stored: leave the locators in columns of vectors. Otherwise vectors are read for the rows that need them.
        settings: DuckDB's own, which replace ours.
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
            paths += subset_paths(snapshot)
            db.execute(f"SET allowed_paths = [{', '.join(map(literal, paths))}]::VARCHAR[]")
            create_macros(db, snapshot, STORED)
            for name, table in tables.items():
                db.register(name, table)
            db.execute(f"SET Calendar = 'gregorian'; SET allowed_configs = {_OURS_TO_SET}")
            db.execute("SET enable_external_access = false; SET lock_configuration = true")
            yield db
        except (duckdb.Error, OSError, pa.ArrowInvalid) as error:  # a failing stream raises the latter two
            if is_disk_full(error) and not settings:
                raise cache_folder.unusable(OSError(errno.ENOSPC, "")) from None
            columns = visible(snapshot.schema) + [name for table in tables.values() for name in table.schema.names]
            columns += [] if within is None else within.schema.names
            raise as_our_error(error, snapshot, list(dict.fromkeys(columns))) from None
