"""The actor. What it gets and gives is pickled here, since Ray would unpickle before the user's modules are there."""

from __future__ import annotations

import pickle
from collections.abc import Callable
from typing import Any, NamedTuple

import ray

from packlake._cores import keep_to
from packlake._errors import PacklakeError
from packlake._lake.store.storage import Storage
from packlake._ray.modules import Modules, make_importable
from packlake._ray.pickling import pickled
from packlake._version import __version__


class Job(NamedTuple):
    start: bytes
    modules: Modules


class Reply(NamedTuple):
    data: bytes
    is_error: bool

    def unpacked(self) -> Any:
        if self.is_error:
            raise pickle.loads(self.data)
        return pickle.loads(self.data)


class Worker:
    """Ray makes it anew after its process has died. So it loads at its first task, which also spares idle workers."""

    def __init__(self, cores: int) -> None:
        keep_to(cores)
        self._work: Callable[[Any], Any] | None = None

    def version(self) -> str:
        return __version__

    def misses(self, pickled_lake: bytes, name: str) -> str | None:
        """Why it cannot see this file of the lake."""
        lake: Storage = pickle.loads(pickled_lake)
        try:
            return None if lake.stat(name, first=True) else "there, that path is missing or is another folder"
        except PacklakeError as error:
            return str(error).rstrip(".")

    def run(self, task: bytes, job: list[Any]) -> Reply:
        """`job` holds a reference, in a list so that Ray does not fetch it for every task."""
        try:
            if self._work is None:
                self._work = _started(ray.get(job[0]))
            return Reply(pickled(self._work(pickle.loads(task)), "A worker's result"), False)
        except Exception as error:
            return Reply(pickled(error, "A worker's error"), True)


def _started(job: Job) -> Callable[[Any], Any]:
    make_importable(job.modules)
    try:
        start = pickle.loads(job.start)
    except ImportError as error:
        raise PacklakeError(
            f"A Ray worker cannot import what the work needs: {error}. Install it on every machine of the cluster."
        ) from error
    return start()
