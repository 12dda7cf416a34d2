"""Running a selection's SQL."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import pyarrow as pa

from packlake._errors import PacklakeError, counted, listed
from packlake._lake.index.snapshot import Snapshot
from packlake._lake.rows import BATCH_ROWS, Rows, write_rows
from packlake._lake.schema import find_column, visible
from packlake._lake.sql.engine import STORED, Connection, connect, guarded, quote
from packlake._lake.sql.repeatable import is_plain_filter, repeatable_sql
from packlake._lake.sql.syntax import Node, as_statement, excluded_columns, output_columns, parse, to_sql

_FOR_THE_LOADER = ("_frame_index",)


def write_selection(path: Path, snapshot: Snapshot, sql: str | None, tables: Mapping[str, pa.Table]) -> dict[str, Any]:
    """Write the selected rows with all their columns, also those that the SQL left out."""
    with connect(snapshot, tables, reveal=_FOR_THE_LOADER) as db:
        tree = parse(db, as_statement(db, sql))
        given = output_columns(db, tree)
        result = guarded(repeatable_sql(db, tree))
        known = [*visible(snapshot.schema), *_FOR_THE_LOADER]
        spelled = [find_column(name, known) or name for name in given]
        chosen = [f"chosen.{quote(name)} AS {quote(spelling)}" for name, spelling in zip(given, spelled, strict=True)]
        others = [f"samples.{quote(name)}" for name in known if name not in spelled]
        query = f"SELECT {', '.join(chosen + others)} FROM "
        if others:
            query += f"(SELECT *, row_number() OVER () AS _place FROM {result}) AS chosen"
            query += f" LEFT JOIN {STORED} AS samples USING (id) ORDER BY _place"
        else:
            query += f"{result} AS chosen"
        facts = write_rows(path, db.sql(query).to_arrow_reader(BATCH_ROWS))
        if not is_plain_filter(tree):
            check_unique(db, Rows(pa.memory_map(str(path)).read_buffer(), facts["starts"]).table())
    return facts | {
        "columns": [name for name in spelled if name not in _FOR_THE_LOADER],
        "excluded": sorted(excluded_columns(tree)),
    }


def check_unique(db: Connection, rows: pa.Table) -> None:
    db.register("_selected", rows.select(["id"]))
    twice = db.execute("SELECT id FROM _selected GROUP BY id HAVING count(*) > 1 ORDER BY id LIMIT 3").fetchall()
    if twice:
        raise PacklakeError(
            f"The selection holds some samples more than once, such as {listed(row[0] for row in twice)}. "
            "Make its ids unique (WHERE id IN (…) in place of a join); to repeat rows on purpose, use .repeat()."
        )


def explain_empty(snapshot: Snapshot, sql: str | None, tables: Mapping[str, pa.Table]) -> str:
    """What each condition of the WHERE clause keeps by itself."""
    with connect(snapshot, tables) as db:
        total = _count(db, parse(db, "FROM samples"))
        if not total:
            return f"The lake {snapshot.storage.root} has no samples at version {snapshot.version}."
        tree = parse(db, as_statement(db, sql))
        where = tree.get("where_clause")
        if not where:
            return f"The lake has {counted(total, 'sample')}, and the joins or limits of this SQL keep none: {sql}"
        findings = []
        for term in where["children"] if where["type"] == "CONJUNCTION_AND" else [where]:
            text = to_sql(db, parse(db, "SELECT 1") | {"select_list": [term]}).removeprefix("SELECT ")
            unknown = parse(db, f"SELECT ({text}) IS NULL")["select_list"][0]
            kept, nulls = (
                _count(db, tree | {"where_clause": test, "modifiers": [], "qualify": None}) for test in (term, unknown)
            )
            findings.append(f"{text} keeps {kept:,}" + (f" (it is NULL for {nulls:,})" if nulls else ""))
        return f"Of {counted(total, 'sample')}, " + "; ".join(findings) + "; the whole SQL keeps none."


def _count(db: Connection, tree: Node) -> int:
    return db.execute(f"SELECT count(*) FROM {guarded(to_sql(db, tree))}").fetchall()[0][0]
