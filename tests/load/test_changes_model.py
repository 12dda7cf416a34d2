"""on_change="continue" against naive models that count the uses of each id. Batches are planned here, and not read."""

import json
from collections import Counter
from functools import cache
from itertools import islice, takewhile

import pytest
from fixtures import photo_folder, photo_lake
from hypothesis import given, settings
from hypothesis import strategies as st

import packlake
from packlake import Buckets, Dataset, Loader, Tokens, mix
from packlake._load.changes.resume import unpacked

pytestmark = pytest.mark.filterwarnings("ignore:The dataset has changed")
VERSIONS = (1, 2, 3)
SPLITS = (["true"], ["n % 5 > 0"], ["n < 9", "n >= 9"], ["n >= 5", "n < 5"], ["n < 9"], ["n % 3 = 0", "n % 3 = 1"])


@pytest.fixture(scope="module")
def select(tmp_path_factory):
    """Selects from a lake of 14 rows (version 1) that gains 6 (2) and loses 4 (3), and gives each id's `n`."""
    folder = tmp_path_factory.mktemp("changes")
    lake = photo_lake(folder, 14)
    packlake.ingest(folder / "lake", photo_folder(folder / "more", 6, first=14))
    lake.delete("n % 5 = 2")

    @cache
    def select(version, where):
        sql = f"SELECT *, 1 + n % 3 AS times FROM samples WHERE {where}"
        selection = packlake.open(folder / "lake", version=version).select(sql)
        return selection, dict(selection.to_polars()["id", "n"].rows())

    return select


class Run:
    """The steps of all ranks from a state on, each with the state after it."""

    def __init__(self, dataset, state):
        loader = Loader(dataset, on_change="continue")
        if state:
            loader.load_state_dict(json.loads(json.dumps(state)))
        self.epochs, self.position, self.state = loader._run_epochs(), loader._position, loader.state_dict()
        self.ids = [
            part.catalog.selection._rows.ids().take(part.catalog.candidates["row"]) for part in loader._plan.parts
        ]

    def __iter__(self):
        """Yield the epoch, the (part, id, turn) of each sample that is no padding, and the state."""
        position = self.position
        while True:
            epoch = self.epochs[position.epoch]
            for step in epoch.steps(position):
                samples = []
                for rank in range(epoch.schedule.world_size):
                    (share,) = epoch.shares([step], rank)
                    for part, candidate, turn in epoch.plan.picks([share])[: share.fresh].tolist():
                        samples.append((part, self.ids[part][candidate].as_py(), turn))
                yield epoch.number, samples, self.epochs.state(epoch.after(step))
            position = self.epochs[position.epoch + 1].start()


def layouts(**fixed):
    drawn = {
        "size": st.sampled_from([8, Buckets(32), Buckets(["32x16", "16x32"])]),
        "batch_size": st.integers(1, 4),
        "world_size": st.integers(1, 3),
        "same_bucket": st.booleans(),
        "remainder": st.sampled_from(["short", "pad"]),
        "shuffle": st.sampled_from([True, True, False, "blocks"]),
        "seed": st.sampled_from([0, 0, 1]),
    }
    drawn |= fixed | {"rank": st.just(0), "media": st.none()}
    return st.builds(in_tokens, st.fixed_dictionaries(drawn), st.sampled_from([None, None, 16, 40]))


def in_tokens(layout, budget):
    if budget is None or layout["shuffle"] == "blocks":
        return layout
    return layout | {"batch_size": Tokens(budget, patch=8), "same_bucket": False, "remainder": "short"}


unweighted = st.tuples(
    st.sampled_from(VERSIONS),
    st.sampled_from(SPLITS),
    st.sampled_from([1, 1, 2, "times"]),
    st.sampled_from(["sample", "batch"]),
    layouts(),
)


def without_weights(select, version, split, repeat, per, layout):
    """A dataset, and how often its epoch holds each id."""
    parts, numbers = zip(*(select(version, where) for where in split), strict=True)
    due = {name: 1 + n % 3 if repeat == "times" else repeat for own in numbers for name, n in own.items()}
    return Dataset(mix([part.repeat(repeat) for part in parts], per=per), **layout), Counter(due)


def rest_of_epoch(run, epoch):
    return list(takewhile(lambda step: step[0] <= epoch, run))


def names(steps):
    return Counter(name for _, samples, _ in steps for _, name, _ in samples)


@settings(max_examples=20)
@given(st.lists(st.tuples(unweighted, st.integers(0, 3)), max_size=3), unweighted, unweighted)
def test_from_every_step_the_rest_of_the_epoch_is_what_has_not_been_seen(select, before, last, changed):
    state, done = None, []
    for description, steps in before:
        run = Run(without_weights(select, *description)[0], state)
        taken = rest_of_epoch(run, 0)[:-1][:steps]
        state, done = taken[-1][2] if taken else run.state, done + taken
    dataset, due = without_weights(select, *last)
    steps = rest_of_epoch(run := Run(dataset, state), 0)
    assert names(steps) == (Counter() if state and unpacked(state)["ended"] else due - names(done))
    uses = [sample[1:] for _, samples, _ in done + steps for sample in samples]
    assert len(set(uses)) == len(uses)  # each use has draws of its own

    other, other_due = without_weights(select, *changed)
    usual = list(islice(Run(other, None), 2 * len(other)))[len(other) :]
    for count, saved in enumerate([run.state, *(step[2] for step in steps)]):
        assert rest_of_epoch(Run(dataset, saved), 0) == steps[count:]
        later = rest_of_epoch(Run(other, saved), 1)
        rest = later[: len(later) - len(usual)]
        assert names(rest) == (other_due - names(done + steps[:count]) if count < len(steps) else Counter())
        assert later[len(rest) :] == usual


class Turns:
    """Counts the uses of each id. A row that joins a part gets as many as the least used row that the part had."""

    def __init__(self):
        self.uses, self.groups, self.least = Counter(), {}, {}

    def change(self, groups):
        self.least |= {key: min(self.uses[name] for name in group) for key, group in self.groups.items()}
        self.groups = groups
        for key, group in groups.items():
            for name in group:
                self.uses[name] = max(self.uses[name], self.least.get(key, 0))

    def check(self, given):
        """No row has come again before the rest of its group have had their turn."""
        for group in self.groups.values():
            for name in given.keys() & group:
                assert self.uses[name] <= 1 + min(self.uses[other] for other in group)


PARTS = ("n % 2 = 0", "n % 4 = 1", "n % 4 = 3")
mixes = st.tuples(
    st.lists(st.tuples(st.sampled_from(PARTS), st.integers(1, 4)), min_size=1, unique_by=lambda pair: pair[0]),
    st.integers(3, 11),
    st.sampled_from(["sample", "batch"]),
    st.integers(0, 9),
)


@settings(max_examples=20)
@given(st.data(), st.booleans(), st.sampled_from([True, False, "blocks"]))
def test_under_any_weights_no_row_comes_again_before_the_rest(select, data, in_buckets, shuffle):
    """Where parts have several buckets this holds within each, and the rows stay as they are."""
    size = Buckets(["32x16", "16x32"]) if in_buckets else 8
    layout = layouts(size=st.just(size), shuffle=st.just(shuffle))
    turns, state = Turns(), None
    for weights, epoch_size, per, steps in data.draw(st.lists(mixes, min_size=2, max_size=6)):
        version = 2 if in_buckets else data.draw(st.sampled_from(VERSIONS))
        parts = [(select(version, where)[0], weight) for where, weight in weights]
        dataset = Dataset(mix(parts, epoch_size=epoch_size, per=per), **data.draw(layout))
        run = Run(dataset, state)
        turns.change(
            {
                (weights[pool.part][0], pool.bucket): run.ids[pool.part][pool.start :][: pool.size].to_pylist()
                for slots in dataset._plan.buckets
                for pool in slots.pools
            }
        )
        taken, unchecked = list(islice(run, steps + 3)), Counter()
        for count, step in enumerate(taken[:steps], 1):
            turns.uses += (given := names([step]))
            unchecked += given
            # An unchanged epoch shuffles its turns, and so does one in blocks.
            if shuffle != "blocks" or unpacked(step[2])["ended"]:
                turns.check(unchecked if run.epochs.continued_order else {})
                unchecked = Counter()
            assert list(islice(Run(dataset, step[2]), 3)) == taken[count : count + 3]
        state = taken[steps - 1][2] if steps else run.state


def test_the_state_does_not_grow_while_weights_and_rows_keep_changing(select):
    state, sizes = None, []
    for number in range(60):
        version = VERSIONS[number // 2 % 3]
        parts = [(select(version, where)[0], 1 + (number + place) % 3) for place, where in enumerate(PARTS[:2])]
        dataset = Dataset(mix(parts, epoch_size=1000), size=Buckets(32), batch_size=2, media=None)
        *_, (epoch, _, state) = islice(Run(dataset, state), 3)
        sizes.append(len(json.dumps(state)))
    assert epoch == 0 and max(sizes[30:]) < 1.3 * max(sizes[:30]) < 15_000


def test_changes_of_weight_add_nothing_to_the_state(select):
    state, sizes, seen = None, [], Counter()
    for number in range(9):
        parts = [(select(2, "n < 18")[0], 1), (select(2, "n >= 18")[0], 1.5 + number / 10)]
        *_, (_, _, state) = steps = list(islice(Run(Dataset(mix(parts, epoch_size=4), size=8, media=None), state), 3))
        sizes.append(len(json.dumps(state)))
        seen += names(steps)
    assert max(sizes[2:]) < sizes[2] + 20 and {seen[name] for name in select(2, "n < 18")[1]} == {0, 1}
