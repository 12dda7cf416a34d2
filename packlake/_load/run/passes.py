"""From the steps of an epoch to one rank's planned batches, and making one of those on the spot."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import count, groupby, islice
from operator import itemgetter

from packlake._load.run.blocks_ahead import BlocksAhead
from packlake._load.run.epochs import RunEpoch, RunEpochs
from packlake._load.stages.batch import BatchMaker
from packlake._load.stages.buffers import Buffers
from packlake._load.stages.pipeline import BatchJob, BatchResult, Pipeline
from packlake._plan.order.blocks.schedule import BlockSchedule
from packlake._plan.order.schedule import Position, RankShare, Step

# Planning costs about as much for one row as for a hundred, so small batches are planned together.
_PLANNED_TOGETHER_ROWS = 512


@dataclass(frozen=True)
class RankPass:
    """One rank's batches, from `start` up to the epoch `end`."""

    pipeline: Pipeline
    epochs: RunEpochs
    rank: int
    start: Position
    end: int | None

    def jobs(self, first: int = 0, every: int = 1) -> Iterator[BatchJob]:
        """Yield the pass's batches to make. Of several processes, each takes its own `first` and then `every` n-th."""
        for epoch, steps in groupby(islice(self._steps(), first, None, every), itemgetter(0)):
            yield from _jobs_of(epoch, self.rank, map(itemgetter(1), steps), every)

    def _steps(self) -> Iterator[tuple[RunEpoch, Step]]:
        start = self.start
        for number in count(start.epoch) if self.end is None else range(start.epoch, self.end):
            self.pipeline.plan.keep_cached()
            epoch = self.epochs[number]
            yield from ((epoch, step) for step in epoch.steps(start if number == start.epoch else epoch.start()))


def _jobs_of(epoch: RunEpoch, rank: int, steps: Iterator[Step], every: int) -> Iterator[BatchJob]:
    """Plan the batches of some steps of an epoch, which are `every` n-th of their rank."""
    plan, schedule = epoch.plan, epoch.schedule
    at_once = max(1, _PLANNED_TOGETHER_ROWS // max(schedule.batch_sizes))
    blocks_ahead = BlocksAhead(plan, schedule, rank, every) if isinstance(schedule, BlockSchedule) else None
    while some := list(islice(steps, at_once)):
        shares = epoch.shares(some, rank)
        for planned, share, step in zip(plan.batches(shares), shares, some, strict=True):
            if blocks_ahead:
                blocks_ahead.reach(step)
            yield BatchJob(planned, share, epoch.after(step), blocks_ahead)


def make_batch(pipeline: Pipeline, job: BatchJob, buffers: Buffers) -> BatchResult:
    """Make a batch on the calling thread."""
    maker = BatchMaker(pipeline, job, buffers.take)
    for piece in maker.pieces(threads=1):
        piece()
    return maker.finish()


def plan_and_make_batch(pipeline: Pipeline, share: RankShare) -> BatchResult:
    """Plan and make one batch, outside any pass."""
    return make_batch(
        pipeline, BatchJob(pipeline.plan.batches([share])[0], share, Position(share.epoch, ())), Buffers()
    )
