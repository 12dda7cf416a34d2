"""Measuring where a loader's time goes."""

from __future__ import annotations

import time
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

# Read, decode and transform share the decoding threads. Each of the others runs on one thread.
_THREADED, _SERIAL = ("read", "decode", "transform"), ("plan", "collate", "device")
_NOTICEABLE_WAIT = 0.05


class WorkTally(defaultdict[str, float]):
    """A tally of seconds by stage, and of counts such as `bytes_read`. Each thread fills one of its own."""

    def __init__(self, *_: object) -> None:
        super().__init__(float)

    def add(self, other: Mapping[str, float]) -> None:
        """Add another tally's amounts to this one's."""
        for name, amount in other.items():
            self[name] += amount

    @contextmanager
    def timing(self, stage: str) -> Iterator[None]:
        """Add the time that the block takes to a stage's seconds."""
        started = time.perf_counter()
        try:
            yield
        finally:
            self[stage] += time.perf_counter() - started


def summary(work: WorkTally, threads: int, processes: int) -> dict[str, Any]:
    """Return what `Loader.stats` reports of a tally. `threads` counts the decoding threads of all processes."""
    seconds = {stage: work[stage] for stage in ("plan", *_THREADED, "collate", "device")}
    loop = work["waiting"] + work["training"]
    waiting = work["waiting"] / loop if loop else 0.0
    busy_seconds = {stage: seconds[stage] / (1 if stage == "device" else max(1, processes)) for stage in _SERIAL}
    busy_seconds[max(_THREADED, key=seconds.__getitem__)] = sum(seconds[stage] for stage in _THREADED) / threads
    return {
        **{name: int(work[name]) for name in ("batches", "samples", "failed", "bytes_read")},
        "samples_per_second": work["samples"] / (loop + work["starting"]) if work["samples"] else 0.0,
        "starting_seconds": work["starting"],
        "waiting_share": waiting,
        "waiting_on": max(busy_seconds, key=busy_seconds.__getitem__) if waiting >= _NOTICEABLE_WAIT else None,
        "stage_seconds": seconds,
        "threads": threads,
    }
