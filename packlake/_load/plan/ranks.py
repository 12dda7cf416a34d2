"""Finding out which rank and which DataLoader worker this process is, without importing torch."""

from __future__ import annotations

import os
import sys
from types import FrameType, ModuleType
from typing import TYPE_CHECKING, NamedTuple

from packlake._errors import PacklakeError, check_whole

if TYPE_CHECKING:
    from torch.utils.data._utils.worker import WorkerInfo


class RankCoordinates(NamedTuple):
    """A process's data-parallel rank, and the number of ranks."""

    rank: int
    world_size: int


def checked_coordinates(rank: int | None, world_size: int | None) -> RankCoordinates | None:
    """Return a Dataset's `rank` and `world_size`, or None if it was given neither."""
    if rank is None and world_size is None:
        return None
    if world_size is None or (rank is None and world_size != 1):
        raise PacklakeError("Give both rank and world_size, or neither.")
    coordinates = RankCoordinates(check_whole("rank", rank or 0, least=0), check_whole("world_size", world_size))
    if coordinates.rank >= coordinates.world_size:
        raise PacklakeError(f"rank={rank} does not exist in world_size={world_size}: ranks count from 0.")
    return coordinates


def started_distributed() -> ModuleType | None:
    """Return `torch.distributed` if its process group has been started. A process that never imported it has none."""
    dist = sys.modules.get("torch.distributed")
    return dist if dist and dist.is_available() and dist.is_initialized() else None


def dataloader_worker() -> WorkerInfo | None:
    """Return torch's `get_worker_info()`: None outside a DataLoader's worker, as in a process without torch."""
    data = sys.modules.get("torch.utils.data")
    return data.get_worker_info() if data else None


def launcher_coordinates() -> RankCoordinates:
    """Return the rank in the process group; without one, that in torchrun's variables; without those, 0 of 1."""
    if dist := started_distributed():
        return RankCoordinates(dist.get_rank(), dist.get_world_size())
    rank, world_size = os.environ.get("RANK", ""), os.environ.get("WORLD_SIZE", "")
    if rank.isdecimal() and world_size.isdecimal() and int(rank) < int(world_size):
        return RankCoordinates(int(rank), int(world_size))
    return RankCoordinates(0, 1)


def refuse_indexing(coordinates: RankCoordinates) -> None:
    """Raise for `dataset[i]` on several ranks, where a sampler might split each rank's share again unnoticed."""
    if coordinates.world_size > 1:
        raise PacklakeError(
            f"On {coordinates.world_size} ranks, dataset[i] has to know who splits the data. If a sampler does, as "
            "DistributedSampler, Lightning and Accelerate do, give the Dataset world_size=1. If each rank reads all of "
            "its own indices, give it rank= and world_size=."
        )


def refuse_second_sharding(coordinates: RankCoordinates) -> None:
    """Raise if Accelerate has wrapped the dataset, which it would split over the ranks a second time.

    Its wrappers do not ask whether a dataset shards itself, so the only sign of them is on the stack.
    """
    frame: FrameType | None = sys._getframe()
    while coordinates.world_size > 1 and frame is not None:
        if frame.f_globals.get("__name__") == "accelerate.data_loader" and "self" in frame.f_locals:
            raise PacklakeError(
                "accelerator.prepare() would split this dataset over the ranks a second time and lose most of it. "
                "Use packlake.Loader(dataset), which prepare() leaves alone, or keep your DataLoader out of prepare()."
            )
        frame = frame.f_back
