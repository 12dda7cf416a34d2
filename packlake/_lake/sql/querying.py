"""Running users' queries, and the summary of a lake."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import pyarrow as pa

from packlake._lake.index.snapshot import Snapshot
from packlake._lake.schema import BUILT_IN, as_seen, describe_type, visible
from packlake._lake.selections.rows import BATCH_ROWS
from packlake._lake.sql.engine import connect
from packlake._lake.sql.quoting import guarded, quote
from packlake._lake.sql.syntax import as_statement, parse
from packlake._lake.store.compressed import FILE_SQL


@contextmanager
def stream_query(snapshot: Snapshot, sql: str, tables: Mapping[str, pa.Table]) -> Iterator[pa.RecordBatchReader]:
    with connect(snapshot, tables) as db:
        sql = as_statement(db, sql)
        parse(db, sql)
        yield db.sql(f"FROM {guarded(sql)}").to_arrow_reader(BATCH_ROWS)


def summarise(snapshot: Snapshot) -> dict[str, Any]:
    names = visible(snapshot.schema)
    with connect(snapshot, as_stored=True) as db:

        def rows(sql: str) -> list[dict[str, Any]]:
            return db.sql(sql).to_arrow_table().to_pylist()

        totals = rows(
            "SELECT count(*) AS samples, coalesce(sum(bytes) FILTER (file != ''), 0)::BIGINT AS bytes,"
            " count(*) FILTER (file = '') AS without_media, count(DISTINCT file) FILTER (file != '') AS packs,"
            " count(DISTINCT file) FILTER (contains(file, '://')) AS linked_files"
            f" FROM (SELECT bytes, {FILE_SQL} AS file FROM (SELECT bytes, media.pack FROM samples))"
        )[0]
        sources = rows(
            "SELECT source, kind, count(*) AS samples, sum(bytes)::BIGINT AS bytes, list_sort(list(DISTINCT format))"
            " AS formats FROM samples GROUP BY source, kind ORDER BY source, kind"
        )
        filled = rows(f"SELECT {', '.join(f'count({quote(name)}) AS {quote(name)}' for name in names)} FROM samples")[0]
    columns = [
        {
            "name": name,
            "type": describe_type(as_seen(snapshot.schema.field(name)).type),
            "filled": filled[name],
            "built_in": name in BUILT_IN,
        }
        for name in names
    ]
    head = {"lake": snapshot.storage.root, "version": snapshot.version, "format": snapshot.format}
    return head | totals | {"sources": sources, "columns": columns}
