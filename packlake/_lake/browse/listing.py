"""The answer to a query: the ids that `Lake.select` would give, in its order, or else a table of text.

No locator is ever part of it, since SQL can make up any.
"""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import pyarrow as pa

from packlake._errors import PacklakeError, listed
from packlake._lake.browse.query import QueriedRows, Query, is_numeric
from packlake._lake.column_names import find_column
from packlake._lake.sql.engine import Connection
from packlake._lake.sql.memory import BATCH_ROWS
from packlake._lake.sql.quoting import guarded, quote
from packlake._lake.sql.repeatable import is_plain_filter, repeatable_sql
from packlake._lake.sql.selecting import check_unique, hide_cut_videos, keep_order
from packlake._lake.sql.syntax import as_statement, parse, walk

TABLE_ROWS = 500
_CELL_CHARACTERS, _COMPUTED_COLUMNS = 1000, 16


class TextTable(NamedTuple):
    """The first rows of SQL that gives no ids, with each cell as text."""

    sql: str
    columns: list[str]
    numeric: list[bool]
    rows: list[tuple[str | None, ...]]
    """One more than `TABLE_ROWS` if there are more."""
    python: str = ""
    """A script that gives all rows as a data frame."""


def write_listing(
    db: Connection, query: Query, path: Path, order: pa.ChunkedArray | None = None, inherited: Sequence[str] = ()
) -> str | TextTable:
    """Write `id` and, as text, the columns that the SQL computes. Return the selection's SQL.

    SQL that gives no `id` writes nothing, and its first rows are returned.

    Args:
        order: if `samples` is a subset, its ids in order.
        inherited: the columns that were computed for that subset.
    """
    queried = QueriedRows(db, query.sql)
    if not queried.has_ids:
        return _table(db, queried, queried.over_filtered_samples(query))
    if query.clusters:
        queried = QueriedRows(db, sql := queried.typical_of_clusters(query))
    else:
        sql = queried.narrowed(query)
    tree = parse(db, as_statement(db, sql))
    if order is None:
        hide_cut_videos(db, tree)
    else:
        keep_order(db, tree, order)
    statement = repeatable_sql(db, tree, keep_memory_limit=True)
    computed = dict.fromkeys([*_computed(queried), *(name for name in inherited if name in queried.given)])
    columns = ", ".join(["id::VARCHAR AS id", *map(_as_text, computed)])
    # More rows than the lake has are repeats or strays, and one of those is enough for the error.
    most = db.execute("SELECT count(*) + 1 FROM samples").fetchall()[0][0]
    reader = db.sql(f"SELECT {columns} FROM {guarded(statement)}").to_arrow_reader(BATCH_ROWS)
    with reader, pa.ipc.new_file(str(path), reader.schema) as writer:
        for batch in reader:
            writer.write_batch(batch)
            if (most := most - batch.num_rows) <= 0:
                break
    if not is_plain_filter(queried.tree):
        _check_ids(db, read_listing(path))
    return sql


def read_listing(path: Path) -> pa.Table:
    """Map what `write_listing` has written."""
    return pa.ipc.open_file(pa.memory_map(str(path)).read_buffer()).read_all()


def _computed(queried: QueriedRows) -> list[str]:
    """Return the columns of the SQL that are not simply the lake's."""
    given = set()
    for node in walk(queried.tree):
        given |= {node.get("alias"), *(replaced.get("key") for replaced in node.get("replace_list") or ())}
    aliases = [name for name in given if isinstance(name, str)]
    return [
        name
        for name in queried.given
        if name.lower() not in ("id", "media") and (find_column(name, aliases) or not find_column(name, queried.lake))
    ][:_COMPUTED_COLUMNS]


def _check_ids(db: Connection, rows: pa.Table) -> None:
    check_unique(db, rows)
    if strays := db.execute("SELECT id FROM _selected ANTI JOIN samples USING (id) ORDER BY id LIMIT 3").fetchall():
        raise PacklakeError(f"Some of these ids are no samples of this lake: {listed(row[0] for row in strays)}.")


def _table(db: Connection, queried: QueriedRows, sql: str) -> TextTable:
    cells = ", ".join(map(_as_text, queried.given))
    rows = db.execute(f"SELECT {cells} FROM {guarded(as_statement(db, sql))} LIMIT {TABLE_ROWS + 1}").fetchall()
    return TextTable(sql, list(queried.given), list(map(is_numeric, queried.given.values())), rows)


def _as_text(column: str) -> str:
    return f"left({quote(column)}::VARCHAR, {_CELL_CHARACTERS}) AS {quote(column)}"
