from collections import Counter
from functools import cache
from itertools import islice, product

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from packlake import Bucket, Buckets, PacklakeError, Tokens
from packlake._plan.buckets import assign_buckets
from packlake._plan.order.schedule import Schedule
from packlake._plan.order.token_packing import choose_patterns
from packlake._plan.order.tokens import TokenSchedule

BUCKETS = st.lists(st.tuples(st.integers(1, 60), st.integers(0, 40)), min_size=1, max_size=7)
"""Each with its cost and its size."""


def schedule_of(buckets, budget, ranks=1, **options):
    shapes, sizes = [Bucket(cost, 1) for cost, _ in buckets], [size for _, size in buckets]
    if budget is None:
        return Schedule(shapes, sizes, [3] * len(sizes), ranks)
    return TokenSchedule(shapes, sizes, [1] * len(sizes), ranks, tokens=Tokens(budget, patch=1), **options)


def slots_of(schedule, step):
    shares = [schedule.share(step, rank) for rank in range(schedule.world_size)]
    pairs = (zip(s.row_buckets(), s.slots(schedule.sizes[s.bucket]).tolist(), strict=True) for s in shares if s.fresh)
    return [pair for of_rank in pairs for pair in of_rank]


def batches_in(patterns):
    return sum(pattern.batches for pattern in patterns)


@given(BUCKETS, st.integers(60, 200), st.sampled_from([1, 1000, 1_000_003]))
def test_patterns_hold_every_sample_within_the_budget(buckets, budget, times):
    costs, sizes, held = [cost for cost, _ in buckets], [size * times for _, size in buckets], Counter()
    for rows, batches in choose_patterns(sizes, costs, budget):
        assert batches > 0 and min(rows.values()) > 0 and sum(costs[b] * n for b, n in rows.items()) <= budget
        held.update({bucket: n * batches for bucket, n in rows.items()})
    assert [held[bucket] for bucket in range(len(sizes))] == sizes


@given(st.lists(st.tuples(st.integers(15, 70), st.integers(1, 6)), min_size=2, max_size=3))
def test_large_sets_are_packed_as_well_as_a_full_search_packs_small_ones(buckets):
    costs, sizes = zip(*buckets, strict=True)
    fitting = [rows for rows in product(range(7), repeat=len(costs)) if 0 < np.dot(rows, costs) <= 100]

    @cache
    def fewest(left):
        rests = {tuple(max(0, n - taken) for n, taken in zip(left, rows, strict=True)) for rows in fitting} - {left}
        return 1 + min(map(fewest, rests)) if rests else 0

    assert batches_in(choose_patterns(sizes, costs, 100)) <= fewest(sizes) + 1
    assert batches_in(choose_patterns([size * 10_000 for size in sizes], costs, 100)) <= fewest(sizes) * 10_000 * 1.012


@pytest.mark.parametrize("size", [Buckets(256), Buckets(512), Buckets(1024, step=16, upscale=False)])
def test_photos_of_usual_shapes_fill_the_budget(size):
    usual = np.array([(640, 480), (640, 427), (480, 640), (500, 375), (612, 612), (1920, 1080), (427, 640), (640, 360)])
    widths, heights = assign_buckets(size, *usual[np.random.default_rng(0).integers(len(usual), size=2000)].T)
    costs, sizes = np.unique(widths // 16 * (heights // 16), return_counts=True)
    assert costs @ sizes / batches_in(choose_patterns(sizes.tolist(), costs.tolist(), 4096)) > 0.95 * 4096


def test_clips_are_spread_among_the_images():
    patterns = choose_patterns([100, 4000], [2000, 50], 4000)
    assert [rows for rows, _ in patterns] == [{0: 1, 1: 40}]


def test_batches_stay_as_they_are():
    schedule = schedule_of([(51, 700), (27, 900), (26, 800), (23, 1500)], 100, seed=3)
    first = [slots_of(schedule, step) for step in islice(schedule.steps(schedule.start_of(1)), 3)]
    assert (schedule.steps_left(schedule.start_of(1)), first) == (
        1167,
        [[(1, 0), (1, 1), (3, 0), (3, 1)], [(0, 0), (2, 0), (3, 2)], [(0, 1), (2, 1), (3, 3)]],
    )


@given(BUCKETS, st.integers(60, 200), st.integers(1, 5), st.booleans(), st.data())
def test_ranks_share_the_same_batches_and_resume_from_any_step(buckets, budget, ranks, shuffle, data):
    schedule, alone = (schedule_of(buckets, budget, n, shuffle=shuffle) for n in (ranks, 1))
    steps = list(schedule.steps(schedule.start_of(2)))
    taken = [slot for step in steps for slot in slots_of(schedule, step)]
    assert sorted(taken) == [(bucket, slot) for bucket, (_, size) in enumerate(buckets) for slot in range(size)]
    assert taken == [slot for step in alone.steps(alone.start_of(2)) for slot in slots_of(alone, step)]
    assert len(steps) == schedule.steps_left(schedule.start_of(0))
    for number, step in enumerate(steps):
        assert schedule.step_at(2, number) == step and schedule.steps_left(step.after) == len(steps) - number - 1
    if steps:
        number = data.draw(st.integers(0, len(steps) - 1))
        assert list(schedule.steps(steps[number].after)) == steps[number + 1 :]
        last = [schedule.share(steps[-1], rank) for rank in range(ranks)]
        assert all(share.rows for share in last)
        assert schedule.padding(2) == sum(share.rows - share.fresh for share in last)


@given(BUCKETS, st.lists(st.tuples(st.sampled_from([None, 60, 97]), st.integers(1, 4), st.integers(0, 4)), max_size=4))
def test_no_slot_is_lost_or_repeated_when_budgets_and_ranks_change(buckets, legs):
    position, taken = schedule_of(buckets, 60).start_of(0), []
    for budget, ranks, steps in [*legs, (80, 2, None)]:
        schedule = schedule_of(buckets, budget, ranks)
        for step in islice(schedule.steps(position), steps):
            position, taken = step.after, taken + slots_of(schedule, step)
    assert sorted(taken) == [(bucket, slot) for bucket, (_, size) in enumerate(buckets) for slot in range(size)]


@pytest.mark.parametrize(("tokens", "options"), [(0, {}), (1 << 25, {}), (8, {"patch": 1.5}), (8, {"patch_frames": 0})])
def test_wrong_arguments(tokens, options):
    with pytest.raises(PacklakeError, match=r"tokens|patch"):
        Tokens(tokens, **{"patch": 2} | options)
