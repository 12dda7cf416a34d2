"""A Dataset's own iterator: one batch after another, on the calling thread."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from packlake._errors import PacklakeError
from packlake._load.base_dataset import BaseDataset
from packlake._load.changes.continued_order import ContinuedOrder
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
    """One worker's batches of a pass. Worker w of n takes steps w, w + n, …, so the order is the same for any n.

    `state_dict` and `load_state_dict` are for torchdata's StatefulDataLoader, which calls them in each worker.

    Args:
        deliver: returns what the user's loop gets of a batch.
    """

    _position: Position
    _epochs: RunEpochs
    _skip: int
    _jobs: Iterator[BatchJob]
    _steps_left: float

    def __init__(
        self, dataset: BaseDataset, workers_pass: WorkersPass, output: OutputSettings, deliver: Callable[[Batch], Any]
    ) -> None:
        self._output, self._deliver = output, deliver
        self._dataset, self._workers_pass, self._workers = dataset, workers_pass, workers_pass.workers
        self._buffers, self._failures = Buffers(), FaultCount(output.faults, dataset._plan)
        self._continued_order: ContinuedOrder | None = None
        self._start(dataset._schedule().start_of(workers_pass.epoch), workers_pass.worker)

    def __next__(self) -> Any:
        if not self._steps_left:
            raise StopIteration
        try:
            job = next(self._jobs)
            result = make_batch(self._pipeline, job, self._buffers)
            self._failures.add(job.share.rows, result.failures)
            batch = self._deliver(result.batch)
        except BaseException:
            self._start(self._position, self._skip)  # whoever tries again gets this batch, not the one after it
            raise
        self._position, self._skip = job.after, self._workers - 1
        self._count_down_to(self._steps_left - 1)
        return batch

    def state_dict(self) -> state.State:
        """Return this worker's state: the position after its last batch, and the steps to `skip` before its next."""
        return self._epochs.state(self._position) | {"skip": self._skip, "layout": self._dataset._step_settings()}

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        """Go on from what `state_dict` returned. With several workers, the epoch must be cut into the same steps."""
        plan, self._continued_order, position = restore_run(self._pipeline.plan, saved, "error")
        self._dataset._use_plan(plan)
        if self._workers > 1 and saved.get("layout") != self._dataset._step_settings():
            raise PacklakeError(
                f"These workers' states were saved with {saved.get('layout')}, and the dataset now has "
                f"{self._dataset._step_settings()}. To change those between runs, use packlake.Loader and its state."
            )
        self._workers_pass.resume(position.epoch)
        self._start(position, int(saved.get("skip", 0)))

    def _start(self, position: Position, skip: int) -> None:
        """Begin at the step that lies `skip` steps after a position."""
        dataset = self._dataset
        self._epochs = epochs = RunEpochs(dataset._plan, dataset._schedule(), self._continued_order)
        self._pipeline, self._position, self._skip = Pipeline(dataset._plan, self._output), position, skip
        end = None if dataset._endless else position.epoch + 1
        rank_pass = RankPass(self._pipeline, epochs, dataset._coordinates.rank, position, end)
        self._jobs = rank_pass.jobs(skip, self._workers)
        self._count_down_to(len(range(skip, epochs.steps_left(position), self._workers)) if end else math.inf)

    def _count_down_to(self, steps_left: float) -> None:
        """Note the steps left. A pass is finished with its last batch: a loop that counts to `len` asks for no more."""
        self._steps_left = steps_left
        if not steps_left:
            self._jobs = iter(())  # with whatever they have fetched ahead
            self._workers_pass.finish()
