"""Running SQL in processes that are ended when they take too long or grow too large.

DuckDB's own limits are not enough: it counts only some of its memory, and cannot be interrupted inside one expression.
"""

from __future__ import annotations

import mmap
import os
import shutil
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection as Pipe
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import pyarrow as pa

from packlake._common.cores import usable_cores
from packlake._common.without_pandas import go_without_pandas
from packlake._errors import PacklakeError
from packlake._lake.index.snapshot import Snapshot
from packlake._lake.local.child_process import ChildProcess
from packlake._lake.sql.engine import connect

T = TypeVar("T")

_PROCESSES, _THREADS = 2, 4
_LOOK_EVERY_SECONDS = 0.02
# A new process costs about this much, so a query that nobody waits for is let run for as long.
_RESTART_SECONDS = 1.0
_SPILL_LIMIT = "8GB"
_REMEDY = "Narrow it, or run it with `packlake query`, which has no limit."


class QueryLimits(NamedTuple):
    """The time and memory that one query may take."""

    seconds: float = 30
    megabytes: int = 2000


class QueryRunner:
    """A few processes that run queries within limits. Many threads may call it at once."""

    def __init__(self, folder: Path, limits: QueryLimits) -> None:
        self._folder, self._limits = folder, limits
        self._turns = threading.Semaphore(_PROCESSES)
        self._processes: set[_QueryProcess] = set()
        self._idle: list[_QueryProcess] = []

    def prepare(self) -> None:
        """Start a process ahead of the first query."""
        if not self._processes:
            self._idle.append(self._start())

    def run(
        self,
        snapshot: Snapshot,
        job: Callable[..., T],
        *arguments: Any,
        unwanted: Callable[[], bool],
        within: pa.Table | None = None,
    ) -> T:
        """Return `job(db, *arguments)`, on a connection to this version. It is given up once it is `unwanted`.

        `within` confines `samples` as it does for `connect`.
        """
        snapshot.paths  # noqa: B018 (a remote index is downloaded before the clock starts)
        with self._turns:
            if unwanted():
                raise ConnectionAbortedError
            process = self._take()
            try:
                answer = process.ask((snapshot, within, job, arguments), unwanted)
            except BaseException:
                self._processes.discard(process)
                process.end()
                raise
            self._idle.append(process)
        if isinstance(answer, PacklakeError):
            raise answer
        return answer

    def close(self) -> None:
        """End all processes."""
        while self._processes:
            self._processes.pop().end()

    def _take(self) -> _QueryProcess:
        try:
            return self._idle.pop()
        except IndexError:
            return self._start()

    def _start(self) -> _QueryProcess:
        process = _QueryProcess(self._folder / os.urandom(8).hex(), self._limits)
        self._processes.add(process)
        return process


class _QueryProcess:
    """One child process that runs queries, with the folder that they spill to."""

    def __init__(self, spill: Path, limits: QueryLimits) -> None:
        self._spill, self._limits, self._ready = spill, limits, False
        self._child = ChildProcess(_work, spill, limits, name="packlake-query", start_method="spawn")

    def ask(self, request: object, unwanted: Callable[[], bool]) -> Any:
        """Send a request, and wait for its answer while it keeps to the limits and is wanted."""
        try:
            self._ready = self._ready or self._child.pipe.recv()
            self._child.pipe.send(request)
            started = time.monotonic()
            while not self._child.pipe.poll(_LOOK_EVERY_SECONDS):
                seconds = time.monotonic() - started
                if seconds > self._limits.seconds:
                    raise PacklakeError(f"The query was stopped after {self._limits.seconds:g} seconds. {_REMEDY}")
                if self._megabytes() > self._limits.megabytes:
                    raise _too_large(self._limits)
                if seconds > _RESTART_SECONDS and unwanted():
                    break
            else:
                return self._child.pipe.recv()
        except (EOFError, OSError):
            raise PacklakeError(f"The process that ran the query has died. {_REMEDY}") from None
        raise ConnectionAbortedError

    def end(self) -> None:
        """Kill the process, and remove what it has spilled."""
        self._child.end()
        shutil.rmtree(self._spill, ignore_errors=True)

    def _megabytes(self) -> float:
        """Return the process's memory without mapped files. Only Linux tells; elsewhere DuckDB's limit is all."""
        try:
            _, resident, shared, *_ = Path(f"/proc/{self._child.process.pid}/statm").read_text().split()
        except OSError:
            return 0
        return (int(resident) - int(shared)) * mmap.PAGESIZE / 1e6


def _too_large(limits: QueryLimits) -> PacklakeError:
    return PacklakeError(f"The query was stopped because it needs more than {limits.megabytes:,} MB. {_REMEDY}")


def _work(pipe: Pipe, spill: Path, limits: QueryLimits) -> None:
    """Answer requests in the child process, each on a new connection, until the pipe closes."""
    settings = {
        "memory_limit": f"{limits.megabytes // 2}MB",  # from here on, sorts and joins spill to disk
        "temp_directory": str(spill),
        "max_temp_directory_size": _SPILL_LIMIT,
        "threads": str(min(usable_cores(), _THREADS)),
    }
    go_without_pandas()
    with suppress(EOFError, ConnectionError):
        pipe.send(True)
        while True:
            snapshot, within, job, arguments = pipe.recv()
            try:
                with connect(snapshot, within=within, settings=settings) as db:
                    answer = job(db, *arguments)
            except PacklakeError as error:
                answer = _too_large(limits) if "Out of Memory Error" in str(error) else error
            except RecursionError:
                answer = PacklakeError("The SQL is nested too deeply. Simplify it.")
            pipe.send(answer)
