"""The SQL behind a selection, and its result in the cache folder."""

from __future__ import annotations

import re
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import pyarrow as pa
import xxhash

from packlake._errors import (
    PacklakeError,
)
from packlake._lake.index.snapshot import Snapshot
from packlake._lake.local import cache_folder
from packlake._lake.schema import seen_schema, visible
from packlake._lake.selections.rows import Rows
from packlake._lake.sql.memory import with_enough_memory

if TYPE_CHECKING:
    from packlake._lake.sql.selecting import BaseRows


class SavedSubset(NamedTuple):
    """A named subset as the base of a selection: its name, the version that lists it, and its record."""

    name: str
    listed_in: Snapshot
    record: dict[str, Any]


class SelectedRows:
    """The rows that some SQL gives at one version. `Selection` adds the public methods, and how a dataset uses them.

    The SQL runs once on each machine, and its result is mapped from the cache folder as `_rows`.

    Args:
        sql: a condition or a SELECT, with its params written in. None selects every sample.
        tables: the further tables that it may name.
        base: the rows that it sees as `samples`; by default the lake's.
    """

    def __init__(
        self,
        snapshot: Snapshot,
        sql: str | None,
        tables: Mapping[str, pa.Table | Self],
        base: Self | SavedSubset | None = None,
    ) -> None:
        if sql is not None and not isinstance(sql, str):
            raise PacklakeError(f"A selection is SQL text or None, not {sql!r}.")
        self._snapshot, self._sql = snapshot, sql
        self._tables: Mapping[str, pa.Table | Self] = tables
        self._base: Self | SavedSubset | None = base
        inputs = [(name, _digest(table)) for name, table in sorted(tables.items())]
        inputs += [("samples", _digest(base))] if base is not None else []
        if "subset" in (sql or "").lower():
            inputs += [(f"subset {name}", saved["file"]) for name, saved in snapshot.subsets.items()]
        # Copies of a lake share their table id and may each go their own way, but never with the same file names.
        self._key = ("selection", snapshot.table_id, sorted(snapshot.files), _columns(snapshot), sql, inputs)
        self._rows  # noqa: B018 (mapped now, so that emptying the cache cannot hurt this process)

    def __len__(self) -> int:
        return len(self._rows)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_rows"}

    @cached_property
    def _rows(self) -> Rows:
        """The mapped result, which is written first if this machine lacks it. It also sets `_facts`."""
        # After unpickling, this may be another machine. The same SQL on a later version replaces this result.
        series = self._snapshot.table_id, self._all_sql()
        self._result_path: Path = cache_folder.result_path(*self._key, series=series)
        rows = with_enough_memory(Rows, self._snapshot, self._result_path, self._write, series)
        self._facts: cache_folder.Facts = rows.facts
        return rows

    def _write(self, folder: Path) -> dict[str, Any]:
        from packlake._lake.sql.selecting import write_selection  # a rank that finds the file needs no DuckDB

        return write_selection(folder, *self._query())

    def _query(self) -> tuple[Snapshot, str | None, dict[str, pa.Table], BaseRows | None]:
        """Return the arguments with which `write_selection` and `explain_empty` run the SQL."""
        from packlake._lake.index.subsets import read_subset_rows
        from packlake._lake.sql.selecting import BaseRows

        if isinstance(base := self._base, SavedSubset):
            within = BaseRows(
                read_subset_rows(base.listed_in, base.name), base.record["columns"], base.record["excluded"]
            )
            return self._snapshot, self._sql, {}, within
        tables = {
            name: table._as_table(str(self._sql)) if isinstance(table, SelectedRows) else table
            for name, table in self._tables.items()
        }
        return self._snapshot, self._sql, tables, None if base is None else base._as_base_rows()

    def _as_table(self, sql: str) -> pa.Table:
        """Return these rows as a further table for other SQL, with those of their columns that it may use."""
        text = re.sub(r"\(\s*\*\s*\)|^\s*select\s+\*\s+from\s+samples\s+where\b", "", sql.lower())
        named = [name for name in visible(self._rows.schema) if name.lower().replace('"', '""') in text]
        return self._rows.read([*(self._facts["columns"] if _may_take_all_columns(text) else ["id"]), *named])

    def _as_base_rows(self) -> BaseRows:
        """Return these rows for a narrower selection or a subset to build on."""
        from packlake._lake.sql.selecting import BaseRows

        computed = self._rows.read(["id", *self._facts["computed"]])
        return BaseRows(computed, self._facts["columns"], self._facts["excluded"])

    def _all_sql(self) -> str | None:
        """Return the SQL of every step that led to these rows, for people to read."""
        if isinstance(self._base, SavedSubset):
            return "\n".join(filter(None, [f"-- The subset {self._base.name}", self._base.record["sql"]]))
        steps = [None if self._base is None else self._base._all_sql(), self._sql]
        text = "\n-- Of those:\n".join(filter(None, steps))
        for name, table in self._tables.items():
            if isinstance(table, SelectedRows):
                text += f"\n-- {name}: " + (table._all_sql() or "all samples").replace("\n", "\n--   ")
        return text or None

    def _recorded(self) -> dict[str, Any]:
        """Return where these rows came from, as JSON values."""
        subset = {"subset": self._base.name} if isinstance(self._base, SavedSubset) else {}
        return {"version": self._snapshot.version, "sql": self._all_sql(), **subset}

    def _is_of_subset(self) -> bool:
        """Tell whether these rows are a named subset, or were narrowed from one."""
        return self._base._is_of_subset() if isinstance(self._base, SelectedRows) else self._base is not None

    def _why_empty(self) -> str:
        """Return a sentence on what in the SQL has left no rows."""
        from packlake._lake.selections.why_empty import explain_empty

        return explain_empty(*self._query())


def _may_take_all_columns(sql: str) -> bool:
    """Tell whether SQL in lower case might use columns that it does not name, as with `*` or a FROM without SELECT."""
    has_star = re.search(
        r"\*|\b(columns|natural|describe|summarize|(un)?pivot|table)\b|(^|\(|\bwith\b[\s\S]*\))\s*from\b", sql
    )
    return bool(has_star) or len(re.findall(r"\bfrom\b", sql)) > len(re.findall(r"\bselect\b", sql))


def _columns(snapshot: Snapshot) -> list[str]:
    return [f"{field.name} {field.type}" for field in seen_schema(snapshot.schema)]


def _digest(table: pa.Table | SelectedRows | SavedSubset) -> str:
    """Return what stands for one of a selection's inputs in its key."""
    if isinstance(table, SelectedRows):
        return xxhash.xxh3_128_hexdigest(repr(table._key).encode())
    if isinstance(table, SavedSubset):
        return str(table.listed_in.subsets[table.name]["file"])
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, table.schema) as writer:
        writer.write_table(table.combine_chunks())
    return xxhash.xxh3_128_hexdigest(memoryview(sink.getvalue()))
