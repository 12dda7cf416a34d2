"""Creating the macros that users' SQL may call, and the Python functions behind them."""

from __future__ import annotations

import glob
import json
from collections.abc import Callable
from functools import lru_cache
from importlib import resources
from typing import Any

import numpy as np
import pyarrow as pa
from duckdb import DuckDBPyConnection
from duckdb.func import FunctionNullHandling, PythonUDFType

from packlake._lake.column_names import caption_columns
from packlake._lake.column_types import is_list
from packlake._lake.index.snapshot import Snapshot
from packlake._lake.sql.quoting import quote
from packlake._plan.buckets import Buckets, assign_buckets


def create_function(
    db: DuckDBPyConnection, name: str, function: Callable[..., Any], argument_types: list[Any], result_type: Any
) -> None:
    """Let SQL call a Python function that takes and returns Arrow arrays, and that sees their nulls."""
    db.create_function(
        name,
        function,
        argument_types,
        result_type,
        type=PythonUDFType.ARROW,
        null_handling=FunctionNullHandling.SPECIAL,
    )


def create_macros(db: DuckDBPyConnection, snapshot: Snapshot, samples_view: str) -> None:
    """Create all macros that macros.sql describes. `mentions` searches the view `samples_view`."""

    def locate_subsets(names: pa.ChunkedArray) -> pa.Array:
        return pa.array([glob.escape(snapshot.subset_path(name)) for name in names.to_pylist()])

    create_function(db, "_subset_file", locate_subsets, ["VARCHAR"], "VARCHAR")
    create_function(db, "_bucket", _bucket_names, ["BIGINT", "BIGINT", "VARCHAR"], "VARCHAR")
    db.execute(
        "CREATE MACRO subset(name) AS TABLE SELECT id FROM read_parquet(_subset_file(name), hive_partitioning = false)"
    )
    db.execute(resources.files(__package__).joinpath("macros.sql").read_text("utf-8"))
    db.execute(_mentions_macro(snapshot.schema, samples_view))


def subset_paths(snapshot: Snapshot) -> list[str]:
    """Return the paths that the macro `subset` must be allowed to read. A remote file is fetched at its first use."""
    paths = [snapshot.subset_path(name, fetch=False) for name in snapshot.subsets]
    return [*paths, *map(glob.escape, paths)]


def _mentions_macro(schema: pa.Schema, samples_view: str) -> str:
    """Return the SQL that creates `mentions(id, words)`, which searches all caption columns of this schema.

    A macro sees no columns but its arguments, so it looks the captions up. Its table seems to depend on an argument,
    which keeps DuckDB from opening the index files merely to check the definition.
    """
    texts = [
        f"array_to_string({quote(name)}, chr(10))" if is_list(schema.field(name).type) else quote(name)
        for name in caption_columns(schema)
    ]
    found = " OR ".join(f"contains(lower({text}), lower(_words))" for text in texts) or "false"
    table = f"query_table(if(_words IS NULL, '{samples_view}', '{samples_view}'))"
    return f"CREATE MACRO mentions(_id, _words) AS _id IN (SELECT id FROM {table} WHERE {found})"


def _bucket_names(widths: pa.ChunkedArray, heights: pa.ChunkedArray, options: pa.ChunkedArray) -> pa.Array:
    """Return each picture's bucket as "WIDTHxHEIGHT", by the loader's own code, so that the two cannot disagree."""
    import pyarrow.compute as pc

    sizes = [pc.fill_null(side, 0).to_numpy() for side in (widths, heights)]
    chosen = np.zeros((2, len(widths)), dtype=np.int64)
    for text in pc.unique(options).to_pylist():
        rows = pc.equal(options, text).to_numpy(zero_copy_only=False) & (sizes[0] > 0) & (sizes[1] > 0)
        chosen[:, rows] = assign_buckets(_buckets(text), sizes[0][rows], sizes[1][rows])
    return pc.binary_join_element_wise(*(pa.array(side, mask=side == 0).cast(pa.string()) for side in chosen), "x")


@lru_cache(maxsize=64)
def _buckets(options: str) -> Buckets:
    return Buckets(**json.loads(options))
