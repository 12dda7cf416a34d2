"""Running a function over samples on this machine's cores, with their media read ahead."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from typing import Any, TypeVar

from packlake._cores import usable_cores
from packlake._errors import BadSample
from packlake._lake.remote.retry import RequestThreads
from packlake._lake.store.blobs import will_read
from packlake._lake.store.ranges import Lost
from packlake._lake.store.storage import Storage
from packlake._load.run.prefetch import work_alone

Row = dict[str, Any]
Result = TypeVar("Result")

_ROWS_PER_THREAD = 16


def on_threads(
    function: Callable[[Row], Result], rows: Sequence[Row], storage: Storage, threads: int | None
) -> Iterator[tuple[Row, Result | BadSample]]:
    """Each row in order, with its result or with what is wrong with it."""

    def attempt(row: Row) -> tuple[Row, Result | BadSample]:
        try:
            return row, function(row)
        except BadSample as error:
            return row, error
        except Lost as error:
            return row, BadSample(error.reason or str(error))

    threads = threads or usable_cores()
    at_once, waiting = threads * _ROWS_PER_THREAD, deque[Future[tuple[Row, Result | BadSample]]]()
    pool = RequestThreads(threads, "packlake-compute", initializer=work_alone)
    try:
        for start in range(0, len(rows), at_once):
            some = rows[start : start + at_once]
            will_read(storage, [row["media"] for row in some if row["media"]["kind"] == "image"])
            waiting.extend(pool.submit(attempt, row) for row in some)
            while len(waiting) > at_once:
                yield waiting.popleft().result()
        while waiting:
            yield waiting.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)
