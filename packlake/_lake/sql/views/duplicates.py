"""Keeping one best sample in each group of duplicates, whatever has been deleted or changed since `dedupe`.

This is done when the index is read, so it also holds after a prune, a restore or another engine's delete.
"""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path

import duckdb
import pyarrow as pa

from packlake._lake.index.snapshot import Snapshot
from packlake._lake.local import cache_folder


def dedupe_columns(schema: pa.Schema) -> Iterator[tuple[str, str]]:
    """Yield the names of the group's column and the best's column, for each prefix that `dedupe` has run with.

    They are known by their names and types, which they keep when an export is ingested into another lake.
    """
    groups = {field.name.lower(): field.name for field in schema if pa.types.is_string(field.type)}
    for best in (field.name for field in schema if pa.types.is_boolean(field.type)):
        name = best.lower()
        if name.endswith("duplicate_best") and (group := groups.get(name.removesuffix("best") + "group")):
            yield group, best


def find_successors(db: duckdb.DuckDBPyConnection, snapshot: Snapshot, rows: str, group: str, best: str) -> pa.Table:
    """Return the `id` of the next best sample of each group that has lost its best. It is found once per version.

    `rows` is SQL for the version's samples, and the columns' names are quoted already.
    """

    def write(folder: Path) -> cache_folder.Facts:
        found = db.sql(
            "SELECT min({'pixels': -width * height, 'bytes': -bytes, 'lacks_caption': NOT regexp_matches("
            "concat(caption, array_to_string(captions, '')), '\\S'), 'id': id}).id AS id"
            f" FROM ({rows}) ANTI JOIN (SELECT {group} FROM ({rows}) WHERE {best} OR id = {group}) USING ({group})"
            f" WHERE NOT {best} AND {group} IS NOT NULL GROUP BY {group}"
        ).to_arrow_table()
        with pa.ipc.new_file(str(folder / "ids"), found.schema) as writer:
            writer.write_table(found)
        return {}

    series = ("successors", snapshot.table_id, best)
    _, files = cache_folder.fill_and_map(
        cache_folder.result_path(*series, sorted(snapshot.files), series=series), write
    )
    return pa.ipc.open_file(files["ids"]).read_all()
