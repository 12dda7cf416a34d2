"""Memory for batches. Faulting in fresh pages costs about as much as resizing the pictures that fill them."""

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

_SPARE_BLOCKS = 6
# Smaller arrays get memory of their own, so that they do not push the large blocks out of reuse.
_REUSED_FROM_BYTES = 64 << 10


class Buffers:
    """A block is reused only after the last tensor or view over it is gone, so a batch that is kept stays as it is."""

    def __init__(self, new_block: Callable[[int], NDArray[np.uint8]] | None = None) -> None:
        self._new_block = new_block or (lambda size: np.empty(size, dtype=np.uint8))
        self._spare: deque[NDArray[np.uint8]] = deque(maxlen=_SPARE_BLOCKS)
        self._taking = threading.Lock()

    def take(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> NDArray[Any]:
        size = math.prod(shape) * dtype.itemsize
        if size < _REUSED_FROM_BYTES:
            return np.empty(shape, dtype)
        with self._taking:
            block = self._spare_block(size)
        if block is None:
            block = self._new_block(size + size // 8)  # with room for the other buckets
        # Through a memoryview, so that views of the lease hold on to the lease and not to the block.
        lease = np.frombuffer(block.data[:size], dtype=dtype)
        weakref.finalize(lease, self._spare.append, block).atexit = False
        return lease.reshape(shape)

    def _spare_block(self, size: int) -> NDArray[np.uint8] | None:
        for _ in range(len(self._spare)):
            block = self._spare.popleft()
            if size <= len(block) <= 2 * size:
                return block
            self._spare.append(block)
        return None
