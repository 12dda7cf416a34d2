"""Blobs that are fetched long before they are read, many to a request, and wait in memory."""

from __future__ import annotations

import os
import threading
import weakref
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from itertools import count

from packlake._lake.local.threads import RequestThreads, wait_for

MOST_HELD_BYTES = 2 << 30
"""The most that one `HeldBlobs` holds. Blobs beyond that are left to their readers."""
_CONNECTIONS = 32


@dataclass
class HeldBlob:
    """A blob that is held until it has been read `reads_left` more times."""

    key: Hashable
    size: int
    reads_left: int
    future: Future[bytes | None] = field(default_factory=Future)


class HeldBlobs:
    """Holds each blob until its last read. Dropping the object drops the rest, and ends its requests and threads.

    `take_held` finds the blobs of all that are alive in this process. Many threads can use one at once.
    """

    def __init__(self) -> None:
        self._lock, self._by_key, self.held_bytes = threading.Lock(), dict[Hashable, HeldBlob](), 0
        self._pool = RequestThreads(_CONNECTIONS, "packlake-fetch")
        weakref.finalize(self, self._pool.shutdown, wait=False, cancel_futures=True)
        number, alive = next(_numbers), _alive.setdefault(os.getpid(), {})
        alive[number] = weakref.ref(self, lambda _: alive.pop(number))

    def __contains__(self, key: Hashable) -> bool:
        return key in self._by_key

    def hold(self, blobs: Sequence[HeldBlob], fetch: Callable[[], Sequence[bytes]]) -> None:
        """Start a request that returns the bytes of these blobs, unless they are all held or there is no room."""
        with self._lock:
            new_sizes = {blob.key: blob.size for blob in blobs if blob.key not in self._by_key}
            if self.held_bytes + sum(new_sizes.values()) > MOST_HELD_BYTES:
                return
            self.held_bytes += sum(new_sizes.values())
            for blob in blobs:
                if (earlier := self._by_key.setdefault(blob.key, blob)) is not blob:
                    earlier.reads_left += blob.reads_left
        if new_sizes:
            self._pool.submit(_deliver, [blob.future for blob in blobs], fetch)

    def take(self, key: Hashable) -> bytes | None:
        """Count one read of a blob and wait for its bytes. Return None if it is not held, or its request failed."""
        with self._lock:
            if (blob := self._by_key.get(key)) is None:
                return None
            blob.reads_left -= 1
            if not blob.reads_left:
                del self._by_key[key]
                self.held_bytes -= blob.size
        return wait_for(blob.future)


# By process id, since a forked child has none of its parent's threads; and in order of age.
_alive: dict[int, dict[int, weakref.ref[HeldBlobs]]] = {}
_numbers = count()


def is_held(key: Hashable) -> bool:
    """Tell whether some `HeldBlobs` of this process has the blob, or is fetching it."""
    return _holder(key) is not None


def take_held(key: Hashable) -> bytes | None:
    """Wait for a blob's bytes. None means that the caller has to fetch it: it is not held, or its request failed."""
    holder = _holder(key)
    return holder.take(key) if holder else None


def _holder(key: Hashable) -> HeldBlobs | None:
    """Return the newest `HeldBlobs` that has the blob, since an older one may be of a pass that has broken off."""
    holders = (reference() for reference in reversed(_alive.get(os.getpid(), {}).copy().values()))
    return next((holder for holder in holders if holder and key in holder), None)


def _deliver(futures: Sequence[Future[bytes | None]], fetch: Callable[[], Sequence[bytes]]) -> None:
    """Fetch some blobs into their futures, or give each of those None if that fails.

    No error is handed on: it may be long past when a blob is read, and the reader's own request meets any that lasts.
    """
    blobs: Sequence[bytes | None] = [None] * len(futures)
    try:
        blobs = fetch()
    finally:
        for future, blob in zip(futures, blobs, strict=True):
            future.set_result(blob)
