"""Listing the rows of a view in their order, with Python code that selects the same.

A view is what the page's search, SQL, filters and order give, on all its pages.
"""

from __future__ import annotations

import json
import os
import threading
from collections import OrderedDict
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow as pa

from packlake._lake.browse.bounded import QueryRunner
from packlake._lake.browse.histograms import Histogram, histograms
from packlake._lake.browse.listing import TextTable, read_listing, write_listing
from packlake._lake.browse.query import Query
from packlake._lake.index.snapshot import Snapshot
from packlake._lake.index.subsets import read_subset_rows
from packlake._lake.selections.selection import open_subset
from packlake._lake.sql.quoting import literal
from packlake._lake.sql.selecting import with_cut_videos
from packlake._view.messages import Unwanted
from packlake._view.search import MOST_SIMILAR, VectorSearch
from packlake._view.text import python_string
from packlake._view.versions import Versions

_KEPT_ANSWERS = 12


class Listing(NamedTuple):
    """The rows of a view in order, with `id` and as text what is computed for them, and a script that selects them."""

    rows: pa.Table
    python: str
    selecting: str | None
    """The SQL that `Lake.select` gives the rows for, if SQL alone chose them."""

    def sql(self, schema: pa.Schema) -> str:
        """Return SQL that `Lake.select` gives these rows for, in a lake of this schema. It may list their ids."""
        if self.selecting is not None:
            return self.selecting
        ids = f"""unnest(from_json({literal(json.dumps(self.rows["id"].to_pylist()))}, '["VARCHAR"]'))"""
        return (
            f"SELECT samples.* FROM samples JOIN {ids} WITH ORDINALITY AS _listed(id, _turn) USING (id) "
            f"WHERE {with_cut_videos(schema)} ORDER BY _turn"
        )


class _Scope(NamedTuple):
    """What a query runs on: a version, or the rows of a subset as `Lake.subset` gives them."""

    snapshot: Snapshot
    query: Query
    """Without its subset, if `within` stands for that."""
    within: pa.Table | None
    opening: str
    """The start of a script, which opens `lake`."""


class Listings:
    """Runs queries within their limits, and remembers the last few answers. Threads may share it."""

    def __init__(self, versions: Versions, runner: QueryRunner, folder: Path) -> None:
        self._versions, self._runner, self._folder = versions, runner, folder
        self._search = VectorSearch(versions)
        self._answers: OrderedDict[object, Any] = OrderedDict()
        self._lock = threading.Lock()

    def listing(self, version: int, query: Query, unwanted: Unwanted) -> Listing | TextTable:
        """Return the rows that a query gives."""
        if query == Query():
            code = f"{self._opening(version)}selection = lake.select()\n"
            return Listing(pa.table({"id": self._versions.samples(version).selected_ids}), code, "")
        find = self._similar if query.asks_for_similar else self._selected
        return self._remembered("listing", version, query, lambda: find(version, query, unwanted))

    def histograms(self, version: int, query: Query, unwanted: Unwanted) -> list[Histogram]:
        """Return the histograms of the rows that a query orders, or chooses similar or typical ones from."""

        def count() -> list[Histogram]:
            scope = self._scope(version, query.candidates())
            job = histograms, scope.query, scope.within is not None
            return self._runner.run(scope.snapshot, *job, within=scope.within, unwanted=unwanted)

        return self._remembered("histograms", version, query.candidates(), count)

    def _selected(self, version: int, query: Query, unwanted: Unwanted) -> Listing | TextTable:
        """Run a query's SQL, search, filters and order."""
        scope, path = self._scope(version, query), self._folder / f"{os.urandom(8).hex()}.arrow"
        order = None if scope.within is None else scope.within["id"]
        inherited = [] if scope.within is None else scope.within.column_names[1:]
        try:
            job = write_listing, scope.query, path, order, inherited
            selected = self._runner.run(scope.snapshot, *job, within=scope.within, unwanted=unwanted)
            rows: Any = None if isinstance(selected, TextTable) else read_listing(path)
        finally:
            with suppress(OSError):  # a mapped file needs no name; on Windows it stays until the viewer ends
                path.unlink()
        subset = f"lake.subset({python_string(query.subset)})"
        if isinstance(selected, TextTable):
            lake, arguments = "lake", python_string(selected.sql)
            if scope.within is not None:
                lake, inner = self._opened(version), selected.sql.rstrip("; ").replace("main.samples", "rows", 1)
                arguments = python_string(f"WITH samples AS (FROM rows)\nSELECT * FROM ({inner}\n)")
                arguments += f', tables={{"rows": {subset}.to_polars()}}'
            return selected._replace(python=f"{scope.opening}frame = {lake}.sql({arguments})\n")
        narrowing = f".select({python_string(selected)})" if selected else ""
        if scope.within is None:
            return Listing(rows, f"{scope.opening}selection = lake{narrowing or '.select()'}\n", selected)
        return Listing(rows, f"{scope.opening}selection = {subset}{narrowing}\n", None)

    def _similar(self, version: int, query: Query, unwanted: Unwanted) -> Listing | TextTable:
        """Rank a query's candidates by their likeness to its sample or text."""
        among = self.listing(version, query.candidates(), unwanted)
        if isinstance(among, TextTable):
            return among
        total = len(self._versions.samples(version).ids)
        similar = self._search.find(version, query, None if len(among.rows) == total else among.rows["id"])
        if among.selecting is None:
            code = (
                f"{among.python}ranked = {self._opened(version)}.similar({similar.arguments}, k={total})\n"
                f'selection = ranked.select("id IN (FROM rows) LIMIT {MOST_SIMILAR}", tables={{"rows": selection}})\n'
            )
        else:
            where = f", where={python_string(among.selecting)}" if among.selecting else ""
            code = f"{self._opening(version)}selection = lake.similar({similar.arguments}, k={MOST_SIMILAR}{where})\n"
        cosines = pa.array([f"{cosine:.4f}" for cosine in similar.rows["similarity"].to_pylist()], pa.string())
        return Listing(pa.table({"id": similar.rows["id"], "similarity": cosines}), code, None)

    def _scope(self, version: int, query: Query) -> _Scope:
        """Return what a query runs on. At any other version than its own, a subset is a condition on `id`."""
        newest = self._versions.newest() if query.subset else None
        if newest is None or newest.find_subset(query.subset)["version"] != version:
            return _Scope(self._versions.snapshot(version), query, None, self._opening(version))
        snapshot, rows = open_subset(newest, query.subset)._snapshot, read_subset_rows(newest, query.subset)
        return _Scope(snapshot, query._replace(subset=""), rows, self._opening(newest.version))

    def _opening(self, version: int) -> str:
        """Return the first lines of a script, which open this version as `lake`."""
        return f"import packlake\n\nlake = {self._opened(version)}\n"

    def _opened(self, version: int) -> str:
        """Return the Python expression that opens this version."""
        return f"packlake.open({python_string(self._versions.snapshot(version).storage.root)}, version={version})"

    def _remembered(self, kind: str, version: int, query: Query, find: Callable[[], Any]) -> Any:
        """Return the remembered answer of this kind to a query, or else call `find` and remember that."""
        # A subset may be saved again under its name.
        saved_as = query.subset and self._versions.newest().find_subset(query.subset)["file"]
        key = kind, self._versions.generation, version, query, saved_as
        with self._lock:
            answer = self._answers.get(key)
        answer = find() if answer is None else answer
        with self._lock:
            self._answers[key] = answer
            self._answers.move_to_end(key)
            if len(self._answers) > _KEPT_ANSWERS:
                self._answers.popitem(last=False)
        return answer
