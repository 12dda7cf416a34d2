"""Keeping Lightning's and Accelerate's own counts in step with a Loader or a Dataset.

Both do this for a PyTorch DataLoader and its sampler alone, and neither has a public way for others to take part.
"""

from __future__ import annotations

import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from types import FrameType
from typing import Any, Protocol

from torch.utils.data import DataLoader

from packlake._errors import PacklakeError
from packlake._load.base_dataset import BaseDataset

_LIGHTNING = ("lightning.", "pytorch_lightning.", "lightning_fabric.")


class ResumableLoader(Protocol):
    """What this module needs of a `Loader`."""

    _epochs_per_pass: int | None

    def __len__(self) -> int: ...

    def reset(self) -> None: ...

    def load_state_dict(self, saved: Mapping[str, Any]) -> None: ...

    def _restored_progress(self) -> tuple[int, int] | None: ...


def prepare_lightning_pass(loader: ResumableLoader, caller: FrameType | None) -> None:
    """Prepare a pass, if `caller`, which asks the loader for an iterator, is one of Lightning's loops."""
    is_trial = False
    while caller and (module := caller.f_globals.get("__name__", "")).startswith(_LIGHTNING):
        is_trial |= module.endswith(".data_connector")  # it first tries whether the loader is iterable
        if module.endswith((".evaluation_loop", ".prediction_loop")):
            loader.reset()  # the sanity check and limit_val_batches leave a pass unfinished
            return
        if module.endswith(".fit_loop") and caller.f_code.co_name == "setup_data":
            if loader._epochs_per_pass != 1:
                raise PacklakeError(
                    "Lightning counts the epochs, and would lose or repeat batches of a Loader that counts them too. "
                    "Leave epochs= out of the Loader and endless= out of the Dataset, and give the Trainer "
                    "max_epochs or max_steps."
                )
            loop = caller.f_locals["self"]
            if not is_trial and loop._combined_loader.flattened == [loader]:  # among several, no one sets the count
                _align_fit_loop(loader, loop)
            return
        caller = caller.f_back


def let_lightning_set_epochs(dataset: BaseDataset, caller: FrameType | None) -> None:
    """Let Lightning choose the epochs, if `caller`, which asks for the length, is a DataLoader that it is setting up.

    Lightning tells the epoch only to the DataLoader's sampler, which an iterable dataset does not use.
    """
    if not caller or caller.f_globals.get("__name__") != DataLoader.__module__:
        return
    sampler, frame = caller.f_locals["self"].sampler, caller.f_back
    while frame and (module := frame.f_globals.get("__name__", "")).startswith(_LIGHTNING):
        if frame.f_code.co_name != "setup_data":
            frame = frame.f_back
            continue
        if module.endswith(".fit_loop"):
            loop = frame.f_locals["self"]
            counts = loop.epoch_progress.current
            # The first pass begins before Lightning names its epoch, or counts one that a checkpoint has just ended.
            epoch = counts.started if loop.epoch_loop.batch_progress.is_last_batch else counts.processed
            sampler.set_epoch = dataset.set_epoch
        else:
            epoch, sampler.set_epoch = dataset._epoch.chosen, partial(_stay_in_epoch, dataset)
        dataset.set_epoch(epoch)
        return


def _stay_in_epoch(dataset: BaseDataset, _training_epoch: int) -> None:
    """Give every validation the same samples, crops and captions."""
    dataset.set_epoch(dataset._epoch.chosen)


def _align_fit_loop(loader: ResumableLoader, loop: Any) -> None:
    """Make Lightning's count of steps, by which it ends epochs, fit the loader's position after a resume."""
    batches, epochs = loop.epoch_loop.batch_progress, loop.epoch_progress
    unloaded = loop._combined_loader_states_to_load
    if unloaded and not batches.is_last_batch:  # it takes an epoch that max_steps cut short for finished
        loader.load_state_dict(unloaded.pop())
    if (progress := loader._restored_progress()) is None:
        return
    (epoch, steps_left), steps = progress, len(loader)
    done = steps - steps_left
    has_ended = done == steps or (done and batches.is_last_batch)  # the latter by limit_train_batches
    if has_ended and epochs.current.processed > epoch:
        _set_counts(epochs, started=epoch + 1, finished=epoch + 1)
        batches.reset_on_run()  # or, with max_steps, it would count the next epoch as done too
        return
    _set_counts(epochs, started=epoch + 1, finished=epoch)
    batches.is_last_batch, loop.restarting = bool(has_ended), True
    if done == steps or not has_ended:
        shift = done - batches.current.ready
        for name in ("ready", "started", "processed", "completed"):
            setattr(batches.current, name, getattr(batches.current, name) + shift)


def _set_counts(epochs: Any, *, started: int, finished: int) -> None:
    for counts in (epochs.current, epochs.total):
        counts.ready = counts.started = started
        counts.processed = counts.completed = finished


class _EndOfPass:
    """What Accelerate reads from the loader that is running."""

    end_of_dataloader = True
    remainder = -1


@contextmanager
def last_batch_of_pass() -> Iterator[None]:
    """Within the block, Accelerate's `accumulate` syncs the gradients, as at the end of one of its own loaders."""
    accelerate = sys.modules.get("accelerate.state")
    if accelerate is None or not accelerate.GradientState._shared_state:
        yield
        return
    state, end = accelerate.GradientState(), _EndOfPass()
    state._add_dataloader(end)
    try:
        yield
    finally:
        if state.initialized:
            state._remove_dataloader(end)
