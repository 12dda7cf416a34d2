"""Keeping long lists of numbers in packs, so that the index files hold only their locators.

Each list is a safetensors file with one tensor, in which NaN stands for a null entry. To a release or an engine that
does not know the column's mark, it is a column of attached tensors.
"""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from functools import lru_cache
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from packlake._errors import PacklakeError
from packlake._lake.index.arrays import without_nan
from packlake._lake.schema import LOCATOR
from packlake._lake.store.blobs import Blob, Locator, checksum
from packlake._lake.store.locators import announce_blobs, locators_from_arrow, read_blobs
from packlake._lake.store.pack_file import MAX_BLOB_BYTES
from packlake._lake.store.packs import PackWriter
from packlake._lake.store.storage import Storage
from packlake._media.tensors import encode_tensors

_AT_ONCE = 2048
_NUMBER_TYPES: dict[str, np.dtype[Any]] = {"F32": np.dtype("<f4"), "F64": np.dtype("<f8")}
_OUR_PACK = re.compile(r"packs/[0-9a-f]{2}/[0-9a-f]{32}\.parquet")


def write_vectors(packs: PackWriter, rows: pa.Table, lists: pa.ChunkedArray) -> pa.Array:
    """Store lists of floats in packs, which it seals, and return their locators.

    `rows` has, for each list, the `id` and the column as they are stored now. A vector that is the same stays put.
    """
    locators, column = list[Locator | None](), rows.schema.names[1]
    stored = (row for batch in rows.to_batches(_AT_ONCE) for row in batch.to_pylist())
    for data, row in zip(_encoded(lists), stored, strict=True):
        blob, old = data and Blob(data, checksum(data), b"", "tensor", "safetensors"), row[column]
        if not blob:
            locators.append(None)
        elif old and (old["size"], old["checksum"]) == (len(blob.data), blob.checksum):
            locators.append(old)
        else:
            locators.append(packs.add(blob, id=row["id"], column=column))
    packs.seal()
    return pa.array(locators, LOCATOR)


def _encoded(lists: pa.ChunkedArray) -> Iterator[bytes | None]:
    """Yield each list as a safetensors file, or None for a null."""
    for chunk in lists.chunks:
        numbers, start = without_nan(chunk.flatten()).to_numpy(zero_copy_only=False), 0
        for length in pc.list_value_length(chunk).to_pylist():
            yield None if length is None else _header(numbers.dtype, length) + numbers[start : start + length].tobytes()
            start += length or 0


def read_vectors(storage: Storage, field: pa.Field, locators: pa.Array | pa.ChunkedArray) -> pa.ChunkedArray:
    """Return the lists that these locators point to, in the type of `field`. A damaged one raises PacklakeError."""
    chunks = locators.chunks if isinstance(locators, pa.ChunkedArray) else [locators]
    pieces = (chunk.slice(first, _AT_ONCE) for chunk in chunks for first in range(0, len(chunk), _AT_ONCE))
    return pa.chunked_array((_read(storage, field, piece) for piece in pieces), field.type)


def _read(storage: Storage, field: pa.Field, column: pa.StructArray) -> pa.Array:
    locators = locators_from_arrow(storage, column.drop_null())
    if not len(locators):
        return pa.nulls(len(column), field.type)
    # Users' SQL can call this with any locator, and must not reach other files by it.
    if not all(_OUR_PACK.fullmatch(str(pack)) for pack in set(locators["pack"].tolist())) or not (
        locators["offset"].min() >= 0 and 0 < locators["size"].min() <= locators["size"].max() <= MAX_BLOB_BYTES
    ):
        raise _unreadable(field.name, "it does not lie in one of the lake's packs")
    ends = locators["size"].cumsum().tolist()
    buffer = np.empty(ends[-1], np.uint8).data
    blobs = [buffer[start:end] for start, end in zip([0, *ends], ends, strict=False)]
    announce_blobs(locators)
    for fault in read_blobs(locators, [[blob] for blob in blobs]).values():
        raise _unreadable(field.name, fault)
    vectors = []
    for blob in blobs:
        start = 8 + int.from_bytes(blob[:8], "little")
        if (number_type := _number_type(bytes(blob[8:start]))) is None:
            raise _unreadable(field.name, "it is a file of another kind, which was attached under that name")
        vectors.append(np.frombuffer(blob[start:], number_type))
    is_null, lengths = column.is_null(), np.zeros(len(column) + 1, np.int32)
    lengths[1:][~is_null.to_numpy(zero_copy_only=False)] = list(map(len, vectors))
    numbers = without_nan(pa.array(np.concatenate(vectors)).cast(field.type.value_type, safe=False))
    return pa.ListArray.from_arrays(lengths.cumsum(dtype=np.int32), numbers, field.type, mask=is_null)


@lru_cache(maxsize=4096)
def _header(number_type: np.dtype[Any], length: int) -> bytes:
    data = encode_tensors(np.zeros(length, number_type))
    return data[: len(data) - length * number_type.itemsize]


@lru_cache(maxsize=4096)
def _number_type(header: bytes) -> np.dtype[Any] | None:
    """Return the type of the numbers, if this is the header of one vector."""
    try:
        (tensor,) = json.loads(header).values()
        return _NUMBER_TYPES[tensor["dtype"]] if len(tensor["shape"]) == 1 else None
    except (ValueError, LookupError, TypeError, AttributeError):
        return None


def _unreadable(column: str, reason: object) -> PacklakeError:
    return PacklakeError(
        f'A vector in the column "{column}" cannot be read: {reason}. `packlake verify` names damaged samples. '
        f"Restore their pack from a copy, or set their {column} to NULL and fill it again."
    )
