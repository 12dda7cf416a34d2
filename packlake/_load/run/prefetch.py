"""Making batches ahead of the training loop, on threads, and handing them over in order."""

from __future__ import annotations

import threading
import time
from collections import deque
from collections.abc import Iterator
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from functools import cache
from queue import SimpleQueue
from typing import Any, Protocol

import torch

from packlake._lake.local.threads import RequestThreads, wait_for
from packlake._lake.remote.ahead import read_ahead
from packlake._load.device.stage import DeviceStage
from packlake._load.stages.batch import BatchMaker, MadeBatch, Order, Pipeline
from packlake._load.stages.buffers import Buffers
from packlake._load.stages.collate_function import Collate

# One batch is always in the making. Further ones start only while their pixels fit into this.
AHEAD_BYTES = 2 << 30
_AHEAD_BATCHES = 4
_AHEAD_SAMPLES_PER_THREAD = 4
# While this many batches are ready, one thread makes the next, and the other cores are left to the training step.
_COMFORTABLE_LEAD = 2
# What waits for a device to resize it is reckoned as this many times its output.
_UNRESIZED_GROWTH = 4
_IN_FLIGHT = 2
COLLATED = "collated"


class Source(Protocol):
    def next(self) -> MadeBatch | None:
        """Return the next batch, or None at the end of the pass."""

    def close(self) -> None:
        """May be called while another thread waits in `next`, which then raises."""


def batch_bytes(pipeline: Pipeline, bucket: int, rows: int) -> int:
    """Return about how much memory a batch holds while it waits for the training loop."""
    plan, shape = pipeline.plan, pipeline.plan.buckets[bucket].bucket
    each = 1 if pipeline.finished_on_device else pipeline.output.pixel_format.storage.itemsize
    pictures = plan.reads_pixels + sum(bound.is_picture for bound in plan.columns.values())
    values = pictures * 3 * shape.frames * shape.height * shape.width
    return rows * (values * (_UNRESIZED_GROWTH if pipeline.device_decoders else each) + plan.tensor_bytes)


class _Task:
    """A batch in the making. Any number of threads may `work` on it, and whoever does the last piece finishes it."""

    def __init__(self, maker: BatchMaker, threads: int, rows: int, size_bytes: int, plan_seconds: float) -> None:
        self.rows, self.size_bytes, self.workers = rows, size_bytes, 0
        self.result = Future[MadeBatch]()
        self.pieces = deque(maker.pieces(threads) or [lambda: None])
        self._maker: BatchMaker | None = maker
        self._unfinished, self._plan_seconds, self._lock = len(self.pieces), plan_seconds, threading.Lock()

    def work(self) -> None:
        try:
            while piece := self._next_piece():
                piece()
                with self._lock:
                    self._unfinished -= 1
                    maker = None if self._unfinished else self._maker
                if maker:
                    made = maker.finish()
                    made.work["plan"] += self._plan_seconds
                    self.end(made)
        except BaseException as error:
            self.end(error)

    def end(self, outcome: MadeBatch | BaseException) -> None:
        """Only the first outcome counts."""
        with self._lock:
            self.pieces.clear()
            is_first, self._maker = self._maker is not None, None
        if is_first and isinstance(outcome, BaseException):
            self.result.set_exception(outcome)
        elif is_first and isinstance(outcome, MadeBatch):
            self.result.set_result(outcome)

    def _next_piece(self) -> Any:
        with self._lock:
            return self.pieces.popleft() if self.pieces else None


class Threads:
    """One thread plans, and the others share each batch's pieces, so the first batch comes as soon as it can."""

    def __init__(
        self, pipeline: Pipeline, orders: Iterator[Order], buffers: Buffers, threads: int, ahead_bytes: int
    ) -> None:
        self._pipeline, self._orders, self._buffers = pipeline, orders, buffers
        self._threads, self._ahead_bytes = threads, ahead_bytes
        self._planner = RequestThreads(1, "packlake-plan", initializer=work_alone)
        self._decoders = RequestThreads(threads, "packlake-decode", initializer=work_alone)
        self._in_order = SimpleQueue[_Task | BaseException | None]()
        self._tasks = deque[_Task]()  # the planner's own list of those that have not been handed over
        self._upcoming: Order | None = None
        self._ended = False
        self._planner.submit(self._top_up, handed_over=0)

    def next(self) -> MadeBatch | None:
        task = self._in_order.get()
        if not isinstance(task, _Task):
            self._in_order.put(task)
            if task is None:
                return None
            raise task
        made = wait_for(task.result)  # a wait without end can miss a Ctrl-C that comes as it begins
        self._planner.submit(self._top_up, handed_over=1)
        return made

    def close(self) -> None:
        self._ended = True
        self._decoders.shutdown(wait=False, cancel_futures=True)  # this also ends requests that are being repeated
        self._planner.shutdown(cancel_futures=True)
        self._orders, self._upcoming = iter(()), None  # with whatever they have fetched ahead
        for task in self._tasks:
            task.end(CancelledError())
        self._in_order.put(CancelledError())
        read_ahead().release()
        self._decoders.shutdown()

    def _top_up(self, handed_over: int) -> None:
        if handed_over:
            self._tasks.popleft()
        try:
            self._assign_threads()
            while not self._ended and self._start_next():
                self._assign_threads()
        except BaseException as error:
            self._ended = True
            self._in_order.put(error)

    def _start_next(self) -> bool:
        started = time.perf_counter()
        order = self._upcoming = self._upcoming or next(self._orders, None)
        if order is None:
            self._ended = True
            self._in_order.put(None)
            return False
        rows, size_bytes = order.share.rows, sum(batch_bytes(self._pipeline, *run) for run in order.share.runs())
        if self._tasks and not self._has_room(size_bytes):
            return False
        maker, self._upcoming = BatchMaker(self._pipeline, order, self._buffers.take), None
        task = _Task(maker, self._threads, rows, size_bytes, time.perf_counter() - started)
        self._tasks.append(task)
        if maker.is_light:
            task.work()
        self._in_order.put(task)
        return True

    def _has_room(self, size_bytes: int) -> bool:
        if size_bytes + sum(task.size_bytes for task in self._tasks) > self._ahead_bytes:
            return False
        samples = sum(task.rows for task in self._tasks)
        return len(self._tasks) < _AHEAD_BATCHES or samples < _AHEAD_SAMPLES_PER_THREAD * self._threads

    def _assign_threads(self) -> None:
        ready = next((n for n, task in enumerate(self._tasks) if not task.result.done()), len(self._tasks))
        wanted = 1 if ready >= _COMFORTABLE_LEAD else self._threads
        for task in self._tasks:
            for _ in range(min(wanted - task.workers, len(task.pieces))):
                task.workers += 1
                self._decoders.submit(task.work)


class Staged:
    """Keeps the next batches of another source ready, on the device if there is a stage.

    Two are in flight, each on a thread and a stream of its own, so one's decoding overlaps the other's launches. A
    user's `collate` then gets them in order, on one more thread: tokenisers must not be called from two at once.
    """

    def __init__(self, source: Source, stage: DeviceStage | None, collate: Collate | None = None) -> None:
        self._source, self._stage, self._collate, self._ended = source, stage, collate, False
        self._collator = RequestThreads(1, "packlake-collate", initializer=work_alone)
        self._taker = ThreadPoolExecutor(1, "packlake-take")
        self._lanes = RequestThreads(_IN_FLIGHT, "packlake-device", initializer=work_alone)
        self._ready = deque(self._start() for _ in range((_IN_FLIGHT if stage else 1) + bool(collate)))

    def next(self) -> MadeBatch | None:
        made = wait_for(self._ready[0])
        if made is None:
            return None
        self._ready.popleft()
        self._ready.append(self._start())
        return made._replace(batch=self._stage.hand_over(made.batch)) if self._stage else made

    def close(self) -> None:
        self._source.close()
        self._taker.shutdown(cancel_futures=True)
        self._lanes.shutdown(cancel_futures=True)
        self._collator.shutdown(cancel_futures=True)
        if self._stage:
            self._stage.close()

    def _start(self) -> Future[MadeBatch | None]:
        taken, stage = self._taker.submit(self._take), self._stage
        finished = self._lanes.submit(lambda: (made := taken.result()) and stage.run(made)) if stage else taken
        if not self._collate:
            return finished
        return self._collator.submit(lambda: (made := finished.result()) and self._collated(made))

    def _collated(self, made: MadeBatch) -> MadeBatch:
        """Return the batch with only its `id`, its `position`, and under `COLLATED` what the function makes of it."""
        assert self._collate is not None
        known = {"id": list(made.batch["id"]), "position": dict(made.batch["position"])}
        with made.work.timing("collate"):
            result = self._stage.apply(self._collate, made.batch) if self._stage else self._collate(made.batch)
        return made._replace(batch=known | {COLLATED: result})

    def _take(self) -> MadeBatch | None:
        """Never asks the source again once it has ended or raised."""
        is_open, self._ended = not self._ended, True
        made = self._source.next() if is_open else None
        self._ended = made is None
        return made


def work_alone() -> None:
    """Keep torch from starting a team of threads for this one thread. torch.set_num_threads would affect all."""
    torch.get_num_threads()  # a thread's first call sets its count, and would undo the limit
    _thread_pools().limit(limits=1, user_api="openmp")


@cache
def _thread_pools() -> Any:
    from threadpoolctl import ThreadpoolController

    return ThreadpoolController()
