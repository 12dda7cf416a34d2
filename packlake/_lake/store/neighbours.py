"""Fetching runs of neighbouring remote blobs by one request each, long before they are read."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from functools import partial

import numpy as np
from numpy.typing import NDArray

from packlake._lake.remote.disk_cache import DiskCache
from packlake._lake.remote.held import HeldBlob, HeldBlobs
from packlake._lake.remote.relay import relayed
from packlake._lake.store.blobs import blob_key, cut_and_cache
from packlake._lake.store.byte_ranges import ByteRange, address, fetch, merge_into_spans, stored_byte_range
from packlake._lake.store.locators import Locators, where_remote
from packlake._lake.store.storage import Storage

# A run is read through gaps of up to this size, as long as those are no more than this share of it.
_WIDE_GAP_BYTES, _MOST_WASTE = 512 << 10, 0.1


def runs_of(byte_ranges: Iterable[ByteRange]) -> Iterator[tuple[ByteRange, list[ByteRange]]]:
    """Do what `merge_into_spans` does, but read through the gaps that a few unwanted blobs leave."""
    for span, inside in merge_into_spans(byte_ranges, _WIDE_GAP_BYTES):
        used = sum(stored.size for stored in set(map(stored_byte_range, inside)))
        yield from [(span, inside)] if used >= (1 - _MOST_WASTE) * span.size else merge_into_spans(inside)


def hold_neighbours(held: HeldBlobs, locators: Locators, readers: NDArray[np.int64], is_due: NDArray[np.bool_]) -> None:
    """Start fetching the remote blobs that have neighbours. The others are left to `announce_blobs`.

    Args:
        locators: one for each read, in the order of need. All processes that share the reads give the same.
        readers: which of those processes makes each read. They share the requests too.
        is_due: the reads that this process has yet to make.
    """
    reads: dict[Storage, dict[ByteRange, list[int]]] = {}
    remote = np.flatnonzero(where_remote(locators) & (locators["size"] > 0))
    places = locators[["storage", "pack", "offset", "size"]][remote].tolist()
    for number, (storage, *place) in zip(remote.tolist(), places, strict=True):
        reads.setdefault(storage, {}).setdefault(ByteRange(*place), []).append(number)
    runs = [
        (storage, span, {blob: of_lake[blob] for blob in inside})
        for storage, of_lake in reads.items()
        for span, inside in runs_of(of_lake)
        if len(inside) > 1
    ]
    checksums, due = locators["checksum"].tolist(), is_due.tolist()
    for storage, span, numbers in sorted(runs, key=lambda run: min(run[2].values())):
        cached = DiskCache(storage.cache_bytes) if storage.cache_bytes else ()
        blobs, wanted = [], {}
        for blob, its_reads in numbers.items():
            key, times = blob_key(storage, blob, checksums[its_reads[0]]), sum(due[n] for n in its_reads)
            if times and key not in cached:
                blobs.append(HeldBlob(key, blob.size, times))
                wanted[blob] = checksums[its_reads[0]]
        sharers = len(set(readers[[number for its_reads in numbers.values() for number in its_reads]].tolist()))
        if len(blobs) * sharers > 1:
            held.hold(blobs, partial(_fetch_run, storage, span, wanted, sharers))


def _fetch_run(storage: Storage, span: ByteRange, checksums: Mapping[ByteRange, int], sharers: int) -> list[bytes]:
    key = address(storage, span.pack), span.offset, span.size
    return cut_and_cache(storage, relayed(key, span.size, sharers, partial(fetch, storage, span)), span, checksums)
