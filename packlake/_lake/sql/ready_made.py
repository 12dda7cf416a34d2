"""The ready-made queries that ship with packlake. Wherever SQL is taken, `@NAME` stands for `queries/NAME.sql`."""

from __future__ import annotations

import re
from importlib import resources
from typing import Any

from packlake._errors import PacklakeError, did_you_mean, listed


def ready_made_queries() -> dict[str, str]:
    """Return the SQL of each ready-made query by its name, in alphabetical order."""
    files = sorted(resources.files(__package__).joinpath("queries").iterdir(), key=lambda file: file.name)
    return {file.name.removesuffix(".sql"): file.read_text("utf-8") for file in files if file.name.endswith(".sql")}


def ready_made_query(name: str) -> str:
    """Return the SQL of one ready-made query."""
    queries = ready_made_queries()
    if name not in queries:
        raise PacklakeError(
            f'There is no ready-made query "{name}".{did_you_mean(name, queries)} There are: {listed(queries, 40)}.'
        )
    return queries[name]


def spelled_out(sql: Any) -> Any:
    """Return the ready-made query if all of `sql` is `@NAME`, and else `sql` as it is.

    Selections and saved runs record the SQL itself, so they notice if a later release changes a query.
    """
    named = isinstance(sql, str) and re.fullmatch(r"\s*@([\w-]+)\s*", sql)
    return ready_made_query(named[1]) if named else sql


def purpose_of(query: str) -> str:
    """Return the comment that a query opens with, on one line."""
    return " ".join(re.findall(r"^-- (.*)", query, re.MULTILINE))
