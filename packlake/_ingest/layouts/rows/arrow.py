"""The rows of Arrow tables that hold the media itself, whether from Parquet, a saved dataset or memory."""

from __future__ import annotations

import json
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any

import numpy as np
import pyarrow as pa

from packlake._errors import BadSample
from packlake._ingest.find.field_names import plain_name
from packlake._ingest.find.files import File
from packlake._ingest.find.items import Item
from packlake._ingest.find.scan import SourceScan
from packlake._ingest.layouts.rows.row import PATH_NAMES, VIDEO_ID_NAMES, TableRow
from packlake._ingest.layouts.rows.row_reader import RowReader
from packlake._ingest.layouts.rows.time_ranges import RANGE_LIST_NAMES
from packlake._ingest.layouts.rows.waiting import one_per_picture
from packlake._ingest.layouts.unused import NOT_LINKED
from packlake._ingest.link.parquet import RowGroupLinks
from packlake._lake.column_types import is_list, is_number
from packlake._media.tensors import encode_tensors

BATCH_BYTES = 4 << 20
BATCH_ROWS = 1024
_ARRAY_TYPE = re.compile(r"datasets\..*Array\dD|arrow\.fixed_shape_tensor")


LinkableBatch = tuple[pa.RecordBatch, RowGroupLinks | None]
"""Rows, with the finder of their values' places if they are from Parquet."""


def blob_fields(schema: pa.Schema) -> list[str]:
    """Return the columns that hold bytes or tensors."""
    return [field.name for field in schema if holds_bytes(field.type)] + _tensor_fields(schema)


def holds_media(schema: pa.Schema, wanted: str | None) -> bool:
    """Tell whether a table holds media, in the column `wanted` if given. A manifest of paths does not."""
    return bool(blob_fields(schema)) and (wanted is None or wanted.lower() in map(str.lower, blob_fields(schema)))


def rows_of(batches: Iterable[pa.RecordBatch]) -> Iterator[dict[str, Any]]:
    """Yield each row as a dict. Tensors come as safetensors files, and a class number `label` has a `label_name`."""
    for whole in batches:
        if len(set(whole.schema.names)) < whole.num_columns:
            raise BadSample("two of its columns have the same name; rename one")
        tensors, classes = _tensor_fields(whole.schema), _class_names(whole.schema)
        step = min(BATCH_ROWS, max(1, BATCH_BYTES * whole.num_rows // max(1, whole.nbytes)))
        for start in range(0, whole.num_rows, step):
            batch = whole.slice(start, step)
            columns = [
                [_tensor(batch[name], place) for place in range(batch.num_rows)]
                if name in tensors
                else _values(batch[name])
                for name in batch.schema.names
            ]
            names = [*batch.schema.names, *(f"{name}_name" for name in classes)]
            columns += [[_class_name(number, classes[name]) for number in batch[name].to_pylist()] for name in classes]
            yield from (dict(zip(names, row, strict=True)) for row in zip(*columns, strict=True))


def table_items(
    file: File, batches: Iterator[LinkableBatch], reader: RowReader, keys: Iterator[str], scan: SourceScan
) -> Iterator[Item]:
    """Yield the samples of a table's file. `keys` gives each row the key that it has without one of its own."""
    return one_per_picture(_row_items(file, batches, reader, keys, scan), scan.settings)


def _row_items(
    file: File, batches: Iterator[LinkableBatch], reader: RowReader, keys: Iterator[str], scan: SourceScan
) -> Iterator[Item]:
    number = 0
    try:
        for batch, links in batches:
            if scan.settings.link and not links:
                raise BadSample(NOT_LINKED)
            blobs = blob_fields(batch.schema)
            for values in rows_of([batch]):
                number += 1
                row = TableRow(
                    f"{file.path}, row {number}", values, next(keys), file.stamp and f"{file.stamp} {number}"
                )
                if scan.settings.link and links:
                    row = row._replace(link_to=links.find)
                yield from reader.items(row, blobs)
    except (BadSample, OSError, ValueError, OverflowError, pa.ArrowException) as error:
        where = f" after row {number:,}" if number else ""
        scan.fail(file.path, error if isinstance(error, BadSample) else f"it cannot be read{where} ({error})")


def _class_names(schema: pa.Schema) -> dict[str, list[str]]:
    """Return the names of the classes of each ClassLabel column, which Hugging Face keeps beside the schema."""
    found = {}
    with suppress(KeyError, TypeError, ValueError, AttributeError):
        for name, feature in json.loads((schema.metadata or {})[b"huggingface"])["info"]["features"].items():
            label = feature[0] if isinstance(feature, list) else feature.get("feature", feature)
            if label.get("_type") == "ClassLabel" and name in schema.names and f"{name}_name" not in schema.names:
                found[name] = list(label["names"])
    return found


def _class_name(number: Any, names: list[str]) -> Any:
    """Return the name of a class, or None for an unlabelled row, which has -1."""
    if isinstance(number, list):
        return [_class_name(entry, names) for entry in number]
    return names[number] if isinstance(number, int) and 0 <= number < len(names) else None


def holds_bytes(kind: pa.DataType) -> bool:
    """Tell whether a type is binary, Hugging Face's image or video, or a list of such."""
    if is_list(kind) or pa.types.is_dictionary(kind):
        return holds_bytes(kind.value_type)
    if pa.types.is_struct(kind):
        return {field.name for field in kind} == {"bytes", "path"}
    return pa.types.is_binary(kind) or pa.types.is_large_binary(kind) or pa.types.is_binary_view(kind)


def _tensor_fields(schema: pa.Schema) -> list[str]:
    """Return the declared arrays and nested lists of numbers. Beside a picture, two levels are boxes or points."""
    has_picture = any(holds_bytes(field.type) for field in schema) or any(
        plain_name(name) in PATH_NAMES for name in schema.names
    )
    names_a_video = any(plain_name(name) in ("url", *VIDEO_ID_NAMES) for name in schema.names)
    found = []
    for field in schema:
        if names_a_video and field.name in (*RANGE_LIST_NAMES, "timestamps", "ranges", "segments"):
            continue  # pairs of times
        declared = getattr(field.type, "extension_name", None) or (field.metadata or {}).get(b"ARROW:extension:name")
        kind, levels = field.type, 0
        while is_list(kind):
            kind, levels = kind.value_type, levels + 1
        is_numeric = is_number(kind) or pa.types.is_boolean(kind)
        if _ARRAY_TYPE.search(str(declared)) or (is_numeric and levels >= (3 if has_picture else 2)):
            found.append(field.name)
    return found


def _tensor(column: pa.Array, place: int) -> Any:
    """Return one cell as a safetensors file. Lists of unequal lengths are no tensor, and stay lists."""
    values = column.slice(place, 1)
    if values.null_count:
        return None
    if isinstance(values.type, pa.FixedShapeTensorType):
        return encode_tensors(values.to_numpy_ndarray()[0])
    values = getattr(values, "storage", values)
    shape: list[int] = []
    while is_list(values.type):
        lengths = np.diff(values.offsets) if hasattr(values, "offsets") else np.array([values.type.list_size])
        if values.null_count or len(set(lengths)) > 1:
            return column[place].as_py()
        values, shape = values.flatten(), [*shape, int(lengths[0]) if len(lengths) else 0]
    return encode_tensors(values.to_numpy(zero_copy_only=False).reshape(shape))


def _values(column: pa.Array) -> list[Any]:
    if pa.types.is_timestamp(column.type) and column.type.unit == "ns":  # Python's times end at microseconds
        column = column.cast(pa.timestamp("us", column.type.tz), safe=False)
    return column.to_pylist(maps_as_pydicts="strict") if pa.types.is_map(column.type) else column.to_pylist()
