"""The SQL box, the histograms' filters and the sort order, as one statement that `Lake.select` takes."""

from __future__ import annotations

import re
from collections.abc import Iterable
from functools import cache
from typing import NamedTuple

import duckdb

from packlake._errors import PacklakeError, did_you_mean
from packlake._lake.column_names import find_column
from packlake._lake.sql.engine import Connection
from packlake._lake.sql.quoting import guarded, literal, quote
from packlake._lake.sql.repeatable import sort_by_id
from packlake._lake.sql.syntax import as_statement, parse, parses, to_sql, without_where

SHUFFLED = "_shuffled"
"""As a sort column. No lake has a visible column whose name starts so."""
CLUSTER_SIZE = "samples_in_cluster"

_TYPICAL_ROWS = 6
_NUMBER = re.compile(r"U?(TINY|SMALL|BIG|HUGE)?INT(EGER)?|FLOAT|DOUBLE|DECIMAL\(\d+,\d+\)")
_RESERVED = "SELECT keyword_name FROM duckdb_keywords() WHERE keyword_category != 'unreserved'"


class Filter(NamedTuple):
    """What a histogram lets through. `low` and `high` are a range, which for text is one of its length.

    Without them a row has one of `values`, in which None stands for a missing value.
    """

    column: str
    low: float | None = None
    high: float | None = None
    values: tuple[str | bool | None, ...] = (None,)


class Query(NamedTuple):
    """Which rows the page shows, and in which order."""

    sql: str = ""
    filters: tuple[Filter, ...] = ()
    sort: str | None = None
    descending: bool = False
    search: str = ""
    """Words, or phrases in double quotes, that must all be in a sample's captions. With `search_by`, any text."""
    search_by: str = ""
    """The column of vectors that are compared with that of `search`."""
    like: str = ""
    """The id of a sample. The rows are then those most like it, by the vectors in the column `like_by`."""
    like_by: str = ""
    subset: str = ""
    clusters: str = ""
    """A column of clusters. The rows are then the most typical few of each."""

    @property
    def asks_for_similar(self) -> bool:
        """Whether the rows are found by their vectors."""
        return bool(self.like or (self.search_by and self.search))

    def candidates(self) -> Query:
        """Return the query for the rows that this one sorts, or chooses the similar or typical ones from."""
        return Query(self.sql, self.filters, search="" if self.search_by else self.search, subset=self.subset)

    def conditions_on_id(self) -> list[str]:
        """Return the conditions, besides the SQL's and the filters', that need no column but `id`."""
        terms = (phrase or word for phrase, word in re.findall(r'"([^"]+)"|([^\s"]+)', self.candidates().search))
        in_subset = [f"id IN (FROM subset({literal(self.subset)}))"] if self.subset else []
        return [*in_subset, *(f"mentions(id, {literal(term)})" for term in dict.fromkeys(terms))]


def as_written(column: str) -> str:
    """Return a column's name as people would write it in SQL: in quotes only if it needs them."""
    is_plain = re.fullmatch(r"[a-z_][a-z0-9_]*", column) and column not in _keywords()
    return column if is_plain else quote(column)


@cache
def _keywords() -> set[str]:
    with duckdb.connect() as db:
        return {row[0] for row in db.execute(_RESERVED).fetchall()}


def is_numeric(kind: str) -> bool:
    """Tell whether DuckDB's name of a type is that of numbers."""
    return bool(_NUMBER.fullmatch(kind))


class QueriedRows:
    """The rows that the SQL box gives. Each also has the lake's columns that the SQL leaves out.

    `given` has the columns of the SQL, `lake` those of `samples` and `types` both, each with its type.
    """

    def __init__(self, db: Connection, sql: str) -> None:
        self._db, self._sql = db, sql.strip()
        self._statement = as_statement(db, self._sql)
        self.tree = parse(db, self._statement)
        self.given = self._describe(guarded(self._statement))
        self.lake = self._describe("samples")
        self.types = self.given | {name: kind for name, kind in self.lake.items() if not find_column(name, self.given)}
        """Column → DuckDB's name of its type."""

    @property
    def has_ids(self) -> bool:
        """Whether the SQL gives samples, and not some other table."""
        return find_column("id", self.given) is not None

    def measure(self, column: str) -> str:
        """Return SQL for the number that a histogram shows for this column."""
        kind = self.types[column]
        if is_numeric(kind):
            return as_written(column)
        if kind == "VARCHAR" or kind.endswith("[]"):
            return f"length({as_written(column)})"
        raise PacklakeError(f'Column "{column}" holds no numbers or text, so it has no range. Remove that filter.')

    def condition(self, chosen: Filter) -> str:
        """Return a filter as SQL."""
        column = self.find(chosen.column)
        name = as_written(column)
        if chosen.low is not None and chosen.high is not None:
            return f"{self.measure(column)} >= {chosen.low!r} AND {self.measure(column)} < {chosen.high!r}"
        texts = [
            literal(value) if isinstance(value, str) else str(value).lower()
            for value in chosen.values
            if value is not None
        ]
        tests = [f"{name} IN ({', '.join(texts)})" if texts[1:] else f"{name} = {texts[0]}"] if texts else []
        if None in chosen.values:
            is_real = self.types[column] in ("FLOAT", "DOUBLE")
            tests.append(f"isfinite({name}) IS NOT true" if is_real else f"{name} IS NULL")
        return f"({' OR '.join(tests)})" if tests[1:] else tests[0]

    def find(self, column: str) -> str:
        """Return the spelling of a column to filter or sort by, or refuse it."""
        if found := find_column(column, self.types):
            return found
        raise PacklakeError(
            f'There is no column "{column}" to filter or sort by.{did_you_mean(column, self.types)} '
            "Remove that filter or order."
        )

    def table(self, needed: Iterable[str], statement: str | None = None) -> str:
        """Return these rows as what follows FROM, with at least the `needed` columns."""
        lacking = [as_written(name) for name in dict.fromkeys(needed) if name not in self.given]
        joined = f"\nJOIN (SELECT id, {', '.join(lacking)} FROM samples) USING (id)" if lacking else ""
        return self._as_subquery(statement or self._statement) + joined

    def narrowed(self, query: Query) -> str:
        """Return the SQL with the query's search, filters and order. The user's text stays as it is where it can."""
        conditions = [*query.conditions_on_id(), *map(self.condition, query.filters)]
        needed = [self.find(chosen.column) for chosen in query.filters]
        order = ""
        if query.sort == SHUFFLED:
            order = "\nORDER BY shuffle(id)"
        elif query.sort is not None:
            needed.append(self.find(query.sort))
            order = f"\nORDER BY {as_written(needed[-1])}{' DESC' if query.descending else ''}"
        if not conditions and not order:
            return self._sql
        start = "SELECT * FROM samples"
        if self._is_condition():
            conditions[:0] = [_bracketed(without_where(self._sql).strip())] if self._sql else []
            if not order:
                return " AND ".join(conditions)
        elif order or not any(node["type"].startswith("ORDER") for node in self.tree.get("modifiers", ())):
            start = f"SELECT * FROM {self.table(needed)}"
        else:  # a selection is sorted by id unless its outermost query says otherwise
            tree = sort_by_id(self._db, parse(self._db, self._statement))
            numbered = f"SELECT *, row_number() OVER () AS _place FROM ({to_sql(self._db, tree)})"
            start, order = f"SELECT * EXCLUDE (_place) FROM {self.table(needed, numbered)}", "\nORDER BY _place"
        return start + ("\nWHERE " + " AND ".join(conditions) if conditions else "") + order

    def typical_of_clusters(self, query: Query) -> str:
        """Return SQL for the few rows of each cluster that are closest to its centre, with its size in this view."""
        name, closeness = (as_written(self.find(query.clusters + ending)) for ending in ("", "_similarity"))
        among = f"{name} IS NOT NULL"
        if sql := self.narrowed(query.candidates()):
            among += f" AND id IN (SELECT id FROM {QueriedRows(self._db, sql).table(())})"
        return (
            f"SELECT id, {name} AS {name}, count(*) OVER (PARTITION BY {name}) AS {CLUSTER_SIZE} FROM samples\n"
            f"WHERE {among}\n"
            f"QUALIFY row_number() OVER (PARTITION BY {name} ORDER BY {closeness} DESC) <= {_TYPICAL_ROWS}\n"
            f"ORDER BY {name}, {closeness} DESC"
        )

    def over_filtered_samples(self, query: Query) -> str:
        """Return SQL that gives no ids, such as a GROUP BY, reading only what passes the search and the filters."""
        conditions = [*query.conditions_on_id(), *map(QueriedRows(self._db, "").condition, query.filters)]
        if not conditions:
            return self._sql
        filtered = f"SELECT * FROM main.samples WHERE {' AND '.join(conditions)}"
        return f"WITH samples AS ({filtered})\nSELECT * FROM {self._as_subquery(self._statement)}"

    def _as_subquery(self, statement: str) -> str:
        has_semicolon = not parses(self._db, f"FROM {_bracketed(statement)}")
        return _bracketed(to_sql(self._db, self.tree) if has_semicolon else statement)

    def _is_condition(self) -> bool:
        if not self._sql:
            return True
        alone = f"FROM samples WHERE {_bracketed(without_where(self._sql))}"
        return self._statement != self._sql and parses(self._db, alone)

    def _describe(self, table: str) -> dict[str, str]:
        return {row[0]: row[1] for row in self._db.execute(f"DESCRIBE FROM {table}").fetchall()}


def _bracketed(sql: str) -> str:
    return f"({sql}\n)" if "--" in sql else f"({sql})"
