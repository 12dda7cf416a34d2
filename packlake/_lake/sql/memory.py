"""Keeping DuckDB's memory low during writes, without ever failing for that reason."""

from __future__ import annotations

from collections.abc import Callable
from contextvars import ContextVar
from typing import ParamSpec, TypeVar

from packlake._errors import PacklakeError

P = ParamSpec("P")
T = TypeVar("T")

BATCH_ROWS = 65536
"""How many rows of the index are handled at a time, as a rule."""
may_limit_memory = ContextVar("may_limit_memory", default=True)
# So many fields of the largest size that ingest takes still fit into one Arrow array.
_FEW_ROWS = 256


class OutOfMemory(PacklakeError):
    """A batch of rows, as of very long texts, is too large for DuckDB's limit or for an Arrow array."""


def with_enough_memory(work: Callable[P, T], *arguments: P.args, **options: P.kwargs) -> T:
    """Run `work`, and if it runs out of memory, run it once more with DuckDB's own limit and small batches."""
    try:
        return work(*arguments, **options)
    except OutOfMemory:
        pass  # outside the handler, the failed attempt's tables are freed
    token = may_limit_memory.set(False)
    try:
        return work(*arguments, **options)
    finally:
        may_limit_memory.reset(token)


def batch_rows(usual: int) -> int:
    """Return how many rows with users' texts to take from DuckDB at a time."""
    return usual if may_limit_memory.get() else _FEW_ROWS
