"""Reading and writing the Parquet files of the index, or of a cache's table."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from packlake._errors import StorageFailure
from packlake._lake.index.arrays import conform
from packlake._lake.index.snapshot import Snapshot
from packlake._lake.local.retry import is_disk_fault

_ROW_GROUP_ROWS, _ROW_GROUP_BYTES = 65536, 256 << 20
# Arrow cannot read over 2 GiB of a list column at once.
_BATCH_ROWS = 16384


@contextmanager
def open_index_file(snapshot: Snapshot, name: str, **options: Any) -> Iterator[pq.ParquetFile]:
    """Open an index file that has been checked. A failure to read it leaves as a PacklakeError that names it."""
    path = snapshot.path_of(name)
    try:
        with pa.OSFile(path) as file:
            yield pq.ParquetFile(file, page_checksum_verification=True, **options)
    except (OSError, pa.ArrowInvalid) as error:
        if is_disk_fault(error):
            raise StorageFailure(f"The index file {path} cannot be read: {error}. Check its disk.") from None
        raise snapshot.unreadable(name, error) from None


def count_rows(snapshot: Snapshot) -> dict[str, int]:
    """Return the rows of each index file, in the order of their names, by their footers: the log need not say."""
    counts = {}
    snapshot.paths  # noqa: B018 (downloaded and checked side by side)
    for name in sorted(snapshot.files):
        with open_index_file(snapshot, name) as parquet:
            counts[name] = parquet.metadata.num_rows
    return counts


def read_index_file(snapshot: Snapshot, name: str, schema: pa.Schema) -> pa.Table:
    """Return the file's rows in `schema`, with nulls for the columns that are younger than the file."""
    with open_index_file(snapshot, name) as parquet:
        stored = set(parquet.schema_arrow.names)
        columns = [column for column in schema.names if column in stored]
        if not (columns and parquet.metadata.num_rows):
            return conform(parquet.read([]), schema)
        table = pa.Table.from_batches(parquet.iter_batches(_BATCH_ROWS, columns=columns))
    return conform(table, schema)


def encode(table: pa.Table) -> pa.Buffer:
    """Return the bytes of an index file that holds these rows."""
    rows = max(1, min(_ROW_GROUP_ROWS, len(table) * _ROW_GROUP_BYTES // max(1, table.nbytes)))
    sink = pa.BufferOutputStream()
    pq.write_table(table, sink, compression="zstd", row_group_size=rows, write_page_checksum=True)
    return sink.getvalue()
