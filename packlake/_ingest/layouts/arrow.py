"""Tables that hold the media itself: Parquet files, Hugging Face's saved datasets, and Arrow in memory."""

from __future__ import annotations

import json
import posixpath
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import count, islice
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from packlake._errors import BadSample
from packlake._ingest.find.files import File, RemoteFile, list_folder, reason_of
from packlake._ingest.find.items import MAX_SIDECAR_BYTES, Item, plain_name, split_name
from packlake._ingest.find.scan import Scan
from packlake._ingest.layouts.listed import one_per_picture
from packlake._ingest.layouts.paths import Paths
from packlake._ingest.layouts.records import KEY_NAMES, PATH_NAMES, VIDEO_ID_NAMES, Records, Row, download_failure
from packlake._ingest.layouts.roles import key_text
from packlake._ingest.layouts.time_ranges import LIST_NAMES
from packlake._ingest.link.parquet import RowGroupLinks
from packlake._lake.schema import is_list, is_number
from packlake._media.json_text import parse_json
from packlake._media.tensors import encode_tensors
from packlake._media.text import decode_text

_BATCH_BYTES = 4 << 20
_BATCH_ROWS = 1024
_HUB_SHARD = re.compile(r"(\w+)-\d{5}-of-\d{5}(-\w+)?\.parquet")
_ARRAY_TYPE = re.compile(r"datasets\..*Array\dD|arrow\.fixed_shape_tensor")
NOT_LINKED = "only loose files, Parquet, zips and uncompressed tars can be linked; ingest it without --link"


_Linkable = tuple[pa.RecordBatch, RowGroupLinks | None]


def parquet_schema(file: File) -> pa.Schema:
    try:
        with file.open() as stream:
            return pq.read_schema(stream)
    except (OSError, ValueError, pa.ArrowException) as error:
        raise BadSample(f"it cannot be read as Parquet ({reason_of(error)})") from None


def parquet_batches(file: File, columns: list[str] | None = None) -> Iterator[pa.RecordBatch]:
    """A page at a time, however large the row groups are."""
    return (batch for batch, _ in _linkable_batches(file, columns))


def _linkable_batches(file: File, columns: list[str] | None = None) -> Iterator[_Linkable]:
    with file.open() as stream:
        parquet = pq.ParquetFile(stream, buffer_size=1 << 20, pre_buffer=False)
        for number in range(parquet.num_row_groups):
            group = parquet.metadata.row_group(number)
            rows = min(_BATCH_ROWS, max(1, _BATCH_BYTES * group.num_rows // max(1, group.total_byte_size)))
            links = RowGroupLinks(file, parquet.metadata, number)
            yield from ((batch, links) for batch in parquet.iter_batches(rows, [number], columns, use_threads=False))


def blob_fields(schema: pa.Schema) -> list[str]:
    return [field.name for field in schema if _holds_bytes(field.type)] + _tensor_fields(schema)


def holds_media(schema: pa.Schema, wanted: str | None) -> bool:
    """False for a manifest of paths, and for a table of scores."""
    return bool(blob_fields(schema)) and (wanted is None or wanted.lower() in map(str.lower, blob_fields(schema)))


def rows_of(batches: Iterable[pa.RecordBatch]) -> Iterator[dict[str, Any]]:
    """Yield each row as a dict. Tensors come as safetensors files, and a class number `label` has a `label_name`."""
    for whole in batches:
        if len(set(whole.schema.names)) < whole.num_columns:
            raise BadSample("two of its columns have the same name; rename one")
        tensors, classes = _tensor_fields(whole.schema), _class_names(whole.schema)
        step = min(_BATCH_ROWS, max(1, _BATCH_BYTES * whole.num_rows // max(1, whole.nbytes)))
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


def parquet_items(file: File, prefix: str, scan: Scan, implied: dict[str, Any]) -> Iterator[Item]:
    implied, id_prefix = {"shard": prefix + file.name} | implied, ""
    if named := _HUB_SHARD.fullmatch(file.name):
        implied["split"] = named[1]
        id_prefix = f"{named[1]}/" if _ids_restart(file) else ""
    scan.found("Parquet with media")
    paths = Paths((file.filesystem, posixpath.dirname(file.path)), scan)
    records = Records(scan, paths, prefix=prefix, implied=implied, id_prefix=id_prefix)
    keys = (f"{split_name(file.name)[0]}/{number:06}" for number in count())
    if scan.settings.link:  # its pages are read twice, and downloaded once
        file = RemoteFile.if_remote(file)
    yield from _items(file, _linkable_batches(file), records, keys, scan)


def report_failed_downloads(file: File, scan: Scan) -> None:
    """Beside each shard or folder, img2dataset and video2dataset keep a table that also lists what they did not get."""
    scan.found("img2dataset or video2dataset output")
    try:
        for number, values in enumerate(rows_of(parquet_batches(file, ["status", "error_message"]))):
            if failure := download_failure(values):
                scan.report._reject(f"{file.path}, row {number + 1}", failure)
    except (OSError, pa.ArrowException) as error:
        scan.report._reject(file.path, f"it cannot be read ({reason_of(error)})")


def is_download_log(schema: pa.Schema) -> bool:
    return {"status", "error_message", "key"} <= set(schema.names) and not any(_holds_bytes(f.type) for f in schema)


def saved_dataset_items(state: File, prefix: str, in_dict: bool, scan: Scan) -> Iterator[Item]:
    """A folder that `save_to_disk` wrote. `in_dict` says that it is one split of a DatasetDict."""
    folder = posixpath.dirname(state.path)
    try:
        described = parse_json(decode_text(state.read(MAX_SIDECAR_BYTES)))
        names = [posixpath.basename(one["filename"]) for one in described["_data_files"]]
    except (BadSample, KeyError, TypeError) as error:
        scan.fail(state.path, f"it does not list the dataset's files ({error}); save the dataset again")
        return
    scan.found("Hugging Face saved dataset")
    implied = {"split": posixpath.basename(folder) if in_dict else described.get("_split")}
    records = Records(scan, Paths((state.filesystem, folder), scan), prefix=prefix, implied=implied)
    keys = (f"{number:06}" for number in count())
    for name in names:
        file = File.at(state.filesystem, f"{folder}/{name}")
        reading = replace(scan, complete=True)
        yield from map(scan.attachments.add_to, _items(file, _stream_batches(file), records, keys, reading))
        if not reading.complete:  # the rows after it would get other rows' numbers
            scan.complete = False
            scan.report._note(f"The files of {folder} after {name} were left out.")
            return


def _items(
    file: File, batches: Iterator[_Linkable], records: Records, keys: Iterator[str], scan: Scan
) -> Iterator[Item]:
    return one_per_picture(_row_items(file, batches, records, keys, scan), scan.settings)


def _row_items(
    file: File, batches: Iterator[_Linkable], records: Records, keys: Iterator[str], scan: Scan
) -> Iterator[Item]:
    number = 0
    try:
        for batch, links in batches:
            if scan.settings.link and not links:
                raise BadSample(NOT_LINKED)
            blobs = blob_fields(batch.schema)
            for values in rows_of([batch]):
                number += 1
                row = Row(f"{file.path}, row {number}", values, next(keys), file.stamp and f"{file.stamp} {number}")
                if scan.settings.link and links:
                    row = row._replace(link_to=links.find)
                yield from records.items(row, blobs)
    except (BadSample, OSError, ValueError, OverflowError, pa.ArrowException) as error:
        where = f" after row {number:,}" if number else ""
        scan.fail(file.path, error if isinstance(error, BadSample) else f"it cannot be read{where} ({error})")


def _ids_restart(file: File) -> bool:
    """True if the first files of two splits beside this one share an id, as where each split counts from 0."""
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
    """An unlabelled row has the class -1."""
    if isinstance(number, list):
        return [_class_name(entry, names) for entry in number]
    return names[number] if isinstance(number, int) and 0 <= number < len(names) else None


def _stream_batches(file: File) -> Iterator[_Linkable]:
    with file.open() as stream:
        yield from ((batch, None) for batch in pa.ipc.open_stream(stream))


def _holds_bytes(kind: pa.DataType) -> bool:
    if is_list(kind) or pa.types.is_dictionary(kind):
        return _holds_bytes(kind.value_type)
    if pa.types.is_struct(kind):
        return {field.name for field in kind} == {"bytes", "path"}
    return pa.types.is_binary(kind) or pa.types.is_large_binary(kind) or pa.types.is_binary_view(kind)


def _tensor_fields(schema: pa.Schema) -> list[str]:
    """Declared arrays, and lists of lists of numbers. Beside a picture, those with two levels are boxes or points."""
    has_picture = any(_holds_bytes(field.type) for field in schema) or any(
        plain_name(name) in PATH_NAMES for name in schema.names
    )
    names_a_video = any(plain_name(name) in ("url", *VIDEO_ID_NAMES) for name in schema.names)
    found = []
    for field in schema:
        if names_a_video and field.name in (*LIST_NAMES, "timestamps", "ranges", "segments"):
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
    """Lists of unequal lengths are no tensor, and stay lists."""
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
