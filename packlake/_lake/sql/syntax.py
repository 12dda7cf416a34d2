"""Users' SQL as DuckDB's own syntax tree: checked to only read, and changed without handling its text."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from typing import Any

from packlake._errors import PacklakeError
from packlake._lake.sql.engine import Connection
from packlake._lake.sql.quoting import guarded
from packlake._lake.sql.slips import describe_slip

Node = dict[str, Any]

# Some other table functions write (enable_logging) or run further SQL (query).
_TABLE_FUNCTIONS = re.compile(
    r"subset|range|generate_series|unnest|repeat|json_each|json_tree|duckdb_(columns|functions)"
)
_STATEMENT = re.compile(r"(?:[\s(]|--[^\n]*|/\*.*?\*/)*+(select|with|from)\b", re.IGNORECASE | re.DOTALL)
# The second space tells it from a statement that a user began with the same words.
_FILTERING = "SELECT * FROM samples WHERE  "
_READ_ONLY = "SQL here can only read: give one SELECT statement. To change a lake, use ingest, annotate or delete."


def parse(db: Connection, sql: str) -> Node:
    """Return the tree of one statement. Refuse one that does not parse, or that could do more than read tables."""
    answer = _serialise(db, sql)
    if answer["error"] and answer.get("error_type") == "parser":
        written = sql.removeprefix(_FILTERING)  # as the user wrote it, if it is a condition
        read = sql.encode()[len(sql) - len(written) : int(answer.get("position") or 0)]  # it counts bytes
        stopped_at = len(read.decode(errors="ignore"))
        slip = describe_slip(written, stopped_at, lambda text: parses(db, as_statement(db, text)))
        raise PacklakeError(f"The SQL does not parse. {slip}")
    if answer["error"] or len(answer["statements"]) != 1:
        if re.search(r"(?i)\bpivot\b", sql):  # DuckDB makes two statements of it, of which one writes a type
            raise PacklakeError("PIVOT needs its values listed here, as in ON kind IN ('image', 'video').")
        raise PacklakeError(_READ_ONLY)
    tree = answer["statements"][0]["node"]
    for node in walk(tree):
        kind = node.get("type")
        if kind == "TABLE_FUNCTION" and not _TABLE_FUNCTIONS.fullmatch(name := function_name(node["function"])):
            raise PacklakeError(
                f"SQL here cannot use {name}(). To read a file, pass it in tables= (for packlake query, --table)."
            )
        if isinstance(kind, str) and re.fullmatch(r"(INSERT|UPDATE|DELETE|MERGE|COPY|STATEMENT)\w*_NODE", kind):
            raise PacklakeError(_READ_ONLY)
    return tree


def as_statement(db: Connection, sql: str | None) -> str:
    """Return a whole statement as it is, and a condition as the WHERE clause of one."""
    if sql is not None and not isinstance(sql, str):
        raise PacklakeError(f"SQL must be text, not {sql!r}.")
    if sql and re.search(r"[\ud800-\udfff]", sql):  # how Python keeps the bytes that a locale has no letters for
        raise PacklakeError("The SQL is not text in this system's encoding. Use a UTF-8 locale, or a .sql file.")
    if sql is None or not sql.strip():
        return "SELECT * FROM samples"
    filtered = _FILTERING + without_where(sql)
    if parses(db, filtered):
        return filtered
    return sql if _STATEMENT.match(sql) or parses(db, sql) else filtered


def without_where(condition: str) -> str:
    """Return a condition without the word WHERE, which people often put in front."""
    return re.sub(r"(?i)^\s*where\b", "", condition)


def parses(db: Connection, sql: str) -> bool:
    """Tell whether text is SQL by its syntax, whatever it names."""
    return _serialise(db, sql).get("error_type") != "parser"


def _serialise(db: Connection, sql: str) -> Node:
    return json.loads(db.execute("SELECT json_serialize_sql(?)", [sql]).fetchall()[0][0])


def to_sql(db: Connection, tree: Node) -> str:
    """Return the text of a tree."""
    document = json.dumps({"error": False, "statements": [{"node": tree}]})
    return db.execute("SELECT json_deserialize_sql(?)", [document]).fetchall()[0][0]


def output_columns(db: Connection, tree: Node) -> list[str]:
    """Return the names of the columns that a statement gives, without running it."""
    return [row[0] for row in db.execute(f"DESCRIBE FROM {guarded(to_sql(db, tree))}").fetchall()]


def excluded_columns(tree: Node) -> set[str]:
    """Return the names, in lower case, that any EXCLUDE in the statement lists."""
    names: set[str] = set()
    for node in walk(tree):
        names.update(node.get("exclude_list", ()), (name["column"] for name in node.get("qualified_exclude_list", ())))
    return set(map(str.lower, names))


def walk(tree: object) -> Iterator[Node]:
    """Yield every node of a tree, each before its children."""
    if isinstance(tree, dict):
        yield tree
    if isinstance(tree, dict | list):
        for child in tree.values() if isinstance(tree, dict) else tree:
            yield from walk(child)


def function_name(node: Node) -> str:
    """Return the name, in lower case, of the function that a node calls, or "" if it calls none."""
    return str(node.get("function_name", "")).lower()
