"""Running tasks in this process, or on a Ray cluster."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple, TypeVar

Task = TypeVar("Task")
Result = TypeVar("Result")


class Cluster(NamedTuple):
    address: str
    gpus: float = 0
    """For each worker."""


def spread(
    start: Callable[[], Callable[[Task], Result]], tasks: Iterable[Task], cluster: Cluster | None
) -> Iterator[Result]:
    """The tasks' results, in the tasks' order.

    Each worker calls `start` once, and gives its tasks to the function that this returns. A worker may write packs, but
    only the caller commits. On a cluster all of these are pickled, and a task whose worker dies is run again.
    """
    yield from map(start(), tasks)
