"""Handing Arrow tables to users as Polars frames."""

from __future__ import annotations

from typing import TYPE_CHECKING

import pyarrow as pa

from packlake._errors import PacklakeError

if TYPE_CHECKING:
    import polars as pl


def to_frame(table: pa.Table) -> pl.DataFrame:
    """Return an Arrow table as a Polars frame.

    Convert on the calling thread. Given a table, Polars uses its pool of threads, and hangs in a forked child.
    """
    import polars as pl

    for field in table.schema:
        if pa.types.is_interval(field.type):
            raise PacklakeError(f'Polars cannot hold the INTERVAL in "{field.name}". Write epoch(…) for its seconds.')
    return pl.DataFrame([column.rechunk() for column in pl.DataFrame(table.to_reader())])
