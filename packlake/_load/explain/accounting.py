"""Accounting for every selected row in one epoch, from metadata alone."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from packlake._errors import counted, listed
from packlake._lake.index.arrays import has_text
from packlake._load.catalog.values import count_by_value
from packlake._load.explain.explanation import Explanation
from packlake._load.explain.requests import advise_blocks, estimate_requests
from packlake._load.plan.batch_plan import SamplePicks
from packlake._load.plan.parts import PlannedPart
from packlake._load.plan.plan import Plan
from packlake._plan.order.mixing import CandidatePool, bucket_name
from packlake._plan.order.schedule import Schedule
from packlake._plan.order.tokens import TokenSchedule
from packlake._plan.zoom import Zoom

DROPPED = 'in a last, short batch, with remainder="drop"'
_AT_ONCE = 1 << 20
_MEASURED_ZOOMS = 4096


def candidate_uses(
    plan: Plan, schedule: Schedule, epoch: int
) -> tuple[list[NDArray[np.int32]], list[NDArray[np.int32]]]:
    """Return for each part how often an epoch uses each candidate: as planned, and without the dropped batches."""
    epoch = plan.settings.drawn_as(epoch)
    planned = [np.zeros(len(part.catalog.candidates), dtype=np.int32) for part in plan.parts]
    for slots in plan.buckets:
        for owner, (pool, quota) in enumerate(zip(slots.pools, slots.quotas, strict=True)):
            rounds, rest = divmod(quota, pool.size)
            planned[pool.part][pool.start : pool.start + pool.size] = rounds
            for first in range(0, rest, _AT_ONCE):
                planned[pool.part][slots.candidates(owner, epoch, np.arange(first, min(first + _AT_ONCE, rest)))] += 1
    delivered = [uses.copy() for uses in planned]
    for number, slots in enumerate(plan.buckets):
        for part, candidate, _ in slots.picks(epoch, schedule.dropped_slots(epoch, number)).tolist():
            delivered[part][candidate] -= 1
    return planned, delivered


def row_uses(part: PlannedPart, uses: NDArray[np.int32]) -> NDArray[np.float64]:
    """Add up the uses of a part's candidates for each row of its selection."""
    return np.bincount(part.catalog.candidates["row"], uses, len(part.catalog.selection)).astype(np.float64, copy=False)


def explain(plan: Plan, schedule: Schedule, epoch: int, by: str | None = None) -> Explanation:
    """Return the account of one epoch over all ranks. `by` names a column whose values are counted too."""
    catalogs = [part.catalog for part in plan.parts]
    planned, delivered = candidate_uses(plan, schedule, epoch)

    def rows(uses_by_part: list[NDArray[np.int32]]) -> int:
        return sum(int(np.count_nonzero(row_uses(*pair))) for pair in zip(plan.parts, uses_by_part, strict=True))

    selected, due, used = sum(len(catalog.selection) for catalog in catalogs), rows(planned), rows(delivered)
    never = _never_used(plan)
    parts = [int(uses.sum(dtype=np.int64)) for uses in delivered]
    cropped: dict[str, float] = defaultdict(float)  # per bucket, summed over its samples
    bars = 0.0
    for number, catalog in enumerate(catalogs):
        pools, crop = catalog.pools(number), catalog.options.crop
        is_zoomed = isinstance(crop, Zoom) and not plan.by_shape
        for pool, share in zip(
            pools,
            _zoomed_away(plan, pools, plan.settings.drawn_as(epoch)) if is_zoomed else catalog.cropped(),
            strict=True,
        ):
            amount = share * int(delivered[number][pool.start :][: pool.size].sum(dtype=np.int64))
            cropped[bucket_name(pool.bucket, number if schedule.parts else None)] += amount * (crop != "pad")
            bars += amount * (crop == "pad")
    buckets = {slots.name: slots.size - schedule.dropped(n) for n, slots in enumerate(plan.buckets)}
    requests = estimate_requests(plan)
    packed = schedule if isinstance(schedule, TokenSchedule) else None
    batch_sizes, fuller = (packed.costs, packed.fuller()) if packed else (schedule.batch_sizes, None)
    return Explanation(
        epoch=epoch,
        selected=selected,
        used=used,
        resting=selected - never.total() - due,
        left_out=dict(never + Counter({DROPPED: due - used})),
        samples=sum(parts),
        repeated=sum(parts) - sum(int(np.count_nonzero(uses)) for uses in delivered),
        buckets=buckets,
        parts=parts,
        cropped=sum(cropped.values()) / max(1, sum(parts)),
        bars=bars / max(1, sum(parts)),
        upscaled=sum(catalog.upscaled for catalog in catalogs),
        without_caption=count_uncaptioned(plan),
        captions=_caption_shares(plan, delivered),
        padding=schedule.padding(plan.settings.drawn_as(epoch)),
        filled=packed.filled if packed else None,
        steps=schedule.steps_left(schedule.start_of(plan.settings.drawn_as(epoch))),
        world_size=schedule.world_size,
        requests=requests.singly,
        requests_in_blocks=requests.in_blocks,
        advice=None if packed else advise_blocks(plan, requests),
        by={}
        if by is None
        else count_by_value(by, [catalog.selection for catalog in catalogs], map(row_uses, plan.parts, delivered)),
        _fuller=f"; a budget of {fuller.tokens.tokens:,} would fill {fuller.filled:.1%}" if fuller else "",
        _by_column=by,
        frozen=plan.settings.frozen,
        _by_bucket={
            name: (batch_size, cropped[name] / max(1, samples))
            for (name, samples), batch_size in zip(buckets.items(), batch_sizes, strict=True)
        },
    )


def _zoomed_away(plan: Plan, pools: Sequence[CandidatePool], epoch: int) -> list[float]:
    """Plan some candidates of each pool of a part, and return the mean share of their pictures that is cut away."""
    total, shares = sum(pool.size for pool in pools), []
    for pool in pools:
        count = min(pool.size, 1 + _MEASURED_ZOOMS * pool.size // total)
        candidates, bucket = pool.start + np.arange(count) * pool.size // count, pool.bucket
        shapes = np.tile((bucket.width, bucket.height, bucket.frames), (count, 1))
        crops = plan.samples(
            SamplePicks(np.full(count, pool.part), candidates, shapes, np.zeros_like(candidates), epoch)
        ).crops
        shares.append(1 - float((crops[:, 4:6] / crops[:, :2]).prod(axis=1).mean()))
    return shares


def _caption_shares(plan: Plan, delivered: list[NDArray[np.int32]]) -> dict[str, float]:
    """Return `Explanation.captions`, given how often each candidate is delivered."""
    samples: dict[str, float] = defaultdict(float)
    for part, uses in zip(plan.parts, delivered, strict=True):
        by_row, first, kept = row_uses(part, uses), 0, 1 - part.captions.dropout
        samples["(dropout)"] += part.captions.dropout * by_row.sum()
        for batch in part.catalog.selection._rows.batches(part.caption_columns.values()):
            captioned, first = by_row[first : first + len(batch)] * kept, first + len(batch)
            weights = {
                name: part.captions.weights[name] * has_text(batch, [column])
                for name, column in part.caption_columns.items()
            }
            total = sum(weights.values(), np.zeros(len(batch)))
            samples["(trigger only)" if part.captions.trigger else "(none)"] += captioned[total == 0].sum()
            for name, weight in weights.items():
                samples[name] += (captioned * weight / np.where(total, total, 1)).sum()
    whole = sum(samples.values())
    return {name: float(count / whole) for name, count in sorted(samples.items(), key=lambda pair: -pair[1]) if count}


def count_uncaptioned(plan: Plan) -> int:
    """Return the number of selected rows whose caption is always empty."""
    return sum(
        part.catalog.count_uncaptioned(
            [column for name, column in part.caption_columns.items() if part.captions.weights[name]]
        )
        for part in plan.parts
        if not part.captions.trigger
    )


def left_out_warning(plan: Plan, schedule: Schedule) -> str | None:
    """Return the warning that a dataset gives if its epochs leave out selected rows, or None."""
    reasons = _never_used(plan) + Counter({DROPPED: sum(map(schedule.dropped, range(len(plan.buckets))))})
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
    """Count by reason the rows that have no candidate."""
    return sum((Counter(part.catalog.left_out) for part in plan.parts), Counter[str]())
