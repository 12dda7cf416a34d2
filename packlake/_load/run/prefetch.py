"""Making batches ahead of the training loop, on threads, and handing them over in order."""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from functools import cache
from itertools import count, islice
from typing import Any, NamedTuple, Protocol

import torch

from packlake._lake.remote.ahead import read_ahead
from packlake._load.caches.entries import Allocate
from packlake._load.plan.plan import Plan
from packlake._load.run.stats import Work
from packlake._load.run.together import Together
from packlake._load.stages.batch import Draft, Output
from packlake._load.stages.buffers import Buffers
from packlake._load.stages.device import DeviceStage
from packlake._load.stages.pixels import Batch
from packlake._media.unresized import MOST_CLIP_GROWTH
from packlake._plan.order import Position, Schedule, Share

# One batch is always in the making. Further ones start only while their pixels fit into this.
AHEAD_BYTES = 2 << 30
_AHEAD_BATCHES = 3
_AHEAD_SAMPLES_PER_THREAD = 4
_PLANNED_TOGETHER_ROWS = 256


class Order(NamedTuple):
    share: Share
    after: Position
    size_bytes: int
    together: Together | None = None


class Made(NamedTuple):
    batch: Batch
    after: Position
    work: Work


@dataclass(frozen=True)
class Job:
    """One rank's pass, from `start` up to the epoch `end`."""

    plan: Plan
    output: Output
    schedule: Schedule
    rank: int
    start: Position
    end: int | None
    split: str
    """How far the CPU takes the pixels; see `Draft`."""

    def orders(self, first: int = 0, every: int = 1) -> Iterator[Order]:
        """Of several processes, each takes its own `first` and then `every` n-th."""
        orders = islice(self._all_orders(), first, None, every)
        return orders if self.plan.reads_pixels else self._planned_together(orders)

    def _planned_together(self, orders: Iterator[Order]) -> Iterator[Order]:
        at_once = max(1, _PLANNED_TOGETHER_ROWS // max(self.schedule.batch_sizes))
        while some := list(islice(orders, at_once)):
            groups = defaultdict[tuple[int, int], Together](lambda: Together(self.plan, self.output, self.split))
            for share, *_ in some:
                groups[share.epoch, share.bucket].shares.append(share)
            for order in some:
                yield order._replace(together=groups[order.share.epoch, order.share.bucket])

    def _all_orders(self) -> Iterator[Order]:
        start, schedule = self.start, self.schedule
        for epoch in count(start.epoch) if self.end is None else range(start.epoch, self.end):
            self.plan.keep_cached()
            for step in schedule.steps(start if epoch == start.epoch else schedule.start_of(epoch)):
                share = schedule.share(step, self.rank)
                yield Order(share, step.after, self.size_bytes(share.bucket, share.rows))

    def size_bytes(self, bucket: int, rows: int) -> int:
        shape = self.schedule.buckets[bucket]
        each = {"converted": self.output.pixel_format.storage.itemsize, "resized": 1}.get(self.split, MOST_CLIP_GROWTH)
        pictures = self.plan.reads_pixels + len(self.output.conversion(self.plan).columns)
        return rows * (pictures * 3 * shape.frames * shape.height * shape.width * each + self.plan.tensor_bytes)

    def draft(self, share: Share, allocate: Allocate) -> Draft:
        return Draft(self.plan, self.output, share, allocate, self.split)


class Source(Protocol):
    def next(self) -> Made | None:
        """None at the end of the pass."""

    def close(self) -> None:
        """May be called while another thread waits in `next`, which then raises."""


class Threads:
    """Work is split by sample, so the first batch comes as soon as all threads together can make it."""

    def __init__(self, job: Job, orders: Iterator[Order], buffers: Buffers, threads: int, ahead_bytes: int) -> None:
        self._job, self._orders, self._buffers = job, orders, buffers
        self._threads, self._ahead_bytes = threads, ahead_bytes
        self._planner = ThreadPoolExecutor(1, "packlake-plan")
        self._decoders = ThreadPoolExecutor(threads, "packlake-decode", initializer=work_alone)
        self._queue: deque[tuple[Order, Future[tuple[Draft, list[Future[None]]]]]] = deque()
        self._upcoming = next(orders, None)
        self._streak: list[str] = []

    def next(self) -> Made | None:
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
        return Made(draft.finish(self._streak), order.after, draft.work)

    def close(self) -> None:
        self._planner.shutdown(cancel_futures=True)
        self._decoders.shutdown(cancel_futures=True)
        read_ahead().release()

    def _top_up(self) -> None:
        while self._upcoming is not None and self._has_room(self._upcoming):
            self._queue.append((self._upcoming, self._planner.submit(self._plan, self._upcoming)))
            self._upcoming = next(self._orders, None)

    def _has_room(self, upcoming: Order) -> bool:
        orders = [order for order, _ in self._queue]
        if orders and upcoming.size_bytes + sum(order.size_bytes for order in orders) > self._ahead_bytes:
            return False
        samples = sum(order.share.rows for order in orders)
        return len(orders) < _AHEAD_BATCHES or samples < _AHEAD_SAMPLES_PER_THREAD * self._threads

    def _plan(self, order: Order) -> tuple[Draft, list[Future[None]]]:
        draft = (order.together or self._job).draft(order.share, self._buffers.take)
        if draft.is_light:
            for piece in draft.pieces():
                piece()
            return draft, []
        return draft, list(map(self._decoders.submit, draft.pieces()))


class Staged:
    """Keeps one batch of another source ready, on the device if there is a stage."""

    def __init__(self, source: Source, stage: DeviceStage | None) -> None:
        self._source, self._stage = source, stage
        self._thread = ThreadPoolExecutor(1, "packlake-stage", initializer=work_alone)
        self._ready = self._thread.submit(self._prepare)

    def next(self) -> Made | None:
        made, done = self._ready.result()
        if made is None:
            return None
        self._ready = self._thread.submit(self._prepare)
        return made._replace(batch=self._stage.hand_over(made.batch, done)) if self._stage else made

    def close(self) -> None:
        self._source.close()
        self._thread.shutdown(cancel_futures=True)

    def _prepare(self) -> tuple[Made | None, torch.cuda.Event | None]:
        made = self._source.next()
        if made is None or self._stage is None:
            return made, None
        with made.work.timing("device"):
            batch, done = self._stage.run(made.batch)
        return made._replace(batch=batch), done


def work_alone() -> None:
    """Keep torch from starting a team of threads for this one thread. torch.set_num_threads would affect all."""
    torch.get_num_threads()  # a thread's first call sets its count, and would undo the limit
    _thread_pools().limit(limits=1, user_api="openmp")


@cache
def _thread_pools() -> Any:
    from threadpoolctl import ThreadpoolController

    return ThreadpoolController()
