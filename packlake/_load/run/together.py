"""Planning several batches in one go. Where nothing is decoded, a batch's fixed costs are much of its time."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import islice

import numpy as np

from packlake._load.caches.entries import Allocate
from packlake._load.plan.plan import Plan, Sample
from packlake._load.stages.batch import Draft, Output
from packlake._plan.order import Share


class Together:
    """Shares of one bucket in one epoch. Ask for their drafts in order: the first call plans them all."""

    def __init__(self, plan: Plan, output: Output, split: str) -> None:
        self.plan, self.output, self.split = plan, output, split
        self.shares: list[Share] = []
        self._samples: Iterator[Sample] | None = None

    def draft(self, share: Share, allocate: Allocate) -> Draft:
        return _PlannedDraft(self, share, allocate)

    def take(self, share: Share) -> list[Sample]:
        if self._samples is None:
            size = self.plan.buckets[share.bucket].size
            slots = np.concatenate([one.slots(size) for one in self.shares])
            self._samples = iter(self.plan.samples(share.epoch, share.bucket, slots))
        return list(islice(self._samples, share.rows))


class _PlannedDraft(Draft):
    def __init__(self, together: Together, share: Share, allocate: Allocate) -> None:
        self._together = together
        super().__init__(together.plan, together.output, share, allocate, together.split)

    def _plan_samples(self) -> list[Sample]:
        return self._together.take(self._share)
