"""Letting ranks leave `derive` together, so that each can train from the cache at once.

They meet in the launcher's store. A collective would time out on uneven shares, and hang if one rank had failed.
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
_meetings = Counter[str]()


@contextmanager
def leave_together(own: RankCoordinates, topic: str) -> Iterator[None]:
    store = _store(own)
    if store is None:
        yield
        return
    _meetings[topic] += 1
    prefix = f"packlake/derive/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}/{topic}/{_meetings[topic]}"
    over, outcome = threading.Event(), "failed"

    def beat() -> None:
        with suppress(RuntimeError):
            while not over.wait(_BEAT_SECONDS):
                store.add(f"{prefix}/{own.rank}/alive", 1)

    heart = threading.Thread(target=beat, name="packlake-beat", daemon=True)
    heart.start()
    try:
        yield
        outcome = "done"
    finally:
        over.set()
        heart.join()
        with suppress(RuntimeError):
            store.set(f"{prefix}/{own.rank}/outcome", outcome)
    with suppress(RuntimeError):  # the rank that holds the store has ended
        _wait(store, prefix, own)


def _store(own: RankCoordinates) -> Any:
    """The process group's, or without one torchrun's own."""
    if not dist.is_available() or not 1 < own.world_size <= launcher_coordinates().world_size:
        return None
    if dist.is_initialized():
        return dist.distributed_c10d._get_default_store()
    if os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True":
        return dist.TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]))  # type: ignore[attr-defined]
    return None


def _wait(store: Any, prefix: str, own: RankCoordinates) -> None:
    """For as long as the others show signs of life."""
    heard = {rank: (0, time.monotonic()) for rank in range(own.world_size) if rank != own.rank}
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
            f"Rank {own.rank} has done its share of derive, but there is no sign of rank {listed(heard)}. Call derive "
            "on every rank; a dataset that one rank derives by itself needs world_size=1."
        )
