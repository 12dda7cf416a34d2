"""The epochs of a run, each with the plan and the schedule that its batches follow."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from packlake._load.plan.plan import Plan
from packlake._plan.order import Position, Schedule, Step


@dataclass(frozen=True, eq=False)
class Epoch:
    """One epoch of a run. Its steps name the epoch whose order and draws it has, which is 0 for a frozen dataset."""

    number: int
    plan: Plan
    schedule: Schedule

    def start(self) -> Position:
        return self.schedule.start_of(self.number)

    def steps(self, position: Position) -> Iterator[Step]:
        """Yield the steps from a position on."""
        return self.schedule.steps(position._replace(epoch=self.plan.settings.drawn_as(self.number)))

    def steps_left(self, position: Position) -> int:
        return self.schedule.steps_left(position._replace(epoch=self.plan.settings.drawn_as(self.number)))

    def after(self, step: Step) -> Position:
        """Return the run's position once a step is delivered."""
        return step.after._replace(epoch=self.number)


@dataclass(frozen=True)
class Epochs:
    """All epochs of a run, by their numbers."""

    plan: Plan
    schedule: Schedule

    def __getitem__(self, number: int) -> Epoch:
        return Epoch(number, self.plan, self.schedule)

    def steps_left(self, position: Position) -> int:
        """Return how many steps follow a position in its epoch."""
        return self[position.epoch].steps_left(position)
