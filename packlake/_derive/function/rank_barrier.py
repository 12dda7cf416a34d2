"""Letting ranks leave `derive` together, so that each can train from the cache at once.

They signal through the launcher's key-value store. A collective would time out on uneven shares, and hang if one rank
had failed.
"""

from __future__ import annotations

import os
import threading
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch.distributed as dist

from packlake._errors import PacklakeError, listed, warn
from packlake._load.plan.ranks import RankCoordinates, launcher_coordinates

_BEAT_SECONDS, _PATIENCE_SECONDS = 2.0, 120.0
_calls = Counter[str]()


@contextmanager
def leave_together(coordinates: RankCoordinates, topic: str) -> Iterator[None]:
    """Wait at the end of the block until every rank has finished its own, and raise if one of them failed.

    `topic` names the work, and is the same on all ranks. During the block, a thread shows that this rank is alive.
    """
    store = _shared_store(coordinates)
    if store is None:
        yield
        return
    _calls[topic] += 1
    prefix = f"packlake/derive/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}/{topic}/{_calls[topic]}"
    has_ended, outcome = threading.Event(), "failed"

    def beat() -> None:
        with suppress(RuntimeError):
            while not has_ended.wait(_BEAT_SECONDS):
                store.add(f"{prefix}/{coordinates.rank}/alive", 1)

    heart = threading.Thread(target=beat, name="packlake-beat", daemon=True)
    heart.start()
    try:
        yield
        outcome = "done"
    finally:
        has_ended.set()
        heart.join()
        with suppress(RuntimeError):
            store.set(f"{prefix}/{coordinates.rank}/outcome", outcome)
    with suppress(RuntimeError):  # the rank that holds the store has ended
        _wait_for_others(store, prefix, coordinates)


def _shared_store(coordinates: RankCoordinates) -> Any:
    """Return the process group's store, or without one torchrun's own. None means that no rank is waited for."""
    if not dist.is_available() or not 1 < coordinates.world_size <= launcher_coordinates().world_size:
        return None
    if dist.is_initialized():
        return dist.distributed_c10d._get_default_store()
    if os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True":
        return dist.TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]))  # type: ignore[attr-defined]
    return None


def _wait_for_others(store: Any, prefix: str, coordinates: RankCoordinates) -> None:
    """Wait for the outcome of every other rank, for as long as they show signs of life."""
    heard = {rank: (0, time.monotonic()) for rank in range(coordinates.world_size) if rank != coordinates.rank}
    pause = 0.01
    while True:
        for rank, (beats, _) in list(heard.items()):
            if store.check([f"{prefix}/{rank}/outcome"]):
                if store.get(f"{prefix}/{rank}/outcome") != b"done":
                    raise PacklakeError(f"derive failed on rank {rank}; see its error. What was finished is kept.")
                del heard[rank]
            elif (latest := store.add(f"{prefix}/{rank}/alive", 0)) != beats:
                heard[rank] = latest, time.monotonic()
        if all(time.monotonic() - when > _PATIENCE_SECONDS for _, when in heard.values()):
            break
        time.sleep(pause := min(2 * pause, 1.0))
    if heard:
        warn(
            f"Rank {coordinates.rank} has done its share of derive, but there is no sign of rank {listed(heard)}. "
            "Call derive on every rank; a dataset that one rank derives by itself needs world_size=1."
        )
