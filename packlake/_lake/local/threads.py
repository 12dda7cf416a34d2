"""Thread pools whose work can be called off, also while it waits for a store that does not answer."""

from __future__ import annotations

import math
import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Generic, NamedTuple, ParamSpec, TypeVar

from packlake._errors import StorageFailure

P = ParamSpec("P")
T = TypeVar("T")

_POLL_SECONDS = 0.2

_this_thread = threading.local()
_abandoned_at_exit = weakref.WeakSet[threading.Event]()


class Abandoned(StorageFailure):
    """A request was given up because the `RequestThreads` that made it were shut down."""


class SizedCall(NamedTuple, Generic[T]):
    """A call for `RequestThreads.run_in_order`, with how much it holds until its result is taken."""

    run: Callable[[], T]
    size_bytes: int = 0
    items: int = 1


class RequestThreads(ThreadPoolExecutor):
    """A thread pool for tasks that read from a store, which does not sit out an outage when its work is called off.

    After `shutdown(cancel_futures=True)`, when an error leaves its `with` block, or when the program ends, the requests
    of running tasks raise `Abandoned` within a moment. The `result` of its futures waits as `wait_for` does.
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

    def run_in_order(
        self, calls: Iterable[SizedCall[T]], *, most_items: int, most_bytes: float = math.inf
    ) -> Iterator[T]:
        """Run calls side by side and yield their results in order. Unlike `map`, it runs only a bounded way ahead.

        A call waits while those whose results have not been taken hold `most_items`, or would with it hold over
        `most_bytes`. A call that is larger than that runs alone.
        """
        waiting: deque[tuple[Future[T], int, int]] = deque()
        held_bytes = held_items = 0
        for run, size_bytes, items in calls:
            while waiting and (held_items >= most_items or held_bytes + size_bytes > most_bytes):
                held_bytes, held_items = held_bytes - waiting[0][1], held_items - waiting[0][2]
                yield waiting.popleft()[0].result()
            waiting.append((self.submit(run), size_bytes, items))
            held_bytes, held_items = held_bytes + size_bytes, held_items + items
        while waiting:
            yield waiting.popleft()[0].result()

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        if cancel_futures:
            self._abandoned.set()
        super().shutdown(wait, cancel_futures=cancel_futures)

    def __exit__(self, error_type: object, *_: object) -> None:
        self.shutdown(cancel_futures=error_type is not None)


class _InterruptibleFuture(Future[T]):
    """A future whose `result` goes through `wait_for`, also where the standard library's `map` asks for it."""

    def result(self, timeout: float | None = None) -> T:
        return wait_for(self) if timeout is None else super().result(timeout)


def wait_for(future: Future[T]) -> T:
    """Return the future's result, or raise `Abandoned` as soon as this thread's pool is shut down.

    It waits in short spells. That also lets Ctrl-C through, which breaks no wait on a lock once Polars is imported.
    """
    while True:
        try:
            future.exception(_POLL_SECONDS)
        except TimeoutError:
            raise_if_abandoned()
        else:
            return future.result(0)


def sleep(seconds: float) -> None:
    """Pause, but no longer than until this thread's pool is shut down."""
    (getattr(_this_thread, "abandoned", None) or threading.Event()).wait(seconds)


def raise_if_abandoned() -> None:
    """Raise `Abandoned` if this thread belongs to a `RequestThreads` whose work has been called off."""
    if (abandoned := getattr(_this_thread, "abandoned", None)) and abandoned.is_set():
        raise Abandoned("A request was given up, because the work that needed it has ended.")


def _abandon_all() -> None:
    for abandoned in list(_abandoned_at_exit):
        abandoned.set()


# Python waits for the threads of all pools before it runs `atexit`, also after Ctrl-C. It does so from this same list
# of hooks, in which later ones come first.
threading._register_atexit(_abandon_all)  # type: ignore[attr-defined]
