"""Which rank this is, and whether the others agree with it."""

from __future__ import annotations

import json
import os
import sys
import time
from itertools import count
from types import FrameType
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from packlake._errors import PacklakeError, check_whole
from packlake._load.plan.state import State, differences

# Ranks compare notes through the process group's store, and not by a collective, which would hang if one rank only
# looked at a batch by itself. A rank that comes later than this still makes the comparison, and fails.
_WAIT_SECONDS = 10.0
_comparisons = count()


class Coordinates(NamedTuple):
    rank: int
    world_size: int


def checked_coordinates(rank: int | None, world_size: int | None) -> Coordinates | None:
    if rank is None and world_size is None:
        return None
    if world_size is None or (rank is None and world_size != 1):
        raise PacklakeError("Give both rank and world_size, or neither.")
    found = Coordinates(check_whole("rank", rank or 0, least=0), check_whole("world_size", world_size))
    if found.rank >= found.world_size:
        raise PacklakeError(f"rank={rank} does not exist in world_size={world_size}: ranks count from 0.")
    return found


def launcher_coordinates() -> Coordinates:
    if dist.is_available() and dist.is_initialized():
        return Coordinates(dist.get_rank(), dist.get_world_size())
    rank, world_size = os.environ.get("RANK", ""), os.environ.get("WORLD_SIZE", "")
    if rank.isdecimal() and world_size.isdecimal() and int(rank) < int(world_size):
        return Coordinates(int(rank), int(world_size))
    return Coordinates(0, 1)


def on_this_machine() -> int:
    """Where the launcher does not say (Lightning's own, mp.spawn), one rank per GPU is assumed."""
    stated = os.environ.get("LOCAL_WORLD_SIZE") or os.environ.get("SLURM_NTASKS_PER_NODE") or ""
    if stated.isdecimal():
        return max(1, int(stated))
    world_size = launcher_coordinates().world_size
    return min(world_size, torch.cuda.device_count() or world_size) if world_size > 1 else 1


def check_agreement(own: Coordinates, state: State, settings: dict[str, Any]) -> None:
    if (
        own.world_size == 1
        or not (dist.is_available() and dist.is_initialized())
        or dist.get_world_size() < own.world_size
    ):
        return
    store = dist.distributed_c10d._get_default_store()
    prefix = f"packlake/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}/{next(_comparisons)}"
    keys = [f"{prefix}/{rank}" for rank in range(own.world_size)]
    ours = json.loads(json.dumps(state | {"settings": settings}))
    # Members of one sequence-parallel group share a key: the first sets it, and the others compare with it.
    store.compare_set(keys[own.rank], "", json.dumps(ours))
    deadline = time.monotonic() + _WAIT_SECONDS
    while not store.check(keys) and time.monotonic() < deadline:
        time.sleep(0.01)
    for rank, key in enumerate(keys):
        if store.check([key]) and (found := _disagreements(ours, json.loads(store.get(key)), f"on rank {rank}")):
            raise PacklakeError(
                f"Rank {own.rank} and rank {rank} would not read the same epoch: {'; '.join(found)}. Build the dataset "
                "and load its state alike on every rank; packlake.open(lake, version=N) keeps a writer from coming "
                "between them. A dataset that one rank reads by itself needs world_size=1."
            )


def _disagreements(ours: State, theirs: State, there: str) -> list[str]:
    found = differences(ours, theirs, there)
    if not found:
        found = [
            f"{name} is {value} here and {theirs['settings'][name]} {there}"
            for name, value in ours["settings"].items()
            if value != theirs["settings"][name]
        ]
        if any(ours.get(key) != theirs.get(key) for key in ("epoch", "cursors", "legs")):
            found.append(f"the run is at {_place(ours)} here and at {_place(theirs)} {there}")
        if ours.get("course") != theirs.get("course"):
            found.append(f"the run has gone through other changes of its dataset {there}")
    return found


def _place(state: State) -> str:
    legs = state.get("legs")
    inside = f"step {sum(leg['steps'] for leg in legs):,}" if legs else f"row {sum(state['cursors']):,}"
    return f"{inside} of epoch {state['epoch']}"


def refuse_indexing(found: Coordinates) -> None:
    """A sampler that splits the indices over the ranks would split each rank's share again, and that cannot be seen."""
    if found.world_size > 1:
        raise PacklakeError(
            f"On {found.world_size} ranks, dataset[i] has to know who splits the data. If a sampler does, as "
            "DistributedSampler, Lightning and Accelerate do, give the Dataset world_size=1. If each rank reads all of "
            "its own indices, give it rank= and world_size=."
        )


def refuse_second_sharding(own: Coordinates) -> None:
    """Accelerate's wrappers do not ask whether a dataset shards itself, so the only sign of them is on the stack."""
    frame: FrameType | None = sys._getframe()
    while own.world_size > 1 and frame is not None:
        if frame.f_globals.get("__name__") == "accelerate.data_loader" and "self" in frame.f_locals:
            raise PacklakeError(
                "accelerator.prepare() would split this dataset over the ranks a second time and lose most of it. "
                "Use packlake.Loader(dataset), which prepare() leaves alone, or keep your DataLoader out of prepare()."
            )
        frame = frame.f_back
