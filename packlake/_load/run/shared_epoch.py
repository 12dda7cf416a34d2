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


class _Cell(ctypes.Structure):
    """Memory that a process shares with its workers."""

    _fields_ = (
        ("epoch", ctypes.c_int64),
        ("choices", ctypes.c_int64),  # calls of set_epoch so far
        ("is_chosen", ctypes.c_bool),  # whether `epoch` comes from set_epoch, and not from a finished pass
        ("finished", ctypes.c_uint64 * _MOST_WORKERS),  # per worker: the token of the pass that it has finished
    )


class WorkersPass:
    """One worker's part in one pass. Without workers, the training process is worker 0 of 1."""

    def __init__(self, cell: _Cell, epoch: int, choices: int, passes: int) -> None:
        info = dataloader_worker()
        self.worker, self.workers, seed = (info.id, info.num_workers, info.seed - info.id) if info else (0, 1, 0)
        if self.workers > _MOST_WORKERS:
            raise PacklakeError(f"A Dataset takes at most {_MOST_WORKERS:,} DataLoader workers. Use fewer.")
        self.epoch, self._cell, self._choices, self._pass = epoch, cell, choices, (seed, passes)
        cell.finished[self.worker] = 0

    def resume(self, epoch: int) -> None:
        """The pass goes on from a saved state of this epoch."""
        self.epoch, self._cell.finished[self.worker] = epoch, 0
        if not self._cell.is_chosen:
            self._cell.epoch = epoch

    def finish(self) -> None:
        """The last worker to finish moves the dataset to the next epoch, unless set_epoch has been called meanwhile."""
        cell, token = self._cell, hash64(*self._pass, self.epoch)
        cell.finished[self.worker] = token
        if cell.choices == self._choices and set(cell.finished[: self.workers]) == {token}:
            cell.epoch, cell.is_chosen = max(cell.epoch, self.epoch + 1), False


class SharedEpoch:
    """A dataset's epoch. A new worker starts from what it was when the worker was made, so that all start alike."""

    def __init__(self) -> None:
        self.chosen = 0
        """What `set` was last given."""
        self._passes = 0
        self._new_cell(0, is_chosen=False)

    def set(self, epoch: int) -> None:
        cell = self._own_cell()
        self.chosen, cell.choices, cell.epoch, cell.is_chosen = epoch, cell.choices + 1, epoch, True

    @property
    def current(self) -> int:
        """The epoch that the training process has reached by now, also as seen from a worker."""
        return int(self._own_cell().epoch)

    def begin_pass(self) -> WorkersPass:
        cell, is_new_worker = self._own_cell(), dataloader_worker() and not self._passes
        self._passes += bool(dataloader_worker())
        epoch, choices = self._handed_over if is_new_worker else (cell.epoch, cell.choices)
        return WorkersPass(cell, epoch, choices, self._passes)

    def prepare_for_worker(self) -> None:
        """Called before this process is forked, or the dataset pickled."""
        cell = self._own_cell()
        self._handed_over: tuple[int, int] = cell.epoch, cell.choices

    def __getstate__(self) -> dict[str, Any]:
        self.prepare_for_worker()
        return vars(self) if get_spawning_popen() else vars(self) | {"_cell": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        _in_use.add(self)
        if state["_cell"] is None:
            self._new_cell(self._handed_over[0], is_chosen=False)

    def _own_cell(self) -> _Cell:
        if self._owner != os.getpid() and not dataloader_worker():  # a rank must not move the other ranks' epochs
            self._new_cell(self._handed_over[0], is_chosen=self._cell.is_chosen)
        return self._cell

    def _new_cell(self, epoch: int, *, is_chosen: bool) -> None:
        # Its file is unlinked as soon as it is mapped, so nothing is left behind however the process ends.
        self._cell: _Cell = multiprocessing.RawValue(_Cell, epoch, 0, is_chosen)
        self._owner, self._handed_over = os.getpid(), (epoch, 0)
        _in_use.add(self)


def _before_fork() -> None:
    for epoch in list(_in_use):
        epoch.prepare_for_worker()


_in_use = WeakSet[SharedEpoch]()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork)
