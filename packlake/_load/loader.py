"""`packlake.Loader`: a run's position, and the threads or processes that make its batches ahead."""

from __future__ import annotations

import sys
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch

from packlake._errors import NoLength, PacklakeError, check_choice, check_whole
from packlake._lake.selections.selection import Selection
from packlake._load.changes.continued_order import ContinuedOrder
from packlake._load.changes.resume import ON_CHANGE, restore_run
from packlake._load.dataset import Dataset
from packlake._load.device.choice import DeviceChoice
from packlake._load.device.stage import DeviceStage, host_block
from packlake._load.explain.requests import RequestCounts, advise_blocks, estimate_requests
from packlake._load.plan.plan import Plan
from packlake._load.run.cores import default_threads
from packlake._load.run.epochs import RunEpochs
from packlake._load.run.passes import RankPass
from packlake._load.run.prefetch import AHEAD_BYTES, BatchSupplier, ThreadedBatches
from packlake._load.run.processes import SubprocessBatches
from packlake._load.run.staged import COLLATED, StagedBatches
from packlake._load.run.stats import WorkTally, summary
from packlake._load.run.trainers import last_batch_of_pass, prepare_lightning_pass
from packlake._load.stages.buffers import Buffers
from packlake._load.stages.faults import FaultCount
from packlake._plan.order.schedule import Position


class Loader:
    """A Loader is the fast way to run a Dataset: the same batches, decoded on threads, delivered on the device.

    A pass runs `epochs` epochs, and the next pass goes on from there, also after a `break`. Of a frozen dataset,
    an unfinished epoch starts again.

    Args:
        dataset: what to load.
        device: where the batches' tensors go; by default the CPU.
        resize: "gpu" leaves the resize, crop and flip to the device. It is the default with `decode="gpu"`.
        decode: "gpu" decodes plain JPEGs and videos on an NVIDIA GPU too; the rest still goes through the CPU.
        threads: how many threads decode in each process; by default this rank's share of the cores, at most 16.
        processes: run the threads in this many subprocesses, away from the training loop's GIL.
        epochs: how many epochs a pass runs; None is endless, as is a Loader of an endless dataset.
        on_change: what `load_state_dict` does with a state of other rows, sizes or weights: "error"; "continue", which
            goes on with what the run has not seen; or "next_epoch", which gives up the rest of the saved epoch.
        earlier: selections that the run had before a change, where a state cannot describe them: those with long SQL,
            with large tables, or of a lake on other storage. An error says when one is needed.
    """

    _plan: Plan
    _position: Position
    _restored: bool

    def __init__(
        self,
        dataset: Dataset,
        *,
        device: str | int | torch.device | None = None,
        resize: str | None = None,
        decode: str = "cpu",
        threads: int | None = None,
        processes: int = 0,
        epochs: int | None = 1,
        on_change: str = "error",
        earlier: Iterable[Selection] = (),
    ) -> None:
        if not isinstance(dataset, Dataset):
            raise PacklakeError(f"A Loader takes a packlake.Dataset, not a {type(dataset).__name__}.")
        check_choice("on_change", on_change, ON_CHANGE)
        self.dataset = dataset
        self._device_choice = DeviceChoice.checked(device, resize, decode, dataset._plan, dataset._output)
        self._processes = check_whole("processes", processes, least=0)
        self._tally, self._failures = WorkTally(), FaultCount(dataset._output.faults, dataset._plan)
        self._buffers: Buffers | None = None
        self._request_counts: RequestCounts | None = None
        self._batch_position: dict[str, Any] | None = None
        self._threads = None if threads is None else check_whole("threads", threads)
        if dataset._endless and epochs not in (None, 1):
            raise PacklakeError(f"The dataset is endless, so it cannot stop after epochs={epochs!r}. Give one of them.")
        self._epochs_per_pass = None if epochs is None or dataset._endless else check_whole("epochs", epochs)
        self._on_change = on_change
        self._earlier = list(earlier) if isinstance(earlier, Iterable) else [earlier]
        if not all(isinstance(selection, Selection) for selection in self._earlier):
            raise PacklakeError(f"earlier takes a list of selections, not {earlier!r}.")
        self._continued_order: ContinuedOrder | None = None
        self._epoch_set_on_dataset = dataset._epoch.chosen
        self._start_epoch(self._epoch_set_on_dataset)

    def __len__(self) -> int:
        """Return the steps of a whole pass."""
        if self._epochs_per_pass is None:
            raise NoLength("An endless Loader has no length. dataset.explain().steps gives those of one epoch.")
        return self._epochs_per_pass * len(self.dataset)

    def __iter__(self) -> Iterator[Any]:
        """Return the batches of the next pass.

        Nothing happens until the first is asked for, since trainers call `iter` before they restore a state or set the
        epoch.
        """
        prepare_lightning_pass(self, sys._getframe().f_back)
        return self._batches()

    def _batches(self) -> Iterator[Any]:
        """Yield the rest of a pass. If the position is moved between two batches, start again from there."""
        if self._epoch_set_on_dataset != self.dataset._epoch.chosen:  # a loop written for DataLoader tells the dataset
            self._epoch_set_on_dataset = self.dataset._epoch.chosen
            self.set_epoch(self._epoch_set_on_dataset)
        self._leave_finished_epoch()
        if self._plan.settings.frozen and not self._restored:  # also after a pass that was left early
            self._continued_order = None
            self._start_epoch(self._position.epoch)
        self.dataset._check_before_reading(
            self._position, "loader", self._continued_order.digest if self._continued_order else None
        )
        was_moved, is_finalizing = True, sys.is_finalizing
        while was_moved:
            self._restored, was_moved = False, False
            position, end = self._position, self._end_of_pass()
            phase, asked_at = "starting", time.perf_counter()
            epochs = self._run_epochs()
            supplier = self._start_supplier(epochs, position, end)
            try:
                while not was_moved and (result := supplier.next()):
                    self._failures.add(len(result.batch["id"]), result.failures)
                    self._tally.add({**result.work, phase: (given_at := time.perf_counter()) - asked_at})
                    self._position = position = result.after
                    self._batch_position = result.batch["position"]
                    is_last = position.epoch + 1 == end and not epochs.steps_left(position)
                    with last_batch_of_pass() if is_last else nullcontext():
                        yield result.batch[COLLATED] if self.dataset._collate else self.dataset._delivered(result.batch)
                    del result  # or its memory could not serve the next batch
                    phase, asked_at = "waiting", time.perf_counter()
                    self._tally["training"] += asked_at - given_at
                    was_moved = self._position is not position  # by set_epoch, load_state_dict or another iterator
            finally:
                if not is_finalizing():  # by then Python has ended the threads, and taken their modules apart
                    supplier.close()
        assert end is not None
        self._position = self.dataset._schedule().start_of(end)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_buffers": None}

    @property
    def sampler(self) -> Loader:
        """The Loader itself, because Lightning announces each epoch to `loader.sampler.set_epoch`."""
        return self

    @property
    def position(self) -> dict[str, Any] | None:
        """The `batch["position"]` of the last delivered batch, whatever `collate` made of it; at first None."""
        return self._batch_position

    def set_epoch(self, epoch: int) -> None:
        """Go to the start of an epoch. With the current epoch it keeps the position, so it is safe after a resume.

        Args:
            epoch: its number, counted from 0.
        """
        if check_whole("epoch", epoch, least=0) != self._position.epoch:
            if self._continued_order and epoch < self._position.epoch and epoch <= self._continued_order.first_epoch:
                self._continued_order = None  # back to before the change
            self._start_epoch(int(epoch))

    def reset(self) -> None:
        """Go back to the start of epoch 0, as for an evaluation that should see the same batches each time."""
        self._continued_order = None
        self._start_epoch(0)

    def state_dict(self) -> dict[str, Any]:
        """Return the position after the last delivered batch: small, JSON-able, and the same on every rank."""
        return self._run_epochs().state(self._position) | {"first_epoch": self._first_epoch}

    def load_state_dict(self, saved: Mapping[str, Any], *, on_change: str | None = None) -> None:
        """Go on from a saved position. The world size, batch size and threads may differ from the saved run's.

        Args:
            saved: what `state_dict` returned.
            on_change: replaces the Loader's own for this call.
        """
        on_change, plan = on_change or self._on_change, self.dataset._plan
        check_choice("on_change", on_change, ON_CHANGE)
        if (
            on_change == "continue" and plan.versions != self.dataset._selected_versions
        ):  # another load has moved it back
            plan = plan.at_versions(self.dataset._selected_versions)
        plan, continued_order, position = restore_run(plan, saved, on_change, self._earlier)
        self.dataset._use_plan(plan)
        if (
            position.epoch > saved["epoch"] and self._epochs_per_pass != 1
        ):  # the epoch that is given up may end the pass
            position = Position(position.epoch - 1, tuple(slots.size for slots in plan.buckets))
        self._plan, self._continued_order, self._position, self._restored = plan, continued_order, position, True
        self._first_epoch = min(int(saved.get("first_epoch", 0)), position.epoch)

    def stats(self) -> dict[str, Any]:
        """Return a dict that says whether the loop has waited for data so far, and on which stage.

        Keys:
            waiting_share: the share of the loop's time that it spent waiting for a batch, without each pass's first.
            starting_seconds: the time that it waited for those first batches.
            waiting_on: None while that share is below 5%; else the busiest stage.
            advice: a sentence if the loop waits and `shuffle="blocks"` would pay; else None.
            stage_seconds: the time of each stage, summed over threads.
            batches: how many were delivered.
            samples: how many they held.
            failed: how many of those stood in for an unreadable sample.
            bytes_read: how much was read from disks and stores.
            samples_per_second: the rate of delivery.
            threads: how many decode.
        """
        report = summary(self._tally, self._threads_each() * max(1, self._processes), self._processes)
        can_use_blocks = self._plan.settings.shuffle is True and not self.dataset._tokens
        if report["waiting_on"] and self._request_counts is None and can_use_blocks:
            self._request_counts = estimate_requests(self._plan)
        advice = (
            advise_blocks(self._plan, self._request_counts) if report["waiting_on"] and self._request_counts else None
        )
        return report | {"advice": advice}

    def _start_epoch(self, epoch: int) -> None:
        self._continued_order = (
            self._continued_order if self._continued_order and self._plan is self.dataset._plan else None
        )
        self._plan, self._position = self.dataset._plan, self.dataset._schedule().start_of(epoch)
        self._first_epoch, self._restored = epoch, False

    def _leave_finished_epoch(self) -> None:
        """Move from the end of an epoch to the start of the next, as a loop may stop at `len` without exhausting a
        pass.

        A restored position stays at the end of its epoch: the loop that saved it there has yet to see that epoch end,
        and would otherwise be sent through it again by its own `set_epoch`.
        """
        if not self._restored and not self._run_epochs().steps_left(self._position):
            self._position = self.dataset._schedule().start_of(self._position.epoch + 1)

    def _run_epochs(self) -> RunEpochs:
        return RunEpochs(self._plan, self.dataset._schedule(self._plan), self._continued_order)

    def _restored_progress(self) -> tuple[int, int] | None:
        """Return the epoch and its steps left, if a state has been loaded and no pass has begun since."""
        return (self._position.epoch, self._run_epochs().steps_left(self._position)) if self._restored else None

    def _end_of_pass(self) -> int | None:
        """Return the epoch before which this pass ends, if any. An interrupted or restored pass keeps its end."""
        if self._epochs_per_pass is None:
            return None
        return (
            self._position.epoch
            + self._epochs_per_pass
            - (self._position.epoch - self._first_epoch) % self._epochs_per_pass
        )

    def _threads_each(self) -> int:
        """Return the number of decoding threads in each process."""
        return self._threads or default_threads(self._processes)

    def _start_supplier(self, epochs: RunEpochs, start: Position, end: int | None) -> BatchSupplier:
        """Start making the batches from `start` up to the epoch `end`."""
        dataset = self.dataset
        if self._plan is not dataset._plan:
            raise PacklakeError("Another Loader has moved this Dataset to an earlier lake version. Give each its own.")
        pipeline, device = (
            self._device_choice.pipeline(self._plan, dataset._output),
            self._device_choice.current_device(),
        )
        rank_pass = RankPass(pipeline, epochs, dataset._coordinates.rank, start, end)
        stage = DeviceStage(device, pipeline) if pipeline.finished_on_device else None
        buffers = self._buffers = self._buffers or Buffers(partial(host_block, device))
        if self._processes:
            return StagedBatches(
                SubprocessBatches(rank_pass, buffers, self._processes, self._threads_each()), stage, dataset._collate
            )
        threads = ThreadedBatches(pipeline, rank_pass.jobs(), buffers, self._threads_each(), AHEAD_BYTES)
        return StagedBatches(threads, stage, dataset._collate) if stage or dataset._collate else threads
