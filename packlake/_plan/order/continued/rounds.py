"""A part's samples as endless queues, one for each bucket, from which a changed run takes them in order.

A *round* gives each candidate its repeats once, in an order of its own. A queue is round after round, less the turns
that its candidates had before the change. So one number says how far a queue has come, whatever the weights have been.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from packlake._plan.arrays import Ints
from packlake._plan.draws import hash64, hashes, permute
from packlake._plan.order.mixing import BucketSlots, CandidatePool, bucket_slots, pool_quotas

TurnCounts = NDArray[Any]
"""A number of turns for each candidate of a part, in any type of whole numbers."""

# A use's draws follow from its turn. These keep the turns of different rounds, and of different changes, apart.
_TURNS_PER_ROUND, _TURNS_PER_CHANGE = 1 << 20, 1 << 40
_KEPT_LISTS = 3


class RoundOrder(NamedTuple):
    """The settings that decide the order within a part's rounds."""

    seed: int
    shuffle: bool
    salt: int
    """A number that tells these rounds from those of the other parts, and from those before the change."""
    paced: bool
    """Whether weights or a fractional repeat set the part's pace. If not, each epoch is exactly one round."""
    blocks: NDArray[np.uint32] | None = None
    """The table of `arrange_blocks`, if a round goes block by block."""


def round_slots(pools: Sequence[CandidatePool], *, seed: int, shuffle: bool) -> list[BucketSlots]:
    """Return the slots of one round of a part, for each of its buckets."""
    return bucket_slots(pools, pool_quotas(pools, None, None), seed=seed, shuffle=shuffle)


def turns_per_round(rounds: Sequence[BucketSlots]) -> tuple[TurnCounts, NDArray[np.bool_]]:
    """Return the most turns that a round gives each candidate, and whether every round gives it that many."""
    pools = sorted(
        (pool.start, pool.size, quota)
        for slots in rounds
        for pool, quota in zip(slots.pools, slots.quotas, strict=True)
    )
    _, sizes, shares = np.array(pools).T
    return (-(-shares // sizes)).astype(np.int32).repeat(sizes), (shares % sizes == 0).repeat(sizes)


def make_queues(
    pools: Sequence[CandidatePool], shuffling: RoundOrder, had: Mapping[int, TurnCounts]
) -> list[TurnQueue]:
    """Return a part's queues in the order of its buckets. `had` holds, by round, the turns from before the change."""
    in_order = shuffling.blocks is not None or not shuffling.shuffle
    return [TurnQueue(slots, shuffling, had) for slots in round_slots(pools, seed=shuffling.seed, shuffle=not in_order)]


class TurnQueue:
    """The turns of one part's candidates in one bucket.

    A *place* counts the turns in the queue. A *mark* is round * size + the place within that round, and so stays right
    when the turns that earlier rounds lacked have been forgotten.
    """

    def __init__(self, slots: BucketSlots, shuffling: RoundOrder, had: Mapping[int, TurnCounts]) -> None:
        self.bucket, self.size = slots.bucket, slots.size
        self._slots, self._shuffling, self._had = slots, shuffling, had
        self.candidates = slice(slots.pools[0].start, slots.pools[-1].start + slots.pools[-1].size)
        """Which of the part's candidates are in this bucket."""
        self._sizes = np.array([pool.size for pool in slots.pools])
        self._whole, self._extra = np.divmod(slots.quotas, self._sizes)
        self._lists: dict[int | None, tuple[TurnCounts, TurnCounts]] = {}
        self._lacking = {number: self.size - int(self._due(number).sum()) for number in sorted(had)}

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_lists": {}}

    def place_of(self, mark: int) -> int:
        """Return the place in the queue that a mark stands for."""
        return mark - sum(lacking for number, lacking in self._lacking.items() if number < mark // self.size)

    def mark_of(self, place: int) -> int:
        """Return the mark that stands for a place in the queue."""
        return int(self._marks(np.array(place)))

    def take(self, places: Ints) -> tuple[Ints, Ints]:
        """Return the candidate at each place, and a turn that none of its other uses in the epoch has."""
        rounds, within = np.divmod(self._marks(places), self.size)
        candidates, turns, order = np.empty_like(places), np.empty_like(places), rounds.argsort(kind="stable")
        numbers, firsts = np.unique(rounds[order], return_index=True)
        for number, in_round in zip(numbers.tolist(), np.split(order, firsts[1:]), strict=False):
            candidates[in_round], turns[in_round] = self._in_round(number, within[in_round])
            if number in self._had:
                seen = self._had[number][candidates[in_round]] > 0
                turns[in_round] += seen * (1 + self._shuffling.salt % 4096) * _TURNS_PER_CHANGE
        return candidates, turns + rounds * _TURNS_PER_ROUND * self._shuffling.paced

    def had_by(self, number: int, count: int) -> TurnCounts:
        """Return the turns that each candidate has had in a round, once up to `count` of its places are taken."""
        before = self._had[number][self.candidates] if number in self._had else 0
        if count >= self.size - self._lacking.get(number, 0):
            return before + self._due(number)
        candidates = self._in_round(number, np.arange(count))[0] - self.candidates.start
        return before + np.bincount(candidates, minlength=self._sizes.sum())

    def _marks(self, places: Ints) -> Ints:
        for number, lacking in self._lacking.items():
            places = places + lacking * (places >= (number + 1) * self.size - lacking)
        return places

    def _in_round(self, number: int, places: Ints) -> tuple[TurnCounts, TurnCounts]:
        """Return the candidates and turns at these places of a round."""
        shuffling = self._shuffling
        is_usual = number not in self._had and not self._extra.any() and shuffling.blocks is None
        name = None if is_usual else number
        if (listed := self._lists.get(name)) is None:
            listed = self._list(number)
            self._lists = dict([*self._lists.items(), (name, listed)][-_KEPT_LISTS:])
        if shuffling.shuffle and shuffling.blocks is None:
            key = hash64(shuffling.seed, "round", shuffling.salt, number, self._slots.name)
            places = permute(places, len(listed[0]), key)
        return listed[0][places], listed[1][places]

    def _list(self, number: int) -> tuple[TurnCounts, TurnCounts]:
        """Return the candidates and turns of a round: block by block, or else as an unshuffled epoch has them."""
        due, shuffling = self._due(number), self._shuffling
        candidates = np.arange(self.candidates.start, self.candidates.stop, dtype=np.uint32).repeat(due)
        turns = np.zeros(len(candidates), np.uint8)
        if due.max() > 1:
            turns = (np.arange(len(candidates)) - (due.cumsum() - due).repeat(due)).astype(
                np.min_scalar_type(due.max())
            )
        if shuffling.blocks is not None:
            blocks = np.empty(len(due), np.int64)
            blocks[shuffling.blocks[0, self.candidates] - self.candidates.start] = shuffling.blocks[1, self.candidates]
            visits = turns.astype(np.int64) << 32 | blocks.repeat(due)
            order = hashes(visits, hash64(shuffling.seed, "round", shuffling.salt, number)).argsort(kind="stable")
        elif not shuffling.shuffle:
            order = np.lexsort((turns, np.arange(len(self._sizes)).repeat(self._sizes).repeat(due)))
        else:
            return candidates, turns
        return candidates[order], turns[order]

    def _due(self, number: int) -> TurnCounts:
        """Return the turns that a round has for each candidate. What a pool has had counts towards its fractions."""
        had = self._had[number][self.candidates] if number in self._had else np.zeros(self._sizes.sum(), np.uint8)
        whole = self._whole.astype(np.int32).repeat(self._sizes)
        due = (whole - had.astype(np.int32)).clip(min=0)
        for pool_number in np.flatnonzero(self._extra).tolist():
            pool, quota = self._slots.pools[pool_number], self._slots.quotas[pool_number]
            in_pool = slice(pool.start - self.candidates.start, pool.start - self.candidates.start + pool.size)
            chosen = self._slots.candidates(pool_number, number, np.arange(self._extra[pool_number]))
            if self._shuffling.blocks is not None:
                chosen = self._shuffling.blocks[0][chosen].astype(np.int64)
            chosen -= self.candidates.start
            room = max(0, quota - int(had[in_pool].sum()) - int(due[in_pool].sum()))
            due[chosen[had[chosen] <= whole[chosen]][:room]] += 1
        return due
