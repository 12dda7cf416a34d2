"""Selections: rows of a lake that can be narrowed, repeated, balanced, and saved as a named subset."""

from __future__ import annotations

import copy
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from packlake._errors import (
    PacklakeError,
    check_flag,
    check_number,
    counted,
    did_you_mean,
    listed,
)
from packlake._lake.column_names import find_column, find_plain_column
from packlake._lake.column_types import is_number
from packlake._lake.frames import to_frame
from packlake._lake.index.later import refuse_if_added_later
from packlake._lake.index.snapshot import SUBSETS, Snapshot
from packlake._lake.index.snapshot_reader import read_snapshot
from packlake._lake.schema import visible
from packlake._lake.selections.binding import bind_for_selection
from packlake._lake.selections.selected_rows import SavedSubset, SelectedRows
from packlake._plan.options import checked_options
from packlake._plan.order.balance import Balance

if TYPE_CHECKING:
    import polars as pl

    from packlake._lake.sql.params import Params


MAX_REPEAT = 1_000_000


class Selection(SelectedRows):
    """Some rows of one version of a lake, in a fixed order. Made by `Lake.select` or `Lake.subset`.

    `a - b` has the rows of `a` whose ids are not in `b`.
    """

    # How a dataset uses the rows. The methods below set these on a copy, and never change them in place.
    _repeat: float = 1.0
    _repeat_column: str | None = None
    _balance: Balance | None = None
    _options: dict[str, Any] = {}  # noqa: RUF012

    def __repr__(self) -> str:
        lake = f"{self._snapshot.storage.root} at version {self._snapshot.version}"
        return f"<Selection of {counted(len(self), 'sample')} from {lake}>"

    def _repr_html_(self) -> str:
        from packlake._lake.show.notebook import selection_html

        return selection_html(self._snapshot, self._all_sql(), self._rows, self._facts["columns"])

    def to_polars(self) -> pl.DataFrame:
        """Return the selected rows and columns as a data frame, in order."""
        return to_frame(self._rows.read(self._facts["columns"]))

    def select(self, sql: str, *, tables: Mapping[str, Any] | None = None, params: Params | None = None) -> Selection:
        """Narrow this selection: as `Lake.select`, with these rows and the columns of its SQL as `samples`.

        The rows keep their order unless the SQL has an ORDER BY, and they keep their repeats, balance and options.

        Args:
            sql: a condition, a whole SELECT, or "@NAME" for a ready-made query.
            tables: further tables for the SQL, as in `Lake.select`.
            params: values for its placeholders, as in `Lake.select`.
        """
        narrowed = Selection(self._snapshot, *bind_for_selection(sql, tables, params), base=self)
        return narrowed._used_as(self)

    def __sub__(self, other: object) -> Selection:
        if not isinstance(other, Selection):
            return NotImplemented
        return self.select("id NOT IN (FROM subtracted)", tables={"subtracted": other})

    def save(self, name: str, *, replace: bool = False) -> Selection:
        """Record these rows in the lake, for `Lake.subset` and for `subset('name')` in SQL. Returns the subset.

        It keeps their order, version, repeats and balance, the SQL that chose them, and the columns that it computed.
        No vacuum removes what it needs.

        Args:
            name: letters, digits and . _ + -, as in "train-v3".
            replace: allow the name to have meant other rows until now.
        """
        from packlake._lake.index.subsets import save_subset

        if self._options:
            raise PacklakeError("A subset holds rows, and no options of a dataset. Save it before calling .options().")
        save_subset(
            self._snapshot, name, self._as_base_rows().rows, self._subset_record(), check_flag("replace", replace)
        )
        return open_subset(read_snapshot(self._snapshot.storage), name)

    def repeat(self, times: float | str) -> Selection:
        """Return a selection that uses each of these rows more or less often than once per epoch.

        Args:
            times: a number; a fraction, with which the rows take turns; or the name of a column of either. In a column,
                NULL means 1 and 0 leaves the row out.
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

    def balance(self, column: str, *, power: float = 0.5, max_repeat: float = 4) -> Selection:
        """Give each value of a column a share of the epoch in proportion to its count to `power`.

        The epoch keeps its length: the rows of rare values repeat, and those of common ones take turns.

        Args:
            column: a column of text, numbers, flags or dates. NULL counts as one more value.
            power: from 0, which gives all values the same share, to 1, which changes nothing.
            max_repeat: no row is used more than this many times as often as without the balance.
        """
        if not find_column(str(column), self._rows.schema.names):
            refuse_if_added_later(self._snapshot, column)
        found = find_plain_column(column, self._rows.schema)
        if self._balance:
            raise PacklakeError(
                f'This selection is already balanced by "{self._balance.column}". For two columns, join them in SQL, '
                "as in SELECT *, concat(source, ' ', kind) AS both FROM samples."
            )
        limit = check_number("max_repeat", max_repeat, least=1, most=MAX_REPEAT)
        balanced = copy.copy(self)
        balanced._balance = Balance(found, check_number("power", power, most=1), limit)
        return balanced

    def options(self, **options: Any) -> Selection:
        """Return a selection that overrides some of the dataset's settings for these rows, as for a part of a mix.

        Args:
            options: any of `size`, `crop`, `trim_borders`, `flip`, `captions` and `clips`, as `Dataset` takes them.
        """
        changed = copy.copy(self)
        changed._options = self._options | checked_options(options)
        return changed

    def _subset_record(self) -> dict[str, Any]:
        """Return what a subset of these rows keeps beside them."""
        record = {"sql": self._all_sql(), "columns": self._facts["columns"], "excluded": self._facts["excluded"]}
        return record | {"repeat": self._repeat, "repeat_column": self._repeat_column, "balance": self._balance}

    def _used_as(self, other: Selection) -> Selection:
        """Take on the repeats, balance and options of another selection, and return this one."""
        self._repeat, self._repeat_column = other._repeat, other._repeat_column
        self._balance, self._options = other._balance, other._options
        return self

    def _at_version(self, version: int) -> Selection:
        """Return what the same steps give on another version. Those of other lakes or versions stay as they are."""
        if version == self._snapshot.version:
            return self

        def moved(table: Any) -> Any:
            if (
                isinstance(table, Selection)
                and not table._is_of_subset()
                and _is_same_version(table._snapshot, self._snapshot)
            ):
                return table._at_version(version)
            return table

        tables = {name: moved(table) for name, table in self._tables.items()}
        base = self._base._at_version(version) if isinstance(self._base, Selection) else self._base
        return Selection(read_snapshot(self._snapshot.storage, version), self._sql, tables, base)._used_as(self)


def open_subset(snapshot: Snapshot, name: str) -> Selection:
    """Return a subset that this version lists, at the version of its rows."""
    from packlake._lake.index.subsets import read_subset_record

    record = read_subset_record(snapshot, name)
    saved_at = read_snapshot(snapshot.storage, snapshot.subsets[name]["version"])
    saved_at.properties[SUBSETS] = snapshot.properties[SUBSETS]  # SQL that narrows it may name a younger subset
    subset = Selection(saved_at, None, {}, SavedSubset(name, snapshot, record))
    subset._repeat, subset._repeat_column = record["repeat"], record["repeat_column"]
    subset._balance = record["balance"] and Balance(*record["balance"])
    return subset


def _is_same_version(first: Snapshot, second: Snapshot) -> bool:
    return (first.storage.root, first.version) == (second.storage.root, second.version)
