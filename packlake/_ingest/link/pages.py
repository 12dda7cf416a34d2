"""Finding where a binary value lies in a Parquet file, by its page headers and value encodings.

Damaged input raises one of `ERRORS`, or gives wrong places. The caller compares what lies there with pyarrow's values.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from itertools import accumulate
from typing import Any, NamedTuple

import pyarrow.parquet as pq

from packlake._lake.store.thrift import signed_varint, varint

ERRORS = (IndexError, KeyError, TypeError, ValueError, RecursionError)

# The numbers of parquet.thrift: kinds of page, encodings, and the types of Thrift's compact protocol.
_DATA_PAGE, _DICTIONARY_PAGE, _DATA_PAGE_2 = 0, 2, 3
_PLAIN, _DELTA_LENGTH_BYTE_ARRAY, _DELTA_BYTE_ARRAY = 0, 6, 7
_TRUE, _FALSE, _INTEGERS, _BINARY, _STRUCT = 1, 2, (4, 5, 6), 8, 12
_HEADER_BYTES = 4096


class Page(NamedTuple):
    """A page that holds values themselves, and not numbers in a dictionary."""

    start: int
    length: int
    """With `start`, the range of the file that the codec applies to."""
    expanded_length: int
    is_compressed: bool
    encoding: int
    level_runs: int
    """How many runs of repetition and definition levels come before the values in the expanded bytes."""
    most_values: int


class Value(NamedTuple):
    """A value is the first `shared` bytes of the one before it, and then this range of the expanded page."""

    offset: int
    length: int
    shared: int = 0


def pages_of(
    read: Callable[[int, int], bytes], chunk: pq.ColumnChunkMetaData, column: pq.ColumnSchema
) -> Iterator[Page]:
    """Yield the pages of a column chunk. `read(start, length)` gives bytes of its file, fewer at the end."""
    at = min(filter(None, (chunk.dictionary_page_offset, chunk.data_page_offset)))
    end = at + chunk.total_compressed_size
    while at < end:
        header, start = _page_header(read, at, end)
        kind, expanded, stored = header[1], header[2], header[3]
        if not 0 <= stored <= end - start:
            raise ValueError("a page runs past its column")
        at = start + stored
        if kind == _DICTIONARY_PAGE:
            page = Page(start, stored, expanded, True, _PLAIN, 0, header[7][1])
        elif kind == _DATA_PAGE:
            runs = bool(column.max_repetition_level) + bool(column.max_definition_level)
            page = Page(start, stored, expanded, True, header[5][2], runs, header[5][1])
        elif kind == _DATA_PAGE_2:  # its levels are never compressed, and its values need not be
            details = header[8]
            levels = details[5] + details[6]
            page = Page(
                start + levels, stored - levels, expanded - levels, details.get(7, True), details[4], 0, details[1]
            )
        else:
            continue
        if page.encoding in (_PLAIN, _DELTA_LENGTH_BYTE_ARRAY, _DELTA_BYTE_ARRAY) and page.length > 0:
            yield page


def values_in(page: Page, data: memoryview) -> Iterator[Value]:
    """Yield the places of a page's values in its expanded bytes."""
    at = 0
    for _ in range(page.level_runs):
        at += 4 + int.from_bytes(data[at : at + 4], "little")
    if page.encoding == _PLAIN:
        for _ in range(page.most_values):  # nulls are counted, and take no room
            if at + 4 > len(data):
                return
            length = int.from_bytes(data[at : at + 4], "little")
            yield Value(at + 4, length)
            at += 4 + length
    elif at < len(data):
        shared, at = _delta_packed(data, at, page.most_values) if page.encoding == _DELTA_BYTE_ARRAY else (None, at)
        lengths, at = _delta_packed(data, at, page.most_values)
        yield from map(Value, accumulate(lengths, initial=at), lengths, shared or [0] * len(lengths))


def _page_header(read: Callable[[int, int], bytes], at: int, end: int) -> tuple[dict[int, Any], int]:
    """Return a header's fields by number, and where it ends. Its statistics may hold two whole pictures."""
    length = _HEADER_BYTES
    while True:
        try:
            fields, used = _thrift_struct(read(at, min(length, end - at)), 0)
            return fields, at + used
        except IndexError:
            if length >= end - at:
                raise
            length *= 8


def _thrift_struct(data: bytes, at: int) -> tuple[dict[int, Any], int]:
    fields: dict[int, Any] = {}
    number = 0
    while tag := data[at]:
        kind = tag & 15
        number, at = (number + (tag >> 4), at + 1) if tag >> 4 else signed_varint(data, at + 1)
        if kind == _STRUCT:
            fields[number], at = _thrift_struct(data, at)
        elif kind in (_TRUE, _FALSE):
            fields[number] = kind == _TRUE
        elif kind in _INTEGERS:
            fields[number], at = signed_varint(data, at)
        elif kind == _BINARY:
            at = sum(varint(data, at))
        else:
            raise ValueError("a page header has a field of an unknown type")
    return fields, at + 1


def _delta_packed(data: memoryview, at: int, most: int) -> tuple[list[int], int]:
    """Return the numbers of a DELTA_BINARY_PACKED run, and where it ends."""
    block_size, at = varint(data, at)
    miniblocks, at = varint(data, at)
    count, at = varint(data, at)
    first, at = signed_varint(data, at)
    if count > most or not 0 < miniblocks <= block_size:
        raise ValueError("a run of lengths is malformed")
    numbers, each = [first], block_size // miniblocks
    while len(numbers) < count:
        least, at = signed_varint(data, at)
        widths, at = data[at : at + miniblocks], at + miniblocks
        for width in widths:
            if wanted := min(each, count - len(numbers)):  # the miniblocks after the last number are left out
                bits, at = int.from_bytes(data[at : at + each * width // 8], "little"), at + each * width // 8
                for place in range(wanted):
                    numbers.append(numbers[-1] + least + (bits >> place * width & (1 << width) - 1))
    return numbers[:count], at
