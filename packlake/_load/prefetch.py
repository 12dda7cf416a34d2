"""Filling batches ahead of the training loop, on threads, and handing them over in order."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple

from packlake._load.batch import Draft
from packlake._plan.order import Share, Step

# One batch is always in the making. Further ones start only while their pixels fit into this.
_AHEAD_BYTES = 1 << 30
_AHEAD_BATCHES = 3
_AHEAD_SAMPLES_PER_THREAD = 4


class Order(NamedTuple):
    step: Step
    share: Share
    size_bytes: int


class Prefetcher:
    """Work is split by sample, so the first batch comes as soon as all threads together can make it."""

    def __init__(self, orders: Iterator[Order], start: Callable[[Share], Draft], threads: int) -> None:
        self._orders, self._start, self._threads = orders, start, threads
        self._planner = ThreadPoolExecutor(1, thread_name_prefix="packlake-plan")
        self._decoders = ThreadPoolExecutor(threads, thread_name_prefix="packlake-decode")
        self._queue: deque[tuple[Order, Future[tuple[Draft, list[Future[None]]]]]] = deque()
        self._upcoming = next(orders, None)

    def next(self) -> tuple[Step, Draft] | None:
        self._top_up()
        if not self._queue:
            return None
        order, planned = self._queue[0]
        draft, samples = planned.result()
        for sample in reversed(samples):  # waiting for the last one first wakes this thread once
            sample.exception()
        for sample in samples:
            sample.result()
        self._queue.popleft()
        self._top_up()
        return order.step, draft

    def close(self) -> None:
        self._planner.shutdown(cancel_futures=True)
        self._decoders.shutdown(cancel_futures=True)
        self._queue.clear()

    def _top_up(self) -> None:
        while self._upcoming is not None and self._has_room(self._upcoming):
            self._queue.append((self._upcoming, self._planner.submit(self._plan, self._upcoming.share)))
            self._upcoming = next(self._orders, None)

    def _has_room(self, upcoming: Order) -> bool:
        orders = [order for order, _ in self._queue]
        if orders and upcoming.size_bytes + sum(order.size_bytes for order in orders) > _AHEAD_BYTES:
            return False
        samples = sum(order.share.rows for order in orders)
        return len(orders) < _AHEAD_BATCHES or samples < _AHEAD_SAMPLES_PER_THREAD * self._threads

    def _plan(self, share: Share) -> tuple[Draft, list[Future[None]]]:
        draft = self._start(share)
        return draft, [self._decoders.submit(draft.fill, place) for place in range(share.rows)]
