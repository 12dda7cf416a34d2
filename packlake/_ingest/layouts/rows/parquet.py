"""Parquet files that hold media, and the tables of failures that downloaders write beside their shards."""

from __future__ import annotations

import posixpath
import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import count, islice
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from packlake._errors import BadSample
from packlake._ingest.find.field_names import plain_name
from packlake._ingest.find.files import File, RemoteFile, reason_of
from packlake._ingest.find.folders import list_folder
from packlake._ingest.find.items import Item
from packlake._ingest.find.names import split_name
from packlake._ingest.find.scan import SourceScan
from packlake._ingest.layouts.keys import key_text
from packlake._ingest.layouts.rows.arrow import (
    BATCH_BYTES,
    BATCH_ROWS,
    LinkableBatch,
    holds_bytes,
    rows_of,
    table_items,
)
from packlake._ingest.layouts.rows.paths import PathFinder
from packlake._ingest.layouts.rows.row import KEY_NAMES, download_failure
from packlake._ingest.layouts.rows.row_reader import RowReader
from packlake._ingest.link.parquet import RowGroupLinks

_HUB_SHARD = re.compile(r"(\w+)-\d{5}-of-\d{5}(-\w+)?\.parquet")


def parquet_schema(file: File) -> pa.Schema:
    """Return a Parquet file's schema, or raise `BadSample`."""
    try:
        with file.open() as stream:
            return pq.read_schema(stream)
    except (OSError, ValueError, pa.ArrowException) as error:
        raise BadSample(f"it cannot be read as Parquet ({reason_of(error)})") from None


def parquet_batches(file: File, columns: list[str] | None = None) -> Iterator[pa.RecordBatch]:
    """Yield a file's rows, reading a page at a time however large the row groups are."""
    return (batch for batch, _ in _linkable_batches(file, columns))


def parquet_items(file: File, prefix: str, scan: SourceScan, implied: dict[str, Any]) -> Iterator[Item]:
    """Yield the samples of a Parquet file that holds media."""
    implied, id_prefix = {"shard": prefix + file.name} | implied, ""
    if named := _HUB_SHARD.fullmatch(file.name):
        implied["split"] = named[1]
        id_prefix = f"{named[1]}/" if _ids_restart(file) else ""
    scan.found("Parquet with media")
    paths = PathFinder((file.filesystem, posixpath.dirname(file.path)), scan)
    reader = RowReader(scan, paths, prefix=prefix, implied=implied, id_prefix=id_prefix)
    keys = (f"{split_name(file.name)[0]}/{number:06}" for number in count())
    if scan.settings.link:  # its pages are read twice, and downloaded once
        file = RemoteFile.if_remote(file)
    yield from table_items(file, _linkable_batches(file), reader, keys, scan)


def is_download_log(schema: pa.Schema) -> bool:
    """Tell whether a table is img2dataset's or video2dataset's list of what it tried to download."""
    return {"status", "error_message", "key"} <= set(schema.names) and not any(holds_bytes(f.type) for f in schema)


def report_failed_downloads(file: File, scan: SourceScan) -> None:
    """Reject each row of a download's log that it did not get."""
    scan.found("img2dataset or video2dataset output")
    try:
        for number, values in enumerate(rows_of(parquet_batches(file, ["status", "error_message"]))):
            if failure := download_failure(values):
                scan.report._reject(f"{file.path}, row {number + 1}", failure)
    except (OSError, pa.ArrowException) as error:
        scan.report._reject(file.path, f"it cannot be read ({reason_of(error)})")


def _linkable_batches(file: File, columns: list[str] | None = None) -> Iterator[LinkableBatch]:
    with file.open() as stream:
        parquet = pq.ParquetFile(stream, buffer_size=1 << 20, pre_buffer=False)
        for number in range(parquet.num_row_groups):
            group = parquet.metadata.row_group(number)
            rows = min(BATCH_ROWS, max(1, BATCH_BYTES * group.num_rows // max(1, group.total_byte_size)))
            links = RowGroupLinks(file, parquet.metadata, number)
            yield from ((batch, links) for batch in parquet.iter_batches(rows, [number], columns, use_threads=False))


def _ids_restart(file: File) -> bool:
    """Tell whether the first files of two splits beside this one share an id, as where each counts from 0."""
    seen: set[Any] = set()
    with suppress(BadSample, OSError, ValueError, pa.ArrowException):
        fields = {plain_name(name): name for name in parquet_schema(file).names}
        if (field := next((fields[name] for name in KEY_NAMES if name in fields), None)) is None:
            return False
        contents = list_folder(file.filesystem, posixpath.dirname(file.path))
        firsts = {named[1]: name for name in reversed(contents.files) if (named := _HUB_SHARD.fullmatch(name))}
        for name in firsts.values() if len(firsts) > 1 else ():
            batches = islice(parquet_batches(contents.file(name), [field]), 64)
            ids = {key_text(value) for batch in batches for value in batch[field].to_pylist()} - {None}
            if seen & ids:
                return True
            seen |= ids
    return False
