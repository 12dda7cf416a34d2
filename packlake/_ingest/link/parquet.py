"""Links to the binary values of a Parquet file, each proved by reading it back as a lake will."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress

import pyarrow.parquet as pq
import xxhash

from packlake._ingest.find.files import File, Link
from packlake._ingest.link.pages import ERRORS, Page, Value, pages_of, values_in
from packlake._lake.store.byte_ranges import ByteRange, cut_from_span
from packlake._lake.store.compressed import CompressedByteRange
from packlake._lake.store.thrift import varint

# By pyarrow's names. Its "LZ4" is the raw kind.
_CODECS = {name: name.lower() for name in ("SNAPPY", "ZSTD", "GZIP", "BROTLI", "LZ4_RAW")}
_CODECS |= {"LZ4": "lz4_raw", "UNCOMPRESSED": "none"}
# Snappy's usual compressors start afresh after each 64 KiB of input. That is a habit, and no rule of its format.
_FRAGMENT_BYTES = 1 << 16
# The index holds what a value shares with the one before it, up to this much. That covers a JPEG's tables.
_MOST_HEAD_BYTES = 1024


class RowGroupLinks:
    """Finds the values of one row group by their content, so nulls, lists and dictionaries need no counting."""

    def __init__(self, file: File, footer: pq.FileMetaData, number: int) -> None:
        self._file, self._footer, self._group = file, footer, footer.row_group(number)
        self._by_field: dict[str, dict[bytes, Link]] = {}

    def find(self, field: str, data: bytes) -> Link | None:
        """Return a link that has been seen to give these bytes, which pyarrow has read from this field, or None."""
        if field not in self._by_field:
            self._by_field[field] = dict(self._links_of(field))
        return self._by_field[field].get(xxhash.xxh3_128_digest(data))

    def _links_of(self, field: str) -> Iterator[tuple[bytes, Link]]:
        """Yield each link with the digest of what it reads."""
        if (whole := self._file.link) is None:
            return
        for number in range(self._group.num_columns):
            chunk, column = self._group.column(number), self._footer.schema.column(number)
            is_binary = column.physical_type == "BYTE_ARRAY" and column.logical_type.type == "NONE"
            if is_binary and f"{column.path}.".startswith(f"{field}.") and chunk.compression in _CODECS:
                with suppress(*ERRORS):  # the values that were not reached are copied
                    for page in pages_of(self._file.read_part, chunk, column):
                        codec = _CODECS[chunk.compression] if page.is_compressed else "none"
                        stored = self._file.read_part(page.start, page.length)
                        yield from _links_in(whole[0], page, codec, stored)


def _links_in(uri: str, page: Page, codec: str, stored: bytes) -> Iterator[tuple[bytes, Link]]:
    span, skipped = ByteRange(uri, page.start, page.length), varint(stored, 0)[1] if codec == "snappy" else 0
    whole = CompressedByteRange(uri, page.start + skipped, page.length - skipped, codec, page.expanded_length)
    expanded = whole.expand(memoryview(stored)[skipped:])
    fragments = _fragment_starts(stored, skipped) if codec == "snappy" and expanded else {}
    data, link = b"", None
    for value in values_in(page, expanded):
        head = data[: value.shared]
        if link and not value.length and head == data:  # the value before it, again
            continue
        data, link = head + expanded[value.offset : value.offset + value.length], None
        if len(head) > _MOST_HEAD_BYTES or not value.length:
            continue
        link = _narrowed(whole._replace(head=head), page, value, fragments)
        if codec in ("none", "snappy") and cut_from_span(stored, span, [ByteRange(*link, len(data))]) != [data]:
            link = whole._replace(head=head).pack, value.offset
        # A link to the whole page has been read back already: that gave `data`.
        yield xxhash.xxh3_128_digest(data), link


def _narrowed(whole: CompressedByteRange, page: Page, value: Value, fragments: dict[int, int]) -> Link:
    """Return the link that reads least of a page. If it leads into a Snappy stream, it may be wrong."""
    if whole.codec == "none":
        start = page.start + value.offset
        part = whole._replace(start=start, length=value.length, expanded_length=value.length)
        return (part.pack, 0) if whole.head else (whole.file, start)
    first = value.offset - value.offset % _FRAGMENT_BYTES
    last = min(page.expanded_length, -(-(value.offset + value.length) // _FRAGMENT_BYTES) * _FRAGMENT_BYTES)
    if first not in fragments or last not in fragments:
        return whole.pack, value.offset
    start, length = page.start + fragments[first], fragments[last] - fragments[first]
    return whole._replace(start=start, length=length, expanded_length=last - first).pack, value.offset - first


def _fragment_starts(stream: bytes, at: int) -> dict[int, int]:
    """Map offsets of a sound Snappy stream's output to the stream: its end, and each 64 KiB that begins an element."""
    starts, made, end = {}, 0, len(stream)
    while at < end:
        if not made % _FRAGMENT_BYTES:
            starts[made] = at
        tag = stream[at]
        if kind := tag & 3:  # a copy of earlier output
            made += 4 + (tag >> 2 & 7) if kind == 1 else 1 + (tag >> 2)
            at += 5 if kind == 3 else kind + 1
        else:  # literal bytes, whose count stands in the tag or in up to four bytes after it
            extra = 0 if tag < 240 else (tag >> 2) - 59
            count = 1 + (int.from_bytes(stream[at + 1 : at + 1 + extra], "little") if extra else tag >> 2)
            made, at = made + count, at + 1 + extra + count
    return starts | {made: end}
