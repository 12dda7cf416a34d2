"""The schedule of `shuffle="blocks"`: which batch of its lane each rank takes at each step."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

import numpy as np

from packlake._plan.arrays import Ints
from packlake._plan.draws import hash64, permute
from packlake._plan.order.blocks.lanes import LaneDivision, RankLane
from packlake._plan.order.blocks.route import BlockRoute, BlockSlots
from packlake._plan.order.schedule import EpochLeg, Position, RankShare, Schedule, Step

_AT_ONCE = 1 << 20


class LanePlanner:
    """Works out the routes of a dataset's epochs, and their division into lanes.

    `division` keeps the last two, since batches are planned ahead and so come from two epochs for a moment.
    """

    def __init__(self, buckets: Sequence[BlockSlots], seed: int) -> None:
        self._buckets, self._seed = buckets, seed
        self.division = lru_cache(2)(self._divide)

    def __reduce__(self) -> tuple[Any, ...]:
        return LanePlanner, (self._buckets, self._seed)

    def delivered(self, epoch: int, legs: tuple[EpochLeg, ...]) -> Iterator[Ints]:
        """Yield for each bucket the slots that some legs of an epoch have delivered."""
        rest = self._divide(epoch, legs, legs[-1]._replace(drops=False))
        for number, slots in enumerate(self._buckets):
            is_delivered, left = np.ones(slots.size, bool), int(rest.sizes[number])
            for first in range(0, left, _AT_ONCE):
                is_delivered[rest.slots(number, np.arange(first, min(first + _AT_ONCE, left)))] = False
            yield np.flatnonzero(is_delivered)

    def _divide(self, epoch: int, earlier: tuple[EpochLeg, ...], leg: EpochLeg) -> LaneDivision:
        """Return the division of an epoch for a leg, given the legs that came before it."""
        legs = (*earlier, leg)
        route = BlockRoute(self._buckets, self._seed, epoch, legs[0].world_size, in_rounds=legs[0].same_bucket)
        division = LaneDivision(route, hash64(self._seed, "deal", epoch), [], legs[0])
        for later in legs[1:]:
            division = division.followed_by(division.leg.steps, later)
        return division


@dataclass(frozen=True)
class BlockSchedule(Schedule):
    """The schedule of `shuffle="blocks"`, in which each rank follows its own lane.

    A position's `legs` say how far the epoch has come. Its cursors stay at 0, unless the epoch was given up.
    """

    lane_planner: LanePlanner = field(kw_only=True)

    def steps_left(self, position: Position) -> int:
        earlier, done = self._progress(position)
        if earlier:
            return max(0, self._division(position).steps - done)
        return max(0, super().steps_left(position) - done)

    def steps(self, position: Position) -> Iterator[Step]:
        earlier, done = self._progress(position)
        for steps in range(done + 1, done + self.steps_left(position) + 1):
            yield Step([], position._replace(legs=(*earlier, self._leg(steps))))

    def step_at(self, epoch: int, number: int) -> Step:
        return Step([], self.start_of(epoch)._replace(legs=(self._leg(number + 1),)))

    def share(self, step: Step, rank: int) -> RankShare:
        lane, number = self.lane(step, rank)
        if number < len(lane):
            bucket, slots = lane.batch(number)
            rows = max(1, len(slots))
        else:
            bucket, slots, rows = self._spare_bucket, [], self._spare_rows
        fresh, size = len(slots), self.sizes[bucket]
        if lacking := (self.batch_sizes[bucket] if self.remainder == "pad" else rows) - fresh:
            spare = (rank * self.batch_sizes[bucket] + np.arange(lacking)) % size
            slots += permute(spare, size, hash64(self.seed, "padding", step.after.epoch)).tolist()
        return RankShare(step.after.epoch, bucket, 0, 1, len(slots), fresh, tuple(slots))

    def lane(self, step: Step, rank: int) -> tuple[RankLane, int]:
        """Return a rank's lane, and the number that a step has in it."""
        return self._division(step.after).lane(rank), step.after.legs[-1].steps - 1

    def dropped_slots(self, epoch: int, bucket: int) -> Ints:
        return self._division(self.start_of(epoch)).dropped_slots(bucket) if self.dropped(bucket) else np.arange(0)

    def _idle_rows(self, epoch: int) -> int:
        chunks = sum(len(self._starts(bucket, 0)) for bucket in range(len(self.buckets)))
        return -chunks % self.world_size * self._spare_rows

    @property
    def _spare_bucket(self) -> int:
        """The fullest bucket. A rank whose lane is a step shorter than others ends with repeats from it."""
        return int(np.argmax(self.sizes))

    @property
    def _spare_rows(self) -> int:
        full = self.batch_sizes[self._spare_bucket]
        return full if self.remainder == "pad" else min(full, max(self.sizes))

    def _leg(self, steps: int) -> EpochLeg:
        return EpochLeg(self.world_size, tuple(self.batch_sizes), self.same_bucket, self.remainder == "drop", steps)

    def _progress(self, position: Position) -> tuple[tuple[EpochLeg, ...], int]:
        """Return the legs before this schedule's own, and the steps that its own has made."""
        legs = position.legs
        return (legs[:-1], legs[-1].steps) if legs and legs[-1] == self._leg(legs[-1].steps) else (legs, 0)

    def _division(self, position: Position) -> LaneDivision:
        return self.lane_planner.division(position.epoch, self._progress(position)[0], self._leg(0))
