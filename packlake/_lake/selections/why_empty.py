"""Explaining why a selection has no rows."""

from __future__ import annotations

from collections.abc import Mapping

import pyarrow as pa

from packlake._errors import counted
from packlake._lake.index.snapshot import Snapshot
from packlake._lake.schema import has_shots
from packlake._lake.sql.engine import Connection, connect
from packlake._lake.sql.quoting import guarded
from packlake._lake.sql.selecting import BaseRows
from packlake._lake.sql.syntax import Node, as_statement, parse, to_sql


def explain_empty(
    snapshot: Snapshot, sql: str | None, tables: Mapping[str, pa.Table], within: BaseRows | None = None
) -> str:
    """Return a sentence on why SQL gives no rows, such as what each of its conditions keeps by itself."""
    if within and not len(within.rows):
        return "The subset or selection that it was made from has no samples."
    with connect(snapshot, tables, within=within and within.rows) as db:
        total = _count(db, parse(db, "FROM samples"))
        if not total:
            return f"The lake {snapshot.storage.root} has no samples at version {snapshot.version}."
        tree = parse(db, as_statement(db, sql))
        if not within and has_shots(snapshot.schema) and (found := _count(db, tree)):
            return (
                f"The SQL keeps only {counted(found, 'video')} that packlake shots has cut, and a selection has the "
                'shots in place of those. For such videos themselves, name their column "shots", as in "shots > 0".'
            )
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
