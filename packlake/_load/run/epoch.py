"""A dataset's epoch, as DataLoader workers see it."""

from __future__ import annotations

import multiprocessing
import os
from multiprocessing.context import get_spawning_popen
from typing import Any


class SharedEpoch:
    """A worker starts from the epoch that it was copied with. A persistent one reads the later epochs from a cell."""

    def __init__(self, epoch: int = 0) -> None:
        self.value = epoch
        self._new_cell()

    def set(self, epoch: int) -> None:
        self.value = epoch
        if self._owner != os.getpid():  # a forked rank must not move its siblings' workers
            self._new_cell()
        self._cell.value = epoch

    def for_worker(self) -> int:
        if self._read_by == os.getpid():
            self.value = self._cell.value
        self._read_by: int | None = os.getpid()
        return self.value

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) if get_spawning_popen() else {"value": self.value}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if "_cell" not in state:
            self._new_cell()

    def _new_cell(self) -> None:
        # Its file is unlinked as soon as it is mapped, so nothing is left behind however the process ends.
        self._cell: Any = multiprocessing.RawValue("q", self.value)
        self._owner, self._read_by = os.getpid(), None
