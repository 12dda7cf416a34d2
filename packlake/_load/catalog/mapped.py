"""Arrays that one process of a machine computes into the cache folder, and that all ranks and workers then map."""

from __future__ import annotations

from abc import ABC, abstractmethod
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from packlake._lake.local import cache_folder

_ARRAY_FILE = "array.npy"


class MappedArray(ABC):
    """A read-only array with some JSON-able facts about it. A pickled copy leaves the array out, and maps it again.

    A subclass calls `__init__` once it has all that `_result_key` and `_compute` need.
    """

    def __init__(self) -> None:
        path, self._facts = self._fill()
        self.key = path.name
        """The result's name in the cache folder, for the keys of results that follow from it."""
        self._array = _map(path)  # now, so that emptying the cache folder cannot hurt this process

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_array"}

    @abstractmethod
    def _result_key(self) -> tuple[object, ...]:
        """Return all that the array depends on."""

    @abstractmethod
    def _compute(self) -> tuple[NDArray[Any], cache_folder.Facts]:
        """Return the array and its facts. It is called only where the cache folder lacks them."""

    @cached_property
    def _array(self) -> NDArray[Any]:
        return _map(self._fill()[0])

    def _fill(self) -> tuple[Path, cache_folder.Facts]:
        def write(folder: Path) -> cache_folder.Facts:
            array, facts = self._compute()
            np.save(folder / _ARRAY_FILE, array)
            return facts

        path = cache_folder.result_path("mapped array", *self._result_key())
        return path, cache_folder.fill(path, write)


def _map(result: Path) -> NDArray[Any]:
    return np.asarray(np.load(result / _ARRAY_FILE, mmap_mode="r"))
