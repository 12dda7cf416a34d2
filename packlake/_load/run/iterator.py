"""A Dataset's own iterator: one batch after another, on the calling thread."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from packlake._errors import PacklakeError
from packlake._load.base_dataset import BaseDataset
from packlake._load.changes.course import Course
from packlake._load.changes.resume import restore_run
from packlake._load.plan import state
from packlake._load.run.epochs import RunEpochs
from packlake._load.run.passes import RankPass, make_batch
from packlake._load.run.shared_epoch import WorkersPass
from packlake._load.stages.buffers import Buffers
from packlake._load.stages.faults import FaultCount
from packlake._load.stages.finish import Batch
from packlake._load.stages.pipeline import BatchJob, OutputSettings, Pipeline
from packlake._plan.order.schedule import Position


class DatasetIterator(Iterator[Any]):
    """Worker w of n takes steps w, w + n, …, and DataLoader collects them in turn: the order is the same for any n.

    `state_dict` and `load_state_dict` are for torchdata's StatefulDataLoader, which calls them in each worker.
    """

    _position: Position
    _epochs: RunEpochs
    _skip: int
    _orders: Iterator[BatchJob]
    _steps_left: float

    def __init__(
        self, dataset: BaseDataset, turn: WorkersPass, output: OutputSettings, deliver: Callable[[Batch], Any]
    ) -> None:
        self._output, self._deliver = output, deliver
        self._dataset, self._turn, self._workers = dataset, turn, turn.workers
        self._buffers, self._failures = Buffers(), FaultCount(output.faults, dataset._plan)
        self._course: Course | None = None
        self._start(dataset._schedule().start_of(turn.epoch), turn.worker)

    def __next__(self) -> Any:
        if not self._steps_left:
            raise StopIteration
        try:
            order = next(self._orders)
            made = make_batch(self._pipeline, order, self._buffers)
            self._failures.add(order.share.rows, made.failures)
            batch = self._deliver(made.batch)
        except BaseException:
            self._start(self._position, self._skip)  # whoever tries again gets this batch, not the one after it
            raise
        self._position, self._skip = order.after, self._workers - 1
        self._count_down_to(self._steps_left - 1)
        return batch

    def state_dict(self) -> state.State:
        return self._epochs.state(self._position) | {"skip": self._skip, "layout": self._dataset._layout()}

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        plan, self._course, position = restore_run(self._pipeline.plan, saved, "error")
        self._dataset._use(plan)
        if self._workers > 1 and saved.get("layout") != self._dataset._layout():
            raise PacklakeError(
                f"These workers' states were saved with {saved.get('layout')}, and the dataset now has "
                f"{self._dataset._layout()}. To change those between runs, use packlake.Loader and its state."
            )
        self._turn.resume(position.epoch)
        self._start(position, int(saved.get("skip", 0)))

    def _start(self, position: Position, skip: int) -> None:
        dataset = self._dataset
        self._epochs = epochs = RunEpochs(dataset._plan, dataset._schedule(), self._course)
        self._pipeline, self._position, self._skip = Pipeline(dataset._plan, self._output), position, skip
        end = None if dataset._endless else position.epoch + 1
        job = RankPass(self._pipeline, epochs, dataset._coordinates.rank, position, end)
        self._orders = job.orders(skip, self._workers)
        self._count_down_to(len(range(skip, epochs.steps_left(position), self._workers)) if end else math.inf)

    def _count_down_to(self, steps_left: float) -> None:
        """A pass is finished with its last batch: a loop that counts up to len() asks for no more."""
        self._steps_left = steps_left
        if not steps_left:
            self._orders = iter(())  # with whatever they have fetched ahead
            self._turn.finish()
