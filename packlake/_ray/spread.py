"""Running tasks in this process, or on a Ray cluster."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import TYPE_CHECKING, NamedTuple, TypeVar

from packlake._errors import PacklakeError

if TYPE_CHECKING:
    from packlake._lake.store.storage import Storage

Task = TypeVar("Task")
Result = TypeVar("Result")


class Cluster(NamedTuple):
    """A running Ray cluster to work on. Its address is `HOST:PORT` or "auto"."""

    address: str
    gpus: float = 0
    """How many GPUs each worker gets."""


@contextmanager
def workers(
    start: Callable[[], Callable[[Task], Result]], cluster: Cluster | None, lake: Storage | None = None
) -> Iterator[Callable[[Iterable[Task]], Iterator[Result]]]:
    """Give a function that runs tasks, here or on a cluster, and yields their results in the tasks' order.

    Each worker calls `start` once, and gives its tasks to the function that this returns. A worker may write packs, but
    only the caller commits. Several streams of tasks may share the workers, and one may feed on another's results.

    On a cluster, `start`, tasks and results are pickled, and a task whose worker dies is run again. There,
    `usable_cores` is the worker's share, and no task starts unless every worker sees the same `lake` as the caller.
    """
    if cluster is None:
        yield partial(map, start())
        return
    try:
        import ray  # noqa: F401
    except ImportError:
        raise PacklakeError("Running on a Ray cluster needs an extra: pip install 'packlake[ray]'") from None
    from packlake._ray.connection import connected
    from packlake._ray.pool import WorkerPool

    with connected(cluster.address), WorkerPool(start, cluster.gpus, lake) as pool:
        yield pool.map
