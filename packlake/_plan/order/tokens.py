"""Batches that fill a budget of patches: what a sample costs, and which slots each rank takes at each step.

The batches of an epoch do not depend on the number of ranks: a step is simply the next batch for each.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache

import numpy as np

from packlake._errors import PacklakeError, check_whole
from packlake._plan.arrays import Ints
from packlake._plan.buckets import Bucket
from packlake._plan.draws import hash64, permute
from packlake._plan.order.schedule import PackingProgress, Position, RankShare, Schedule, SlotChunk, Step
from packlake._plan.order.token_packing import choose_patterns

_MOST_TOKENS = 1 << 24
_FULL = 0.95


@dataclass(frozen=True, init=False)
class Tokens:
    """A batch size in patches. Samples of any buckets, images and clips, share a batch, so `pixels` is a list.

    A sample of W × H × T takes (W // patch) · (H // patch) · ⌈T / patch_frames⌉ tokens. The batch also has
    `cu_seqlens`, the int32 offsets of its samples in one sequence, and `max_seqlen`, the tokens of its longest.

    Args:
        tokens: the most that one rank's batch holds.
        patch: the side of a patch, in the units of the dataset's buckets. With `size=` those are pixels, also when
            training from cached latents: 16 for patches of 2 in the latents of a VAE that shrinks by 8.
        patch_frames: the frames that a patch spans, such as 4 for a VAE that makes 1 + k frames of 1 + 4k.
    """

    tokens: int
    patch: int
    patch_frames: int

    def __init__(self, tokens: int, *, patch: int, patch_frames: int = 1) -> None:
        if check_whole("The number of tokens", tokens) > _MOST_TOKENS:
            raise PacklakeError(f"A batch can have at most {_MOST_TOKENS:,} tokens, not {tokens:,}.")
        vars(self).update(
            tokens=int(tokens),
            patch=check_whole("patch", patch),
            patch_frames=check_whole("patch_frames", patch_frames),
        )


def tokens_of(tokens: Tokens, bucket: Bucket) -> int:
    """Return how many tokens one sample of a bucket takes."""
    width, height, frames = bucket.grid
    return (width // tokens.patch) * (height // tokens.patch) * -(-frames // tokens.patch_frames)


def refuse_beside_tokens(remainder: str, same_bucket: bool, shuffle: bool | str) -> None:
    """Refuse the settings that need batches of one bucket."""
    given = {f"remainder={remainder!r}": remainder != "short", "same_bucket=True": same_bucket}
    for setting, is_given in (given | {'shuffle="blocks"': shuffle == "blocks"}).items():
        if is_given:
            raise PacklakeError(
                f"{setting} needs batches of one bucket, and Tokens mixes them. Leave one of the two out."
            )


def check_buckets(tokens: Tokens, buckets: list[Bucket]) -> None:
    """Refuse buckets whose samples have no patch, or fit into no batch."""
    cheapest, dearest = (choose(buckets, key=lambda bucket: tokens_of(tokens, bucket)) for choose in (min, max))
    if not tokens_of(tokens, cheapest):
        raise PacklakeError(
            f"A patch of {tokens.patch} does not fit into the samples of the bucket {cheapest}. Use a smaller patch or "
            "a larger size. Tokens needs a size, or samples that are unpadded tensors of (C, H, W) or (C, T, H, W)."
        )
    if (most := tokens_of(tokens, dearest)) > tokens.tokens:
        raise PacklakeError(
            f"One sample of the bucket {dearest} takes {most:,} tokens, and a batch holds {tokens.tokens:,}. Allow at "
            "least that many, or use a smaller size, shorter clips or a larger patch."
        )


class _Packing:
    """The batches that hold some samples, numbered pattern by pattern. Each holds one part, if there are `parts`."""

    def __init__(self, sizes: tuple[int, ...], costs: tuple[int, ...], parts: tuple[int, ...], budget: int) -> None:
        of_parts = [np.where(np.equal(parts, part), sizes, 0).tolist() for part in sorted(set(parts))] or [list(sizes)]
        patterns = [pattern for part_sizes in of_parts for pattern in choose_patterns(part_sizes, costs, budget)]
        self.rows = [np.array(sorted(pattern.rows.items())) for pattern in patterns]
        """For each pattern, (n, 2): its buckets, each with its number of samples."""
        self.count = sum(pattern.batches for pattern in patterns)
        self._ends, self._buckets = np.cumsum([pattern.batches for pattern in patterns]), len(sizes)

    def patterns(self, numbers: Ints, key: int | None) -> Ints:
        """Return the patterns of the batches that have these numbers in the order that `key` names."""
        return self._ends.searchsorted(numbers if key is None else permute(numbers, self.count, key), "right")

    def taken(self, patterns: Ints) -> Ints:
        """Return how many samples of each bucket the batches of some patterns hold together."""
        taken, uses = np.zeros(self._buckets, np.int64), np.bincount(patterns)
        for pattern in np.flatnonzero(uses).tolist():
            taken[self.rows[pattern][:, 0]] += self.rows[pattern][:, 1] * uses[pattern]
        return taken


_packing = lru_cache(8)(_Packing)


@lru_cache(1)
def _all_patterns(packing: _Packing, key: int | None) -> Ints:
    return packing.patterns(np.arange(packing.count), key)


@dataclass(frozen=True)
class TokenSchedule(Schedule):
    """The schedule of `Tokens`, whose batches mix buckets up to a budget.

    A step has one chunk, whose `start` and `rows` count batches. `batch_sizes` say how many samples of one bucket alone
    would fit. A position that was reached with another budget, or without one, has the rest of its epoch packed anew.
    """

    tokens: Tokens = field(kw_only=True)

    @cached_property
    def costs(self) -> tuple[int, ...]:
        """The tokens of one sample of each bucket."""
        return tuple(tokens_of(self.tokens, bucket) for bucket in self.buckets)

    @property
    def filled(self) -> float:
        """The mean share of the budget that an epoch's batches fill."""
        total = sum(size * cost for size, cost in zip(self.sizes, self.costs, strict=True))
        return total / (self._resumed(self.start_of(0))[0].count * self.tokens.tokens)

    def fuller(self) -> TokenSchedule | None:
        """If batches are less than 95% full, return the schedule of a near budget that fills so much, if any does."""
        given = self.tokens
        near = sorted(
            {given.tokens * sixteenths // 16 for sixteenths in range(8, 49)}, key=lambda n: abs(n - given.tokens)
        )
        budgets = (budget for budget in near if max(self.costs) <= budget <= _MOST_TOKENS)
        others = (replace(self, tokens=replace(given, tokens=budget)) for budget in budgets)
        return next((other for other in others if other.filled >= _FULL), None) if self.filled < _FULL else None

    def steps_left(self, position: Position) -> int:
        packing, packed = self._resumed(position)
        return len(range(packed.batches, packing.count, self.world_size))

    def steps(self, position: Position) -> Iterator[Step]:
        (packing, packed), epoch, cursors = self._resumed(position), position.epoch, np.array(position.cursors)
        for first in range(packed.batches, packing.count, self.world_size):
            stop = min(first + self.world_size, packing.count)
            cursors += packing.taken(packing.patterns(np.arange(first, stop), self._order(epoch)))
            after = Position(epoch, tuple(cursors.tolist()), packed=packed._replace(batches=stop))
            yield Step([SlotChunk(0, 0, first, stop - first)], after)

    def step_at(self, epoch: int, number: int) -> Step:
        (packing, packed), passed = self._resumed(self.start_of(epoch)), number * self.world_size
        cursors = packing.taken(_all_patterns(packing, self._order(epoch))[:passed])
        return next(self.steps(Position(epoch, tuple(cursors.tolist()), packed=packed._replace(batches=passed))))

    def share(self, step: Step, rank: int) -> RankShare:
        (_, _, first, count), after = step.chunks[0], step.after
        packing = self._resumed(after)[0]
        from_this_rank_on = packing.patterns(np.arange(first + rank % count, first + count), self._order(after.epoch))
        cursors, rows = (
            np.array(after.cursors) - packing.taken(from_this_rank_on),
            packing.rows[from_this_rank_on[0]].tolist(),
        )
        buckets = tuple(bucket for bucket, samples in rows for _ in range(samples))
        slots = tuple(slot for bucket, samples in rows for slot in range(cursors[bucket], cursors[bucket] + samples))
        return RankShare(after.epoch, buckets[0], 0, 1, len(slots), len(slots) * (rank < count), slots, buckets)

    def padding(self, epoch: int) -> int:
        packing = self._resumed(self.start_of(epoch))[0]
        count = (packing.count - 1) % self.world_size + 1
        repeated = packing.count - count + np.arange(count, self.world_size) % count
        return int(packing.taken(packing.patterns(repeated, self._order(epoch))).sum())

    @cached_property
    def _digest(self) -> str:
        return f"{hash64(self.tokens.tokens, *self.costs, *self.sizes, *self.parts):016x}"

    def _order(self, epoch: int) -> int | None:
        """Return the key that shuffles an epoch's batches, or None if they stay in order."""
        return hash64(self.seed, "tokens", epoch) if self.shuffle else None

    def _resumed(self, position: Position) -> tuple[_Packing, PackingProgress]:
        """Return the packing that goes on from a position, and how far it has come."""
        packed = position.packed
        if packed is None or packed.digest != self._digest:
            packed = PackingProgress(self._digest, position.cursors if any(position.cursors) else (), 0)
        left = np.subtract(self.sizes, packed.cursors or 0).tolist()
        return _packing(tuple(left), self.costs, tuple(self.parts), self.tokens.tokens), packed
