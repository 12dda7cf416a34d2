"""Parquet files as Hugging Face keeps images and videos: each blob is a struct of its bytes and a name."""

from __future__ import annotations

import json
from collections.abc import Iterator
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from packlake._errors import PacklakeError
from packlake._export.files import ExportFolder
from packlake._export.samples import ExportedSample, LoadedBlob, SampleReader, cut_into_shards
from packlake._export.writers.card import write_card
from packlake._export.writers.names import safe_name, safe_path
from packlake._lake.column_names import find_column
from packlake._lake.column_types import is_list
from packlake._lake.store.pack_file import MAX_BLOB_BYTES

_FILE = pa.struct([("bytes", pa.binary()), ("path", pa.string())])
_FEATURES = {"image": {"_type": "Image"}, "video": {"_type": "Video"}}
_ROW_GROUP_BYTES = 16 << 20
_ROW_GROUP_ROWS = 1000


def write_parquet(samples: SampleReader, folder: ExportFolder) -> None:
    """Write a subfolder of Parquet files for each source."""
    media, schema = _schema(samples)
    for source in samples.sources():
        for number, shard in enumerate(cut_into_shards(samples.read(source))):
            with (
                folder.create(f"{safe_name(source)}/{number:05}.parquet") as file,
                pq.ParquetWriter(file, schema, use_dictionary=False, write_statistics=samples.plain.names) as writer,
            ):
                for rows in _row_groups(samples, shard, media):
                    writer.write_table(pa.Table.from_pylist(rows, schema))
    write_card(folder, ["*/*.parquet"])


def _schema(samples: SampleReader) -> tuple[str, pa.Schema]:
    """Return the name of the media's column, and the schema. It is "image" or "video" if all are and that is free."""
    kinds = {column: samples.distinct(column, "kind") for column in ("media", *samples.blob_columns)}
    only = {column: next(iter(found)) for column, found in kinds.items() if len(found) == 1}
    media = only["media"] if "media" in only and not find_column(only["media"], samples.schema.names) else "media"
    fields, features = [], {}
    for column in kinds:
        name, many = media if column == "media" else column, is_list(samples.schema.field(column).type)
        fields.append(pa.field(name, pa.list_(_FILE) if many else _FILE))
        if feature := _FEATURES.get(only.get(column, "")):
            features[name] = [feature] if many else feature
    return media, pa.schema([*fields, *samples.plain], {"huggingface": json.dumps({"info": {"features": features}})})


def _row_groups(samples: SampleReader, shard: Iterator[ExportedSample], media: str) -> Iterator[list[dict[str, Any]]]:
    rows: list[dict[str, Any]] = []
    size = 0
    for sample in shard:
        if rows and (size + sample.size > _ROW_GROUP_BYTES or len(rows) == _ROW_GROUP_ROWS):
            yield rows
            rows, size = [], 0
        files = {name: _file(blobs, sample) for name, blobs in ({media: sample.media} | sample.blobs).items()}
        rows.append(samples.fields(sample) | files)
        size += sample.size
    yield rows


def _file(blobs: LoadedBlob | list[LoadedBlob], sample: ExportedSample) -> Any:
    if isinstance(blobs, list):
        return [_file(blob, sample) for blob in blobs]
    if len(blobs.data) > MAX_BLOB_BYTES:
        raise PacklakeError(
            f'The sample "{sample.row["id"]}" has over 1 GiB, too much for a value in Parquet. '
            "Export it to a lake, a folder or WebDataset, or leave it out with SQL."
        )
    return {"bytes": blobs.data[:], "path": ".".join(safe_path(sample.row["key"], blobs.locator["format"], dots=True))}
