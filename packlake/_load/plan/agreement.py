"""Checking that all ranks are about to read the same epoch from the same position."""

from __future__ import annotations

import json
import os
import time
from itertools import count
from typing import Any

from packlake._errors import PacklakeError
from packlake._load.plan.ranks import RankCoordinates, started_distributed
from packlake._load.plan.state import State, differences

# Ranks compare notes through the process group's store, and not by a collective, which would hang if one rank only
# looked at a batch by itself. A rank that comes later than this still makes the comparison, and fails.
_WAIT_SECONDS = 10.0
_comparisons = count()


def check_agreement(coordinates: RankCoordinates, state: State, settings: dict[str, Any]) -> None:
    """Raise if another rank has another state or other `settings`. Without a process group it does nothing."""
    dist = started_distributed()
    if coordinates.world_size == 1 or dist is None or dist.get_world_size() < coordinates.world_size:
        return
    store = dist.distributed_c10d._get_default_store()
    prefix = f"packlake/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}/{next(_comparisons)}"
    keys = [f"{prefix}/{rank}" for rank in range(coordinates.world_size)]
    ours = json.loads(json.dumps(state | {"settings": settings}))
    # Members of one sequence-parallel group share a key: the first sets it, and the others compare with it.
    store.compare_set(keys[coordinates.rank], "", json.dumps(ours))
    deadline = time.monotonic() + _WAIT_SECONDS
    while not store.check(keys) and time.monotonic() < deadline:
        time.sleep(0.01)
    for rank, key in enumerate(keys):
        if store.check([key]) and (reasons := _disagreements(ours, json.loads(store.get(key)), f"on rank {rank}")):
            raise PacklakeError(
                f"Rank {coordinates.rank} and rank {rank} would not read the same epoch: {'; '.join(reasons)}. "
                "Build the dataset and load its state alike on every rank; packlake.open(lake, version=N) keeps a "
                "writer from coming between them. A dataset that one rank reads by itself needs world_size=1."
            )


def _disagreements(ours: State, theirs: State, there: str) -> list[str]:
    """Return in words what differs between two ranks. `there` names the other."""
    reasons = differences(ours, theirs, there)
    if not reasons:
        reasons = [
            f"{name} is {value} here and {theirs['settings'][name]} {there}"
            for name, value in ours["settings"].items()
            if value != theirs["settings"][name]
        ]
        if any(ours.get(key) != theirs.get(key) for key in ("epoch", "cursors", "legs")):
            reasons.append(f"the run is at {_place(ours)} here and at {_place(theirs)} {there}")
        if ours.get("course") != theirs.get("course"):
            reasons.append(f"the run has gone through other changes of its dataset {there}")
    return reasons


def _place(state: State) -> str:
    """Return in words how far a state has come."""
    legs = state.get("legs")
    inside = f"step {sum(leg['steps'] for leg in legs):,}" if legs else f"row {sum(state['cursors']):,}"
    return f"{inside} of epoch {state['epoch']}"
