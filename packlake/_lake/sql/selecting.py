"""Running a selection's SQL."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import duckdb
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from packlake._common.cores import usable_cores
from packlake._errors import PacklakeError, listed
from packlake._lake.column_names import find_column
from packlake._lake.index.files import count_rows
from packlake._lake.index.snapshot import Snapshot
from packlake._lake.local.flat_columns import is_flat
from packlake._lake.schema import SHOTS, has_shots, seen_schema, visible
from packlake._lake.selections.row_writer import write_rows
from packlake._lake.sql.engine import Connection, connect
from packlake._lake.sql.lineage import unchanged_columns
from packlake._lake.sql.memory import BATCH_ROWS, batch_rows, may_limit_memory
from packlake._lake.sql.quoting import guarded, quote
from packlake._lake.sql.repeatable import is_row_by_row, repeatable_sql, sort_by_default
from packlake._lake.sql.syntax import Node, as_statement, excluded_columns, output_columns, parse, to_sql, walk
from packlake._lake.sql.views.samples import PLACED, SHOWS_CUT_VIDEOS, STORED, computed_on_reading

_FOR_THE_LOADER = ("_frame_index",)
# A sort of more ids than this holds goes on in the cache folder.
_SORT_MB, _SORT_MB_PER_CORE = 2000, 250


class BaseRows(NamedTuple):
    """The rows that a selection narrows, which its SQL sees as `samples`."""

    rows: pa.Table
    """Their ids, in order, and the columns that were computed for them."""
    columns: list[str]
    """What the SQL that chose them gives."""
    excluded: list[str]
    """What it has excluded by name."""


def write_selection(
    folder: Path, snapshot: Snapshot, sql: str | None, tables: Mapping[str, pa.Table], within: BaseRows | None = None
) -> dict[str, Any]:
    """Write the selected ids, where their rows lie in the index, and the columns that are not to be found there.

    A selection has all columns of the lake, also those that its SQL leaves out.
    """
    files = count_rows(snapshot)
    inherited = within.rows.schema.names[1:] if within else []
    with connect(snapshot, tables, reveal=_FOR_THE_LOADER, placed=files, within=within and within.rows) as db:
        if may_limit_memory.get():
            db.execute(f"SET memory_limit = '{_SORT_MB + _SORT_MB_PER_CORE * usable_cores()}MB'")
        tree = parse(db, as_statement(db, sql))
        if not within:
            hide_cut_videos(db, tree)
        given, known = (
            output_columns(db, tree),
            list(dict.fromkeys([*visible(snapshot.schema), *inherited, *_FOR_THE_LOADER])),
        )
        if within:
            keep_order(db, tree, within.rows["id"])
        unchanged = unchanged_columns(tree, known, {name: table.schema.names for name, table in tables.items()})
        can_tell_places = "id" in unchanged and is_row_by_row(tree)
        statement = repeatable_sql(db, tree)
        result, stored = _schema_of(db, guarded(statement)), _schema_of(db, STORED)
        spelled = [find_column(name, known) or name for name in given]
        others = [name for name in known if name not in spelled]
        schema = pa.schema([*zip(spelled, result.types, strict=True), *map(stored.field, others)])
        computed = [
            name for name in schema.names if name in inherited or not (name in others or name.lower() in unchanged)
        ]
        in_index = _as_in_index(snapshot, schema) - set(computed)

        pairs = zip(given, spelled, strict=True)
        from_sql = [f"chosen.{quote(as_given)} AS {quote(name)}" for as_given, name in pairs if name not in in_index]
        added = [quote(name) for name in others if name not in in_index]
        if can_tell_places and (placed := _with_places(db, statement, [*added, "_place"])):
            source, rest = "chosen", f"{guarded(placed)} AS chosen"
        else:
            source = "samples"
            rest = f"(SELECT *, row_number() OVER () AS _turn FROM {guarded(statement)}) AS chosen"
            rest += f" LEFT JOIN {PLACED} AS samples USING (id) ORDER BY _turn"
        listing = ", ".join([*from_sql, *(f"{source}.{name}" for name in added), f"{source}._place"])
        reader = db.sql(f"SELECT {listing} FROM {rest}").to_arrow_reader(batch_rows(BATCH_ROWS))
        facts = write_rows(folder, reader, schema, files)
        if not facts["has_distinct_places"]:
            check_unique(db, db.sql(f"SELECT id FROM {guarded(statement)}").to_arrow_table())
    columns = [name for name in spelled if name not in _FOR_THE_LOADER]
    return facts | {
        "columns": _still_given(columns, tree, known, within) if within else columns,
        "excluded": sorted(excluded_columns(tree) | set(within.excluded if within else ())),
        "computed": [name for name in computed if name not in ("id", *_FOR_THE_LOADER)],
    }


def _still_given(columns: list[str], tree: Node, known: list[str], within: BaseRows) -> list[str]:
    """Take out the columns that only a `*` has brought back, after the SQL of the wider selection left them out."""
    items = [item for node in walk(tree) for item in node.get("select_list", ())]
    named = {(item["alias"] or item.get("column_names", [""])[-1]).lower() for item in items}
    offered = (
        [name for name in known if name.lower() not in within.excluded] if within.columns == ["id"] else within.columns
    )
    return [name for name in columns if name in offered or name not in known or name.lower() in named]


def keep_order(db: Connection, tree: Node, ids: pa.ChunkedArray) -> None:
    """Sort a statement that has no order of its own as these ids are, unless that is the order it would get anyway."""
    if pc.any(pc.greater(ids[:-1], ids[1:])).as_py():
        db.register("_order", pa.table({"_id": ids, "_position": np.arange(len(ids))}))
        sort_by_default(db, tree, "(SELECT _position FROM _order WHERE _id = id)")


def hide_cut_videos(db: Connection, tree: Node) -> None:
    """Take the videos that have been cut into shots out of `samples`, unless the statement names their column."""
    if not any(name.lower() == SHOTS for node in walk(tree) for name in node.get("column_names", ())[-1:]):
        db.execute(f"CREATE OR REPLACE MACRO {SHOWS_CUT_VIDEOS} AS false")


def with_cut_videos(schema: pa.Schema) -> str:
    """Return a condition that is always true, and that keeps the videos that have been cut in a selection."""
    return f"({SHOTS} IS NULL OR true)" if has_shots(schema) else "true"


def _schema_of(db: Connection, table: str) -> pa.Schema:
    return db.sql(f"FROM {table} LIMIT 0").to_arrow_table().schema


def _as_in_index(snapshot: Snapshot, schema: pa.Schema) -> set[str]:
    """Return the columns whose values in the index files are those that SQL sees. The ids are always kept."""
    kinds = dict(zip(schema.names, schema.types, strict=True))
    found = {
        field.name
        for field in seen_schema(snapshot.schema)
        if is_flat(field.type) and kinds.get(field.name) == field.type
    }
    return found - {"id", *computed_on_reading(snapshot.schema)}


def _with_places(db: Connection, statement: str, columns: list[str]) -> str | None:
    """Return a filter of `samples` that also gives these columns of `PLACED`, which spares a join.

    None if it might see `_place` by itself, as in COLUMNS(*) or hash(samples).
    """
    tree = parse(db, statement)
    alias = tree["from_table"]["alias"] or "samples"
    nodes = list(walk(tree))
    items = {id(item) for node in nodes for item in node.get("select_list", ())}
    for node in nodes:
        if node.get("class") == "STAR" and (id(node) not in items or node["columns"] or node["expr"]):
            return None
        if any(name.lower() == "_place" for name in [*node.get("column_names", ()), node.get("alias", "")]):
            return None
        if [name.lower() for name in node.get("column_names", ())][-1:] == [alias.lower()]:
            return None
    for item in tree["select_list"]:
        if item["class"] == "STAR" and item["relation_name"].lower() in ("", alias.lower()):
            item["exclude_list"].append("_place")
    more = parse(db, f"SELECT {', '.join(columns)} FROM {PLACED} AS {quote(alias)}")
    tree |= {"select_list": tree["select_list"] + more["select_list"], "from_table": more["from_table"]}
    try:
        output_columns(db, tree)
    except duckdb.Error:  # as for main.samples.id
        return None
    return to_sql(db, tree)


def check_unique(db: Connection, rows: pa.Table) -> None:
    """Refuse rows in which an id occurs twice."""
    db.register("_selected", rows.select(["id"]))
    twice = db.execute("SELECT id FROM _selected GROUP BY id HAVING count(*) > 1 ORDER BY id LIMIT 3").fetchall()
    if twice:
        raise PacklakeError(
            f"The selection holds some samples more than once, such as {listed(row[0] for row in twice)}. "
            "Make its ids unique (WHERE id IN (…) in place of a join); to repeat rows on purpose, use .repeat()."
        )
