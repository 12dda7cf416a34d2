"""Running a user's query, whose result may be any table."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import pyarrow as pa

from packlake._lake.index.snapshot import Snapshot
from packlake._lake.sql.engine import connect
from packlake._lake.sql.memory import BATCH_ROWS
from packlake._lake.sql.quoting import guarded
from packlake._lake.sql.syntax import as_statement, parse


@contextmanager
def stream_query(snapshot: Snapshot, sql: str, tables: Mapping[str, pa.Table]) -> Iterator[pa.RecordBatchReader]:
    """Yield the result of a SELECT, or the samples that a condition keeps, as a stream of batches."""
    with connect(snapshot, tables) as db:
        sql = as_statement(db, sql)
        parse(db, sql)
        yield db.sql(f"FROM {guarded(sql)}").to_arrow_reader(BATCH_ROWS)
