"""Which epoch a Dataset's next pass reads, agreed between the training process and its DataLoader workers."""

from __future__ import annotations

import ctypes
import multiprocessing
import os
from multiprocessing.context import get_spawning_popen
from typing import Any
from weakref import WeakSet

from packlake._errors import PacklakeError
from packlake._load.plan.ranks import dataloader_worker
from packlake._plan.draws import hash64

_MOST_WORKERS = 1024


class _SharedCounters(ctypes.Structure):
    """Memory that a process shares with its workers."""

    _fields_ = (
        ("epoch", ctypes.c_int64),
        ("choices", ctypes.c_int64),  # calls of set_epoch so far
        ("is_chosen", ctypes.c_bool),  # whether `epoch` comes from set_epoch, and not from a finished pass
        ("finished", ctypes.c_uint64 * _MOST_WORKERS),  # per worker: the token of the pass that it has finished
    )


class WorkersPass:
    """One pass as one worker goes through it. Without workers, the training process is worker 0 of 1."""

    def __init__(self, counters: _SharedCounters, epoch: int, choices: int, passes: int) -> None:
        info = dataloader_worker()
        self.worker, self.workers, seed = (info.id, info.num_workers, info.seed - info.id) if info else (0, 1, 0)
        if self.workers > _MOST_WORKERS:
            raise PacklakeError(f"A Dataset takes at most {_MOST_WORKERS:,} DataLoader workers. Use fewer.")
        self.epoch, self._counters, self._choices, self._pass = epoch, counters, choices, (seed, passes)
        counters.finished[self.worker] = 0

    def resume(self, epoch: int) -> None:
        """Note that the pass goes on from a saved state of this epoch."""
        self.epoch, self._counters.finished[self.worker] = epoch, 0
        if not self._counters.is_chosen:
            self._counters.epoch = epoch

    def finish(self) -> None:
        """Note that this worker is done. The last one moves to the next epoch, unless `set_epoch` has chosen since."""
        counters, token = self._counters, hash64(*self._pass, self.epoch)
        counters.finished[self.worker] = token
        if counters.choices == self._choices and set(counters.finished[: self.workers]) == {token}:
            counters.epoch, counters.is_chosen = max(counters.epoch, self.epoch + 1), False


class SharedEpoch:
    """A dataset's epoch. A new worker starts from what it was when the worker was made, so that all start alike."""

    def __init__(self) -> None:
        self.chosen = 0
        """What `set` was last given."""
        self._passes = 0
        self._new_counters(0, is_chosen=False)

    def set(self, epoch: int) -> None:
        """Choose the epoch of the next pass, for this process and its workers."""
        counters = self._own_counters()
        self.chosen, counters.choices, counters.epoch, counters.is_chosen = epoch, counters.choices + 1, epoch, True

    @property
    def current(self) -> int:
        """The epoch that the training process has reached by now, also as seen from a worker."""
        return int(self._own_counters().epoch)

    def begin_pass(self) -> WorkersPass:
        """Begin a pass in this process, which may be a worker."""
        counters, is_new_worker = self._own_counters(), dataloader_worker() and not self._passes
        self._passes += bool(dataloader_worker())
        epoch, choices = self._handed_over if is_new_worker else (counters.epoch, counters.choices)
        return WorkersPass(counters, epoch, choices, self._passes)

    def prepare_for_worker(self) -> None:
        """Remember the epoch that a new worker starts from. It is called before a fork, and before pickling."""
        counters = self._own_counters()
        self._handed_over: tuple[int, int] = counters.epoch, counters.choices

    def __getstate__(self) -> dict[str, Any]:
        self.prepare_for_worker()
        return vars(self) if get_spawning_popen() else vars(self) | {"_counters": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        _in_use.add(self)
        if state["_counters"] is None:
            self._new_counters(self._handed_over[0], is_chosen=False)

    def _own_counters(self) -> _SharedCounters:
        """Return the counters of this rank. A forked process that is no worker gets new ones."""
        if self._owner != os.getpid() and not dataloader_worker():  # a rank must not move the other ranks' epochs
            self._new_counters(self._handed_over[0], is_chosen=self._counters.is_chosen)
        return self._counters

    def _new_counters(self, epoch: int, *, is_chosen: bool) -> None:
        # Its file is unlinked as soon as it is mapped, so nothing is left behind however the process ends.
        self._counters: _SharedCounters = multiprocessing.RawValue(_SharedCounters, epoch, 0, is_chosen)
        self._owner, self._handed_over = os.getpid(), (epoch, 0)
        _in_use.add(self)


def _before_fork() -> None:
    for epoch in list(_in_use):
        epoch.prepare_for_worker()


_in_use = WeakSet[SharedEpoch]()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork)
