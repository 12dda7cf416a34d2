"""The actor. What it gets and gives is pickled here, since Ray would unpickle before the user's modules are there."""

from __future__ import annotations

import pickle
import traceback
from collections.abc import Callable
from contextlib import suppress
from itertools import pairwise
from typing import Any, NamedTuple

import ray
from ray import cloudpickle

from packlake import __version__
from packlake._cores import keep_to
from packlake._errors import PacklakeError
from packlake._lake.storage import Storage
from packlake._ray.modules import Modules, make_importable

_MOST_CAUSES = 8


class Job(NamedTuple):
    start: bytes
    modules: Modules


class Reply(NamedTuple):
    result: bytes
    errors: list[bytes]
    """What the task raised, and then its causes."""

    def unpacked(self) -> Any:
        if not self.errors:
            return pickle.loads(self.result)
        errors = [pickle.loads(error) for error in self.errors]
        for error, cause in pairwise(errors):
            error.__cause__ = cause
        raise errors[0]


class Worker:
    """Ray makes it anew after its process has died. So it loads at its first task, which also spares idle workers."""

    def __init__(self, cores: int) -> None:
        keep_to(cores)
        self._work: Callable[[Any], Any] | None = None

    def version(self) -> str:
        return __version__

    def misses(self, lake: Storage, name: str) -> str | None:
        """Why it cannot see this file of the lake."""
        try:
            return None if lake.stat(name, first=True) else "there, that path is missing or is another folder"
        except PacklakeError as error:
            return str(error).rstrip(".")

    def run(self, task: bytes, job: list[Any]) -> Reply:
        """`job` holds a reference, in a list so that Ray does not fetch it for every task."""
        try:
            if self._work is None:
                self._work = _started(ray.get(job[0]))
            return Reply(pickled(self._work(pickle.loads(task)), "A worker's result"), [])
        except Exception as error:
            chain: list[BaseException] = [error]
            while chain[-1].__cause__ and len(chain) < _MOST_CAUSES:
                chain.append(chain[-1].__cause__)
            return Reply(b"", [_pickled_error(one) for one in chain])


def _started(job: Job) -> Callable[[Any], Any]:
    make_importable(job.modules)
    try:
        start = pickle.loads(job.start)
    except ImportError as error:
        raise PacklakeError(
            f"A Ray worker cannot import what the work needs: {error}. Install it on every machine of the cluster."
        ) from error
    return start()


def pickled(value: object, what: str) -> bytes:
    try:
        return cloudpickle.dumps(value)
    except Exception as error:
        raise PacklakeError(
            f"{what} cannot be sent over Ray: {error}. Open files, locks and models belong in the __init__ of a class, "
            "which each worker calls for itself."
        ) from error


def _pickled_error(error: BaseException) -> bytes:
    """As its own class wherever that can be done, with the worker's traceback as a note."""
    where = "On a Ray worker:\n" + "".join(traceback.format_tb(error.__traceback__)).rstrip()
    stand_in = PacklakeError(f"{type(error).__name__}: {error}")
    for one in (error, stand_in):
        one.add_note(where)
    for form in (error, _WithoutInit(error)):
        with suppress(Exception):
            data = cloudpickle.dumps(form)
            if str(pickle.loads(data)) == str(error):
                return data
    return cloudpickle.dumps(stand_in)


class _WithoutInit:
    """Pickle calls an error's class with its `args`, which goes wrong for most that have an __init__ of their own."""

    def __init__(self, error: BaseException) -> None:
        self._error = error

    def __reduce__(self) -> tuple[Any, ...]:
        return _bare, (type(self._error), self._error.args), vars(self._error)


def _bare(kind: type[BaseException], args: tuple[Any, ...]) -> BaseException:
    return kind.__new__(kind, *args)
