"""Putting names, texts and users' SQL into a statement, so that each stays what it is."""

from __future__ import annotations


def quote(name: str) -> str:
    """Return the name of a column or table in double quotes."""
    return '"' + name.replace('"', '""') + '"'


def literal(text: str) -> str:
    """Return text as a SQL literal."""
    return "'" + text.replace("'", "''") + "'"


def guarded(sql: str) -> str:
    """Return users' SQL as a table that can only read.

    DuckDB may write to every file that it may read, but its `query()` takes nothing but a SELECT.
    """
    return f"query({literal(sql)})"
