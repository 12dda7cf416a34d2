"""Reading some columns of some rows of the index. Only the row groups that hold one of them are decoded."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from functools import partial
from itertools import chain
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import NDArray

from packlake._common.cores import usable_cores
from packlake._lake.column_types import holds_floats
from packlake._lake.index.arrays import conform
from packlake._lake.index.files import open_index_file
from packlake._lake.index.snapshot import Snapshot
from packlake._lake.index.vectors import read_vectors
from packlake._lake.local.threads import RequestThreads, SizedCall
from packlake._lake.schema import as_seen, is_vector

RowsByFile = Iterable[tuple[str, NDArray[Any]]]
"""Index files, each with some of its row numbers in rising order."""

_MOST_THREADS, _VECTORS_AT_ONCE = 8, 8192
_BATCH_ROWS, _BATCH_BYTES = 65536, 64 << 20
# A dictionary's codes have at most this many bytes each. More than that, and its writer has gone on without it.
_CODE_BYTES = 3


def read_chosen_rows(
    snapshot: Snapshot, chosen: RowsByFile, schema: pa.Schema, *, as_stored: bool = False
) -> Iterator[pa.Table]:
    """Yield these rows in order, in pieces that are decoded side by side.

    With `as_stored`, text that a file holds as a dictionary may stay one, whatever `schema` says.
    """
    vectors = [field for field in snapshot.schema if is_vector(field) and field.name in schema.names]
    layout = pa.schema({field.name: field for field in [*schema, *vectors]}.values())
    for piece in _read_stored(snapshot, chosen, layout, as_stored and not vectors):
        step = _VECTORS_AT_ONCE if vectors else len(piece)
        for first in range(0, len(piece), step):
            rows = piece.slice(first, step)
            for field in map(as_seen, vectors):
                lists = read_vectors(snapshot.storage, field, rows[field.name])
                rows = rows.set_column(schema.get_field_index(field.name), schema.field(field.name), lists)
            yield rows


def _read_stored(snapshot: Snapshot, chosen: RowsByFile, schema: pa.Schema, as_stored: bool) -> Iterator[pa.Table]:
    """Yield the rows as the files hold them, with locators for vectors. Each row group is a task for a thread."""

    def reads() -> Iterator[SizedCall[list[pa.Table]]]:
        for name, rows in chosen:
            with open_index_file(snapshot, name) as parquet:
                footer = parquet.metadata
            starts = np.cumsum([0, *(footer.row_group(group).num_rows for group in range(footer.num_row_groups))])
            for group, inside in enumerate(np.split(rows, np.searchsorted(rows, starts[1:-1]))):
                if len(inside):
                    in_group = inside - starts[group]
                    yield SizedCall(partial(_read_group, snapshot, name, footer, group, in_group, schema, as_stored))

    threads = min(usable_cores(), _MOST_THREADS)
    with RequestThreads(threads, "packlake-index") as pool:
        yield from chain.from_iterable(pool.run_in_order(reads(), most_items=threads + 1))


def _read_group(
    snapshot: Snapshot,
    name: str,
    footer: pq.FileMetaData,
    group: int,
    rows: NDArray[Any],
    schema: pa.Schema,
    as_stored: bool,
) -> list[pa.Table]:
    """Return some rows of one row group, in pieces. Decoding stops after the last of them."""
    stored = footer.schema.to_arrow_schema()
    columns = [column for column in schema.names if column in stored.names]
    if not columns:
        return [pa.table([pa.nulls(len(rows), kind) for kind in schema.types], schema=schema)]
    is_ready = as_stored and all(
        field.name in columns and stored.field(field.name).type == field.type and not holds_floats(field.type)
        for field in schema
    )
    about, prefixes = footer.row_group(group), tuple(f"{column}." for column in columns)
    chunks = [about.column(number) for number in range(about.num_columns)]
    chunks = [chunk for chunk in chunks if f"{chunk.path_in_schema}.".startswith(prefixes)]
    dictionaries = [chunk.path_in_schema for chunk in chunks if is_ready and _is_dictionary(chunk)]
    size = 1 + sum(chunk.total_uncompressed_size for chunk in chunks)
    pieces, first = [], 0
    with open_index_file(snapshot, name, metadata=footer, read_dictionary=dictionaries) as parquet:
        at_once = min(_BATCH_ROWS, 1 + about.num_rows * _BATCH_BYTES // size)
        for batch in parquet.iter_batches(at_once, [group], columns, use_threads=False):
            start, stop = np.searchsorted(rows, [first, first + len(batch)])
            if stop > start:
                piece = pa.table(batch).select(columns) if is_ready else conform(pa.table(batch), schema)
                pieces.append(piece if stop - start == len(batch) else piece.take(rows[start:stop] - first))
            first += len(batch)
            if stop == len(rows):
                break
    return pieces


def _is_dictionary(chunk: pq.ColumnChunkMetaData) -> bool:
    """Tell whether a column of text is nothing but a dictionary and its codes. Any other is slow to read as one."""
    if chunk.physical_type != "BYTE_ARRAY" or not chunk.has_dictionary_page:
        return False
    after_dictionary = chunk.total_compressed_size - (chunk.data_page_offset - chunk.dictionary_page_offset)
    return bool(after_dictionary <= _CODE_BYTES * chunk.num_values)
