"""Binding users' SQL to the `tables=` and `params=` that come with it."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import pyarrow as pa

from packlake._lake.edit.tables import named_tables
from packlake._lake.schema import visible
from packlake._lake.sql.ready_made import spelled_out

if TYPE_CHECKING:
    from packlake._lake.sql.params import Params


Tables = Mapping[str, Any]


def bind_for_selection(sql: Any, tables: Mapping[str, Any] | None, params: Params | None) -> tuple[Any, Tables]:
    """Return users' SQL with its `params` written in, and their `tables` as Arrow or as selections."""
    (sql,), named = _bound([sql], tables, params)
    return sql, named


def bind_sql(
    texts: Sequence[Any], tables: Mapping[str, Any] | None, params: Params | None
) -> tuple[list[Any], dict[str, pa.Table]]:
    """As `bind_for_selection`, for several pieces of SQL that run at once. All tables come as Arrow."""
    texts, named = _bound(texts, tables, params)
    return texts, tables_as_arrow("\n".join(map(str, texts)), named)


def _bound(texts: Sequence[Any], tables: Mapping[str, Any] | None, params: Params | None) -> tuple[list[Any], Tables]:
    given = tables if isinstance(tables, Mapping) else {}
    selections = {name: table for name, table in given.items() if hasattr(table, "_as_within")}
    texts = [*texts[:-1], spelled_out(texts[-1])]  # those before the last are expressions, in which @x is abs(x)
    read = named_tables({name: [] if name in selections else one for name, one in given.items()} or tables)
    if params is not None or selections:
        from packlake._lake.sql.params import complete_sql

        texts = complete_sql(texts, params, selections)
    return list(texts), read | selections


def tables_as_arrow(sql: str | None, tables: Tables) -> dict[str, pa.Table]:
    """Return the tables that `bind` gave, with each selection as those of its columns that the SQL may use."""
    text = re.sub(r"\(\s*\*\s*\)|^\s*select\s+\*\s+from\s+samples\s+where\b", "", str(sql).lower())
    has_star = re.search(
        r"\*|\b(columns|natural|describe|summarize|(un)?pivot|table)\b|(^|\(|\bwith\b[\s\S]*\))\s*from\b", text
    )
    takes_all = has_star or len(re.findall(r"\bfrom\b", text)) > len(re.findall(r"\bselect\b", text))

    def columns(selection: Any) -> list[str]:
        given = selection._facts["columns"]
        named = [name for name in visible(selection._rows.schema) if name.lower().replace('"', '""') in text]
        return [*given, *named] if takes_all else ["id", *named]

    return {name: one if isinstance(one, pa.Table) else one._rows.read(columns(one)) for name, one in tables.items()}
