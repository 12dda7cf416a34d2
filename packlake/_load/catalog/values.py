"""Telling a column's values apart, for `Selection.balance` and `explain(by=)`."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from packlake._errors import PacklakeError
from packlake._lake.column_names import find_column, find_plain_column
from packlake._lake.selections.selection import Selection
from packlake._plan.arrays import Ints

MAX_VALUES = 50_000


class ValueNumbers:
    """Numbers a column's values in the order of first sight. NULL is a value, and that of rows without the column."""

    def __init__(self, column: str) -> None:
        self._column = column
        self.numbers: dict[Any, int] = {}

    def of(self, batch: pa.RecordBatch) -> Ints:
        """Return the number of each row's value."""
        name = find_column(self._column, batch.schema.names)
        encoded = pc.dictionary_encode(batch[name] if name else pa.nulls(len(batch), pa.int8()), null_encoding="encode")
        values = [None if value != value else value for value in encoded.dictionary.to_pylist()]  # SQL can give NaN
        numbers = [self.numbers.setdefault(value, len(self.numbers)) for value in values]
        if len(self.numbers) > MAX_VALUES:
            raise PacklakeError(
                f'"{self._column}" has more than {MAX_VALUES:,} different values. Group them in SQL, as in '
                "SELECT *, round(score) AS grade FROM samples."
            )
        return np.array(numbers, np.int64)[encoded.indices.to_numpy()]


def count_by_value(
    column: str, selections: Sequence[Selection], uses: Iterable[NDArray[np.float64]]
) -> dict[Any, dict[str, int]]:
    """Return each value's `rows` and `samples`, given how often each row of each selection is used."""
    having = [selected for selected in selections if find_column(str(column), selected._rows.schema.names)]
    names = {id(selected): [find_plain_column(column, selected._rows.schema)] for selected in having or selections}
    values, totals = ValueNumbers(column), np.zeros((2, MAX_VALUES))
    for selection, by_row in zip(selections, uses, strict=True):
        first = 0
        for batch in selection._rows.batches(names.get(id(selection), [])):
            numbers, batch_uses, first = values.of(batch), by_row[first : first + len(batch)], first + len(batch)
            totals += [np.bincount(numbers, weights, MAX_VALUES) for weights in (None, batch_uses)]
    rows, samples = totals.astype(np.int64).tolist()
    ranked = sorted(values.numbers.items(), key=lambda pair: -rows[pair[1]])
    return {value: {"rows": rows[number], "samples": samples[number]} for value, number in ranked}
