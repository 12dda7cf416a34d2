"""Reading many blobs from where they are stored, past every cache, to check or copy them."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from itertools import chain, groupby
from typing import Any

from packlake._lake.local.threads import RequestThreads, SizedCall
from packlake._lake.store.blobs import checksum, describe_mismatch, fetch_blob
from packlake._lake.store.byte_ranges import (
    ByteRange,
    BytesLost,
    cut_from_span,
    fetch,
    merge_into_spans,
    stored_byte_range,
)
from packlake._lake.store.compressed import file_of
from packlake._lake.store.storage import Storage
from packlake._media.file_bytes import HELD_BYTES, Bytes

Row = dict[str, Any]
"""The fields of a locator, and any others that the caller wants back."""
CheckedBlob = tuple[list[Row], Bytes | str]
"""The rows that point to one blob, with its bytes or with a text that says what is wrong with them."""

_READERS = 8
_AHEAD_BYTES = 192 << 20  # one page of a linked file may hold a thousand pictures


def read_checked(storage: Storage, rows: Iterable[Row]) -> Iterator[CheckedBlob]:
    """Read and check each blob that these rows point to, once. The rows must be sorted by `pack`."""
    with RequestThreads(_READERS) as pool:
        spans = pool.run_in_order(_span_reads(storage, rows), most_items=_READERS + 1, most_bytes=_AHEAD_BYTES)
        yield from chain.from_iterable(spans)


def _span_reads(storage: Storage, rows: Iterable[Row]) -> Iterator[SizedCall[list[CheckedBlob]]]:
    """Yield a read for each run of neighbouring blobs. However large they are, two can run side by side."""
    for _, rows_of_file in groupby(rows, key=lambda row: file_of(row["pack"])):
        sharing: dict[ByteRange, dict[int, list[Row]]] = {}
        for row in rows_of_file:
            sharing.setdefault(_byte_range_in(row), {}).setdefault(row["checksum"], []).append(row)
        for span, inside in merge_into_spans(sharing):
            rows_by_blob = [same for byte_range in inside for same in sharing[byte_range].values()]
            yield SizedCall(partial(_read_span, storage, span, rows_by_blob), min(span.size, _AHEAD_BYTES // 2))


def _read_span(storage: Storage, span: ByteRange, rows_by_blob: list[list[Row]]) -> list[CheckedBlob]:
    wanted = [_byte_range_in(rows[0]) for rows in rows_by_blob]
    try:
        blobs: Sequence[Bytes]
        if span.size > HELD_BYTES and wanted[0] == span:
            blobs = [fetch_blob(storage, byte_range) for byte_range in wanted]
        else:
            blobs = cut_from_span(fetch(storage, span), span, wanted)
        return [
            (rows, blob if checksum(blob) == rows[0]["checksum"] else describe_mismatch(storage, span.pack))
            for rows, blob in zip(rows_by_blob, blobs, strict=True)
        ]
    except BytesLost as error:
        if len(wanted) == 1 or error.reason.endswith("is missing"):
            return [(rows, error.reason) for rows in rows_by_blob]
    # The file ends inside the span, so the blobs before that place may be whole.
    alone = zip(map(stored_byte_range, wanted), rows_by_blob, strict=True)
    return [checked for stored, rows in alone for checked in _read_span(storage, stored, [rows])]


def _byte_range_in(row: Row) -> ByteRange:
    return ByteRange(row["pack"], row["offset"], row["size"])
