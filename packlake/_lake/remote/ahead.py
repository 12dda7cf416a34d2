"""Fetching byte ranges on threads before the decoders ask for them, with a bound on what waits unread."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import CancelledError, Future
from dataclasses import dataclass
from typing import Any, TypeVar

from packlake._errors import PacklakeError, StorageFailure
from packlake._lake.local.threads import Abandoned, RequestThreads, wait_for
from packlake._lake.remote.options import CONNECTIONS

T = TypeVar("T")

HELD_BYTES = 512 << 20
"""The most that may be fetched and not yet read, in one process."""
# Each request counts as at least this much, which also bounds the number of requests.
_LEAST_BYTES = 64 << 10


@dataclass(eq=False)
class _Request:
    """One fetch, which gives the bytes of several keys. `unread` counts the keys that nobody has taken yet."""

    run: Callable[[], Sequence[bytes]]
    keys: Sequence[Hashable]
    size: int
    unread: int
    future: Future[Sequence[bytes]] | None = None


class ReadAhead:
    """Runs announced requests in the order given, as far as `HELD_BYTES` allows, and keeps their bytes until taken.

    A loop that breaks off leaves requests unread. Those are dropped when a reader needs a request that they hold up.
    Many threads can use it at once.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._pool = _new_pool()
        self._by_key: dict[Hashable, tuple[_Request, int]] = {}
        # These two are sets that keep their order.
        self._waiting: dict[_Request, None] = {}
        self._started: dict[_Request, None] = {}
        self.held_bytes = 0

    def __contains__(self, key: Hashable) -> bool:
        return key in self._by_key

    def expect(self, keys: Sequence[Hashable], size: int, run: Callable[[], Sequence[bytes]]) -> None:
        """Announce a request of `size` bytes. `run` makes it, and returns the bytes of each key in their order."""
        request = _Request(run, keys, max(size, _LEAST_BYTES), 0)
        with self._lock:
            for place, key in enumerate(keys):
                if key not in self._by_key:
                    self._by_key[key] = request, place
                    request.unread += 1
            if request.unread:
                self._waiting[request] = None
                self._start_more()

    def take(self, key: Hashable) -> bytes | None:
        """Wait for the bytes of `key` and hand them over, or raise the `StorageFailure` of their request.

        None means that the caller has to fetch them: they were not announced, their request was dropped, or it met a
        fault that may lie with another of its keys.
        """
        with self._lock:
            if key not in self._by_key:
                return None
            request, place = self._by_key.pop(key)
            if request.future is None:
                self._make_way_for(request)
            future = request.future
            request.unread -= 1
            if not request.unread:
                self._forget(request)
            self._start_more()
        blobs = result_or_none(future) if future else None
        return blobs[place] if blobs else None

    def submit(self, fetch: Callable[..., T], *arguments: Any) -> Future[T]:
        """Run, on the same threads, requests that depend on each other. The caller bounds what they hold."""
        with self._lock:
            return self._pool.submit(fetch, *arguments)

    def release(self) -> None:
        """Drop what is unread and let the threads end. A reader that is still running then fetches by itself."""
        with self._lock:
            for request in [*self._waiting, *self._started]:
                self._forget(request)
            idle, self._pool = self._pool, _new_pool()
        idle.shutdown(wait=False, cancel_futures=True)

    def _make_way_for(self, request: _Request) -> None:
        """Start `request` now. Drop older requests, which would have been read if anyone still wanted them."""
        for old in list(self._started):
            if self.held_bytes + request.size <= HELD_BYTES // 2:
                break
            self._forget(old)
        for old in list(self._waiting):
            if old is request:
                break
            self._forget(old)
        self._start(request)

    def _start_more(self) -> None:
        """Start waiting requests, in their order, for as long as there is room."""
        while self._waiting:
            request = next(iter(self._waiting))
            if self._started and self.held_bytes + request.size > HELD_BYTES:
                return
            self._start(request)

    def _start(self, request: _Request) -> None:
        del self._waiting[request]
        self._started[request] = None
        self.held_bytes += request.size
        request.future = self._pool.submit(request.run)

    def _forget(self, request: _Request) -> None:
        """Give up a request's room and keys, and call it off if it is unread."""
        self._waiting.pop(request, None)
        if request in self._started:
            del self._started[request]
            self.held_bytes -= request.size
        if request.unread and request.future:
            request.future.cancel()
        for key in request.keys:
            if self._by_key.get(key, (None,))[0] is request:
                del self._by_key[key]


def result_or_none(future: Future[T]) -> T | None:
    """Wait for a fetch. Raise its `StorageFailure`, and return None if it was called off or met another fault."""
    try:
        return wait_for(future)
    except (CancelledError, Abandoned):
        return None
    except StorageFailure:
        raise
    except PacklakeError:
        return None


def _new_pool() -> RequestThreads:
    return RequestThreads(CONNECTIONS, thread_name_prefix="packlake-fetch")


_by_process: dict[int, ReadAhead] = {}


def read_ahead() -> ReadAhead:
    """Return this process's `ReadAhead`. A forked child gets a new one, as it has none of its parent's threads."""
    return _by_process.get(os.getpid()) or _by_process.setdefault(os.getpid(), ReadAhead())
