"""Reading many blobs from where they are stored, past every cache, to check or copy them."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future
from itertools import groupby
from typing import Any

from packlake._lake.local.threads import RequestThreads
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
_READERS = 8
_AHEAD_BYTES = 128 << 20  # one page of a linked file may hold a thousand pictures


def range_in(row: Row) -> ByteRange:
    return ByteRange(row["pack"], row["offset"], row["size"])


def read_checked(storage: Storage, rows: Iterable[Row]) -> Iterator[tuple[list[Row], Bytes | str]]:
    """Each blob once, with the rows that point to it: its bytes, or what is wrong with them. No cache is asked."""

    def read(span: ByteRange, inside: list[list[Row]]) -> list[tuple[list[Row], Bytes | str]]:
        wanted = [range_in(own[0]) for own in inside]
        try:
            is_large = span.size > HELD_BYTES and wanted[0] == span
            blobs = (
                [fetch_blob(storage, one) for one in wanted]
                if is_large
                else cut_from_span(fetch(storage, span), span, wanted)
            )
            return [
                (own, blob if checksum(blob) == own[0]["checksum"] else describe_mismatch(storage, span.pack))
                for own, blob in zip(inside, blobs, strict=True)
            ]
        except BytesLost as error:
            if len(inside) == 1 or error.reason.endswith("is missing"):
                return [(own, error.reason) for own in inside]
            return [result for own in inside for result in read(stored_byte_range(range_in(own[0])), [own])]

    waiting: deque[tuple[Future[list[tuple[list[Row], Bytes | str]]], int]] = deque()
    with RequestThreads(_READERS) as pool:
        for _, of_pack in groupby(rows, key=lambda row: file_of(row["pack"])):
            sharing: dict[ByteRange, dict[int, list[Row]]] = {}
            for row in of_pack:
                sharing.setdefault(range_in(row), {}).setdefault(row["checksum"], []).append(row)
            for span, inside in merge_into_spans(sharing):
                blobs = [own for one in inside for own in sharing[one].values()]
                waiting.append((pool.submit(read, span, blobs), span.size))
                while len(waiting) > _READERS or sum(size for _, size in list(waiting)[1:]) > _AHEAD_BYTES:
                    yield from waiting.popleft()[0].result()
        while waiting:
            yield from waiting.popleft()[0].result()
