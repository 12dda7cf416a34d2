"""Fetching ranges on threads before the decoders ask for them, with a bound on what waits unread."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from dataclasses import dataclass

from packlake._lake.remote.options import CONNECTIONS

HELD_BYTES = 512 << 20
# What a request counts as at least, which bounds their number.
_LEAST_BYTES = 64 << 10


@dataclass(eq=False)
class _Request:
    run: Callable[[], Sequence[bytes]]
    keys: Sequence[Hashable]
    size: int
    unread: int
    future: Future[Sequence[bytes]] | None = None


class ReadAhead:
    """Requests start in the order given, as far as the bound allows, and are forgotten once they have been read.

    A loop that breaks off leaves some unread. They make way when a reader needs a request that they kept waiting.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._pool = _new_pool()
        self._where: dict[Hashable, tuple[_Request, int]] = {}
        # Sets that keep their order.
        self._waiting: dict[_Request, None] = {}
        self._started: dict[_Request, None] = {}
        self.held_bytes = 0

    def __contains__(self, key: Hashable) -> bool:
        return key in self._where

    def expect(self, keys: Sequence[Hashable], size: int, run: Callable[[], Sequence[bytes]]) -> None:
        """`run` returns the bytes of each key."""
        request = _Request(run, keys, max(size, _LEAST_BYTES), 0)
        with self._lock:
            for place, key in enumerate(keys):
                request.unread += self._where.setdefault(key, (request, place))[0] is request
            if request.unread:
                self._waiting[request] = None
                self._start_more()

    def take(self, key: Hashable) -> bytes | None:
        """None if they were not expected, or did not come: the caller's own attempt then tells why."""
        with self._lock:
            if key not in self._where:
                return None
            request, place = self._where.pop(key)
            if request.future is None:
                self._make_way_for(request)
            future = request.future
            request.unread -= 1
            if not request.unread:
                self._forget(request)
            self._start_more()
        try:
            return future.result()[place] if future and not future.exception() else None
        except CancelledError:
            return None

    def release(self) -> None:
        """Drop what is unread and let the threads end. A reader that is still running then fetches by itself."""
        with self._lock:
            for request in [*self._waiting, *self._started]:
                self._forget(request)
            idle, self._pool = self._pool, _new_pool()
        idle.shutdown(wait=False)  # a request may be in the middle of its retries

    def _make_way_for(self, request: _Request) -> None:
        """Drop the oldest, which would have been read by now if anyone still wanted them."""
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
        self._waiting.pop(request, None)
        if request in self._started:
            del self._started[request]
            self.held_bytes -= request.size
        if request.unread and request.future:
            request.future.cancel()
        for key in request.keys:
            if self._where.get(key, (None,))[0] is request:
                del self._where[key]


def _new_pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(CONNECTIONS, thread_name_prefix="packlake-fetch")


_by_process: dict[int, ReadAhead] = {}


def read_ahead() -> ReadAhead:
    """A forked child has none of its parent's threads, so it gets its own."""
    return _by_process.get(os.getpid()) or _by_process.setdefault(os.getpid(), ReadAhead())
