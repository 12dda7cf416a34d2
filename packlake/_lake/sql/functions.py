"""Creating the macros that users' SQL may call, and the Python functions behind them."""

from __future__ import annotations

import glob
import json
from functools import lru_cache

import duckdb
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from duckdb.func import FunctionNullHandling, PythonUDFType

from packlake._lake.column_names import caption_columns
from packlake._lake.column_types import is_list
from packlake._lake.index.snapshot import Snapshot
from packlake._lake.sql.quoting import quote
from packlake._lake.sql.views.samples import STORED
from packlake._plan.buckets import Buckets, assign_buckets


def _offer_subsets(db: duckdb.DuckDBPyConnection, snapshot: Snapshot) -> list[str]:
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
