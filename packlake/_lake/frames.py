"""Handing Arrow tables to users as Polars frames."""

from __future__ import annotations

from typing import TYPE_CHECKING

import pyarrow as pa

if TYPE_CHECKING:
    import polars as pl


def to_frame(table: pa.Table) -> pl.DataFrame:
    """Convert on the calling thread. Given a table, Polars uses its pool of threads, and hangs in a forked child."""
    import polars as pl

    return pl.DataFrame([column.rechunk() for column in pl.DataFrame(table.to_reader())])
