"""Blocks, which are runs of candidates that are stored side by side, and the route that an epoch takes through them.

An epoch *visits* a block once for each repeat of its candidates. The *route* lists those visits, and so puts the slots
of each bucket in a row. A *stretch* is a fixed number of visits along it. `lanes` divides the route among the ranks.

Checkpoints rely on these values: any change to them needs a new `ORDER_VERSION`.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from packlake._plan.arrays import Ints
from packlake._plan.draws import hash64, hashes, permute
from packlake._plan.order.mixing import BucketSlots, CandidatePool

BLOCK_BYTES = 4 << 20
MOST_BLOCK_CANDIDATES = 64
# The route counts each bucket's slots once for this many visits, and lists them only on demand.
STRETCH_VISITS = 32
# A rank mixes the samples of this many stretches at a time. They are its shuffle window.
WINDOW_STRETCHES = 4
_AT_ONCE = 1 << 20


class PartBlocks(Protocol):
    """The blocks of one part of a mix."""

    count: int

    @property
    def table(self) -> NDArray[np.uint32]:
        """The table that `arrange_blocks` returned for the part."""


def block_numbers(sizes: Ints) -> Ints:
    """Cut a row of candidates with these sizes in bytes into blocks, and return each one's block."""
    weights = sizes.clip(BLOCK_BYTES // MOST_BLOCK_CANDIDATES, BLOCK_BYTES)
    return (np.cumsum(weights) - weights) // BLOCK_BYTES


def arrange_blocks(stored: Ints, sizes: Ints, pools: Sequence[CandidatePool], seed: int) -> NDArray[np.uint32]:
    """Cut a part's candidates into blocks, which are numbered at random.

    Args:
        stored: the candidates, in the order in which they are stored.
        sizes: their bytes, in the same order.
        pools: the part's pools.
        seed: decides the numbers of the blocks, and the order within each.

    Returns:
        (2, candidates): the candidates of each pool sorted by block, in the pool's own place; and the block of each.
    """
    runs = block_numbers(sizes)
    count, blocks = int(runs[-1]) + 1, np.empty(len(stored), np.uint32)
    blocks[stored] = permute(np.arange(count), count, hash64(seed, "blocks"))[runs]
    del runs
    table = np.empty((2, len(stored)), np.uint32)
    for pool in pools:
        in_pool = slice(pool.start, pool.start + pool.size)
        order = _grouped_at_random(blocks[in_pool], np.arange(pool.size), hash64(seed, "in a block"))
        table[0, in_pool], table[1, in_pool] = pool.start + order, blocks[in_pool][order]
    return table


class BlockSlots(BucketSlots):
    """One bucket's slots, which the route shuffles.

    A pool whose candidates cannot all have a turn in one epoch goes on from block to block.
    """

    def __init__(self, slots: BucketSlots, parts: Sequence[PartBlocks]) -> None:
        super().__init__(slots.pools, slots.quotas, seed=0, shuffle=False, by_part=slots.part is not None)
        self.parts = parts

    def candidates(self, pool_number: int, epoch: int, turns: Ints) -> Ints:
        return (
            self.parts[self.pools[pool_number].part]
            .table[0][super().candidates(pool_number, epoch, turns)]
            .astype(np.int64)
        )

    def visits(self, epoch: int, *, only_last: bool = False) -> Iterator[tuple[int, Ints, Ints]]:
        """Yield the visit of every slot, in pieces: a part, with the blocks and the repeats of some of its slots.

        With `only_last`, each candidate's last turn is all that is given.
        """
        for pool_number, (pool, quota) in enumerate(zip(self.pools, self.quotas, strict=True)):
            for first in range(max(0, quota - pool.size) if only_last else 0, quota, _AT_ONCE):
                turns = np.arange(first, min(first + _AT_ONCE, quota))
                blocks = self.parts[pool.part].table[1][super().candidates(pool_number, epoch, turns)]
                yield pool.part, blocks.astype(np.int64), turns // pool.size

    def in_visits(self, epoch: int, parts: Ints, blocks: Ints, repeats: Ints) -> Ints:
        """Return the slots that some visits fill, in the order of the visits."""
        visits, slots = [], []
        for pool, quota, first_slot in zip(self.pools, self.quotas, self._firsts.tolist(), strict=True):
            of_part, of_pool = (
                np.flatnonzero(parts == pool.part),
                self.parts[pool.part].table[1][pool.start :][: pool.size],
            )
            wanted = blocks[of_part].astype(np.uint32)  # or numpy would convert all that it searches
            starts = of_pool.searchsorted(wanted)
            counts = of_pool.searchsorted(wanted, "right") - starts
            places = np.arange(counts.sum()) + np.repeat(starts - (counts.cumsum() - counts), counts)
            visit = of_part.repeat(counts)
            turns = repeats[visit] * pool.size + (places - epoch * quota % pool.size) % pool.size
            visits.append(visit[turns < quota])
            slots.append(first_slot + turns[turns < quota])
        return np.concatenate(slots)[np.concatenate(visits).argsort(kind="stable")]


class BlockRoute:
    """The route of one epoch: all its visits to blocks, in a row.

    The visits are divided into equally large `homes`, one for each rank. A visit has the same home in every epoch, so
    that a rank finds its blobs in its disk cache. Within a home, each epoch has an order of its own. The route goes
    home after home, or `in_rounds` of one shuffle window from each.
    """

    before: Ints
    """(buckets, stretches + 1): how many of each bucket's slots come before each stretch."""

    def __init__(self, buckets: Sequence[BlockSlots], seed: int, epoch: int, homes: int, *, in_rounds: bool) -> None:
        self._buckets, self._epoch = buckets, epoch
        self._first_blocks = np.cumsum([0, *(part.count for part in buckets[0].parts)])
        times = np.zeros(self._first_blocks[-1], np.int64)  # how often each block of each part is visited
        for slots in buckets:
            for part, blocks, repeats in slots.visits(epoch, only_last=True):
                np.maximum.at(times, self._first_blocks[part] + blocks, repeats + 1)
        first_visits, blocks = times.cumsum() - times, np.arange(len(times)).repeat(times)
        count = len(blocks)
        names = blocks + len(times) * (np.arange(count) - first_visits[blocks])
        names = names[hashes(names, hash64(seed, "home")).argsort()]
        home = np.arange(count) * homes // count
        self._names = names[_grouped_at_random(home, names, hash64(seed, "route", epoch))]
        if in_rounds:
            windows = (np.arange(count) - home.searchsorted(home)) // (WINDOW_STRETCHES * STRETCH_VISITS)
            self._names = self._names[windows.argsort(kind="stable")]

        repeats, blocks = np.divmod(self._names, len(times))
        stretch_of = np.empty(count, np.int64)
        stretch_of[first_visits[blocks] + repeats] = np.arange(count) // STRETCH_VISITS
        self.before = np.zeros((len(buckets), -(-count // STRETCH_VISITS) + 1), np.int64)
        for counts, slots in zip(self.before[:, 1:], buckets, strict=True):
            for part, blocks, repeats in slots.visits(epoch):
                visits = first_visits[self._first_blocks[part] + blocks] + repeats
                counts += np.bincount(stretch_of[visits], minlength=len(counts))
        self.before.cumsum(axis=1, out=self.before)

    def slots(self, bucket: int, places: Ints) -> Ints:
        """Return the slots that have these places among those of their bucket along the route."""
        before = self.before[bucket]
        stretches, which = np.unique(before.searchsorted(places, "right") - 1, return_inverse=True)
        visits = (stretches[:, None] * STRETCH_VISITS + np.arange(STRETCH_VISITS)).ravel()
        repeats, blocks = np.divmod(self._names[visits[visits < len(self._names)]], self._first_blocks[-1])
        parts = np.digitize(blocks.astype(np.int64), self._first_blocks) - 1
        listed = self._buckets[bucket].in_visits(self._epoch, parts, blocks - self._first_blocks[parts], repeats)
        ends = np.cumsum(before[stretches + 1] - before[stretches])
        return listed[places + (ends - before[stretches + 1])[which]]


def _grouped_at_random(groups: NDArray[np.integer], names: Ints, key: int) -> Ints:
    """Return the order that sorts by group, and within a group by a hash of each name."""
    return np.argsort(groups.astype(np.uint64) << 32 | hashes(names, key) >> 32, kind="stable")
