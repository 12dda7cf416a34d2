"""Reading the layout of a safetensors file, so that many can be put into one batch without a tensor for each."""

from __future__ import annotations

import json
from collections.abc import Callable
from functools import lru_cache
from typing import NamedTuple

from packlake._errors import BadSample

_LENGTH_BYTES = 8
_FIRST_READ_BYTES = 4096


class Field(NamedTuple):
    dtype: str
    shape: tuple[int, ...]
    start: int
    """In the file."""
    size: int


class Layout(NamedTuple):
    fields: dict[str, Field]
    """By name."""
    metadata: dict[str, str]
    header: bytes
    """All that precedes the tensors."""
    order: list[str]
    """Of the fields in the file."""


def layout_of(data: bytes) -> Layout:
    """`data` holds at least the header."""
    return _parsed(data[: _LENGTH_BYTES + int.from_bytes(data[:_LENGTH_BYTES], "little")])


def read_layout(read: Callable[[int, int], bytes], size: int) -> Layout:
    """From `read(offset, size)` of a file of `size` bytes."""
    start = read(0, min(size, _FIRST_READ_BYTES))
    end = _LENGTH_BYTES + int.from_bytes(start[:_LENGTH_BYTES], "little")
    return layout_of(read(0, end) if len(start) < end <= size else start)


@lru_cache(maxsize=4096)
def _parsed(header: bytes) -> Layout:
    try:
        described = json.loads(header[_LENGTH_BYTES:])
        metadata, first = described.pop("__metadata__", None) or {}, len(header)
        fields = {}
        for name, about in sorted(described.items()):
            start, stop = about["data_offsets"]
            fields[name] = Field(about["dtype"], tuple(about["shape"]), first + start, stop - start)
    except (ValueError, KeyError, TypeError, AttributeError):
        raise BadSample("the header of its stored tensor cannot be read") from None
    return Layout(fields, metadata, header, sorted(fields, key=lambda name: fields[name].start))
