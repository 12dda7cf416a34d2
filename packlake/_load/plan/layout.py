"""The slots of a dataset's epochs: which candidate of which part sits in each slot of each bucket."""

from __future__ import annotations

import json
from collections.abc import Sequence
from typing import NamedTuple

import xxhash

from packlake._load.catalog.blocks import Blocks
from packlake._load.catalog.catalog import Catalog
from packlake._plan.order.blocks.route import BlockSlots
from packlake._plan.order.blocks.schedule import LanePlanner
from packlake._plan.order.mixing import BucketSlots, bucket_slots, pool_quotas


class OrderSettings(NamedTuple):
    """The settings of a dataset and its mix that put its candidates in order. A state stores them by these names."""

    weights: Sequence[float] | None
    epoch_size: int | None
    per: str
    seed: int
    shuffle: bool | str
    frozen: bool


class SlotLayout(NamedTuple):
    """The slots that some catalogs fill."""

    buckets: list[BucketSlots]
    """The slots of each bucket. With `per="batch"`, each part has buckets of its own."""
    blocks: list[Blocks]
    """The blocks of each part, with `shuffle="blocks"`."""
    lane_planner: LanePlanner | None
    digest: str
    """A hash of the candidates and of how often each is used, by which a state knows its dataset."""


def lay_out_slots(catalogs: Sequence[Catalog], ordering: OrderSettings, stored_in: Sequence[str | None]) -> SlotLayout:
    """Return the slots of these parts. `stored_in` names the column whose blobs form each one's blocks."""
    pools = [pool for number, catalog in enumerate(catalogs) for pool in catalog.pools(number)]
    shares, seed = pool_quotas(pools, ordering.weights, ordering.epoch_size), ordering.seed
    buckets = bucket_slots(pools, shares, seed=seed, shuffle=bool(ordering.shuffle), by_part=ordering.per == "batch")
    filled = [(str(pool.bucket), pool.part, pool.size, quota) for pool, quota in zip(pools, shares, strict=True)]
    digest = xxhash.xxh3_64_hexdigest(json.dumps([filled, [catalog.digest for catalog in catalogs]]).encode())
    if ordering.shuffle != "blocks":
        return SlotLayout(buckets, [], None, digest)
    blocks = [Blocks(catalog, column, seed) for catalog, column in zip(catalogs, stored_in, strict=True)]
    in_blocks = [BlockSlots(slots, blocks) for slots in buckets]
    return SlotLayout(list(in_blocks), blocks, LanePlanner(in_blocks, seed), digest)
