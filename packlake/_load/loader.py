"""`packlake.Loader`."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import closing
from itertools import count
from typing import Any

import torch

from packlake._cores import cores_per_rank
from packlake._errors import PacklakeError, check_choice, check_whole
from packlake._load import state
from packlake._load.batch import Batch, Draft, convert_pictures, first_row
from packlake._load.buffers import Buffers
from packlake._load.dataset import Dataset
from packlake._load.device import Transfer, checked_device
from packlake._load.prefetch import Order, Prefetcher
from packlake._plan.order import Position, Share

# Past this, threads mostly wait for the GIL.
_MOST_THREADS = 16


class _NoLength(PacklakeError, TypeError):
    """A TypeError too, which is how list(), tqdm and trainers learn that there is no length."""


class Loader:
    """The fast way to run a Dataset: the same batches, decoded on threads, delivered on the device.

    A pass runs `epochs` epochs, and the next pass goes on from there, also after a `break`.

    Args:
        dataset: what to load.
        device: where the batches' tensors go; by default the CPU.
        threads: for decoding; by default this rank's share of the cores, at most 16.
        epochs: per pass; None is endless.
        on_change: what `load_state_dict` does with a state that does not fit: "error", or "next_epoch".
    """

    _position: Position

    def __init__(
        self,
        dataset: Dataset,
        *,
        device: str | int | torch.device | None = None,
        threads: int | None = None,
        epochs: int | None = 1,
        on_change: str = "error",
    ) -> None:
        if not isinstance(dataset, Dataset):
            raise PacklakeError(f"A Loader takes a packlake.Dataset, not a {type(dataset).__name__}.")
        check_choice("on_change", on_change, state.ON_CHANGE)
        self.dataset = dataset
        self._device = checked_device(device)
        self._threads = None if threads is None else check_whole("threads", threads)
        self._epochs = None if epochs is None else check_whole("epochs", epochs)
        self._on_change = on_change
        self._start_epoch(dataset._epoch.value)

    def __len__(self) -> int:
        """The steps of a whole pass."""
        if self._epochs is None:
            raise _NoLength("A Loader with epochs=None has no length. len(dataset) gives the steps of one epoch.")
        return self._epochs * len(self.dataset)

    def __iter__(self) -> Iterator[Batch]:
        """Nothing happens until the first batch is asked for: trainers call iter() before they restore or set_epoch."""
        self._leave_finished_epoch()
        self.dataset._begin(self._position)
        moved = True
        while moved:
            self._restored, moved = False, False
            at, streak = self._position, list[str]()
            end = self._end_of_pass()
            transfer = None if self._device is None else Transfer(self._device)
            with closing(self._prefetcher(at, end)) as prefetcher:
                while not moved and (ready := prefetcher.next()):
                    at, batch = ready[0].after, self._deliver(ready[1], transfer, streak)
                    self._position = at
                    del ready
                    yield batch
                    del batch  # or its memory could not serve the next one
                    moved = self._position is not at  # by set_epoch, load_state_dict or another iterator
        assert end is not None
        self._position = self.dataset._schedule().start_of(end)

    @property
    def sampler(self) -> Loader:
        """Lightning announces each epoch to `loader.sampler.set_epoch`."""
        return self

    def set_epoch(self, epoch: int) -> None:
        """Go to the start of an epoch. With the current epoch it keeps the position, so it is safe after a resume."""
        self._leave_finished_epoch()
        if check_whole("epoch", epoch, least=0) != self._position.epoch:
            self._start_epoch(int(epoch))

    def reset(self) -> None:
        """Go back to the start of epoch 0, as for an evaluation that should see the same batches each time."""
        self._start_epoch(0)

    def state_dict(self) -> dict[str, Any]:
        """The position after the last delivered batch: small, JSON-able, and the same on every rank."""
        return state.save(self._plan, self._position) | {"first_epoch": self._first_epoch}

    def load_state_dict(self, saved: Mapping[str, Any], *, on_change: str | None = None) -> None:
        """Go on from a saved position. The world size, batch size and threads may differ from the saved run's."""
        check_choice("on_change", on_change or self._on_change, state.ON_CHANGE)
        plan, position = state.restore(self.dataset._plan, saved, on_change or self._on_change)
        self.dataset._use(plan)
        self._plan, self._position, self._restored = plan, position, True
        self._first_epoch = min(int(saved.get("first_epoch", 0)), position.epoch)

    def _start_epoch(self, epoch: int) -> None:
        self._plan, self._position = self.dataset._plan, self.dataset._schedule().start_of(epoch)
        self._first_epoch, self._restored = epoch, False

    def _leave_finished_epoch(self) -> None:
        """A loop may stop at len() without exhausting its iterator.

        A restored position stays at the end of its epoch: the loop that saved it there has yet to see that epoch end,
        and would otherwise be sent through it again by its own set_epoch.
        """
        schedule = self.dataset._schedule()
        if not self._restored and not schedule.steps_left(self._position):
            self._position = schedule.start_of(self._position.epoch + 1)

    def _end_of_pass(self) -> int | None:
        """A pass that was interrupted or restored ends where it would have ended."""
        if self._epochs is None:
            return None
        return self._position.epoch + self._epochs - (self._position.epoch - self._first_epoch) % self._epochs

    def _prefetcher(self, start: Position, end: int | None) -> Prefetcher:
        plan, output, buffers, raw = self._plan, self.dataset._output, Buffers(), self._device is not None
        if plan is not self.dataset._plan:
            raise PacklakeError("Another Loader has moved this Dataset to an earlier lake version. Give each its own.")
        schedule, rank = self.dataset._schedule(), self.dataset._coordinates.rank
        sample_bytes = 3 * (1 if raw else output.pixel_format.storage.itemsize)

        def orders() -> Iterator[Order]:
            for epoch in count(start.epoch) if end is None else range(start.epoch, end):
                plan.keep_cached()
                for step in schedule.steps(start if epoch == start.epoch else schedule.start_of(epoch)):
                    share = schedule.share(step, rank)
                    shape = schedule.buckets[share.bucket]
                    yield Order(step, share, share.rows * sample_bytes * shape.width * shape.height * shape.frames)

        def draft(share: Share) -> Draft:
            return Draft(plan, output, share, buffers.take, raw=raw)

        return Prefetcher(orders(), draft, self._threads or min(cores_per_rank(), _MOST_THREADS))

    def _deliver(self, draft: Draft, transfer: Transfer | None, streak: list[str]) -> Batch:
        batch, output = draft.finish(streak), self.dataset._output
        if transfer:
            batch = convert_pictures(self._plan, output, transfer.move(batch))
        return first_row(batch) if output.single_rows else batch
