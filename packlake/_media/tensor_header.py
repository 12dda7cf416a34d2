"""Parsing the header of a safetensors file, which says what its tensors are and where their bytes lie."""

from __future__ import annotations

import json
from functools import lru_cache
from typing import NamedTuple

from packlake._errors import BadSample
from packlake._media.file_bytes import ReadBytes

_LENGTH_BYTES = 8
_FIRST_READ_BYTES = 4096


class TensorInfo(NamedTuple):
    """One tensor of a safetensors file. Its `dtype` is spelled as there, such as `BF16`."""

    dtype: str
    shape: tuple[int, ...]
    start: int
    """The offset of its bytes in the file."""
    size: int


class TensorHeader(NamedTuple):
    """The header of a safetensors file. Files with equal headers share one object, so it must not be changed."""

    fields: dict[str, TensorInfo]
    """The tensors, sorted by name."""
    metadata: dict[str, str]
    header: bytes
    """All bytes that precede the tensors."""
    order: list[str]
    """The tensors' names, in the order of their bytes."""


def parse_tensor_header(data: bytes) -> TensorHeader:
    """Parse the header of a safetensors file, from `data` that holds at least that. Raises `BadSample` for damage."""
    return _parse(data[: header_length(data)])


def read_tensor_header(read: ReadBytes, size: int) -> TensorHeader:
    """Read only the header of a safetensors file. Raises `BadSample` unless it lies within the first `size` bytes."""
    start = read(0, min(size, _FIRST_READ_BYTES))
    end = header_length(start)
    return parse_tensor_header(read(0, end) if len(start) < end <= size else start)


def header_length(data: bytes) -> int:
    """Return how many bytes precede the tensors of a safetensors file that starts with `data`."""
    return _LENGTH_BYTES + int.from_bytes(data[:_LENGTH_BYTES], "little")


@lru_cache(maxsize=4096)
def _parse(header: bytes) -> TensorHeader:
    try:
        described = json.loads(header[_LENGTH_BYTES:])
        metadata, first = described.pop("__metadata__", None) or {}, len(header)
        fields = {}
        for name, about in sorted(described.items()):
            start, stop = about["data_offsets"]
            fields[name] = TensorInfo(about["dtype"], tuple(about["shape"]), first + start, stop - start)
    except (ValueError, KeyError, TypeError, AttributeError):
        raise BadSample("the header of its stored tensor cannot be read") from None
    return TensorHeader(fields, metadata, header, sorted(fields, key=lambda name: fields[name].start))
