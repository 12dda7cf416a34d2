"""Cutting a stream of work into tasks by size."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from operator import add
from typing import TypeVar

Work = TypeVar("Work")


def cut_into_tasks(
    work: Iterable[Work], sizes_of: Callable[[Work], Sequence[int]], is_full: Callable[..., bool]
) -> Iterator[list[Work]]:
    """Yield the pieces of work in their order, as lists. No piece is asked for before the task that it goes into.

    Args:
        work: the pieces, such as rows or files.
        sizes_of: gives a piece's size in each unit that counts, such as its bytes and its pixels.
        is_full: is called after each piece with the task so far, and then with its total in each unit.
    """
    task: list[Work] = []
    totals: Sequence[int] = ()
    for piece in work:
        totals = tuple(map(add, totals, sizes_of(piece))) if task else sizes_of(piece)
        task.append(piece)
        if is_full(task, *totals):
            yield task
            task = []
    if task:
        yield task
