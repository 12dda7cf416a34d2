"""Child processes that answer through a pipe, and that never outlive their parent."""

from __future__ import annotations

import multiprocessing
import os
import signal
import threading
from collections.abc import Callable
from contextlib import closing
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from typing import Any


class ChildProcess:
    """A process that runs `work(pipe, *arguments)`. It ignores Ctrl-C, which is for its parent to handle.

    Args:
        start_method: that of multiprocessing, such as "spawn"; by default the program's.
    """

    def __init__(self, work: Callable[..., None], *arguments: Any, name: str, start_method: str | None = None) -> None:
        context: Any = multiprocessing.get_context(start_method)
        self.pipe: Connection
        self.pipe, theirs = context.Pipe()
        self.process: BaseProcess = context.Process(target=_run, args=(work, theirs, arguments), name=name, daemon=True)
        with closing(theirs):
            self.process.start()

    def end(self) -> None:
        """Kill the process, wait until it is gone, and close the pipe."""
        self.process.kill()
        self.process.join()
        self.pipe.close()


def _run(work: Callable[..., None], pipe: Connection, arguments: tuple[Any, ...]) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=_end_with_parent, daemon=True).start()
    work(pipe, *arguments)


def _end_with_parent() -> None:
    """Wait for the parent's end. Forked siblings hold its ends of the pipes open, so the pipe does not show that."""
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os._exit(0)
