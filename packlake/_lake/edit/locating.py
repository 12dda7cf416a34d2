"""Finding the samples that an edit is about, and the index files that hold them."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

import pyarrow as pa
import pyarrow.compute as pc

from packlake._errors import PacklakeError
from packlake._lake.index.snapshot import Snapshot
from packlake._lake.sql.engine import Connection, connect
from packlake._lake.sql.quoting import guarded
from packlake._lake.sql.repeatable import ties_can_choose_rows, with_ties_settled
from packlake._lake.sql.syntax import as_statement, output_columns, parse

ArrowTables = Mapping[str, pa.Table]


def matching_ids(snapshot: Snapshot, where: str, tables: ArrowTables) -> pa.Table:
    """Return the sorted ids of the samples that a condition or a SELECT keeps."""
    with connect(snapshot, tables, frugal=True) as db:
        return db.sql(f"SELECT id FROM samples WHERE {as_condition(db, where)} ORDER BY id").to_arrow_table()


def as_condition(db: Connection, where: object) -> str:
    """Return a condition, or a whole SELECT of ids, as a condition that keeps the rows that `Lake.select` gives."""
    if not isinstance(where, str) or not where.strip():
        raise PacklakeError(f'where must be SQL such as "score < 4", not {where!r}. For every sample, use "true".')
    statement = as_statement(db, where)
    tree = parse(db, statement)
    if "id" not in map(str.lower, output_columns(db, tree)):
        raise PacklakeError("A SELECT that chooses samples needs the id column: start it with SELECT * or SELECT id.")
    if ties_can_choose_rows(tree):
        statement = with_ties_settled(db, tree)
    return f"id IN (SELECT id FROM {guarded(statement)})"


def rows_by_file(changes: pa.RecordBatchReader) -> Iterator[tuple[str, pa.Table]]:
    """Yield each index file's name with its rows, from a stream that is sorted by `_file`."""
    current = ""
    pieces: list[pa.RecordBatch] = []
    for batch in changes:
        start = 0
        for run in pc.value_counts(batch["_file"]).to_pylist():
            if pieces and run["values"] != current:
                yield current, pa.Table.from_batches(pieces)
                pieces = []
            current = run["values"]
            pieces.append(batch.slice(start, run["counts"]))
            start += run["counts"]
    if pieces:
        yield current, pa.Table.from_batches(pieces)
