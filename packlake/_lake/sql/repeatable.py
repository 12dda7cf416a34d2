"""Making a selection give the same rows, in the same order, on every machine and every day.

SQL that looks at one row at a time can run on any number of threads. All other SQL runs on one thread over the samples
in `id` order, so whatever it leaves to the order of rows comes out alike everywhere. That leaves the functions whose
value does not follow from their arguments, which DuckDB's catalog names, and those are refused.
"""

from __future__ import annotations

import re
from functools import cache
from typing import NoReturn

import duckdb

from packlake._errors import PacklakeError
from packlake._lake.sql.engine import Connection
from packlake._lake.sql.syntax import Node, function_name, output_columns, parse, to_sql, walk
from packlake._lake.sql.views.samples import STORED

_CLOCK_KEYWORDS = {"current_date", "current_time", "current_timestamp", "localtime", "localtimestamp"}
_CLOCK_REMEDY = "Write the moment out, as in TIMESTAMP '2026-01-31'."
_RANDOM_REMEDY = (
    "For a share of the rows use shuffle(id) < 0.1, and for a number of them ORDER BY shuffle(id) LIMIT 1000."
)
# A function that is constant within a query reads the clock or the session, unless it works on times that it is given:
# those depend only on the time zone and the calendar, which are fixed.
_UNSTABLE = r"""
    SELECT DISTINCT function_name, regexp_matches(return_type, 'TIME|DATE') FROM duckdb_functions()
    WHERE (stability = 'VOLATILE' AND function_name != 'error') OR (
        stability = 'CONSISTENT_WITHIN_QUERY'
        AND NOT (len(parameter_types) > 0 AND regexp_matches(parameter_types::VARCHAR || return_type, 'TIME|DATE'))
    )
"""
# The windows whose result depends on how ties are ordered.
_COUNTING_WINDOWS = {"row_number", "ntile"}
# Joins and groups change their order when they spill to disk, so that must not depend on a machine's memory.
_MEMORY_MB, _MEMORY_BYTES_PER_ROW = 2000, 1000


def repeatable_sql(db: Connection, tree: Node, *, keep_memory_limit: bool = False) -> str:
    """Do what `with_ties_settled` does, but refuse a statement that uses chance or the clock."""
    _refuse_unstable(tree)
    return with_ties_settled(db, tree, keep_memory_limit=keep_memory_limit)


def with_ties_settled(db: Connection, tree: Node, *, keep_memory_limit: bool = False) -> str:
    """Return the statement with its rows in a total order, and prepare the connection to run it alike everywhere."""
    row_by_row = is_row_by_row(tree)
    sql = to_sql(db, sort_by_id(db, tree))
    if not row_by_row:
        if not keep_memory_limit:
            ((rows,),) = db.execute(f"SELECT count(*) FROM {STORED}").fetchall()
            db.execute(f"SET memory_limit = '{_MEMORY_MB + rows * _MEMORY_BYTES_PER_ROW // 10**6}MB'")
        # The side of a join that DuckDB would pick depends on which columns are read from the result.
        db.execute("SET threads = 1; SET disabled_optimizers = 'build_side_probe_side'")
        db.execute(f"CREATE OR REPLACE VIEW samples AS FROM {STORED} ORDER BY id")
    return sql


def sort_by_id(db: Connection, tree: Node) -> Node:
    """Add `id` as the last sort key of the result, and of inner sorts that choose or number rows."""
    columns = [name.lower() for name in output_columns(db, tree)]
    if "id" not in columns:
        raise PacklakeError("A selection needs the id column: start it with SELECT * or SELECT id.")
    by_name, by_place = (
        parse(db, f"SELECT 1 ORDER BY {key}")["modifiers"][0] for key in ("id", columns.index("id") + 1)
    )
    for node in list(walk(tree))[1:]:
        orders = None
        if node.get("class") == "WINDOW" and function_name(node) in _COUNTING_WINDOWS:
            # A bare OVER () counts rows in the order that its input has.
            orders = node.setdefault("orders", []) if node.get("orders") or node.get("partitions") else None
        elif (order := _modifier(node, "ORDER")) and (_modifier(node, "LIMIT") or _modifier(node, "DISTINCT")):
            orders = order["orders"]
        if orders is not None:
            _extend_if_valid(db, tree, orders, by_name)
    if order := _modifier(tree, "ORDER"):
        _extend_if_valid(db, tree, order["orders"], by_place)
    elif not _modifier(tree, "LIMIT"):
        tree.setdefault("modifiers", []).append(by_place)
    elif is_row_by_row(tree):
        tree["modifiers"].insert(0, by_place)
    else:  # the limit takes the first rows as they come, which may be from a sorted subquery
        return parse(db, f"FROM ({to_sql(db, tree)})") | {"modifiers": [by_place]}
    return tree


def sort_by_default(db: Connection, tree: Node, key: str) -> None:
    """Sort the result by an expression of its `id`, if it has that column and the statement has no ORDER BY."""
    if _modifier(tree, "ORDER") or "id" not in map(str.lower, output_columns(db, tree)):
        return
    order, limit = parse(db, f"SELECT 1 ORDER BY {key}")["modifiers"][0], _modifier(tree, "LIMIT")
    earlier = [modifier for modifier in tree.get("modifiers", ()) if modifier is not limit]
    last = [order, limit] if limit else [order]
    tree["modifiers"] = earlier + last
    try:
        output_columns(db, tree)
    except duckdb.Error:  # as when both sides of a join have an id: only the result's is meant
        outer = parse(db, f"FROM ({to_sql(db, tree | {'modifiers': earlier})})")
        tree.clear()
        tree |= outer | {"modifiers": last}


def is_plain_filter(tree: Node) -> bool:
    """Tell whether a statement is SELECT * FROM samples WHERE …, which cannot repeat a row."""
    table, columns = tree.get("from_table") or {}, tree.get("select_list") or []
    return (
        str(table.get("table_name")).lower() == "samples"
        and not tree.get("cte_map", {}).get("map")
        and not table.get("column_name_alias")
        and [column["class"] for column in columns] == ["STAR"]
        and not any(columns[0].get(key) for key in ("replace_list", "rename_list", "columns"))
    )


def ties_can_choose_rows(tree: Node) -> bool:
    """Tell whether the order of rows might change which of them the statement keeps."""
    return not _tests_each_row_alone(tree) or _modifier(tree, "LIMIT") is not None


def is_row_by_row(tree: Node) -> bool:
    """Tell whether it is certain that neither the order of rows nor the number of threads can change the result."""
    return _tests_each_row_alone(tree) and tree["from_table"]["table_name"].lower() == "samples"


def _tests_each_row_alone(tree: Node) -> bool:
    """Tell whether a statement filters a table, perhaps sorted and limited, with no subquery but IN (a filter)."""
    if not _is_filter(tree):
        return False
    if any(column["alias"].lower() == "id" for column in tree["select_list"]):  # it may not settle ties
        return False
    for node in walk(tree):
        if node.get("class") == "WINDOW":
            return False
        if node.get("class") == "SUBQUERY":
            inner = node["subquery"]["node"]
            if node["subquery_type"] != "ANY" or not _is_filter(inner, of_function="subset") or inner["modifiers"]:
                return False
    return not _modifier(tree, "DISTINCT")


def _is_filter(query: Node, of_function: str | None = None) -> bool:
    """Tell whether a query selects from one table without groups. Beside a bare column it can have no aggregate."""
    return (
        query["type"] == "SELECT_NODE"
        and (
            query["from_table"]["type"] == "BASE_TABLE"
            or function_name(query["from_table"].get("function", {})) == of_function
        )
        and not (query["from_table"]["column_name_alias"] or query["cte_map"]["map"] or query["group_sets"])
        and query["aggregate_handling"] == "STANDARD_HANDLING"
        and any(column["class"] in ("STAR", "COLUMN_REF") for column in query["select_list"])
        and not any(column.get(key) for column in query["select_list"] for key in ("replace_list", "rename_list"))
    )


def _refuse_unstable(tree: Node) -> None:
    for node in walk(tree):
        words = node.get("column_names", ())
        if len(words) == 1 and words[0].lower() in _CLOCK_KEYWORDS:
            _refuse(words[0], reads_clock=True)
        if node.get("sample"):
            _refuse("Sampling", reads_clock=False)
        if (name := function_name(node)) == "age" and len(node.get("arguments") or node.get("children") or ()) < 2:
            _refuse("age()", reads_clock=True)  # it measures from now, which the catalog does not tell
        if name and name in (unstable := _unstable_functions()):
            _refuse(f"{name}()", reads_clock=unstable[name])


@cache
def _unstable_functions() -> dict[str, bool]:
    """Map each function or macro whose value does not follow from its arguments to whether it reads the clock."""
    with duckdb.connect() as db:
        found = dict.fromkeys(_CLOCK_KEYWORDS, True) | dict(db.execute(_UNSTABLE).fetchall())
        macros = db.execute(
            "SELECT function_name, macro_definition FROM duckdb_functions() WHERE function_type = 'macro'"
        )
        for name, definition in macros.fetchall():
            if used := found.keys() & set(re.findall(r"\w+", definition)):
                found[name] = any(map(found.get, used))
    return found


def _extend_if_valid(db: Connection, tree: Node, orders: list[Node], extra: Node) -> None:
    """Add a sort key, unless `id` is out of scope there or the order is already total (ORDER BY ALL)."""
    orders.append(extra["orders"][0])
    try:
        output_columns(db, tree)
    except duckdb.Error:
        orders.pop()


def _modifier(node: Node, kind: str) -> Node | None:
    return next((modifier for modifier in node.get("modifiers", ()) if modifier["type"].startswith(kind)), None)


def _refuse(what: str, *, reads_clock: bool) -> NoReturn:
    subject, remedy = (f"The clock ({what})", _CLOCK_REMEDY) if reads_clock else (what, _RANDOM_REMEDY)
    raise PacklakeError(f"{subject} could give each rank other rows, so a selection cannot use it. {remedy}")
