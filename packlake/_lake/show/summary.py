"""The summary of a lake that `packlake info` prints."""

from __future__ import annotations

from typing import Any

from packlake._lake.index.snapshot import Snapshot
from packlake._lake.schema import BUILT_IN, as_seen, describe_type, visible
from packlake._lake.sql.engine import connect
from packlake._lake.sql.quoting import quote
from packlake._lake.store.compressed import FILE_SQL


def summarise(snapshot: Snapshot) -> dict[str, Any]:
    """Return a version's totals, its `sources` and its `columns`, as JSON values."""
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
