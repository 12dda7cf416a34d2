"""Reusing the memory of batches. Faulting in fresh pages costs about as much as resizing the pictures for them."""

from __future__ import annotations

import math
import threading
import weakref
from collections import deque
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

Allocate = Callable[[tuple[int, ...], np.dtype[Any]], NDArray[Any]]
"""A function that returns an uninitialised array of a shape and dtype, such as `Buffers.take`."""

_MOST_SPARE = 6
# Smaller arrays get memory of their own, so that they do not push the large ones out of reuse.
_REUSED_FROM_BYTES = 64 << 10


class Buffers:
    """A pool of memory. It is reused only once the last view of it is gone, so a batch that is kept stays as it is."""

    def __init__(self, new_memory: Callable[[int], NDArray[np.uint8]] | None = None) -> None:
        self._new_memory = new_memory or (lambda size: np.empty(size, dtype=np.uint8))
        self._spare: deque[NDArray[np.uint8]] = deque(maxlen=_MOST_SPARE)
        self._taking = threading.Lock()

    def take(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> NDArray[Any]:
        """Return an uninitialised array. Any thread may call this."""
        size = math.prod(shape) * dtype.itemsize
        if size < _REUSED_FROM_BYTES:
            return np.empty(shape, dtype)
        with self._taking:
            memory = self._spare_memory(size)
        if memory is None:
            memory = self._new_memory(size + size // 8)  # with room for the other buckets
        # Through a memoryview, so that views of the lease hold on to the lease and not to the whole memory.
        lease = np.frombuffer(memory.data[:size], dtype=dtype)
        weakref.finalize(lease, self._spare.append, memory).atexit = False
        return lease.reshape(shape)

    def _spare_memory(self, size: int) -> NDArray[np.uint8] | None:
        for _ in range(len(self._spare)):
            memory = self._spare.popleft()
            if size <= len(memory) <= 2 * size:
                return memory
            self._spare.append(memory)
        return None
