"""What happens when a sample cannot be read: another stands in, so that all ranks stay in step."""

from __future__ import annotations

import logging
import threading
from collections.abc import Iterator, Sequence

import numpy as np

from packlake._errors import PacklakeError
from packlake._load.plan.plan import Plan, Sample

_log = logging.getLogger("packlake")
_log_lock = threading.Lock()


def stand_ins(plan: Plan, epoch: int, bucket: int, failed: Sample, most: int) -> Iterator[Sample]:
    """Other rows of the bucket, the same ones on every run. If it has none, rows of other buckets, cut to its shape."""
    shape = plan.buckets[bucket].bucket
    others = [n for n, slots in enumerate(plan.buckets) if n != bucket and slots.bucket.frames >= shape.frames]
    if plan.by_shape or any(bound.on == "pixels" for bound in plan.caches):  # a tensor cannot be cut to another shape
        others = []
    others.sort(
        key=lambda n: abs(
            np.log(plan.buckets[n].bucket.width * shape.height / plan.buckets[n].bucket.height / shape.width)
        )
    )
    tried = {failed.row["id"]}
    for number in (bucket, *others):
        size = plan.buckets[number].size
        first = failed.draws.below(size, "stand-in")
        for step in range(min(size, 8 * most)):
            (sample,) = plan.samples(epoch, number, np.array([(first + step) % size]), shape)
            if sample.row["id"] not in tried:
                tried.add(sample.row["id"])
                yield sample


class Faults:
    """Logs each unreadable sample once per process."""

    def __init__(self, most_in_a_row: int) -> None:
        self.most_in_a_row = most_in_a_row
        self._logged: set[str] = set()

    def log(self, sample_id: str, reason: str) -> None:
        with _log_lock:
            if sample_id in self._logged:
                return
            self._logged.add(sample_id)
        _log.warning('The sample "%s" cannot be read, so another stands in for it: %s.', sample_id, reason)

    def extend(self, streak: list[str], failures: Sequence[Sequence[str]]) -> None:
        """Add a batch's failures, by sample, to those in a row before it."""
        for own in failures:
            streak[:] = [*streak, *own] if own else []
            if len(streak) > self.most_in_a_row:
                raise self.too_many(streak)

    def too_many(self, streak: Sequence[str]) -> PacklakeError:
        return PacklakeError(
            f"{len(streak)} samples in a row could not be read (max_failures={self.most_in_a_row}). The last: "
            f"{streak[-1]}. Restore the lake's packs from a copy, or leave these samples out of the selection."
        )
