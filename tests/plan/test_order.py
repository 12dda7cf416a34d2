from collections import Counter

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from packlake import Bucket
from packlake._plan.draws import Draws, hash64, permute, uniform
from packlake._plan.order.mixing import BucketSlots, CandidatePool, apportion
from packlake._plan.order.schedule import Schedule


@st.composite
def schedules(draw, sizes=None, remainders=("short", "pad", "drop")):
    sizes = sizes or draw(st.lists(st.integers(1, 40), min_size=1, max_size=4))
    return Schedule(
        [Bucket(8 * (n + 1), 8) for n in range(len(sizes))],
        sizes,
        [draw(st.integers(1, 7)) for _ in sizes],
        world_size=draw(st.integers(1, 6)),
        same_bucket=draw(st.booleans()),
        remainder=draw(st.sampled_from(remainders)),
        seed=draw(st.integers(0, 3)),
    )


def naive_steps(schedule, epoch):
    """Per step and rank, the (bucket, slot)s that are no padding: every chunk is listed, then all are sorted."""
    ranks, chunks = schedule.world_size, []
    for bucket, size in enumerate(schedule.sizes):
        full = schedule.batch_sizes[bucket] * (ranks if schedule.same_bucket else 1)
        for start in range(0, size, full):
            rows = [(bucket, slot) for slot in range(start, min(start + full, size))]
            if len(rows) == full or schedule.remainder != "drop":
                jitter = uniform(schedule.seed, epoch, str(schedule.buckets[bucket]), start)
                chunks.append(((start + jitter * len(rows)) / size, rows))
    chunks = [rows for _, rows in sorted(chunks)]
    if schedule.same_bucket:
        return [[rows[rank::ranks] for rank in range(ranks)] for rows in chunks]
    chunks += [[]] * (-len(chunks) % ranks)
    return [chunks[at : at + ranks] for at in range(0, len(chunks), ranks)]


def fresh(schedule, step):
    shares = [schedule.share(step, rank) for rank in range(schedule.world_size)]
    return [[(s.bucket, slot) for slot in s.slots(schedule.sizes[s.bucket])[: s.fresh].tolist()] for s in shares]


@settings(max_examples=200)
@given(schedules(), st.integers(0, 2))
def test_an_epoch_equals_the_naive_model(schedule, epoch):
    steps = list(schedule.steps(schedule.start_of(epoch)))
    assert [fresh(schedule, step) for step in steps] == naive_steps(schedule, epoch)
    assert schedule.steps_left(schedule.start_of(epoch)) == len(steps)
    shares = [schedule.share(step, rank) for step in steps for rank in range(schedule.world_size)]
    for share in shares:
        full = schedule.batch_sizes[share.bucket]
        assert 1 <= share.rows <= full and (share.rows == full or schedule.remainder == "short")
    if steps:
        assert schedule.padding(epoch) == sum(share.rows - share.fresh for share in shares)


@given(schedules())
def test_a_resume_at_every_step_gives_the_same_remainder(schedule):
    steps = list(schedule.steps(schedule.start_of(1)))
    for done, step in enumerate(steps, 1):
        assert list(schedule.steps(step.after)) == steps[done:]
        assert schedule.step_at(1, done - 1) == step


@given(st.data())
def test_a_resume_at_every_step_with_other_settings_takes_each_row_once(data):
    first = data.draw(schedules(remainders=["short", "pad"]))
    second = data.draw(schedules(first.sizes, ["short", "pad"]))
    everything = [(bucket, slot) for bucket, size in enumerate(first.sizes) for slot in range(size)]
    before = []
    for step in first.steps(first.start_of(0)):
        before += [row for rank in fresh(first, step) for row in rank]
        after = [row for later in second.steps(step.after) for rank in fresh(second, later) for row in rank]
        assert sorted(before + after) == everything


@given(st.sampled_from([1, 2, 3, 1024, 1025, 1026, 4097, 30_011]), st.integers(0, 2**64 - 1))
def test_a_permutation_holds_each_value_once(size, key):
    whole = permute(np.arange(size), size, key)
    assert (np.sort(whole) == np.arange(size)).all()
    assert (permute(np.arange(size)[::-3], size, key) == whole[::-3]).all()


@pytest.mark.parametrize("size", [1000, 2000, 200_000])
def test_a_permutation_mixes_positions_and_neighbours(size):
    values = permute(np.arange(size), size, hash64("any")) * 8 // size
    for other in (np.arange(size) * 8 // size, np.roll(values, 1)):
        table = np.bincount(values * 8 + other, minlength=64)
        assert ((table - size / 64) ** 2 / (size / 64)).sum() < 95  # χ² with 49 degrees of freedom, at p = 0.0001


def test_the_order_of_version_1_never_changes():
    """Saved runs depend on these values."""
    assert permute(np.arange(4), 10, hash64(0)).tolist() == [5, 4, 9, 8]
    assert permute(np.arange(4), 10**8, hash64(0)).tolist() == [96867892, 96152968, 92120146, 42005849]
    assert Draws(1, 2, "a/b.jpg", "", 3).below(1000, "crop x") == 172


@given(st.lists(st.tuples(st.integers(1, 12), st.integers(1, 30)), min_size=1, max_size=3), st.booleans())
def test_every_entry_of_a_pool_gets_its_turn(pairs, shuffle):
    pools = [CandidatePool(Bucket(8, 8), part, 100, size, quota) for part, (size, quota) in enumerate(pairs)]
    slots = BucketSlots(pools, [quota for _, quota in pairs], seed=0, shuffle=shuffle)
    uses = Counter()
    for epoch in range(13):
        picks = list(map(tuple, slots.picks(epoch, np.arange(slots.size)).tolist()))
        assert len(set(picks)) == slots.size  # a repeat is told apart, so that it gets a crop of its own
        uses.update(pick[:2] for pick in picks)
        for part, (size, quota) in enumerate(pairs):
            own = [uses[part, 100 + entry] for entry in range(size)]
            assert sum(own) == quota * (epoch + 1) and max(own) - min(own) <= 1


@given(st.integers(1, 500), st.lists(st.floats(0.001, 100), min_size=1, max_size=8))
def test_apportioning_keeps_the_total_and_starves_nobody(total, demands):
    shares = apportion(total, demands)
    exact = [total * demand / sum(demands) for demand in demands]
    assert sum(shares) == max(total, len(demands)) and min(shares) >= 1
    assert min(exact) < 1 or all(abs(share - wanted) < 1 for share, wanted in zip(shares, exact, strict=True))
