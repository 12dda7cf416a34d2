"""What happens when a sample cannot be read: another stands in, so that all ranks stay in step, within limits."""

from __future__ import annotations

import logging
import math
import threading
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from packlake._errors import PacklakeError, counted
from packlake._load.plan.batch_plan import BatchPlan
from packlake._load.plan.plan import Plan
from packlake._plan.order.schedule import RankShare

_log = logging.getLogger("packlake")
_log_lock = threading.Lock()
# One rank or worker may meet this many more unreadable samples than their share, by chance.
_BY_CHANCE = 10
_REMEDY = "`packlake verify` names all such samples. Ingest their sources again, or leave them out of the selection."


class FailedSample(NamedTuple):
    """A sample that could not be read, and why."""

    sample_id: str
    reason: str

    def __str__(self) -> str:
        return f'"{self.sample_id}", because {self.reason}'


class FaultPolicy:
    """The limits on unreadable samples. It also chooses their stand-ins, and logs each once in a process."""

    def __init__(self, most_in_a_row: int, most_share: float) -> None:
        self.most_in_a_row, self.most_share = most_in_a_row, most_share
        self._logged: set[str] = set()

    def stand_ins(self, plan: Plan, share: RankShare, failed: BatchPlan) -> Iterator[BatchPlan]:
        """Yield other rows of the bucket, the same on every run. If it has none, rows of other buckets, cut to fit."""
        shape, part = plan.buckets[share.bucket].bucket, plan.buckets[share.bucket].part
        others = [
            n for n, slots in enumerate(plan.buckets) if n != share.bucket and slots.bucket.frames >= shape.frames
        ]
        others = [n for n in others if plan.buckets[n].part == part]
        if plan.by_shape or any(bound.follows_shape for bound in plan.caches):  # a tensor cannot be cut to fit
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

    def check_replaceable(self, plan: Plan, failure: FailedSample, *, is_linked: bool) -> None:
        """Raise where a stand-in would hide a fault: in an evaluation, or when someone has changed linked files."""
        if is_linked:
            raise PacklakeError(
                f"A sample with linked files cannot be read: {failure}. Ingest its source again to take up the "
                "change, or put the file back as it was."
            )
        if not plan.settings.shuffle:
            raise PacklakeError(
                f"A sample cannot be read, and with shuffle=False no other stands in for it: {failure}. {_REMEDY}"
            )

    def next_stand_in(self, stand_ins: Iterator[BatchPlan], failures: Sequence[FailedSample]) -> BatchPlan:
        """Return the next stand-in for a row that has had these `failures` so far, or raise if there is none."""
        stand_in = next(stand_ins, None) if len(failures) <= self.most_in_a_row else None
        if stand_in is None:
            raise self.too_many(failures)
        with _log_lock:
            is_new = failures[-1].sample_id not in self._logged
            self._logged.add(failures[-1].sample_id)
        if is_new:
            _log.warning('The sample "%s" cannot be read, so another stands in for it: %s.', *failures[-1])
        return stand_in

    def too_many(self, streak: Sequence[FailedSample]) -> PacklakeError:
        """Return the error for too many unreadable samples in a row."""
        return PacklakeError(
            f"{len(streak)} samples in a row could not be read (max_failures={self.most_in_a_row}). The last: "
            f"{streak[-1]}. {_REMEDY}"
        )


class FaultCount:
    """One reader's count of unreadable samples, in the order of delivery. It raises when they pass the limits."""

    def __init__(self, policy: FaultPolicy | None, plan: Plan) -> None:
        self._policy, self._selected = policy, sum(map(len, plan.settings.mix.parts))
        self._streak: list[FailedSample] = []
        self._unreadable: set[str] = set()
        self._read = 0

    def add(self, rows: int, failures: Mapping[int, Sequence[FailedSample]]) -> None:
        """Count a delivered batch of so many rows, with its failures by row."""
        self._read += rows
        if not failures or not self._policy:
            self._streak = []
            return
        for row in range(rows):
            self._streak = [*self._streak, *failures[row]] if row in failures else []
            if len(self._streak) > self._policy.most_in_a_row:
                raise self._policy.too_many(self._streak)
        met = [failure for of_row in failures.values() for failure in of_row]
        self._unreadable.update(failure.sample_id for failure in met)
        share = self._policy.most_share
        if len(self._unreadable) > min(math.ceil(share * self._selected), share * self._read + _BY_CHANCE):
            raise PacklakeError(
                f"Too much of the selection cannot be read: {counted(len(self._unreadable), 'sample')} so far, after "
                f"{self._read:,} of its {self._selected:,} (max_failed_share={share:g}). The last: {met[-1]}. {_REMEDY}"
            )
