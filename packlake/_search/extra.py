"""Importing the packages of the `embed` extra."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from typing import Any

from threadpoolctl import threadpool_limits

from packlake._common.cores import usable_cores
from packlake._errors import PacklakeError, check_whole


def import_extra(name: str) -> Any:
    """Return faiss or transformers, or say how to install it."""
    try:
        return import_module(name)
    except ImportError as error:
        raise PacklakeError(f"This needs {name} ({error}). Install it with: pip install 'packlake[embed]'") from None


@contextmanager
def faiss_threads(threads: int | None = None) -> Iterator[None]:
    """Keep faiss and NumPy to this many threads, or to the cores that may be used. They would count the machine's."""
    import_extra("faiss")
    with threadpool_limits(usable_cores() if threads is None else check_whole("--threads", threads)):
        yield
