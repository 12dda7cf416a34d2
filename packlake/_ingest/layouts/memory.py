"""Samples from Python: dicts, or an Arrow, Polars or Hugging Face table."""

from __future__ import annotations

import io
from collections.abc import Iterator, Mapping, Sized
from typing import Any

import pyarrow as pa
from PIL import Image

from packlake._errors import BadSample
from packlake._ingest.find.items import Item
from packlake._ingest.find.scan import Scan
from packlake._ingest.layouts.arrow import blob_fields, rows_of
from packlake._ingest.layouts.records import Records, Row
from packlake._ingest.layouts.roles import MEDIA_NAMES
from packlake._media.tensors import encode_tensors

_PNG_MODES = ("1", "L", "LA", "P", "RGB", "RGBA", "I;16")


def is_table(given: Any) -> bool:
    return hasattr(given, "__arrow_c_stream__") or hasattr(given, "with_format")


class Memory:
    def __init__(self, given: Any, scan: Scan) -> None:
        self._given, self._scan = given, scan

    def count(self) -> int | None:
        return len(self._given) if isinstance(self._given, Sized) else None

    def items(self) -> Iterator[Item]:
        scan = self._scan
        scan.found("a table in memory" if is_table(self._given) else "Python dicts")
        records = Records(scan, scan.locate("."))
        for number, (values, blobs) in enumerate(self._rows(), 1):
            name = f"row {number}"
            try:
                if not isinstance(values, Mapping):
                    raise BadSample(f"it is a {type(values).__name__}, and not a dict")
                row = Row(name, {str(field): _encoded(field, value) for field, value in values.items()})
            except BadSample as error:
                scan.fail(name, error)
                continue
            if item := records.item(row, blobs):
                scan.attachments.add_to(item)
                yield item

    def _rows(self) -> Iterator[tuple[Any, list[str]]]:
        """Each with the fields that are meant to hold blobs."""
        if not is_table(self._given):
            for values in self._given:
                yield values, [name for name in MEDIA_NAMES if isinstance(values, Mapping) and name in values]
            return
        if hasattr(self._given, "with_format"):  # Hugging Face: in this form its pictures keep their bytes
            tables = self._given.with_format("arrow").iter(batch_size=64)
            batches = (batch for table in tables for batch in table.to_batches())
        else:
            batches = pa.RecordBatchReader.from_stream(self._given)
        for batch in batches:
            blobs = blob_fields(batch.schema)
            yield from ((values, blobs) for values in rows_of([batch]))


def _encoded(name: str, value: Any) -> Any:
    """Pictures and tensors as files; no pixel or number changes."""
    try:
        if isinstance(value, Image.Image):
            file = io.BytesIO()
            kept = {key: value.info[key] for key in ("icc_profile", "exif") if value.info.get(key)}
            value.save(file, "png" if value.mode in _PNG_MODES else "tiff", **kept)
            return file.getvalue()
        if hasattr(value, "shape") and hasattr(value, "dtype"):
            is_text = getattr(value.dtype, "kind", "") in ("U", "O")
            return encode_tensors(value) if len(value.shape) and not is_text else value.tolist()
    except Exception as error:
        raise BadSample(f'its field "{name}" cannot be stored ({error})') from None
    if isinstance(value, list | tuple) and value and not isinstance(value[0], str | int | float):
        return [_encoded(name, entry) for entry in value]
    return bytes(value) if isinstance(value, bytearray | memoryview) else value
