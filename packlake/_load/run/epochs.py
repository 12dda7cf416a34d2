"""The epochs of a run, each with the plan and the schedule that its batches follow."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice

from packlake._load.changes.continued_order import ContinuedOrder
from packlake._load.changes.resume import save_run
from packlake._load.plan.plan import Plan
from packlake._load.plan.state import State
from packlake._plan.order.blocks.schedule import BlockSchedule
from packlake._plan.order.schedule import Position, RankShare, Schedule, Step


@dataclass(frozen=True, eq=False)
class RunEpoch:
    """One epoch of a run. Its steps name the epoch whose order and draws it has, which is 0 for a frozen dataset."""

    number: int
    plan: Plan
    schedule: Schedule
    is_usual: bool = True
    """Whether its slots are those of a run whose dataset never changed."""

    def start(self) -> Position:
        """Return the position before the epoch's first step."""
        return self.schedule.start_of(self.number)

    def steps(self, position: Position) -> Iterator[Step]:
        """Yield the steps from a position on."""
        return self.schedule.steps(position._replace(epoch=self.plan.settings.drawn_as(self.number)))

    def steps_left(self, position: Position) -> int:
        """Return how many of the epoch's steps follow a position."""
        return self.schedule.steps_left(position._replace(epoch=self.plan.settings.drawn_as(self.number)))

    def shares(self, steps: Sequence[Step], rank: int) -> list[RankShare]:
        """Return a rank's batches, in a form that needs no history to make them again."""
        shares = [self.schedule.share(step, rank) for step in steps]
        if self.is_usual:
            return shares
        picks = iter(map(tuple, self.plan.picks(shares).tolist()))
        return [share._replace(picks=tuple(islice(picks, share.rows))) for share in shares]

    def after(self, step: Step) -> Position:
        """Return the run's position once a step is delivered."""
        return step.after._replace(epoch=self.number)


@dataclass(frozen=True)
class RunEpochs:
    """All epochs of a run, by their numbers. `continued_order` has those that follow a change of its dataset."""

    plan: Plan
    schedule: Schedule
    continued_order: ContinuedOrder | None = None

    def __getitem__(self, number: int) -> RunEpoch:
        if not (self.continued_order and self.continued_order.covers(number)):
            return RunEpoch(number, self.plan, self.schedule)
        plan = self.continued_order.plan(number)
        schedule = replace(self.schedule, sizes=[slots.size for slots in plan.buckets], seed=self.continued_order.seed)
        if isinstance(schedule, BlockSchedule) and plan.lane_planner:
            schedule = replace(schedule, lane_planner=plan.lane_planner)
        return RunEpoch(number, plan, schedule, is_usual=False)

    def state(self, position: Position) -> State:
        """Return the state of the run at a position."""
        return save_run(self.plan, self.continued_order, position, has_ended=not self.steps_left(position))

    def steps_left(self, position: Position) -> int:
        """Return how many steps follow a position in its epoch."""
        return self[position.epoch].steps_left(position)
