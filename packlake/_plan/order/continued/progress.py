"""Counting how far a part has come through its rounds when its dataset changes, and what that epoch still takes."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from packlake._plan.arrays import Ints
from packlake._plan.order.continued.rounds import TurnCounts, TurnQueue, turns_per_round
from packlake._plan.order.mixing import BucketSlots

# An epoch that repeats a part many times leaves its rows unevenly used. A lead or lag of more rounds is forgiven.
_MOST_ROUNDS_APART = 4


class RoundProgress(NamedTuple):
    """The turns that a part's candidates have had, by round.

    The rounds before `first` are over, and later ones that `had` does not list have not begun.
    """

    first: int
    had: dict[int, TurnCounts]


def open_rounds(queues: Sequence[TurnQueue], marks: Sequence[int], inherited_until: int) -> range:
    """Return the rounds that are under way when the queues stand at these marks.

    Rounded quotas let a part's buckets drift apart. A bucket that is far from the others counts as in the nearest of
    these rounds, unless its own is one before `inherited_until`, which earlier turns have shortened.
    """
    rounds = [mark // queue.size for queue, mark in zip(queues, marks, strict=True)]
    first = max(min(rounds), math.floor(sum(marks) / sum(queue.size for queue in queues) - 0.5))
    first = min([first, *(number for number in rounds if number < inherited_until)])
    begun = max(-(-mark // queue.size) for queue, mark in zip(queues, marks, strict=True))
    return range(first, max(inherited_until, min(begun, first + 2)))


def round_within(rounds: range, queue: TurnQueue, mark: int) -> int:
    """Return the round that a queue counts as being in."""
    return min(max(mark // queue.size, rounds.start), max(rounds.start + 1, rounds.stop - 1))


def queued_progress(queues: Sequence[TurnQueue], marks: Sequence[int], rounds: range) -> RoundProgress:
    """Return the progress of queues that stand at these marks, in the rounds that `open_rounds` gave."""
    had = {number: np.empty(max(queue.candidates.stop for queue in queues), np.int32) for number in rounds}
    for queue, mark in zip(queues, marks, strict=True):
        current = round_within(rounds, queue, mark)
        for number in rounds:
            reached = divmod(mark, queue.size) if number == current else (number, queue.size * (number < current))
            had[number][queue.candidates] = queue.had_by(*reached)
    return RoundProgress(rounds.start, {number: _narrowed(turns) for number, turns in had.items()})


def turns_before_epoch(
    buckets: Sequence[BucketSlots], part: int, rounds: Sequence[BucketSlots], epoch: int
) -> tuple[int, TurnCounts]:
    """Return a round, and the turns that a paced part's candidates have had since then, if the run never changed."""
    pools = [
        (slots, pool_number) for slots in buckets for pool_number, pool in enumerate(slots.pools) if pool.part == part
    ]
    per_round = {pool.start: quota for slots in rounds for pool, quota in zip(slots.pools, slots.quotas, strict=True)}
    number, rest = divmod(
        epoch * sum(slots.quotas[pool_number] for slots, pool_number in pools), sum(per_round.values())
    )
    share = rest / sum(per_round.values())
    turns = turns_per_round(rounds)[0]  # counted from the round before, which some pools may have yet to finish
    for slots, pool_number in pools:
        pool, reached = slots.pools[pool_number], epoch * slots.quotas[pool_number]
        began = max(0, reached - round(share * per_round[pool.start]))
        if per_round[pool.start] % pool.size == 0:
            began = (began + pool.size // 2) // pool.size * pool.size
        passes, more = divmod(reached - began, pool.size)
        turns[pool.start : pool.start + pool.size] += passes
        turns[slots.candidates(pool_number, 0, began + np.arange(more))] += 1
    return number - 1, turns


def counted_progress(first: int, turns: TurnCounts, rounds: Sequence[BucketSlots]) -> RoundProgress:
    """Return the progress of a paced part whose candidates have had these turns since the round `first` began."""
    each, is_whole = turns_per_round(rounds)
    finished = (turns // each)[is_whole if is_whole.any() else slice(None)]
    middle = int(np.median(finished))
    over = max(int(finished.min()), middle - _MOST_ROUNDS_APART)
    begun = min(int((-(-turns // each)).max()), middle + _MOST_ROUNDS_APART + 1)
    return RoundProgress(
        first + over, {first + n: _narrowed((turns - n * each).clip(0, each)) for n in range(over, begun)}
    )


def share_among_queues(queues: Sequence[TurnQueue], places: Sequence[int], rounds: range, samples: int) -> list[int]:
    """Return how many of some samples each of a part's queues gives, so that all finish each round together."""
    marks = [queue.mark_of(place) for queue, place in zip(queues, places, strict=True)]
    # The round that each queue has to finish when the part finishes its first one; then the next, and so on.
    ends = [
        (mark // queue.size - round_within(rounds, queue, mark) + rounds.start + 1) * queue.size
        for queue, mark in zip(queues, marks, strict=True)
    ]
    sizes, taken = np.array([queue.size for queue in queues]), np.zeros(len(queues), np.int64)
    for later in range(len(rounds) + 2):
        offered = np.array(
            [
                max(0, queue.place_of(end + later * queue.size) - place)
                for queue, end, place in zip(queues, ends, places, strict=True)
            ]
        )
        if offered.sum() >= samples:
            sizes = offered - taken
            break
        taken = offered
    return (taken + split_in_proportion(samples - int(taken.sum()), sizes.tolist())).tolist()


def split_in_proportion(total: int, shares: Sequence[int]) -> list[int]:
    """Split `total` in proportion to `shares`. No piece is a whole sample off, and a piece may be 0."""
    whole, reached, edges = max(1, sum(shares)), 0, [0]
    for share in shares:
        reached += share
        edges.append((total * reached + whole // 2) // whole)
    return np.diff(edges).tolist()


def match_windows(rows: Ints, windows: Ints, old_rows: Ints, old_windows: Ints) -> Ints:
    """Return the old candidate of the same row that each candidate stands for, or -1.

    A window is a number that sorts by start and then by length. It stands for the same window, or else for the last
    one before it, or else for the row's first.
    """
    ranks = np.unique(np.concatenate([old_windows, windows]), return_inverse=True)[1]
    old_keys, keys = old_rows << 31 | ranks[: len(old_rows)], rows << 31 | ranks[len(old_rows) :]
    order = old_keys.argsort()
    after = old_keys[order].searchsorted(keys, "right")
    earlier, later = order[(after - 1).clip(min=0)], order[after.clip(max=len(order) - 1)]
    return np.where(old_rows[earlier] == rows, earlier, np.where(old_rows[later] == rows, later, -1))


def _narrowed(turns: TurnCounts) -> TurnCounts:
    """Return counts of turns in the smallest type that holds them."""
    return turns.astype(np.min_scalar_type(turns.max()))
