"""Running a function over samples on this machine's cores, with their media read ahead."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError
from functools import partial
from typing import Any, ParamSpec, TypeVar

from packlake._common.cores import usable_cores
from packlake._errors import BadSample
from packlake._lake.local.threads import RequestThreads, SizedCall
from packlake._lake.store.blobs import will_read
from packlake._lake.store.byte_ranges import BytesLost
from packlake._lake.store.storage import Storage

Row = dict[str, Any]
"""A row of the index, by column."""
Result = TypeVar("Result")

Arguments = ParamSpec("Arguments")

_ROWS_PER_THREAD = 16
_MOST_THREADS_PER_VIDEO = 16
_this_thread = threading.local()


class CodecThreads:
    """Divides a task's threads among its videos by their frames, so that a long one does not run on one core."""

    def __init__(self, rows: Sequence[Row], threads: int | None) -> None:
        self._per_frame = (threads or usable_cores()) / max(1, sum(row["media"]["frames"] or 1 for row in rows))

    def of(self, row: Row) -> int:
        """Return how many threads the codec of this row's video may use."""
        return int(min(max(1, round(row["media"]["frames"] * self._per_frame)), _MOST_THREADS_PER_VIDEO))


def until_stopped(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Wrap a function so that it raises once the result of the current row is no longer wanted.

    Long work under `map_rows` wraps something that it calls often, and so ends soon after an interrupt.
    """
    stopped: threading.Event = _this_thread.stopped

    def call(*arguments: Arguments.args, **options: Arguments.kwargs) -> Result:
        if stopped.is_set():
            raise CancelledError
        return function(*arguments, **options)

    return call


def map_rows(
    function: Callable[[Row], Result],
    rows: Sequence[Row],
    storage: Storage,
    threads: int | None,
    *,
    uses_torch: bool = True,
) -> Iterator[tuple[Row, Result | BadSample]]:
    """Run a function over rows on threads, and yield each row in order with its result or with what is wrong with it.

    With `uses_torch`, torch is kept from starting further threads under these.
    """

    stopped = threading.Event()

    def attempt(row: Row) -> tuple[Row, Result | BadSample]:
        _this_thread.stopped = stopped
        try:
            return row, function(row)
        except BadSample as error:
            return row, error
        except BytesLost as error:
            return row, BadSample(error.reason or str(error))

    def calls() -> Iterator[SizedCall[tuple[Row, Result | BadSample]]]:
        for start in range(0, len(rows), at_once):
            group = rows[start : start + at_once]
            will_read(storage, [row["media"] for row in group if row["media"]["kind"] == "image"])
            yield from (SizedCall(partial(attempt, row)) for row in group)

    threads = threads or usable_cores()
    at_once = threads * _ROWS_PER_THREAD
    with RequestThreads(threads, "packlake-compute", _torch_initializer() if uses_torch else None) as pool:
        try:
            yield from pool.run_in_order(calls(), most_items=2 * at_once)
        finally:
            stopped.set()


def _torch_initializer() -> Callable[[], None]:
    from packlake._load.run.cores import keep_torch_on_this_thread  # importing torch takes seconds

    return keep_torch_on_this_thread
