"""A cache's entries, read straight into the batch's tensors."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

from packlake._errors import BadSample
from packlake._lake.store.blobs import read_blob
from packlake._lake.store.locators import Locators, copy_into, locator_at, read_blobs
from packlake._load.caches.bound import BoundCache
from packlake._load.caches.entries import blank_entries, blank_lists
from packlake._load.stages.buffers import Allocate
from packlake._media.tensor_header import parse_tensor_header

_MOST_KNOWN_HEADERS = 8192


def read_entries(
    cache: BoundCache, locators: Locators, buckets: Sequence[int], allocate: Allocate, *, as_lists: bool
) -> tuple[dict[str, Any], dict[int, BadSample]]:
    """Read some entries of a cache, on any thread. Return their keys of the batch, or else the damaged entries by row.

    The batch's tensors must exist before the read that fills them. So each entry's header is guessed from an earlier
    entry of the same size and bucket, and the guess is checked against the header that is read.

    Args:
        buckets: the bucket of each entry's sample.
        as_lists: give a tensor for each entry, in place of one for all.
    """
    of_text = "caption" in cache.given
    blank = blank_lists if as_lists else partial(blank_entries, of_text=of_text)
    known = cache.known_headers = cache.known_headers if len(cache.known_headers) < _MOST_KNOWN_HEADERS else {}
    keys = list(zip([0] * len(buckets) if of_text else buckets, locators["size"].tolist(), strict=True))
    whole, faults = dict[int, bytes](), {}
    for number in [number for number, key in enumerate(keys) if key not in known]:
        try:
            if keys[number] not in known:
                whole[number] = read_blob(*locator_at(locators, number))
                known[keys[number]] = parse_tensor_header(whole[number])
        except BadSample as error:
            faults[number] = error
    if faults:
        return {}, faults
    headers = [parse_tensor_header(whole[n]) if n in whole else known[key] for n, key in enumerate(keys)]
    stacked, destinations = blank(cache.name, headers, allocate)
    unread = [number for number in range(len(keys)) if number not in whole]
    if faults := read_blobs(locators[unread] if whole else locators, [destinations[number] for number in unread]):
        return {}, {unread[place]: error for place, error in faults.items()}
    if any(destinations[number][0] != headers[number].header for number in unread):
        whole |= {number: b"".join(destinations[number]) for number in unread}
        headers = [parse_tensor_header(whole[number]) for number in range(len(keys))]
        stacked, destinations = blank(cache.name, headers, allocate)
    for number, data in whole.items():
        copy_into(destinations[number], data)
    return stacked, {}
