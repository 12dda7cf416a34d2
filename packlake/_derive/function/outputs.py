"""Turning what a function returns into what is stored: columns, pictures, tensors or a cache's entries.

A ValueError here says what is wrong with the result, in words that follow "the function".
"""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from PIL import Image

from packlake._errors import BadSample, counted
from packlake._lake.column_names import find_column
from packlake._lake.derived.table import LONE_FIELD
from packlake._lake.edit.pictures import Size, is_matrix, is_wide, picture_blob, picture_size, tensor_blob
from packlake._lake.schema import TEXT_DIGEST_PREFIX
from packlake._lake.store.blobs import Blob
from packlake._lake.store.pack_file import MAX_BLOB_BYTES
from packlake._load.caches.entries import DTYPES, encode_entry
from packlake._load.stages.collate import as_tensor


@dataclass(frozen=True)
class ColumnRules:
    """What is known in advance about how a function's fields are to be stored as columns."""

    name: str
    """The name of the computation, which is also the column of a result that is no dict."""
    kinds: Mapping[str, str]
    """How each known field is stored: as "image", "tensor" or "lists", as asked for or as the lake holds it."""
    fill: str | None
    """The field that holds captions, which are kept under `name`."""


def column_fields(returned: object, rows: int, rules: ColumnRules) -> dict[str, Any]:
    """Return each column's values, as the function gave them."""
    fields, name = _fields(returned, rows, rules.name), rules.name
    if rules.fill is None:
        if caption := find_column("caption", fields):
            raise ValueError(
                f'returned "{caption}". To fill the empty captions with it, use fill="caption" (--fill); for a '
                "further column, give it another name"
            )
        return fields
    given = [field for field in fields if field.lower() in (rules.fill.lower(), name.lower())]
    if len(given) != 1 or not all(text is None or isinstance(text, str) for text in fields[given[0]]):
        raise ValueError(f'must return one text for each sample, as a list or as the field "{rules.fill}"')
    fields[name] = [None if text is None else str(text) for text in fields.pop(given[0])]
    return fields


def kind_of(values: Any, pixels: Size | None) -> str | None:
    """Say how a field of pictures or matrices is stored: as "image", "tensor" or "lists". None for any other field.

    An array is a picture if it has the size of the `pixels` that the function was given.
    """
    first = next((value for value in values if value is not None), None)
    if isinstance(first, Image.Image) or (is_matrix(first) and pixels and picture_size(first) == pixels):
        return "image"
    return ("tensor" if is_wide(first) else "lists") if is_matrix(first) else None


def as_blobs(field: str, values: Any, kind: str, sizes: Sequence[Size | None]) -> list[Blob | None]:
    """Return a field's pictures or tensors as files. `sizes` are those of the samples that the pictures show."""
    values = values.detach().cpu() if isinstance(values, torch.Tensor) else values
    try:
        return [
            None if value is None else picture_blob(value, size) if kind == "image" else tensor_blob(value)
            for value, size in zip(values, sizes, strict=True)
        ]
    except BadSample as error:
        raise ValueError(f'returned a value for "{field}" that cannot be stored: {error}') from None


def as_column(field: str, values: Any) -> pa.Array:
    """Return a field's plain values, such as numbers, texts and lists, as an Arrow array."""
    try:
        return _column(values)
    except (pa.ArrowException, TypeError, ValueError, OverflowError) as error:
        raise ValueError(f'returned values for "{field}" that do not form a column ({error})') from None


def as_entries(returned: object, rows: int) -> tuple[list[bytes], str]:
    """Return a safetensors file for each row, and the fields' names and dtypes as JSON."""
    fields = _fields(returned, rows, LONE_FIELD)
    listed = [field for field, values in fields.items() if isinstance(values, list | tuple)]
    tensors, dtypes = {}, {}
    for field, values in fields.items():
        tensors[field] = (
            [_tensor(field, value) for value in values] if field in listed else _tensor(field, values).unbind()
        )
        field_dtypes = {tensor.dtype for tensor in tensors[field]}
        if len(field_dtypes) > 1 or not field_dtypes <= set(DTYPES.values()):
            names = " and ".join(sorted(map(str, field_dtypes)))
            raise ValueError(f"returned {names}{_as_field(field)}, and a field has one dtype that safetensors can hold")
        dtypes[field] = str(field_dtypes.pop()).removeprefix("torch.")
    entries = [dict(zip(tensors, entry, strict=True)) for entry in zip(*tensors.values(), strict=True)]
    if (size := max(sum(tensor.nbytes for tensor in entry.values()) for entry in entries)) > MAX_BLOB_BYTES - (1 << 20):
        raise ValueError(f"returned {size >> 20:,} MiB for one sample, and the limit is {(MAX_BLOB_BYTES >> 20) - 1:,}")
    return [encode_entry(entry, listed) for entry in entries], json.dumps(dtypes, sort_keys=True)


def unpadded_shapes(returned: object, rows: int, *, of_text: bool) -> dict[str, tuple[int, ...]]:
    """Return, for each field of a first entry, the axes in which the entries of one training batch must agree.

    Training pads the first axis of a field that came as a list, and of any field if the cache is `of_text`.
    """
    return {
        field: tuple(_tensor(field, values[0]).shape[of_text or isinstance(values, list | tuple) :])
        for field, values in _fields(returned, rows, LONE_FIELD).items()
    }


def _fields(returned: object, rows: int, lone: str) -> dict[str, Any]:
    """Return a result as fields with one value for each row. One that is no dict becomes the field `lone`."""
    if isinstance(returned, tuple):  # with as many members as the batch has rows, it would pass for one value each
        raise ValueError('returned a tuple. Name its members in a dict, as in {"embeds": …, "mask": …}')
    fields: dict[str, Any] = dict(returned) if isinstance(returned, Mapping) else {lone: returned}
    if not fields:
        raise ValueError("returned an empty dict")
    for field, values in fields.items():
        is_reserved = str(field).startswith("_") and not str(field).startswith(TEXT_DIGEST_PREFIX)
        if not isinstance(field, str) or not field or (is_reserved and isinstance(returned, Mapping)):
            raise ValueError(f"returned the field {field!r}. A field's name is text that does not start with _")
        what = _as_field(field) if isinstance(returned, Mapping) else ""
        if not isinstance(values, list | tuple) and not getattr(values, "ndim", 0):
            got = "a single number" if hasattr(values, "ndim") else "None" if values is None else type(values).__name__
            raise ValueError(f"returned {got}{what}, in place of a tensor or list with one value for each sample")
        if len(values) != rows:
            raise ValueError(f"returned {counted(len(values), 'value')}{what}, in place of {rows:,}")
    return fields


def _as_field(field: str) -> str:
    """Return the words that name a field in a message, which are none for a result that was no dict."""
    return "" if field == LONE_FIELD else f' as "{field}"'


def _tensor(field: str, value: object) -> torch.Tensor:
    try:
        if isinstance(value, np.ndarray):
            return torch.from_numpy(value.copy())
        return value.detach().cpu() if isinstance(value, torch.Tensor) else as_tensor(value)
    except (TypeError, ValueError):
        raise ValueError(
            f'returned something that is no tensor{_as_field(field)}. Text and the like go in columns, with on="sample"'
        ) from None


def _column(values: Any) -> pa.Array:
    if isinstance(values, list | tuple):
        return pa.array([_cell(value) for value in values])
    array = _array(values)
    column = pa.array(array.reshape(-1))
    for length in reversed(array.shape[1:]):
        column = pa.FixedSizeListArray.from_arrays(column, length)
    return column


def _cell(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _cell(member) for key, member in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_cell, value))
    if not isinstance(value, torch.Tensor | np.ndarray):
        return value
    array = _array(value)
    return array[()] if array.ndim < 2 else list(map(_cell, array))


def _array(value: Any) -> np.ndarray:
    """Return a copy as a numpy array. No column is narrower than float32, which holds every bfloat16."""
    if isinstance(value, torch.Tensor):
        narrow = value.is_floating_point() and value.element_size() < 4
        value = (value.float() if narrow else value).detach().cpu().numpy()
    array = np.array(value)
    return array.astype(np.float32) if array.dtype == np.float16 else array
