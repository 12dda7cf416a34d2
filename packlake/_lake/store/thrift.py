"""A little of Parquet's Thrift encoding, by which a large value is written in chunks. Arrow's writer cannot do so."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

_FieldPath = tuple[int, ...]
"""Where a number lies in a footer: the number of each field on the way, or the place in a list."""

# The types of Thrift's compact protocol.
_TRUE, _FALSE, _BYTE, _INTEGERS, _DOUBLE, _BINARY, _LISTS, _STRUCT = 1, 2, 3, (4, 5, 6), 7, 8, (9, 10), 12


def varint(data: bytes | memoryview, at: int) -> tuple[int, int]:
    """Return a number of seven bits a byte, and where it ends."""
    number = 0
    for shift in range(0, 70, 7):
        number |= (data[at] & 127) << shift
        at += 1
        if data[at - 1] < 128:
            return number, at
    raise ValueError("a number does not end")


def signed_varint(data: bytes | memoryview, at: int) -> tuple[int, int]:
    """Return a number whose lowest bit is its sign, and where it ends."""
    number, at = varint(data, at)
    return (number >> 1) ^ -(number & 1), at


def page_start(size: int) -> bytes:
    """Return what precedes a value of this size in an uncompressed page of its own: the header, and its length."""
    page_bytes = b"\x15" + _encoded(4 + size)
    # A data page, with its two sizes. It has one value, which is PLAIN, and levels in RLE, of which there are none.
    return b"\x15\x00" + page_bytes * 2 + b"\x2c\x15\x02\x15\x00\x15\x06\x15\x06\x00\x00" + size.to_bytes(4, "little")


def with_pages(footer: bytes, pages: Mapping[int, tuple[int, int]]) -> bytes:
    """Return a footer in which the first column of some row groups is one other page: that at this offset and size."""
    numbers: dict[_FieldPath, tuple[int, int]] = {}
    _walk(footer, 0, _STRUCT, (), numbers)

    def changes(group: int, offset: int, size: int) -> Iterator[tuple[_FieldPath, int]]:
        row_group, column = (4, group), (4, group, 1, 0, 3)
        growth = size - signed_varint(footer, numbers[*column, 7][0])[0]
        yield from (((*column, 6), size), ((*column, 7), size), ((*column, 9), offset), ((*row_group, 5), offset))
        yield (*column, 16, 1), size  # the values' bytes before encoding, which is only an estimate
        for total in ((*row_group, 2), (*row_group, 6)):
            yield total, signed_varint(footer, numbers[total][0])[0] + growth

    changed = {
        numbers[path]: value for at, page in pages.items() for path, value in changes(at, *page) if path in numbers
    }
    edited = bytearray(footer)
    for (start, end), value in sorted(changed.items(), reverse=True):
        edited[start:end] = _encoded(value)
    return bytes(edited)


def _encoded(number: int) -> bytes:
    """Return what `signed_varint` reads as this number, which must not be negative."""
    septets = [number << 1 >> shift & 127 for shift in range(0, number.bit_length() + 1, 7)]
    return bytes([*(septet | 128 for septet in septets[:-1]), septets[-1]])


def _walk(data: bytes, at: int, kind: int, path: _FieldPath, numbers: dict[_FieldPath, tuple[int, int]]) -> int:
    """Note where each whole number inside a value starts and ends, and return where the value ends."""
    if kind in _INTEGERS:
        numbers[path] = at, varint(data, at)[1]
        return numbers[path][1]
    if kind == _BINARY:
        return sum(varint(data, at))
    if kind in _LISTS:
        inner = _BYTE if data[at] & 15 in (_TRUE, _FALSE) else data[at] & 15
        count, at = varint(data, at + 1) if data[at] >> 4 == 15 else (data[at] >> 4, at + 1)
        for place in range(count):
            at = _walk(data, at, inner, (*path, place), numbers)
        return at
    if kind == _STRUCT:
        field = 0
        while tag := data[at]:
            field, at = (field + (tag >> 4), at + 1) if tag >> 4 else signed_varint(data, at + 1)
            at = _walk(data, at, tag & 15, (*path, field), numbers)
        return at + 1
    return at + {_TRUE: 0, _FALSE: 0, _BYTE: 1, _DOUBLE: 8}[kind]
