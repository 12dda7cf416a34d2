"""Putting names, texts and users' SQL into a statement, so that each stays what it is."""

from __future__ import annotations


def quote(name: str) -> str:
    return '"' + name.replace('"', '""') + '"'


def literal(text: str) -> str:
    return "'" + text.replace("'", "''") + "'"


def guarded(sql: str) -> str:
    """Users' SQL as a table. query() takes nothing but a SELECT, and DuckDB may write to every file it may read."""
    return f"query({literal(sql)})"
