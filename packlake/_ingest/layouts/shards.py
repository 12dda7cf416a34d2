"""Files that hold many samples each: tar, zip and Parquet."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from packlake._errors import BadSample
from packlake._ingest.find.files import File
from packlake._ingest.find.items import Item, split_name
from packlake._ingest.find.scan import Scan, Shard
from packlake._ingest.layouts import arrow
from packlake._ingest.layouts.archives import archive_stem
from packlake._ingest.layouts.webdataset import archive_items


def shard_stem(name: str) -> str | None:
    """None if the name is not a shard's."""
    stem, extension = split_name(name)
    return stem if extension == "parquet" else archive_stem(name)


def unpacked(found: Iterable[Item | Shard]) -> Iterator[Item]:
    for one in found:
        yield from shard_items(*one) if isinstance(one, Shard) else (one,)


def shard_items(file: File, prefix: str, scan: Scan) -> Iterator[Item]:
    if archive_stem(file.name) is not None:
        yield from archive_items(file, prefix, scan)
        return
    try:
        schema = arrow.parquet_schema(file)
    except BadSample as error:
        scan.fail(file.path, error)
        return
    if arrow.is_download_log(schema):
        arrow.report_failed_downloads(file, scan)
    elif arrow.blob_fields(schema):
        yield from arrow.parquet_items(file, prefix, scan)
    else:
        pass_over(file.path, scan)


def pass_over(path: str, scan: Scan) -> None:
    scan.report._ignore(split_name(path)[1])
    scan.report._note(f"{path} was not read. If it holds or lists samples, give it as a source of its own.")
