"""The order of `shuffle="blocks"`, on made-up sizes and without files."""

from collections import Counter
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from packlake import Bucket
from packlake._plan.draws import permute
from packlake._plan.order.blocks.route import BLOCK_BYTES, BlockSlots, arrange_blocks
from packlake._plan.order.blocks.schedule import BlockSchedule, LanePlanner
from packlake._plan.order.mixing import CandidatePool, bucket_slots
from packlake._plan.order.schedule import Schedule


class Made:
    """A mix whose parts store their entries in a random order. Each part is a list of (bucket, size, quota)."""

    def __init__(self, parts, per_block, seed=0):
        pools, quotas, blocks, self.block_of, self.seed = [], [], [], [], seed
        for number, part in enumerate(parts):
            starts = np.cumsum([0, *(size for _, size, _ in part)]).tolist()
            own = [
                CandidatePool(Bucket(8 + 8 * b, 8), number, at, n, q)
                for (b, n, q), at in zip(part, starts, strict=False)
            ]
            stored = permute(np.arange(starts[-1]), starts[-1], number)
            table = arrange_blocks(stored, np.full(len(stored), BLOCK_BYTES // per_block), own, seed)
            blocks.append(SimpleNamespace(table=table, count=int(table[1].max()) + 1))
            self.block_of.append(stored.argsort() // per_block)
            pools, quotas = pools + own, quotas + [quota for _, _, quota in part]
        self.buckets = [BlockSlots(slots, blocks) for slots in bucket_slots(pools, quotas, seed=seed, shuffle=True)]
        self.lane_planner = LanePlanner(self.buckets, seed)

    def schedule(self, batch_size, **layout):
        shapes, sizes = [slots.bucket for slots in self.buckets], [slots.size for slots in self.buckets]
        batch_sizes = batch_size if isinstance(batch_size, list) else [batch_size] * len(sizes)
        return BlockSchedule(shapes, sizes, batch_sizes, seed=self.seed, lane_planner=self.lane_planner, **layout)

    def blocks_by_step(self, schedule, rank, epoch=0):
        shares = (schedule.share(step, rank) for step in schedule.steps(schedule.start_of(epoch)))
        picks = (self.buckets[s.bucket].picks(epoch, np.array(s.listed[: s.fresh], int)) for s in shares)
        return [self.block_of[0][entries[:, 1]] for entries in picks]


pools = st.tuples(st.integers(0, 2), st.integers(1, 150), st.integers(1, 200))
mixes = st.builds(
    Made,
    st.lists(st.lists(pools, min_size=1, max_size=3), min_size=1, max_size=2),
    st.sampled_from([1, 1, 4, 64]),
    st.integers(0, 3),
)


def layouts(made, remainders=("short", "pad", "drop")):
    return st.builds(
        made.schedule,
        st.lists(st.integers(3, 40), min_size=len(made.buckets), max_size=len(made.buckets)),
        world_size=st.integers(1, 5),
        same_bucket=st.booleans(),
        remainder=st.sampled_from(remainders),
    )


def shares_of(schedule, steps):
    return [[schedule.share(step, rank) for step in steps] for rank in range(schedule.world_size)]


def fresh(by_rank):
    return [(s.bucket, slot) for shares in by_rank for s in shares for slot in s.listed[: s.fresh]]


def all_slots(made):
    return [(bucket, slot) for bucket, slots in enumerate(made.buckets) for slot in range(slots.size)]


@settings(max_examples=40)
@given(mixes, st.integers(0, 5), st.data())
def test_an_epoch_has_each_slot_once_in_as_many_steps_as_the_default_order(made, epoch, data):
    schedule = data.draw(layouts(made))
    default = Schedule(**{name: value for name, value in vars(schedule).items() if name != "lane_planner"})
    steps = list(schedule.steps(schedule.start_of(epoch)))
    assert len(steps) == default.steps_left(default.start_of(epoch))
    by_rank = shares_of(schedule, steps)
    dropped = [(b, slot) for b in range(len(made.buckets)) for slot in schedule.dropped_slots(epoch, b).tolist()]
    assert sorted(fresh(by_rank) + dropped) == all_slots(made)
    shares = [share for shares in by_rank for share in shares]
    for share in shares:
        full = schedule.batch_sizes[share.bucket]
        assert 1 <= share.rows == len(share.listed) <= full and (share.rows == full or schedule.remainder == "short")
    if steps:
        assert schedule.padding(epoch) == sum(share.rows - share.fresh for share in shares)
    if schedule.same_bucket:
        assert len({tuple(share.bucket for share in shares) for shares in by_rank}) == 1


@settings(max_examples=25)
@given(mixes, st.data())
def test_resumes_with_ever_other_settings_take_each_slot_once(made, data):
    position, taken = made.schedule(1).start_of(1), []
    for is_last in (False, False, False, True):
        schedule = data.draw(layouts(made, ("short", "pad") if is_last else ("short", "pad", "drop")))
        steps = list(schedule.steps(position))
        assert schedule.steps_left(position) == len(steps)
        done = len(steps) if is_last else data.draw(st.integers(0, len(steps)))
        taken += fresh(shares_of(schedule, steps[:done]))
        position = steps[done - 1].after if done else position
        assert list(schedule.steps(position)) == steps[done:]
    assert sorted(taken) == all_slots(made)


@settings(max_examples=15)
@given(mixes)
def test_every_entry_gets_its_turn(made):
    for slots in made.buckets:
        uses = Counter()
        for epoch in range(4):
            uses.update(map(tuple, slots.picks(epoch, np.arange(slots.size))[:, :2].tolist()))
            for pool, quota in zip(slots.pools, slots.quotas, strict=True):
                own = [uses[pool.part, pool.start + entry] for entry in range(pool.size)]
                assert sum(own) == quota * (epoch + 1) and max(own) - min(own) <= 1


@settings(max_examples=15)
@given(mixes, st.data())
def test_windows_name_each_slot_with_its_step(made, data):
    schedule = data.draw(layouts(made, ["short"]))
    steps, rank = list(schedule.steps(schedule.start_of(0))), schedule.world_size - 1
    lane = schedule.lane(steps[0], rank)[0]
    opened = sorted({window for step in range(len(steps)) for window in lane.open_windows(step)})
    named = [row for window in opened for row in zip(*(array.tolist() for array in lane.window(window)), strict=True)]
    shares = enumerate(shares_of(schedule, steps)[rank])
    assert set(named) <= {(s.bucket, slot, step) for step, s in shares for slot in s.listed[: s.fresh]}
    assert len(set(named)) == len(named)


@pytest.fixture(scope="module")
def large():
    return Made([[(0, 24_000, 24_000), (1, 8000, 8000), (2, 768, 768)]], per_block=16)


@pytest.mark.parametrize(("same_bucket", "shared", "kept"), [(False, 0.05, 0.98), (True, 0.15, 0.95)])
def test_ranks_share_few_blocks_and_keep_theirs_in_later_epochs(large, same_bucket, shared, kept):
    schedule = large.schedule(32, world_size=4, same_bucket=same_bucket)
    first, second = ([np.concatenate(large.blocks_by_step(schedule, r, epoch)) for r in range(4)] for epoch in (0, 1))
    assert sum(len(set(blocks.tolist())) for blocks in first) < (1 + shared) * 2048
    for before, after in zip(first, second, strict=True):
        assert np.isin(after, before).mean() > kept
        assert np.isin(after[:1000], before[:1000]).mean() < 0.5  # but in another order


def test_a_batch_comes_from_many_blocks_and_few_are_open_at_once(large):
    batches = large.blocks_by_step(large.schedule(32), 0)
    assert np.mean([len(set(blocks.tolist())) for blocks in batches]) > 27
    steps, blocks = np.repeat(range(len(batches)), list(map(len, batches))), np.concatenate(batches)
    firsts = np.full(2048, len(batches))
    np.minimum.at(firsts, blocks, steps)
    # If a block is read whole when its first sample is due, this many samples wait.
    waiting = np.bincount(firsts[blocks], minlength=len(batches)).cumsum() - np.bincount(steps).cumsum()
    assert waiting.max() < 1.1 * 16 * 128


def test_no_row_is_dropped_in_every_epoch():
    schedule = Made([[(0, 2000, 2000), (1, 40, 40)]], per_block=64).schedule(32, world_size=8, remainder="drop")
    times = Counter(slot for epoch in range(10) for slot in schedule.dropped_slots(epoch, 1).tolist())
    assert times.total() == 80 and max(times.values()) <= 6


def test_a_part_with_a_small_share_still_comes_in_whole_blocks():
    made = Made([[(0, 12_000, 1200), (1, 4000, 400)]], per_block=16)
    for epoch in (0, 7):
        assert len(set(np.concatenate(made.blocks_by_step(made.schedule(32), 0, epoch)).tolist())) < 120


@pytest.mark.parametrize(
    ("same_bucket", "entries"), [(False, [[659, 1211, 1101], [2979, 1930]]), (True, [[752, 1948, 1916], [2057, 2740]])]
)
def test_the_order_never_changes(same_bucket, entries):
    """Saved runs depend on these values: a batch, and the first after a resume on other ranks."""
    made = Made([[(0, 3000, 3000), (1, 700, 1500)], [(0, 900, 200)]], per_block=4)
    first, second = made.schedule(3, world_size=2, same_bucket=same_bucket), made.schedule(2, world_size=3)
    step = list(first.steps(first.start_of(1)))[400]
    shares = first.share(step, 1), second.share(next(second.steps(step.after)), 2)
    assert [made.buckets[s.bucket].picks(1, np.array(s.listed))[:, 1].tolist() for s in shares] == entries
