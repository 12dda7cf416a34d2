"""Telling from its syntax which columns a statement passes on from `samples` as they are.

A selection reads those from the index, when they are needed. Where there is doubt, a column counts as computed: that
costs time and room, and is never wrong. All names here are in lower case.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import NamedTuple

from packlake._lake.sql.syntax import Node, excluded_columns, function_name, walk

# They make a column of each field of a struct, whatever the alias.
_SPREADING = ("unnest", "unlist")


class _Table(NamedTuple):
    """What is known of the columns of a table or a subquery."""

    unchanged: frozenset[str] = frozenset()
    """The columns that hold the values of the sample that `id` names. That is one of them, unless there are none."""
    columns: frozenset[str] | None = None
    """All that it has, if that is known."""


class _From(NamedTuple):
    """What a FROM clause offers of one table whose `unchanged` columns are not empty."""

    alias: str = ""
    qualified: frozenset[str] = frozenset()
    """The unchanged columns, when they are asked for as `alias.column`."""
    bare: frozenset[str] = frozenset()
    """The same without the alias, where the columns of a table further left come first."""


def unchanged_columns(tree: Node, stored: Collection[str], tables: Mapping[str, Collection[str]]) -> frozenset[str]:
    """Return those of the `stored` columns that the statement gives as the sample with the row's `id` has them.

    `tables` has the columns of the user's own tables.
    """
    scope = {"samples": _Table(frozenset(map(str.lower, stored)))}
    scope |= {name.lower(): _Table(columns=frozenset(map(str.lower, columns))) for name, columns in tables.items()}
    return _in_query(tree, scope)


def _in_query(query: Node, scope: dict[str, _Table]) -> frozenset[str]:
    if query["type"] != "SELECT_NODE" or query["group_sets"] or query["aggregate_handling"] != "STANDARD_HANDLING":
        return frozenset()
    named = {entry["key"].lower(): entry["value"] for entry in query["cte_map"]["map"]}
    scope = scope | dict.fromkeys(named, _Table())
    for name, definition in named.items():
        if "query_node" in definition and not definition["aliases"]:
            scope[name] = _Table(_in_query(definition["query_node"], scope))
    found = _in_select_list(query["select_list"], _in_from(query["from_table"], scope))
    return frozenset(found if "id" in found else ())


def _in_select_list(items: list[Node], source: _From) -> set[str]:
    """Return the unchanged columns that a SELECT list passes on.

    Of two columns with one name the first counts, so this stops at an item whose names are not all known.
    """
    found, taken = set[str](), set[str]()
    offers = {(): source.bare, (source.alias,): source.qualified}
    for item in items:
        if item["class"] == "STAR" and not (item["columns"] or item["expr"]):
            changed = [entry["key"] for entry in item["replace_list"]]
            changed += [name for entry in item["rename_list"] for name in (entry["key"]["column"], entry["value"])]
            table = (item["relation_name"].lower(),) if item["relation_name"] else ()
            return found | (
                offers.get(table, frozenset()) - taken - excluded_columns(item) - {*map(str.lower, changed)}
            )
        *path, column = map(str.lower, item.get("column_names") or [""])
        name = item["alias"].lower() or column
        if not name or any(node.get("class") == "STAR" or function_name(node) in _SPREADING for node in walk(item)):
            break
        if name == column and name not in taken and name in offers.get(tuple(path), ()):
            found.add(name)
        taken.add(name)
    return found


def _in_from(table: Node, scope: dict[str, _Table]) -> _From:
    if table["type"] != "JOIN":
        unchanged = _table(table, scope).unchanged
        return _From((table["alias"] or table.get("table_name", "")).lower(), unchanged, unchanged)
    if (
        table["alias"]
        or table["ref_type"] == "POSITIONAL"
        or table["join_type"] not in ("INNER", "LEFT", "SEMI", "ANTI")
    ):
        return _From()
    left = _in_from(table["left"], scope)
    if left.qualified or table["join_type"] != "INNER":
        return left
    right, in_front = _in_from(table["right"], scope), _table(table["left"], scope).columns
    equal = {"id"} & set(map(str.lower, table["using_columns"]))
    return right._replace(bare=frozenset() if in_front is None else right.bare - (in_front - equal))


def _table(table: Node, scope: dict[str, _Table]) -> _Table:
    if table.get("column_name_alias"):
        return _Table()
    if table["type"] == "SUBQUERY":
        return _Table(_in_query(table["subquery"]["node"], scope))
    if table["type"] == "BASE_TABLE" and not table["schema_name"]:
        return scope.get(table["table_name"].lower(), _Table())
    return _Table()
