"""Selections and mixes of them."""

from __future__ import annotations

import copy
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pyarrow as pa
import xxhash

from packlake._errors import PacklakeError, check_number, check_whole, counted, did_you_mean, listed
from packlake._lake.frames import to_frame
from packlake._lake.index.snapshot import Snapshot, read_snapshot
from packlake._lake.rows import Rows
from packlake._lake.schema import find_column, is_number, seen_schema, visible
from packlake._lake.sql.memory import with_enough_memory
from packlake._lake.store import cache
from packlake._plan.options import checked_options

if TYPE_CHECKING:
    import polars as pl

MAX_REPEAT = 1_000_000


class Selection:
    """Some rows of one version of a lake, in a fixed order. Made by `Lake.select`."""

    def __init__(self, snapshot: Snapshot, sql: str | None, tables: Mapping[str, pa.Table]) -> None:
        if sql is not None and not isinstance(sql, str):
            raise PacklakeError(f"A selection is SQL text or None, not {sql!r}.")
        self._snapshot, self._sql, self._tables = snapshot, sql, tables
        self._repeat: float = 1.0
        self._repeat_column: str | None = None
        self._options: dict[str, Any] = {}
        digests = sorted((name, _table_digest(table)) for name, table in tables.items())
        # Copies of a lake share their table id and may each go their own way, but never with the same file names.
        self._key = ("selection", snapshot.table_id, sorted(snapshot.files), _columns(snapshot), sql, digests)
        self._rows  # noqa: B018 (mapped now, so that emptying the cache cannot hurt this process)

    def __len__(self) -> int:
        return len(self._rows)

    def __repr__(self) -> str:
        lake = f"{self._snapshot.storage.root} at version {self._snapshot.version}"
        return f"<Selection of {counted(len(self), 'sample')} from {lake}>"

    def _repr_html_(self) -> str:
        from packlake._lake.show.notebook import selection_html

        return selection_html(self._snapshot, self._sql, self._rows, self._facts["columns"])

    def to_polars(self) -> pl.DataFrame:
        """The selected rows and columns, in order."""
        return to_frame(self._rows.read(self._facts["columns"]))

    def repeat(self, times: float | str) -> Selection:
        """Use each row this often per epoch: a number, a fraction (the rows take turns), or a column of either.

        In a column, NULL means 1 and 0 leaves the row out.
        """
        repeated = copy.copy(self)
        if not isinstance(times, str):
            repeated._repeat *= check_number("repeat", times, most=MAX_REPEAT)
            if not repeated._repeat:
                raise PacklakeError("repeat must be above 0. To use none of these rows, leave the selection out.")
            return repeated
        schema = self._rows.schema
        numeric = [name for name in visible(schema) if is_number(schema.field(name).type)]
        if self._repeat_column is not None:
            raise PacklakeError(f'This selection already repeats by "{self._repeat_column}". Multiply them in SQL.')
        repeated._repeat_column = find_column(times, numeric)
        if repeated._repeat_column is None:
            raise PacklakeError(
                f'"{times}" is no column of numbers.{did_you_mean(times, numeric)} Those are: {listed(numeric)}.'
            )
        return repeated

    def options(self, **options: Any) -> Selection:
        """Override the dataset's `size`, `crop`, `flip`, `captions` or `clips` for these rows."""
        changed = copy.copy(self)
        changed._options = self._options | checked_options(options)
        return changed

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_rows"}

    @cached_property
    def _rows(self) -> Rows:
        # After unpickling, this may be another machine. The same SQL on a later version replaces this entry.
        series = self._snapshot.table_id, self._sql
        self._entry: Path = cache.entry(*self._key, series=series)
        rows = with_enough_memory(Rows, self._snapshot, self._entry, self._write, series)
        self._facts: cache.Facts = rows.facts
        return rows

    def _write(self, folder: Path) -> dict[str, Any]:
        from packlake._lake.sql.selecting import write_selection  # a rank that finds the file needs no DuckDB

        return write_selection(folder, self._snapshot, self._sql, self._tables)

    def _at_version(self, version: int) -> Selection:
        if version == self._snapshot.version:
            return self
        other = Selection(read_snapshot(self._snapshot.storage, version), self._sql, self._tables)
        other._repeat, other._repeat_column, other._options = self._repeat, self._repeat_column, self._options
        return other

    def _why_empty(self) -> str:
        from packlake._lake.sql.selecting import explain_empty

        return explain_empty(self._snapshot, self._sql, self._tables)


@dataclass(frozen=True)
class Mix:
    """Several selections that form one epoch. Made by `mix`."""

    parts: tuple[Selection, ...]
    weights: tuple[float, ...] | None = None
    epoch_size: int | None = None


def mix(parts: Iterable[Selection | tuple[Selection, float]], *, epoch_size: int | None = None) -> Mix:
    """Join selections, also of different lakes. Bare ones are concatenated; with weights, each is a share of an epoch.

    Args:
        parts: selections, or (selection, weight) pairs.
        epoch_size: samples per epoch; by default what the parts hold together. A part that has more rows than its
            share goes on in the next epoch, and one that has fewer repeats them.
    """
    given: list[Any] = list(parts) if isinstance(parts, Iterable) else []
    size = None if epoch_size is None else check_whole("epoch_size", epoch_size)
    if given and all(isinstance(part, Selection) for part in given):
        return Mix(tuple(given), None, size)
    if not given or not all(isinstance(p, tuple | list) and len(p) == 2 and isinstance(p[0], Selection) for p in given):
        raise PacklakeError("mix takes a list of selections, or a list of (selection, weight) pairs, and not both.")
    weights = tuple(check_number("A weight in a mix", weight) for _, weight in given)
    if not all(weights):
        raise PacklakeError("A weight in a mix must be above 0. To use none of a part, leave it out.")
    return Mix(tuple(part for part, _ in given), weights, size)


def _columns(snapshot: Snapshot) -> list[str]:
    return [f"{field.name} {field.type}" for field in seen_schema(snapshot.schema)]


def _table_digest(table: pa.Table) -> str:
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, table.schema) as writer:
        writer.write_table(table.combine_chunks())
    return xxhash.xxh3_128_hexdigest(memoryview(sink.getvalue()))
