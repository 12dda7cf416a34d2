"""Cutting the work of `derive` into batches, and those into tasks that each end in a commit."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from packlake._common.tasks import cut_into_tasks
from packlake._derive.function.feed import KeyRecords
from packlake._derive.function.inputs import FunctionInputs
from packlake._derive.function.packer import TaskResult
from packlake._derive.function.targets import ResultTarget
from packlake._derive.function.worker import Computation
from packlake._lake.store import packs
from packlake._load.caches.required import REQUIRED_KEY

# A kill loses the task in hand. The first ones are short, so that the time of the next can be told.
_TASK_SECONDS, _FIRST_BATCHES, _GROWTH = 30.0, 4, 32
_TASK_ROWS, _COLUMN_BYTES = 32768, 32 << 20


def lacking_batches(inputs: FunctionInputs, target: ResultTarget) -> Iterator[KeyRecords]:
    """Yield what a target lacks as batches of one bucket each. Only the last of a bucket is short."""
    sizes, rest = inputs.schedule.batch_sizes, np.empty(0, REQUIRED_KEY)
    for block in target.lacking():
        records = np.concatenate([rest, block])
        for of_bucket in np.split(records, np.flatnonzero(np.diff(records["bucket"])) + 1) if len(records) else ():
            size = max(sizes) if inputs.is_text else sizes[of_bucket["bucket"][0]]
            ends_block = of_bucket["bucket"][0] == records["bucket"][-1]
            stop = len(of_bucket) - len(of_bucket) % size if ends_block else len(of_bucket)
            yield from (of_bucket[first : first + size] for first in range(0, stop, size))
            rest = of_bucket[stop:]
    if len(rest):
        yield rest


class TaskSizer:
    """Cuts batches into tasks that take about half a minute, or fill a pack."""

    def __init__(self, computation: Computation) -> None:
        self._computation, self._cost = computation, 0.0

    def learn(self, result: TaskResult) -> None:
        """Set the size of the next tasks by the time and the bytes of a finished one."""
        room = min(_COLUMN_BYTES / (result.column_bytes or 1), 0.95 * packs.PACK_BYTES / (result.size_bytes or 1))
        self._cost = result.cost * min(_GROWTH, _TASK_SECONDS / (result.seconds or 1e-9), room)

    def tasks(self, batches: Iterator[KeyRecords]) -> Iterator[list[KeyRecords]]:
        """Yield the batches in tasks, each of the size that was learnt by the time that it is cut."""

        def is_full(task: list[KeyRecords], cost: int, rows: int) -> bool:
            return rows >= _TASK_ROWS or (cost >= self._cost if self._cost else len(task) >= _FIRST_BATCHES)

        return cut_into_tasks(batches, lambda batch: (self._computation.cost(batch), len(batch)), is_full)
