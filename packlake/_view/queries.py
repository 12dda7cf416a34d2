"""Reading the fields of the page's address that say which rows are in view."""

from __future__ import annotations

import json
import math
from collections.abc import Mapping
from typing import Any

from packlake._errors import PacklakeError
from packlake._lake.browse.query import Filter, Query
from packlake._lake.sql.ready_made import spelled_out

_MOST_FILTERS = 32


def query_of(fields: Mapping[str, str]) -> Query:
    """Return the query that the fields of the page's address describe."""
    try:
        given = [Filter(**choice) for choice in json.loads(fields.get("filters", "[]"))]
        filters = tuple(choice._replace(values=tuple(choice.values)) for choice in given)
        are_valid = len(filters) <= _MOST_FILTERS and all(map(_is_valid, filters))
    except (ValueError, TypeError, RecursionError, OverflowError):
        are_valid = False
    if not are_valid:
        raise PacklakeError("The filters in the address are damaged. Start over.")
    texts = {
        name: fields.get(name, "").strip() for name in ("sql", "search", "search_by", "like_by", "subset", "clusters")
    }
    texts["sql"] = spelled_out(texts["sql"])
    return Query(
        filters=filters,
        sort=fields.get("sort"),
        descending="descending" in fields,
        like=fields.get("like", ""),
        **texts,
    )


def _is_valid(choice: Filter) -> bool:
    ends: list[Any] = [choice.low, choice.high]
    is_interval = all(type(end) in (int, float) and math.isfinite(end) for end in ends)
    has_values = bool(choice.values) and all(isinstance(value, str | bool | None) for value in choice.values)
    return isinstance(choice.column, str) and (is_interval or ends == [None, None]) and has_values
