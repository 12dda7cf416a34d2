"""About how many requests an epoch makes to object storage, and whether `shuffle="blocks"` would pay."""

from __future__ import annotations

from collections import Counter
from typing import NamedTuple

import numpy as np

from packlake._lake.store.byte_ranges import ByteRange
from packlake._lake.store.locators import where_remote
from packlake._lake.store.neighbours import runs_of
from packlake._load.catalog.blocks import sample_blocks
from packlake._load.plan.batch_plan import BatchPlan, SamplePicks
from packlake._load.plan.blobs import is_video, media_of
from packlake._load.plan.plan import Plan
from packlake._plan.arrays import Ints

# Blocks are advised if they make this many times fewer requests, in an epoch that makes enough of them to matter.
_WORTHWHILE_SAVING, _LEAST_REQUESTS = 4, 1000


class RequestCounts(NamedTuple):
    """The requests of one epoch over all ranks, without a disk cache: under the default shuffle, and in blocks."""

    singly: int
    in_blocks: int


def estimate_requests(plan: Plan) -> RequestCounts:
    """Plan a few blocks of each part, count their requests, and scale those up. It reads no media."""
    samples, total = Counter[int](), np.zeros(2)
    for slots in plan.buckets:
        for pool, quota in zip(slots.pools, slots.quotas, strict=True):
            samples[pool.part] += quota
    for number, part in enumerate(plan.parts):
        candidates, blocks = sample_blocks(part.catalog, plan.stored_in(part))
        if not len(candidates):
            continue
        pools = part.catalog.pools(number)
        shapes = np.array([(pool.bucket.width, pool.bucket.height, pool.bucket.frames) for pool in pools])
        shapes = shapes[np.searchsorted([pool.start for pool in pools], candidates, "right") - 1]
        planned = plan.samples(
            SamplePicks(np.full_like(candidates, number), candidates, shapes, np.zeros_like(candidates), 0)
        )
        total += np.array(_count(plan, planned, blocks)) * samples[number] / len(candidates)
    return RequestCounts(*map(round, total.tolist()))


def advise_blocks(plan: Plan, requests: RequestCounts) -> str | None:
    """Return a sentence for a dataset with the default shuffle, if blocks would save most of its requests."""
    if plan.settings.shuffle is not True or requests.singly < max(
        _LEAST_REQUESTS, _WORTHWHILE_SAVING * requests.in_blocks
    ):
        return None
    return (
        f'shuffle="blocks" would pay: an epoch would make about {requests.in_blocks:,} requests to object storage, '
        f"in place of {requests.singly:,}."
    )


def _count(plan: Plan, samples: BatchPlan, blocks: Ints) -> tuple[int, int]:
    """Return the requests of some samples, singly and in these blocks. A clip takes two either way."""
    fields = [*media_of(plan, samples), *((list(range(len(samples))), entries) for entries in samples.cached.values())]
    for_clips, blobs, by_block = 0, 0, dict[int, list[ByteRange]]()
    for rows, locators in fields:
        remote = where_remote(locators)
        whole = remote & ~is_video(locators)
        for_clips, blobs = for_clips + 2 * int((remote & ~whole).sum()), blobs + int(whole.sum())
        for block, place in zip(
            blocks[rows][whole].tolist(), locators[["pack", "offset", "size"]][whole].tolist(), strict=True
        ):
            by_block.setdefault(block, []).append(ByteRange(*place))
    return for_clips + blobs, for_clips + sum(len(list(runs_of(ranges))) for ranges in by_block.values())
