"""A cache's entries, read straight into the batch's tensors."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

from packlake._errors import BadSample
from packlake._lake.store.blobs import read_blob
from packlake._lake.store.locators import Locators, copy_into, locator_at, read_blobs
from packlake._load.caches.entries import blank_entries, blank_lists
from packlake._load.stages.buffers import Allocate
from packlake._media.tensor_header import TensorHeader, parse_tensor_header

_MOST_LAYOUTS = 8192


class EntryReader:
    """Reads the entries of one cache, on any thread.

    The batch's tensors must exist before the read that fills them. So the reader guesses each entry's layout from an
    earlier entry of the same size and bucket, and checks the guess against the header that it reads.
    """

    def __init__(self, name: str, *, of_text: bool) -> None:
        self._name, self._of_text = name, of_text
        self._layouts: dict[tuple[int, int], TensorHeader] = {}

    def read(
        self, locators: Locators, buckets: Sequence[int], allocate: Allocate, *, as_lists: bool = False
    ) -> tuple[dict[str, Any], dict[int, BadSample]]:
        """Return what the batch gets, which is of use only if the second result, the damaged entries, is empty.

        `as_lists` gives a tensor for each entry, in place of one for all.
        """
        blank = blank_lists if as_lists else partial(blank_entries, of_text=self._of_text)
        known = self._layouts = self._layouts if len(self._layouts) < _MOST_LAYOUTS else {}
        keys = list(zip([0] * len(buckets) if self._of_text else buckets, locators["size"].tolist(), strict=True))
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
        layouts = [parse_tensor_header(whole[n]) if n in whole else known[key] for n, key in enumerate(keys)]
        stacked, destinations = blank(self._name, layouts, allocate)
        unread = [number for number in range(len(keys)) if number not in whole]
        if faults := read_blobs(locators[unread] if whole else locators, [destinations[number] for number in unread]):
            return {}, {unread[place]: error for place, error in faults.items()}
        if any(destinations[number][0] != layouts[number].header for number in unread):
            whole |= {number: b"".join(destinations[number]) for number in unread}
            layouts = [parse_tensor_header(whole[number]) for number in range(len(keys))]
            stacked, destinations = blank(self._name, layouts, allocate)
        for number, data in whole.items():
            copy_into(destinations[number], data)
        return stacked, {}
