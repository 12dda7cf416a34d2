"""Binding users' SQL to the `tables=` and `params=` that come with it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import pyarrow as pa

from packlake._lake.sql.ready_made import spelled_out

if TYPE_CHECKING:
    from packlake._lake.sql.params import Params


def bind_for_selection(sql: Any, tables: Mapping[str, Any] | None, params: Params | None) -> tuple[Any, dict[str, Any]]:
    """Return a selection's SQL with its `params` written in, and its `tables` as Arrow or as selections."""
    (sql,), named = _bind([sql], tables, params)
    return sql, named


def bind_sql(
    texts: Sequence[Any], tables: Mapping[str, Any] | None, params: Params | None
) -> tuple[list[Any], dict[str, pa.Table]]:
    """Return pieces of SQL that run together with their `params` written in, and all their `tables` as Arrow."""
    texts, named = _bind(texts, tables, params)
    sql = "\n".join(map(str, texts))
    return texts, {
        name: table if isinstance(table, pa.Table) else table._as_table(sql) for name, table in named.items()
    }


def _bind(
    texts: Sequence[Any], tables: Mapping[str, Any] | None, params: Params | None
) -> tuple[list[Any], dict[str, Any]]:
    texts = [*texts[:-1], spelled_out(texts[-1])]  # those before the last are expressions, in which @x is abs(x)
    named = {} if tables is None else _read_tables(tables)
    selections = [name for name, table in named.items() if not isinstance(table, pa.Table)]
    if params is not None or selections:
        from packlake._lake.sql.params import complete_sql

        texts = complete_sql(texts, params, selections)
    return list(texts), named


def _read_tables(tables: Mapping[str, Any]) -> dict[str, Any]:
    """Return users' tables as Arrow, with their names checked. Selections stay as they are."""
    from packlake._lake.edit.tables import named_tables
    from packlake._lake.selections.selected_rows import SelectedRows

    given = tables if isinstance(tables, Mapping) else {}
    selections = {name: table for name, table in given.items() if isinstance(table, SelectedRows)}
    return named_tables({**given, **{name: [] for name in selections}} or tables) | selections
