"""The progress bar of long commands."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Protocol


class Advance(Protocol):
    """The function that moves a progress bar on by some items."""

    def __call__(self, done: int = 1) -> None: ...


@contextmanager
def progress_bar(title: str, count: Callable[[], int | None], shown: bool | None) -> Iterator[Advance]:
    """Show a bar, and yield the function to call after each item, or with a number after several.

    With `shown=None` there is a bar only on a terminal.
    """
    if not (sys.stderr.isatty() if shown is None else shown):
        yield lambda done=1: None
        return
    from rich.console import Console
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeRemainingColumn

    columns = (title, BarColumn(), MofNCompleteColumn(), TimeRemainingColumn(elapsed_when_finished=True))
    with Progress(*columns, console=Console(stderr=True), refresh_per_second=4) as bar:
        task = bar.add_task(title, total=None)
        bar.update(task, total=count())
        yield lambda done=1: bar.advance(task, done)
