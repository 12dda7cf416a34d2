"""Which rank this is, and whether the others agree with it."""

from __future__ import annotations

import os
import sys
from types import FrameType, ModuleType
from typing import TYPE_CHECKING, NamedTuple

from packlake._errors import PacklakeError, check_whole

if TYPE_CHECKING:
    from torch.utils.data._utils.worker import WorkerInfo


class RankCoordinates(NamedTuple):
    rank: int
    world_size: int


def checked_coordinates(rank: int | None, world_size: int | None) -> RankCoordinates | None:
    if rank is None and world_size is None:
        return None
    if world_size is None or (rank is None and world_size != 1):
        raise PacklakeError("Give both rank and world_size, or neither.")
    found = RankCoordinates(check_whole("rank", rank or 0, least=0), check_whole("world_size", world_size))
    if found.rank >= found.world_size:
        raise PacklakeError(f"rank={rank} does not exist in world_size={world_size}: ranks count from 0.")
    return found


def started_distributed() -> ModuleType | None:
    """Return `torch.distributed` if its process group has been started. A process that never imported it has none."""
    dist = sys.modules.get("torch.distributed")
    return dist if dist and dist.is_available() and dist.is_initialized() else None


def dataloader_worker() -> WorkerInfo | None:
    """Return torch's `get_worker_info()`: None outside a DataLoader's worker, as in a process without torch."""
    data = sys.modules.get("torch.utils.data")
    return data.get_worker_info() if data else None


def launcher_coordinates() -> RankCoordinates:
    if dist := started_distributed():
        return RankCoordinates(dist.get_rank(), dist.get_world_size())
    rank, world_size = os.environ.get("RANK", ""), os.environ.get("WORLD_SIZE", "")
    if rank.isdecimal() and world_size.isdecimal() and int(rank) < int(world_size):
        return RankCoordinates(int(rank), int(world_size))
    return RankCoordinates(0, 1)


def refuse_indexing(found: RankCoordinates) -> None:
    """A sampler that splits the indices over the ranks would split each rank's share again, and that cannot be seen."""
    if found.world_size > 1:
        raise PacklakeError(
            f"On {found.world_size} ranks, dataset[i] has to know who splits the data. If a sampler does, as "
            "DistributedSampler, Lightning and Accelerate do, give the Dataset world_size=1. If each rank reads all of "
            "its own indices, give it rank= and world_size=."
        )


def refuse_second_sharding(own: RankCoordinates) -> None:
    """Accelerate's wrappers do not ask whether a dataset shards itself, so the only sign of them is on the stack."""
    frame: FrameType | None = sys._getframe()
    while own.world_size > 1 and frame is not None:
        if frame.f_globals.get("__name__") == "accelerate.data_loader" and "self" in frame.f_locals:
            raise PacklakeError(
                "accelerator.prepare() would split this dataset over the ranks a second time and lose most of it. "
                "Use packlake.Loader(dataset), which prepare() leaves alone, or keep your DataLoader out of prepare()."
            )
        frame = frame.f_back
