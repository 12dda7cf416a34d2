"""The Ray actor that runs tasks.

What it gets and gives travels as our own pickles, since Ray would unpickle before the user's modules are there.
"""

from __future__ import annotations

import pickle
from collections.abc import Callable
from typing import Any, NamedTuple

import ray

from packlake._common.cores import keep_to
from packlake._common.version import __version__
from packlake._errors import PacklakeError
from packlake._lake.store.storage import Storage
from packlake._ray.modules import UserModules, make_importable
from packlake._ray.pickling import pickled


class PickledWork(NamedTuple):
    """What each worker needs once: the pickled `start` function, and the user's modules that it may import."""

    start: bytes
    modules: UserModules


class TaskReply(NamedTuple):
    """A task's pickled result, or the error that it raised."""

    data: bytes
    is_error: bool

    def result(self) -> Any:
        """Return the task's result, or raise its error."""
        if self.is_error:
            raise pickle.loads(self.data)
        return pickle.loads(self.data)


class RayWorker:
    """Runs tasks one after the other, on so many `cores`.

    Ray makes it anew after its process has died. So it calls `start` at its first task, which also spares idle workers.
    """

    def __init__(self, cores: int) -> None:
        keep_to(cores)
        self._run_task: Callable[[Any], Any] | None = None

    def version(self) -> str:
        """Return the version of packlake on the worker's machine."""
        return __version__

    def why_not_visible(self, pickled_lake: bytes, name: str) -> str | None:
        """Return why the worker cannot see this file of the lake, or None if it can."""
        lake: Storage = pickle.loads(pickled_lake)
        try:
            return None if lake.stat(name, first=True) else "there, that path is missing or is another folder"
        except PacklakeError as error:
            return str(error).rstrip(".")

    def run(self, task: bytes, work: list[Any]) -> TaskReply:
        """Run a pickled task. `work` refers to a `PickledWork`, in a list so that Ray does not fetch it each time."""
        try:
            if self._run_task is None:
                self._run_task = _start_work(ray.get(work[0]))
            return TaskReply(pickled(self._run_task(pickle.loads(task)), "A worker's result"), False)
        except Exception as error:
            return TaskReply(pickled(error, "A worker's error"), True)


def _start_work(work: PickledWork) -> Callable[[Any], Any]:
    """Call the work's `start`, and return the function that it gives for the tasks."""
    make_importable(work.modules)
    try:
        start = pickle.loads(work.start)
    except ImportError as error:
        raise PacklakeError(
            f"A Ray worker cannot import what the work needs: {error}. Install it on every machine of the cluster."
        ) from error
    return start()
