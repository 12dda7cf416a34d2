"""Opening the files that hold many samples each: tar, zip and Parquet."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any

from packlake._errors import BadSample
from packlake._ingest.find.archives import Archive
from packlake._ingest.find.files import File
from packlake._ingest.find.items import Item
from packlake._ingest.find.names import archive_stem
from packlake._ingest.find.scan import Shard, SourceScan
from packlake._ingest.layouts.folders.reader import archive_items
from packlake._ingest.layouts.rows.arrow import blob_fields
from packlake._ingest.layouts.rows.parquet import (
    is_download_log,
    parquet_items,
    parquet_schema,
    report_failed_downloads,
)
from packlake._ingest.layouts.unused import PACKED_COPY, if_it_lists_files


def with_shards_opened(found: Iterable[Item | Shard]) -> Iterator[Item]:
    """Yield the items, with each shard's in its place."""
    for entry in found:
        if isinstance(entry, Item):
            yield entry
        else:
            yield from map(entry.scan.attachments.add_to, shard_items(*entry))


def shard_items(file: File, prefix: str, scan: SourceScan, implied: dict[str, Any]) -> Iterator[Item]:
    """Yield the samples of a shard, still without what --attach takes from folders outside it."""
    try:
        opened = parquet_schema(file) if archive_stem(file.name) is None else Archive(file, scan.settings.encoding)
    except BadSample as error:
        scan.fail(file.path, error)
        return
    if scan.settings.link:
        file.check_ranges()
    if isinstance(opened, Archive) and scan.source.whole and opened.lies_unpacked_beside():
        opened.close()
        scan.pass_over(file.path, PACKED_COPY)
    elif isinstance(opened, Archive):
        yield from archive_items(opened, prefix, scan, implied)
    elif is_download_log(opened):
        report_failed_downloads(file, scan)
    elif blob_fields(opened):
        yield from parquet_items(file, prefix, scan, implied)
    else:
        remedy = if_it_lists_files("metadata.parquet")
        scan.pass_over(file.path, f"it holds no media; {remedy}; --media names the field with their paths")
