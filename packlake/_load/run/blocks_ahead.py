"""With `shuffle="blocks"`: fetching each shuffle window of a rank's lane whole, before its batches are made."""

from __future__ import annotations

import numpy as np

from packlake._lake.remote.held import HeldBlobs
from packlake._lake.remote.relay import remove_forgotten
from packlake._lake.store.neighbours import hold_neighbours
from packlake._load.plan.blobs import is_video, media_of
from packlake._load.plan.plan import Plan
from packlake._plan.order.blocks.lanes import ShuffleWindow
from packlake._plan.order.blocks.schedule import BlockSchedule
from packlake._plan.order.schedule import Step


class BlocksAhead:
    """The blobs that are fetched ahead in one epoch, by a process that makes `every` n-th step of its rank.

    Dropping the object drops what it holds.
    """

    def __init__(self, plan: Plan, schedule: BlockSchedule, rank: int, every: int) -> None:
        self._plan, self._schedule, self._rank, self._every = plan, schedule, rank, every
        self._held, self._opened = HeldBlobs(), 0

    def reach(self, step: Step) -> None:
        """Start fetching the shuffle windows that open by this step."""
        lane, number = self._schedule.lane(step, self._rank)
        for window in lane.open_windows(number, self._every):
            if window >= self._opened:
                self._opened = window + 1
                self._fetch(step.after.epoch, lane.window(window), number)

    def _fetch(self, epoch: int, window: ShuffleWindow, now: int) -> None:
        if not len(window.slots):
            return
        samples = self._plan.in_buckets(epoch, window.buckets, window.slots)
        fields = [
            (window.steps[rows][~is_video(locators)], locators[~is_video(locators)])
            for rows, locators in media_of(self._plan, samples)
        ]
        fields += [(window.steps, locators) for locators in samples.cached.values()]
        if fields:
            steps, locators = (np.concatenate(arrays) for arrays in zip(*fields, strict=True))
            order = steps.argsort(kind="stable")
            readers = (steps[order] - now) % self._every
            remove_forgotten()
            hold_neighbours(self._held, locators[order], readers, (readers == 0) & (steps[order] >= now))
