"""Sharing a machine's cores between its ranks, their decoding threads and torch."""

from __future__ import annotations

import os
from functools import cache
from typing import Any

import torch

from packlake._common.cores import cores_per_rank
from packlake._load.plan.ranks import launcher_coordinates

# Past this, threads mostly wait for the GIL.
_MOST_THREADS = 16


def ranks_on_this_machine() -> int:
    """Return how many ranks share this machine.

    Where the launcher does not say (Lightning's own, mp.spawn), one rank per GPU is assumed.
    """
    stated = os.environ.get("LOCAL_WORLD_SIZE") or os.environ.get("SLURM_NTASKS_PER_NODE") or ""
    if stated.isdecimal():
        return max(1, int(stated))
    world_size = launcher_coordinates().world_size
    return min(world_size, torch.cuda.device_count() or world_size) if world_size > 1 else 1


def default_threads(processes: int = 0) -> int:
    """Return how many decoding threads each of a rank's `processes` gets, or the rank itself if it has none."""
    return min(-(-cores_per_rank(ranks_on_this_machine()) // max(1, processes)), _MOST_THREADS)


def keep_torch_on_this_thread() -> None:
    """Keep torch from starting a team of threads for this one thread. torch.set_num_threads would affect all."""
    torch.get_num_threads()  # a thread's first call sets its count, and would undo the limit
    _thread_pools().limit(limits=1, user_api="openmp")


@cache
def _thread_pools() -> Any:
    from threadpoolctl import ThreadpoolController

    return ThreadpoolController()
