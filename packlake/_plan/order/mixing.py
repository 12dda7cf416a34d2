"""Mixing: which candidate sits in each slot of a bucket, given the parts of a mix and their repeats.

- A *candidate* is something that can become a sample: a row with one window, in one bucket.
- A *pool* holds the candidates of one part that share a bucket and a repeat.
- A *slot* is the room for one sample in an epoch. Each pool has a fixed *quota* of slots, so the length of an epoch
  never drifts.
- A *turn* is one use of a candidate.
"""

from __future__ import annotations

from collections.abc import Sequence
from itertools import groupby
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from packlake._plan.arrays import Ints
from packlake._plan.buckets import Bucket
from packlake._plan.draws import hash64, permute

FIRST_FRACTION_CLASS = 1 << 24


class CandidatePool(NamedTuple):
    """A pool: `size` candidates from `start` in their part's list, which ask for `demand` slots per epoch."""

    bucket: Bucket
    part: int
    start: int
    size: int
    demand: float
    group: int = 0
    """A number for the candidates' value in the column that their part is balanced by."""


def repeat_classes(repeats: NDArray[np.float64]) -> Ints:
    """Return a label for each positive repeat, by which candidates are sorted into pools.

    Whole numbers stay apart, and fractions within 2% of each other may share a label. The labels of fractions start at
    `FIRST_FRACTION_CLASS`, and rise with their value.
    """
    mantissa, exponent = np.frexp(repeats)
    coarse = (exponent.clip(-60, 60) + 60) * 128 + (mantissa * 128).astype(np.int64)
    return np.where(repeats == np.floor(repeats), repeats.astype(np.int64), FIRST_FRACTION_CLASS + coarse)


def apportion(total: int, demands: Sequence[float]) -> list[int]:
    """Split `total` in proportion to `demands` by largest remainder, giving each at least 1."""
    exact = np.array(demands, dtype=np.float64) * (total / sum(demands))
    shares = np.maximum(np.floor(exact).astype(np.int64), 1)
    spare = max(total, len(shares)) - int(shares.sum())
    if spare > 0:
        shares[np.argsort(shares - exact, kind="stable")[:spare]] += 1
    for _ in range(-spare):
        shares[np.argmax(np.where(shares > 1, shares - exact, -np.inf))] -= 1
    return shares.tolist()


def pool_quotas(pools: Sequence[CandidatePool], weights: Sequence[float] | None, epoch_size: int | None) -> list[int]:
    """Return the slots per epoch of each pool. `pools` is sorted by part, and every part has one."""
    parts = [list(part_pools) for _, part_pools in groupby(pools, key=lambda pool: pool.part)]
    totals = [max(1, round(sum(pool.demand for pool in part))) for part in parts]
    is_free = weights is None and epoch_size is None
    if not is_free:
        totals = apportion(epoch_size or sum(totals), weights or totals)
    return [quota for part, total in zip(parts, totals, strict=True) for quota in _quotas_of_part(part, total, is_free)]


def _quotas_of_part(pools: Sequence[CandidatePool], total: int, is_free: bool) -> list[int]:
    """Share out one part's slots. If it `is_free`, no weight or epoch size holds it to exactly that total."""
    demands = np.array([pool.demand for pool in pools])
    _, groups, sizes = np.unique([pool.group for pool in pools], return_inverse=True, return_counts=True)
    if len(sizes) == 1 and is_free:
        # Rounding the running sum keeps whole repeats exact, and no pool pays for another's minimum of 1.
        return np.diff(np.floor(np.cumsum([0, *demands]) + 0.5 + 1e-9)).clip(min=1).astype(np.int64).tolist()
    # First among the groups, so that rounding in many small buckets cannot add up to another share.
    shares = np.empty(len(pools), np.int64)
    members = np.split(groups.argsort(kind="stable"), sizes.cumsum()[:-1])
    for in_group, slots in zip(members, apportion(total, np.bincount(groups, demands).tolist()), strict=True):
        shares[in_group] = apportion(slots, demands[in_group].tolist())
    return shares.tolist()


class BucketSlots:
    """One bucket's slots, and the candidate that each holds in any epoch.

    Before shuffling, the pools fill the slots one after another, each with its quota. With `by_part`, the pools are of
    one part, and other parts have their own slots in the same bucket.
    """

    def __init__(
        self, pools: Sequence[CandidatePool], quotas: Sequence[int], *, seed: int, shuffle: bool, by_part: bool = False
    ) -> None:
        self.bucket, self.part = pools[0].bucket, pools[0].part if by_part else None
        self.name = bucket_name(self.bucket, self.part)
        self.pools, self.quotas = list(pools), list(quotas)
        self.size = sum(quotas)
        self._firsts = np.cumsum([0, *quotas[:-1]])
        self._seed, self._shuffle = seed, shuffle

    def picks(self, epoch: int, slots: Ints) -> Ints:
        """Return (slots, 3): each slot's part, its candidate, and that one's earlier turns in this epoch."""
        if self._shuffle:
            slots = permute(slots, self.size, hash64(self._seed, "epoch", epoch, self.name))
        pool_numbers = np.searchsorted(self._firsts, slots, side="right") - 1
        turns = slots - self._firsts[pool_numbers]
        picks = np.empty((len(slots), 3), dtype=np.int64)
        for pool_number in set(pool_numbers.tolist()):
            pool, in_pool = self.pools[pool_number], pool_numbers == pool_number
            picks[in_pool, 0] = pool.part
            picks[in_pool, 1] = self.candidates(pool_number, epoch, turns[in_pool])
            picks[in_pool, 2] = turns[in_pool] // pool.size
        return picks

    def candidates(self, pool_number: int, epoch: int, turns: Ints) -> Ints:
        """Return the candidates that take these of a pool's turns in an epoch.

        With a quota of q, epoch e takes positions e·q to (e+1)·q, cyclically, from one fixed permutation of the pool.
        """
        pool, quota = self.pools[pool_number], self.quotas[pool_number]
        positions = (epoch * quota % pool.size + turns) % pool.size
        if self._shuffle and quota % pool.size:  # a quota of whole rounds takes every candidate, in any order
            positions = permute(positions, pool.size, hash64(self._seed, "pool", self.name, pool_number))
        return pool.start + positions


def bucket_slots(
    pools: Sequence[CandidatePool], quotas: Sequence[int], *, seed: int, shuffle: bool, by_part: bool = False
) -> list[BucketSlots]:
    """Gather pools into the slots of each bucket, in the buckets' order. `by_part` keeps the parts apart."""
    pairs = sorted(zip(pools, quotas, strict=True))
    groups = [list(group) for _, group in groupby(pairs, key=lambda pair: (pair[0].bucket, by_part and pair[0].part))]
    return [
        BucketSlots(
            [pool for pool, _ in group], [quota for _, quota in group], seed=seed, shuffle=shuffle, by_part=by_part
        )
        for group in groups
    ]


def bucket_name(bucket: Bucket, part: int | None) -> str:
    """Return the name of a bucket that all parts share, or that one has to itself. Draws hash it."""
    return str(bucket) if part is None else f"{bucket} of part {part}"
