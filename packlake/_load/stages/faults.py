"""What happens when a sample cannot be read: another stands in, so that all ranks stay in step, within limits."""

from __future__ import annotations

import logging
import threading
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from packlake._errors import BadSample, PacklakeError
from packlake._load.plan.batch_plan import BatchPlan
from packlake._load.plan.plan import Plan
from packlake._plan.order import Share

_log = logging.getLogger("packlake")
_log_lock = threading.Lock()
_REMEDY = "`packlake verify` names all such samples. Ingest their sources again, or leave them out of the selection."


class Failure(NamedTuple):
    sample_id: str
    reason: str

    def __str__(self) -> str:
        return f'"{self.sample_id}", because {self.reason}'


class FaultPolicy:
    """Chooses stand-ins, and logs each unreadable sample once per process."""

    def __init__(self, most_in_a_row: int) -> None:
        self.most_in_a_row = most_in_a_row
        self._logged: set[str] = set()

    def stand_ins(self, plan: Plan, share: Share, failed: BatchPlan) -> Iterator[BatchPlan]:
        """Yield other rows of the bucket, the same on every run. If it has none, rows of other buckets, cut to fit."""
        shape = plan.buckets[share.bucket].bucket
        others = [
            n for n, slots in enumerate(plan.buckets) if n != share.bucket and slots.bucket.frames >= shape.frames
        ]
        if plan.by_shape or any(bound.on == "pixels" for bound in plan.caches):  # a tensor cannot be cut to fit
            others = []
        ratios = [slots.bucket.width * shape.height / slots.bucket.height / shape.width for slots in plan.buckets]
        tried = {failed.ids[0]}
        for number in (share.bucket, *sorted(others, key=lambda n: abs(np.log(ratios[n])))):
            size = plan.buckets[number].size
            first = failed.draws[0].below(size, "stand-in")
            for step in range(min(size, 8 * self.most_in_a_row)):
                sample = plan.in_slots(share.epoch, number, np.array([(first + step) % size]), shape)
                if sample.ids[0] not in tried:
                    tried.add(sample.ids[0])
                    yield sample

    def next_stand_in(self, others: Iterator[BatchPlan], failures: Sequence[Failure], error: BadSample) -> BatchPlan:
        """`failures` are those of one row so far, of which `error` is the last."""
        other = next(others, None) if len(failures) <= self.most_in_a_row else None
        if other is None:
            raise self.too_many(failures)
        with _log_lock:
            is_new = failures[-1].sample_id not in self._logged
            self._logged.add(failures[-1].sample_id)
        if is_new:
            _log.warning('The sample "%s" cannot be read, so another stands in for it: %s.', *failures[-1])
        return other

    def too_many(self, streak: Sequence[Failure]) -> PacklakeError:
        return PacklakeError(
            f"{len(streak)} samples in a row could not be read (max_failures={self.most_in_a_row}). The last: "
            f"{streak[-1]}. {_REMEDY}"
        )


class FaultCount:
    """Counts the failures of one pass, in the order of delivery, and raises when they pass the policy's limits."""

    def __init__(self, policy: FaultPolicy | None) -> None:
        self._policy = policy
        self._streak: list[Failure] = []

    def add(self, rows: int, failures: Mapping[int, Sequence[Failure]]) -> None:
        for row in range(rows if failures else 1):
            self._streak = [*self._streak, *failures[row]] if row in failures else []
            if self._policy and len(self._streak) > self._policy.most_in_a_row:
                raise self._policy.too_many(self._streak)
