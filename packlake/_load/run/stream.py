"""A Dataset's own iterator: one batch after another, on the calling thread."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from itertools import islice
from typing import TYPE_CHECKING, Any

from packlake._errors import PacklakeError
from packlake._load.plan import state
from packlake._load.plan.plan import Plan
from packlake._load.stages.batch import Draft, Output, first_row
from packlake._load.stages.buffers import Buffers
from packlake._load.stages.pixels import Batch
from packlake._plan.order import Position, Share, Step

if TYPE_CHECKING:
    from packlake._load.dataset import Dataset


def make_batch(
    plan: Plan, output: Output, share: Share, buffers: Buffers | None = None, streak: list[str] | None = None
) -> Batch:
    draft = Draft(plan, output, share, (buffers or Buffers()).take)
    for piece in draft.pieces():
        piece()
    batch = draft.finish([] if streak is None else streak)
    return first_row(batch) if output.single_rows else batch


class Stream(Iterator[Batch]):
    """Worker w of n takes steps w, w + n, …, and DataLoader collects them in turn: the order is the same for any n.

    `state_dict` and `load_state_dict` are for torchdata's StatefulDataLoader, which calls them in each worker.
    """

    _position: Position
    _skip: int
    _steps: Iterator[Step]

    def __init__(self, dataset: Dataset, epoch: int, worker: int, workers: int) -> None:
        self._dataset, self._workers = dataset, workers
        self._buffers, self._streak = Buffers(), list[str]()
        self._start(dataset._schedule().start_of(epoch), worker)

    def __next__(self) -> Batch:
        step = next(islice(self._steps, self._skip, None))
        share = self._schedule.share(step, self._rank)
        try:
            batch = make_batch(self._plan, self._dataset._output, share, self._buffers, self._streak)
        except BaseException:
            self._start(self._position, self._skip)  # whoever tries again gets this batch, not the one after it
            raise
        self._position, self._skip = step.after, self._workers - 1
        return batch

    def state_dict(self) -> state.State:
        return state.save(self._plan, self._position) | {"skip": self._skip, "layout": self._dataset._layout()}

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        plan, position = state.restore(self._plan, saved, "error")
        self._dataset._use(plan)
        if self._workers > 1 and saved.get("layout") != self._dataset._layout():
            raise PacklakeError(
                f"These workers' states were saved with {saved.get('layout')}, and the dataset now has "
                f"{self._dataset._layout()}. To change those between runs, use packlake.Loader and its state."
            )
        self._start(position, int(saved.get("skip", 0)))

    def _start(self, position: Position, skip: int) -> None:
        dataset = self._dataset
        self._plan, self._schedule, self._rank = dataset._plan, dataset._schedule(), dataset._coordinates.rank
        self._position, self._skip, self._steps = position, skip, self._schedule.steps(position)
