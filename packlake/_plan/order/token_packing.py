"""Packing samples into batches of a limited cost, from the number of samples in each bucket alone.

All samples of a bucket cost the same. So an epoch's batches are a few *patterns*, each of which is used many times, and
the work does not grow with the rows. Checkpoints rely on the result: any change to it needs a new `ORDER_VERSION`.
"""

from __future__ import annotations

import heapq
from collections import Counter
from collections.abc import Sequence
from itertools import count
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from packlake._plan.arrays import Ints

# Evenly mixed batches are preferred, unless they are more than one in this many too numerous.
_SPARE_ONE_IN = 100
# Limits on the search for the best patterns. With more buckets than this, a simple rule finds nearly full batches.
_MOST_BUCKETS, _MOST_PIVOTS, _MOST_PRICED = 200, 1000, 1 << 25


class BatchPattern(NamedTuple):
    """A mixture of buckets that fills a batch, and the number of batches that have it."""

    rows: dict[int, int]
    """How many samples of each bucket one such batch holds."""
    batches: int


def choose_patterns(sizes: Sequence[int], costs: Sequence[int], budget: int) -> list[BatchPattern]:
    """Return patterns that together hold `sizes[b]` samples of each bucket b. No cost may exceed the budget."""
    left = {bucket: sizes[bucket] for bucket in sorted(range(len(sizes)), key=lambda b: -costs[b]) if sizes[bucket]}
    least = -(-sum(size * cost for size, cost in zip(sizes, costs, strict=True)) // budget)
    if not left:
        return []
    if even := _spread_nearly(left, costs, budget, least):
        return even
    tight = _pack_tightly(left, costs, budget)
    return _spread_nearly(left, costs, budget, _count_batches(tight)) or tight


def _count_batches(patterns: list[BatchPattern]) -> int:
    return sum(pattern.batches for pattern in patterns)


def _spread_nearly(sizes: dict[int, int], costs: Sequence[int], budget: int, batches: int) -> list[BatchPattern] | None:
    """Spread the samples over so many batches or a few more. Return None if they do not fit."""
    return _spread(sizes, costs, budget, batches) or _spread(sizes, costs, budget, batches + batches // _SPARE_ONE_IN)


def _spread(sizes: dict[int, int], costs: Sequence[int], budget: int, batches: int) -> list[BatchPattern] | None:
    """Put each sample, the dearest first, into the emptiest of so many batches. Return None if one does not fit."""
    order = count()
    heap = [(0, next(order), batches, dict[int, int]())]  # the batches that are alike stay together
    for bucket, left in sizes.items():
        while left:
            load, _, alike, rows = heapq.heappop(heap)
            if load + costs[bucket] > budget:
                return None
            if left < alike:
                heapq.heappush(heap, (load, next(order), alike - left, dict(rows)))
                alike = left
            rows[bucket], left = rows.get(bucket, 0) + 1, left - alike
            heapq.heappush(heap, (load + costs[bucket], next(order), alike, rows))
    return [BatchPattern(rows, alike) for _, _, alike, rows in sorted(heap, reverse=True) if rows]


def _pack_tightly(sizes: dict[int, int], costs: Sequence[int], budget: int) -> list[BatchPattern]:
    """Return the fewest batches that are found, without regard to how well they are mixed."""
    simple = _fill_one_by_one(dict(sizes), costs, budget)
    if len(sizes) > _MOST_BUCKETS:
        return simple
    best, left = _best_patterns(sizes, costs, budget)
    return min(simple, best + _fill_one_by_one(left, costs, budget), key=_count_batches)


def _best_patterns(
    sizes: dict[int, int], costs: Sequence[int], budget: int
) -> tuple[list[BatchPattern], dict[int, int]]:
    """Solve the packing as if batches came in fractions, and return the whole ones and the few samples left over.

    This is the simplex method, with a knapsack to find each next pattern. It sums in a fixed order and calls no linear
    algebra library, so that every machine rounds alike.
    """
    bucket_costs = np.array([costs[bucket] for bucket in sizes])
    patterns = np.diag(budget // bucket_costs)  # one in each row
    inverse, prices = np.diag(1 / (budget // bucket_costs)), 1 / (budget // bucket_costs)
    batches = np.array(list(sizes.values())) * prices
    for _ in range(min(_MOST_PIVOTS, _MOST_PRICED // budget)):
        rows, worth = _most_valuable_batch(bucket_costs, prices, budget)
        if worth < 1.001:
            break
        direction = sum((inverse[:, b] * rows[b] for b in np.flatnonzero(rows)), np.zeros(len(bucket_costs)))
        leaving = int(np.where(direction > 1e-9, batches / direction.clip(min=1e-9), np.inf).argmin())
        pivot, amount = inverse[leaving] / direction[leaving], batches[leaving] / direction[leaving]
        inverse, batches = inverse - direction[:, None] * pivot, (batches - direction * amount).clip(min=0)
        patterns[leaving], inverse[leaving], batches[leaving] = rows, pivot, amount
        prices = prices + (1 - worth) * pivot
    whole_patterns, left = [], np.array(list(sizes.values()))
    for rows, amount in zip(patterns, batches.tolist(), strict=True):
        if whole := min(int(amount + 1e-6), int((left[rows > 0] // rows[rows > 0]).min())):
            whole_patterns.append(
                BatchPattern({bucket: n for bucket, n in zip(sizes, rows.tolist(), strict=True) if n}, whole)
            )
            left -= rows * whole
    return whole_patterns, {bucket: n for bucket, n in zip(sizes, left.tolist(), strict=True) if n}


def _most_valuable_batch(costs: Ints, prices: NDArray[np.float64], budget: int) -> tuple[Ints, float]:
    """Return the samples of each bucket in the batch of the highest price, and that price. The costs are falling."""
    worth = np.zeros(budget + 1)  # by room
    for cost, price in zip(costs[::-1].tolist(), prices[::-1].tolist(), strict=True):
        is_useful = price > worth[cost]
        while is_useful and cost <= budget:
            worth[cost:] = np.maximum(worth[cost:], worth[:-cost] + price)
            cost, price = 2 * cost, 2 * price
    rows, room = np.zeros_like(costs), budget
    while worth[room] > 0:
        bucket = np.where((costs <= room) & (prices > 0), worth[room - costs] + prices, -1).argmax()
        rows[bucket] += 1
        room -= costs[bucket]
    return rows, float(worth[budget])


def _fill_one_by_one(left: dict[int, int], costs: Sequence[int], budget: int) -> list[BatchPattern]:
    """Make the fullest batch that holds the dearest sample, as often as the samples allow, until none is left."""
    patterns = []
    while left:
        dearest = next(iter(left))
        left[dearest] -= 1
        rows = Counter([dearest]) + _fullest(left, costs, budget - costs[dearest])
        left[dearest] += 1
        batches = min(left[bucket] // taken for bucket, taken in rows.items())
        patterns.append(BatchPattern(dict(rows), batches))
        for bucket, taken in rows.items():
            left[bucket] -= taken * batches
            if not left[bucket]:
                del left[bucket]
    return patterns


def _fullest(sizes: dict[int, int], costs: Sequence[int], room: int) -> Counter[int]:
    """Return the samples that come closest to filling `room`. Cheap ones are spared, to fill the gaps of others."""
    sums, within, tried = 1, (2 << room) - 1, []  # bit n of `sums` says that some samples cost n together
    for bucket in (bucket for bucket in sizes if costs[bucket] <= room):
        most, group = min(sizes[bucket], room // costs[bucket]), 1
        while most:  # groups of 1, 2, 4, … can add up to any number
            group = min(group, most)
            tried.append((sums, bucket, group))
            sums |= sums << group * costs[bucket] & within
            most, group = most - group, 2 * group
        if sums.bit_length() > room - room // _SPARE_ONE_IN:
            break
    total, rows = sums.bit_length() - 1, Counter[int]()
    for before, bucket, group in reversed(tried):
        if not before >> total & 1:
            rows[bucket] += group
            total -= group * costs[bucket]
    return rows
