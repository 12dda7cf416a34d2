"""How many cores this process may really use."""

from __future__ import annotations

import math
import os
from pathlib import Path

_share = math.inf


def keep_to(cores: int) -> None:
    """Limit `usable_cores` in a worker process, whose scheduler counts cores but does not enforce them."""
    global _share
    _share = cores


def usable_cores() -> int:
    """Return how many cores this process may use: its CPU affinity, cut to the container's quota."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(1, math.ceil(min(cores, _share, _quota(Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")))))


def cores_per_rank(sharing: int) -> int:
    """Return the cores of one of `sharing` ranks. Ranks that a launcher has pinned to cores keep those."""
    machine = min(os.cpu_count() or 1, _quota(Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")))
    return max(1, min(usable_cores(), math.ceil(machine / sharing)))


def _quota(mount: Path, membership: Path) -> float:
    """Return the tightest limit of this process's cgroup and its parents, in cores."""
    cgroup = next((line[4:] for line in _words(membership) if line.startswith("0::/")), "")
    limits = [_words(mount / group / "cpu.max") for group in (Path(cgroup), *Path(cgroup).parents)]
    limits.append(_words(mount / "cpu/cpu.cfs_quota_us") + _words(mount / "cpu/cpu.cfs_period_us"))
    cores = [int(words[0]) / int(words[1]) for words in limits if len(words) == 2 and words[0].isdecimal()]
    return min(cores, default=math.inf)


def _words(path: Path) -> list[str]:
    try:
        return path.read_text().split()
    except OSError:
        return []
