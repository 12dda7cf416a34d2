"""Making batches ahead of the training loop, on threads, and handing them over in order."""

from __future__ import annotations

import threading
import time
from collections import deque
from collections.abc import Iterator
from concurrent.futures import CancelledError, Future
from queue import SimpleQueue
from typing import Any, Protocol

from packlake._lake.local.threads import RequestThreads, wait_for
from packlake._lake.remote.ahead import read_ahead
from packlake._load.run.cores import keep_torch_on_this_thread
from packlake._load.stages.batch import BatchMaker
from packlake._load.stages.buffers import Buffers
from packlake._load.stages.pipeline import BatchJob, BatchResult, Pipeline

# One batch is always in the making. Further ones start only while their pixels fit into this.
AHEAD_BYTES = 2 << 30
_AHEAD_BATCHES = 4
_AHEAD_SAMPLES_PER_THREAD = 4
# While this many batches are ready, one thread makes the next, and the other cores are left to the training step.
_COMFORTABLE_LEAD = 2
# What waits for a device to resize it is reckoned as this many times its output.
_UNRESIZED_GROWTH = 4


class BatchSupplier(Protocol):
    """Anything that makes the batches of one pass ahead, and hands them over in order."""

    def next(self) -> BatchResult | None:
        """Return the next batch, or None at the end of the pass."""

    def close(self) -> None:
        """Stop making batches. It may be called while another thread waits in `next`, which then raises."""


def batch_bytes(pipeline: Pipeline, bucket: int, rows: int) -> int:
    """Return about how much memory a batch holds while it waits for the training loop."""
    plan, shape = pipeline.plan, pipeline.plan.buckets[bucket].bucket
    value_bytes = 1 if pipeline.finished_on_device else pipeline.output.pixel_format.storage.itemsize
    pictures = plan.reads_pixels + sum(bound.is_picture for bound in plan.columns.values())
    values = pictures * 3 * shape.frames * shape.height * shape.width
    return rows * (values * (_UNRESIZED_GROWTH if pipeline.device_decoders else value_bytes) + plan.tensor_bytes)


class _BatchTask:
    """A batch in the making. Any number of threads may `work` on it, and whoever does the last piece finishes it."""

    def __init__(self, maker: BatchMaker, threads: int, rows: int, size_bytes: int, plan_seconds: float) -> None:
        self.rows, self.size_bytes, self.threads_assigned = rows, size_bytes, 0
        self.result = Future[BatchResult]()
        self.pieces = deque(maker.pieces(threads) or [lambda: None])
        self._maker: BatchMaker | None = maker
        self._unfinished, self._plan_seconds, self._lock = len(self.pieces), plan_seconds, threading.Lock()

    def work(self) -> None:
        """Do pieces of the batch until none is left."""
        try:
            while piece := self._next_piece():
                piece()
                with self._lock:
                    self._unfinished -= 1
                    maker = None if self._unfinished else self._maker
                if maker:
                    result = maker.finish()
                    result.work["plan"] += self._plan_seconds
                    self.end(result)
        except BaseException as error:
            self.end(error)

    def end(self, outcome: BatchResult | BaseException) -> None:
        """Give the batch its result or its error, and drop the pieces that are left. Only the first outcome counts."""
        with self._lock:
            self.pieces.clear()
            is_first, self._maker = self._maker is not None, None
        if is_first and isinstance(outcome, BaseException):
            self.result.set_exception(outcome)
        elif is_first and isinstance(outcome, BatchResult):
            self.result.set_result(outcome)

    def _next_piece(self) -> Any:
        with self._lock:
            return self.pieces.popleft() if self.pieces else None


class ThreadedBatches:
    """A `BatchSupplier` on threads. One plans, and the others share each batch's pieces, so the first comes early.

    Args:
        ahead_bytes: how much memory the batches that wait for the training loop may hold.
    """

    def __init__(
        self, pipeline: Pipeline, jobs: Iterator[BatchJob], buffers: Buffers, threads: int, ahead_bytes: int
    ) -> None:
        self._pipeline, self._jobs, self._buffers = pipeline, jobs, buffers
        self._threads, self._ahead_bytes = threads, ahead_bytes
        self._planner = RequestThreads(1, "packlake-plan", initializer=keep_torch_on_this_thread)
        self._decoders = RequestThreads(threads, "packlake-decode", initializer=keep_torch_on_this_thread)
        self._in_order = SimpleQueue[_BatchTask | BaseException | None]()
        self._tasks = deque[_BatchTask]()  # the planner's own list of those that have not been handed over
        self._upcoming: BatchJob | None = None
        self._ended = False
        self._planner.submit(self._top_up, handed_over=0)

    def next(self) -> BatchResult | None:
        """Return the next batch, or None at the end of the pass."""
        task = self._in_order.get()
        if not isinstance(task, _BatchTask):
            self._in_order.put(task)
            if task is None:
                return None
            raise task
        result = wait_for(task.result)  # a wait without end can miss a Ctrl-C that comes as it begins
        self._planner.submit(self._top_up, handed_over=1)
        return result

    def close(self) -> None:
        """End the threads. A `next` that is waiting raises."""
        self._ended = True
        self._decoders.shutdown(wait=False, cancel_futures=True)  # this also ends requests that are being repeated
        self._planner.shutdown(cancel_futures=True)
        self._jobs, self._upcoming = iter(()), None  # with whatever they have fetched ahead
        for task in self._tasks:
            task.end(CancelledError())
        self._in_order.put(CancelledError())
        read_ahead().release()
        self._decoders.shutdown()

    def _top_up(self, handed_over: int) -> None:
        """Start as many batches as there is room for. It runs on the planning thread, like all that it calls."""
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
        """Plan and queue the next batch. Return False at the end of the pass, or if there is no room for it yet."""
        started = time.perf_counter()
        job = self._upcoming = self._upcoming or next(self._jobs, None)
        if job is None:
            self._ended = True
            self._in_order.put(None)
            return False
        rows, size_bytes = job.share.rows, sum(batch_bytes(self._pipeline, *run) for run in job.share.runs())
        if self._tasks and not self._has_room(size_bytes):
            return False
        maker, self._upcoming = BatchMaker(self._pipeline, job, self._buffers.take), None
        task = _BatchTask(maker, self._threads, rows, size_bytes, time.perf_counter() - started)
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
        """Give each unfinished batch all threads, or just one while enough batches are ready."""
        ready = next((n for n, task in enumerate(self._tasks) if not task.result.done()), len(self._tasks))
        wanted = 1 if ready >= _COMFORTABLE_LEAD else self._threads
        for task in self._tasks:
            for _ in range(min(wanted - task.threads_assigned, len(task.pieces))):
                task.threads_assigned += 1
                self._decoders.submit(task.work)
