"""Thread pools whose work can be called off, also while it waits for a store that does not answer."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import ParamSpec, TypeVar

from packlake._errors import StorageFailure

P = ParamSpec("P")
T = TypeVar("T")
_POLL_SECONDS = 0.2


class Abandoned(StorageFailure):
    """A request was given up because the `RequestThreads` that made it were shut down."""


_this_thread = threading.local()
_abandoned_at_exit = weakref.WeakSet[threading.Event]()


class _InterruptibleFuture(Future[T]):
    """A future that is waited for in short spells. Once Polars is imported, Ctrl-C does not break a wait on a lock."""

    def result(self, timeout: float | None = None) -> T:
        while timeout is None and not self.done():
            wait([self], _POLL_SECONDS)
        return super().result(timeout)


class RequestThreads(ThreadPoolExecutor):
    """A thread pool for tasks that read from a store, which does not sit out an outage when its work is called off.

    After `shutdown(cancel_futures=True)`, when an error leaves its `with` block, or when the program ends, the requests
    of running tasks raise `Abandoned` within a moment.
    """

    def __init__(
        self, max_workers: int, thread_name_prefix: str = "", initializer: Callable[[], object] | None = None
    ) -> None:
        abandoned = self._abandoned = threading.Event()
        _abandoned_at_exit.add(abandoned)

        def start_thread() -> None:
            _this_thread.abandoned = abandoned
            if initializer:
                initializer()

        super().__init__(max_workers, thread_name_prefix, start_thread)

    def submit(self, task: Callable[P, T], /, *arguments: P.args, **options: P.kwargs) -> Future[T]:
        future = super().submit(task, *arguments, **options)
        future.__class__ = _InterruptibleFuture  # the executor has no other way to choose its futures' class
        return future

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        if cancel_futures:
            self._abandoned.set()
        super().shutdown(wait, cancel_futures=cancel_futures)

    def __exit__(self, error_type: object, *_: object) -> None:
        self.shutdown(cancel_futures=error_type is not None)


def _abandon_all() -> None:
    for abandoned in list(_abandoned_at_exit):
        abandoned.set()


# Python waits for the threads of all pools before it runs `atexit`, also after Ctrl-C. It does so from this same list
# of hooks, in which later ones come first.
threading._register_atexit(_abandon_all)  # type: ignore[attr-defined]


def wait_for(future: Future[T]) -> T:
    """Return the future's result, or raise `Abandoned` as soon as this thread's pool is shut down."""
    while True:
        try:
            future.exception(_POLL_SECONDS)
        except TimeoutError:
            raise_if_abandoned()
        else:
            return future.result()


def sleep(seconds: float) -> None:
    """Pause, but no longer than until this thread's pool is shut down."""
    (getattr(_this_thread, "abandoned", None) or threading.Event()).wait(seconds)


def raise_if_abandoned() -> None:
    if (abandoned := getattr(_this_thread, "abandoned", None)) and abandoned.is_set():
        raise Abandoned("A request was given up, because the work that needed it has ended.")
