"""Accounting for every selected row, from metadata alone."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass

import numpy as np

from packlake._errors import counted, listed
from packlake._load.plan import Plan
from packlake._plan.order import Schedule

_DROPPED = 'in a last, short batch, with remainder="drop"'
_BLOCK = 1 << 20
_BAR = 30


@dataclass(frozen=True, repr=False)
class Explanation:
    """One epoch over all ranks. `selected` = `used` + `resting` + the sum of `left_out`."""

    epoch: int
    selected: int
    used: int
    """Rows that the epoch holds at least once."""
    resting: int
    """Rows whose turn comes in another epoch, because of a mix weight or a repeat below 1."""
    left_out: dict[str, int]
    """Reason → rows."""
    samples: int
    """What the batches hold, without padding: each window and each repeat counts."""
    repeated: int
    """Samples beyond the first of a row (or of a window), as `repeat` or a mix weight asks."""
    buckets: dict[str, int]
    """Bucket → samples."""
    parts: list[int]
    """Samples from each part of the mix."""
    cropped: float
    """The mean share of a picture that the crop cuts away."""
    upscaled: int
    """Rows that are smaller than their output."""
    without_caption: int
    padding: int
    steps: int
    world_size: int

    def __repr__(self) -> str:
        lines = [
            f"Epoch {self.epoch}: {counted(self.steps, 'step')} on {counted(self.world_size, 'rank')}, "
            f"{counted(self.samples, 'sample')} ({self.repeated:,} of them repeats), {self.padding:,} of padding",
            f"Of {counted(self.selected, 'selected row')}, {self.used:,} used"
            + (f", {self.resting:,} waiting for their turn in another epoch" if self.resting else ""),
            *(f"  {rows:,} left out: {reason}" for reason, rows in self.left_out.items()),
            f"{self.cropped:.1%} of the pixels cropped away, {counted(self.upscaled, 'row')} upscaled, "
            f"{self.without_caption:,} without caption",
        ]
        if len(self.parts) > 1:
            lines.append("Samples by part: " + ", ".join(f"{samples:,}" for samples in self.parts))
        most = max(1, *self.buckets.values())
        lines += [f"  {name:>14} {n:>11,} {'█' * -(-_BAR * n // most)}" for name, n in self.buckets.items()]
        return "\n".join(lines)


def explain(plan: Plan, schedule: Schedule, epoch: int) -> Explanation:
    catalogs = [part.catalog for part in plan.parts]
    planned = [np.zeros(len(catalog.entries), dtype=np.int32) for catalog in catalogs]  # uses per entry
    for slots in plan.buckets:
        for owner, (pool, quota) in enumerate(zip(slots.pools, slots.quotas, strict=True)):
            rounds, rest = divmod(quota, pool.size)
            planned[pool.part][pool.start : pool.start + pool.size] = rounds
            for first in range(0, rest, _BLOCK):
                planned[pool.part][slots.entries(owner, epoch, np.arange(first, min(first + _BLOCK, rest)))] += 1
    delivered = [uses.copy() for uses in planned]
    for number, slots in enumerate(plan.buckets):
        for pick in slots.picks(epoch, np.arange(slots.size - schedule.dropped(number), slots.size)):
            delivered[pick.part][pick.entry] -= 1

    def rows(uses_by_part: list[np.ndarray]) -> int:
        total = 0
        for catalog, uses in zip(catalogs, uses_by_part, strict=True):
            hit = np.zeros(len(catalog.selection), dtype=bool)
            hit[catalog.entries["row"][uses > 0]] = True
            total += int(hit.sum())
        return total

    selected, due, used = sum(len(catalog.selection) for catalog in catalogs), rows(planned), rows(delivered)
    never = _never_used(plan)
    parts = [int(uses.sum(dtype=np.int64)) for uses in delivered]
    cropped = sum(
        share * int(delivered[number][pool.start : pool.start + pool.size].sum(dtype=np.int64))
        for number, catalog in enumerate(catalogs)
        for pool, share in zip(catalog.pools(number), catalog.cropped(), strict=True)
    )
    return Explanation(
        epoch=epoch,
        selected=selected,
        used=used,
        resting=selected - never.total() - due,
        left_out=dict(never + Counter({_DROPPED: due - used})),
        samples=sum(parts),
        repeated=sum(parts) - sum(int(np.count_nonzero(uses)) for uses in delivered),
        buckets={str(slots.bucket): slots.size - schedule.dropped(n) for n, slots in enumerate(plan.buckets)},
        parts=parts,
        cropped=cropped / max(1, sum(parts)),
        upscaled=sum(catalog.upscaled for catalog in catalogs),
        without_caption=count_uncaptioned(plan),
        padding=schedule.padding(epoch),
        steps=schedule.steps_left(schedule.start_of(epoch)),
        world_size=schedule.world_size,
    )


def count_uncaptioned(plan: Plan) -> int:
    return sum(
        part.catalog.count_uncaptioned(
            [own for name, own in part.caption_columns.items() if part.captions.weights[name]]
        )
        for part in plan.parts
        if not part.captions.trigger
    )


def left_out_warning(plan: Plan, schedule: Schedule) -> str | None:
    reasons = _never_used(plan) + Counter({_DROPPED: sum(map(schedule.dropped, range(len(plan.buckets))))})
    if not reasons:
        return None
    lost = [slots.bucket for number, slots in enumerate(plan.buckets) if schedule.dropped(number) == slots.size]
    return (
        f"Each epoch leaves out {counted(reasons.total(), 'selected row')} "
        f"({'; '.join(f'{rows:,}: {reason}' for reason, rows in reasons.items())})."
        + (f" These buckets cannot fill one batch and will never be seen: {listed(lost)}." if lost else "")
        + " dataset.explain() accounts for every row."
    )


def _never_used(plan: Plan) -> Counter[str]:
    return sum((Counter(part.catalog.left_out) for part in plan.parts), Counter[str]())
