"""Carrying over what `derive`, `embed` and `measure` have recorded, so that an exported lake need not repeat them."""

from __future__ import annotations

import numpy as np
import pyarrow as pa

from packlake._export.samples import SampleReader
from packlake._lake import schema as rules
from packlake._lake.edit.computations.columns import columns_of, private_column, receipt_column
from packlake._lake.sql.engine import connect
from packlake._lake.sql.quoting import quote
from packlake._lake.sql.views.samples import STORED


def receipt_columns(samples: SampleReader) -> list[str]:
    """Return the hidden columns of each computation whose results are all exported as they are.

    One that stores files is left out, since an export may leave those behind or cut them.
    """
    stored, prefix = samples.snapshot.schema, receipt_column("")
    as_stored = set(samples.plain.names) - set(samples.computed)
    names = [name.removeprefix(prefix) for name in stored.names if name.startswith(prefix)]
    whole = [name for name in names if name != rules.SHOTS and as_stored.issuperset(columns_of(stored, name))]
    hidden = (column(name) for name in whole for column in (receipt_column, private_column))
    return [name for name in hidden if name in stored.names]


def read_receipts(samples: SampleReader) -> pa.Table:
    """Return the `receipt_columns` of the samples, in the order in which they are written."""
    if not (columns := receipt_columns(samples)):
        return pa.table({})
    ids = samples.ids()
    written = pa.table({"id": ids, "_turn": np.arange(len(ids))})
    with connect(samples.snapshot, {"written": written}, reveal=tuple(columns), frugal=True) as db:
        listing = ", ".join(map(quote, columns))
        found = db.sql(f"SELECT {listing} FROM written LEFT JOIN {STORED} USING (id) ORDER BY _turn").to_arrow_table()
    return found.cast(pa.schema([(name, samples.snapshot.schema.field(name).type) for name in columns]))
