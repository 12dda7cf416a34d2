"""Samples from Python: dicts, or an Arrow, Polars or Hugging Face table."""

from __future__ import annotations

import io
import os
from collections.abc import Iterator, Mapping, Sized
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import pyarrow as pa
from PIL import Image

from packlake._errors import BadSample
from packlake._ingest.find.items import Item
from packlake._ingest.find.scan import SourceScan
from packlake._ingest.layouts.roles import MEDIA_NAMES
from packlake._ingest.layouts.rows.arrow import blob_fields, rows_of
from packlake._ingest.layouts.rows.paths import PathFinder
from packlake._ingest.layouts.rows.row import TableRow
from packlake._ingest.layouts.rows.row_reader import RowReader
from packlake._ingest.layouts.rows.waiting import one_per_picture
from packlake._media.image import encode_lossless
from packlake._media.tensors import encode_tensors


def is_table(given: Any) -> bool:
    """Tell whether an object is an Arrow, Polars or Hugging Face table."""
    return hasattr(given, "__arrow_c_stream__") or hasattr(given, "with_format")


def is_dataset_dict(given: Any) -> bool:
    """Tell whether an object is Hugging Face's dict of splits."""
    return isinstance(given, Mapping) and hasattr(given, "with_format")


class MemoryReader:
    """Reads samples that were given from Python."""

    def __init__(self, given: Any, scan: SourceScan) -> None:
        self._given, self._scan = given, scan

    def count(self) -> int | None:
        """Return the number of rows, if they have a length."""
        return len(self._given) if isinstance(self._given, Sized) and not is_dataset_dict(self._given) else None

    def items(self) -> Iterator[Item]:
        """Yield the samples, split by split for a dict of splits."""
        scan = self._scan
        scan.found("a table in memory" if is_table(self._given) else "Python dicts")
        paths = PathFinder(scan.locate("."), scan)
        for split, rows in self._given.items() if is_dataset_dict(self._given) else [(None, self._given)]:
            reader = (
                RowReader(scan, paths, prefix=f"{split}/", implied={"split": str(split)})
                if split
                else RowReader(scan, paths)
            )
            items = one_per_picture(self._items_of(rows, reader, f"{split}, " if split else ""), scan.settings)
            yield from map(scan.attachments.add_to, items)

    def _items_of(self, rows: Any, reader: RowReader, where: str) -> Iterator[Item]:
        for number, (values, blobs) in enumerate(_rows(rows), 1):
            name = f"{where}row {number}"
            pictures: dict[bytes, Image.Image] = {}
            try:
                if not isinstance(values, Mapping):
                    raise BadSample(f"it is a {type(values).__name__}, and not a dict")
                fields = {str(field): _encoded(field, value, pictures) for field, value in values.items()}
            except BadSample as error:
                self._scan.fail(name, error)
                continue
            yield from reader.items(TableRow(name, fields, digested=partial(_for_key, pictures)), blobs)


def _rows(given: Any) -> Iterator[tuple[Any, list[str]]]:
    """Yield each row with the fields that are meant to hold blobs."""
    if not is_table(given):
        for values in given:
            yield values, [name for name in MEDIA_NAMES if isinstance(values, Mapping) and name in values]
        return
    if hasattr(given, "with_format"):  # Hugging Face: in this form its pictures keep their bytes
        tables = given.with_format("arrow").iter(batch_size=64)
        batches = (batch for table in tables for batch in table.to_batches())
    else:
        batches = pa.RecordBatchReader.from_stream(given)
    for batch in batches:
        blobs = blob_fields(batch.schema)
        yield from ((values, blobs) for values in rows_of([batch]))


def _for_key(pictures: dict[bytes, Image.Image], data: bytes) -> bytes:
    """Return the bytes whose digest is a key: the same for a Pillow picture whether or not its file is still there."""
    return encode_lossless(pictures[data]) if data in pictures else data


def _original(picture: Image.Image) -> bytes | None:
    """Return the file that a picture was opened from, if it is still there and the picture has not been changed."""
    if picture.format not in ("JPEG", "MPO", "WEBP", "AVIF") or (
        getattr(picture, "is_animated", False) and picture.format != "MPO"
    ):
        return None
    with suppress(OSError, ValueError):
        if stream := getattr(picture, "fp", None):
            stream.seek(0)
        data = stream.read() if stream else Path(os.fsdecode(getattr(picture, "filename", ""))).read_bytes()
        with Image.open(io.BytesIO(data)) as original:
            shown = [
                (p.size, p.mode, p.tobytes(), p.info.get("exif"), p.info.get("icc_profile"))
                for p in (picture, original)
            ]
        return data if shown[0] == shown[1] else None
    return None


def _encoded(name: str, value: Any, pictures: dict[bytes, Image.Image]) -> Any:
    """Return pictures and tensors as files; no pixel or number changes. `pictures` gets those that had a file."""
    try:
        if isinstance(value, Image.Image):
            if original := _original(value):
                pictures[original] = value
            return original or encode_lossless(value)
        if hasattr(value, "shape") and hasattr(value, "dtype"):
            is_text = getattr(value.dtype, "kind", "") in ("U", "O")
            return encode_tensors(value) if len(value.shape) and not is_text else value.tolist()
    except Exception as error:
        raise BadSample(f'its field "{name}" cannot be stored ({error})') from None
    if isinstance(value, list | tuple) and value and not isinstance(value[0], str | int | float):
        return [_encoded(name, entry, pictures) for entry in value]
    return bytes(value) if isinstance(value, bytearray | memoryview) else value
