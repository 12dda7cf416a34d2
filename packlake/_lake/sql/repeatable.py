"""Making a selection give the same rows, in the same order, on every rank and every day."""

from __future__ import annotations

import duckdb

from packlake._errors import PacklakeError
from packlake._lake.sql.engine import Connection
from packlake._lake.sql.syntax import Node, function_name, output_columns, parse, walk

_RANDOM = {"random", "setseed", "uuid", "uuidv4", "uuidv7", "gen_random_uuid", "nextval", "currval", "txid_current"}
_CLOCK_WORDS = {"current_date", "current_time", "current_timestamp", "localtime", "localtimestamp"}
_CLOCKS = _CLOCK_WORDS | {
    *("now", "today", "ago", "get_current_time", "get_current_timestamp", "transaction_timestamp"),
    *("current_localtime", "current_localtimestamp"),
}
_RANDOM_RECIPE = "For a share of the rows use holdout(id, 0.1), and for a number of them ORDER BY md5(id) LIMIT 1000."
_ARBITRARY = {"any_value", "arbitrary", "first", "last"}
# The windows whose result depends on how ties are ordered.
_COUNTING_WINDOWS = {"row_number", "ntile"}


def check_repeatable(tree: Node) -> None:
    for node in walk(tree):
        name = function_name(node)
        word = node["column_names"][0].lower() if len(node.get("column_names", ())) == 1 else ""
        arguments = node.get("arguments") or node.get("children") or ()
        if name in _RANDOM:
            _refuse(f"{name}()", _RANDOM_RECIPE)
        if name in _CLOCKS or word in _CLOCK_WORDS or (name == "age" and len(arguments) == 1):
            _refuse(f"The clock ({name or word})", "Write the moment out, as in TIMESTAMP '2026-01-31'.")
        if name in _ARBITRARY and node.get("class") == "FUNCTION" and not node.get("order_bys", {}).get("orders"):
            _refuse(f"{name}()", f"Use min(), or give it an order, as in {name}(id ORDER BY id).")
        distinct = _modifier(node, "DISTINCT")
        if node is not tree and distinct and distinct.get("distinct_on_targets") and not _modifier(node, "ORDER"):
            _refuse("DISTINCT ON without ORDER BY", "Add ORDER BY id.")
        if node.get("sample"):
            _refuse("Sampling", _RANDOM_RECIPE)
        if _modifier(node, "LIMIT") and not _modifier(node, "ORDER"):
            _refuse("LIMIT without ORDER BY", "Use ORDER BY id LIMIT 1000, or ORDER BY md5(id) for a random choice.")


def sort_by_id(db: Connection, tree: Node) -> None:
    """Add `id` as the last sort key of the result, and of every inner choice that ties could decide."""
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
        elif (own := _modifier(node, "ORDER")) and (_modifier(node, "LIMIT") or _modifier(node, "DISTINCT")):
            orders = own["orders"]
        if orders is not None:
            _extend_if_valid(db, tree, orders, by_name)
    if own := _modifier(tree, "ORDER"):
        _extend_if_valid(db, tree, own["orders"], by_place)
    else:
        tree.setdefault("modifiers", []).append(by_place)


def is_plain_filter(tree: Node) -> bool:
    """True for SELECT * FROM samples WHERE …, which cannot repeat a row."""
    table, columns = tree.get("from_table") or {}, tree.get("select_list") or []
    return (
        str(table.get("table_name")).lower() == "samples"
        and not tree.get("cte_map", {}).get("map")
        and [column["class"] for column in columns] == ["STAR"]
        and not any(columns[0].get(key) for key in ("replace_list", "rename_list", "columns"))
    )


def _extend_if_valid(db: Connection, tree: Node, orders: list[Node], extra: Node) -> None:
    """Where `id` is out of scope, or the order is already total (ORDER BY ALL), the query stays as it is."""
    orders.append(extra["orders"][0])
    try:
        output_columns(db, tree)
    except duckdb.Error:
        orders.pop()


def _modifier(node: Node, kind: str) -> Node | None:
    return next((one for one in node.get("modifiers", ()) if one["type"].startswith(kind)), None)


def _refuse(what: str, recipe: str) -> None:
    raise PacklakeError(f"{what} could give each rank other rows, so a selection cannot use it. {recipe}")
