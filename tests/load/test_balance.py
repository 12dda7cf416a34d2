"""`Selection.balance`, `explain(by=)` and `Buckets(min_rows=)`."""

import json
from collections import Counter

import numpy as np
import pytest
from batches import all_ids, ids
from fixtures import encoded, lake_of, picture
from hypothesis import given, settings
from hypothesis import strategies as st

from packlake import Buckets, Column, Dataset, Loader, PacklakeError, mix
from packlake._plan.folding import choose_folds, folded_sizes
from packlake._plan.order.balance import Balance, balanced_repeats

COUNTS = {"cat": 190, "dog": 70, "fox": 30, None: 21}


@pytest.fixture(scope="module")
def lake(tmp_path_factory):
    """311 pictures of many shapes, most of them near 4:3. Every tenth is small."""
    rng = np.random.default_rng(0)
    files = {}
    for n, concept in enumerate(rng.permutation([name for name, count in COUNTS.items() for _ in range(count)])):
        root, side = np.exp(rng.normal(0.12, 0.22)), 40 if n % 10 == 0 else 90
        files[f"{n:03}.jpg"] = encoded(picture(n, round(side * root), round(side / root)))
        files[f"{n:03}.json"] = {"concept": concept, "n": n, "caption": "a"}
    return lake_of(tmp_path_factory.mktemp("concepts"), files)[0]


def planned(dataset, epoch=0):
    """The ids of an epoch's samples, without reading any."""
    plan = dataset._plan
    every = [(number, np.arange(slots.size)) for number, slots in enumerate(plan.buckets)]
    return [name for n, slots in every for name in plan.in_buckets(epoch, np.full(len(slots), n), slots).ids]


def shares(counts, power):
    total = sum(count**power for count in counts.values())
    return {name: count**power / total for name, count in counts.items()}


@pytest.mark.parametrize("power", [0, 0.5, 1])
@pytest.mark.parametrize("epoch_size", [None, 250])
def test_each_value_gets_its_share_in_every_epoch_also_under_buckets(lake, power, epoch_size):
    concept = dict(lake.sql("SELECT id, concept FROM samples").rows())
    dataset = Dataset(
        mix([lake.select().balance("Concept", power=power)], epoch_size=epoch_size), size=Buckets(64, step=4)
    )
    assert len(dataset._plan.buckets) > 10
    for epoch in range(2):
        found = Counter(concept[name] for name in planned(dataset, epoch))
        assert found.total() == (epoch_size or 311)
        assert {name: count / found.total() for name, count in found.items()} == pytest.approx(
            shares(COUNTS, power), rel=0.02
        )
        explained = dataset.explain(epoch=epoch, by="concept").by
        assert explained == {name: {"rows": COUNTS[name], "samples": count} for name, count in found.items()}


def test_all_rows_get_their_turn_and_none_more_than_max_repeat(lake):
    selection = lake.select().balance("concept", power=0, max_repeat=2)
    dataset = Dataset(selection, size=Buckets(16), batch_size=64, media=None)
    loader = Loader(dataset)
    epochs = [Counter(ids(loader)) for _ in range(4)]
    assert max(max(uses.values()) for uses in epochs) == 2 and set().union(*epochs) == set(all_ids(selection))
    assert [row["samples"] for row in dataset.explain(by="concept").by.values()] in (
        [105, 104, 60, 42],
        [104, 105, 60, 42],
    )


def test_rows_that_are_left_out_do_not_count(lake):
    selection = lake.select("SELECT *, (concept IS DISTINCT FROM 'cat' OR n < 30)::INT AS times FROM samples")
    kept = Counter(selection.select("times > 0").to_polars()["concept"])
    with pytest.warns(UserWarning, match="leaves out"):
        found = Dataset(selection.repeat("times").balance("concept"), size=16).explain(by="concept").by
    assert {name: row["samples"] / kept.total() for name, row in found.items()} == pytest.approx(
        shares(kept, 0.5), rel=0.03
    )


@settings(max_examples=60, deadline=None, derandomize=True)
@given(st.lists(st.integers(1, 10**6), min_size=1, max_size=8), st.floats(0, 1), st.floats(1, 10))
def test_the_repeats_are_those_of_a_search_for_the_scale(counts, power, limit):
    counts, low, high = np.array(counts, float), 0, 1e8
    for _ in range(100):
        scale = (low + high) / 2
        expected = np.minimum(scale * counts ** (power - 1), limit)
        low, high = (scale, high) if expected @ counts < counts.sum() else (low, scale)
    assert balanced_repeats(counts, Balance("", power, limit)) == pytest.approx(expected, rel=1e-5)


def test_recipes_and_the_command_know_both(lake, cli, tmp_path):
    recipe = tmp_path / "r.toml"
    recipe.write_text(
        f"lake = '{lake._storage.root}'\nbuckets = {{size = 64, step = 4, min_rows = 32}}\n"
        "balance = {column = 'concept', power = 0}"
    )
    found = json.loads(cli("explain", recipe, "--by", "concept", "--json").stdout)
    assert [row["value"] for row in found["by"]] == list(COUNTS) and {row["samples"] for row in found["by"]} == {77, 78}
    assert "NULL 21" in " ".join(cli("explain", recipe, "--by", "concept").stdout.split())
    assert 'Did you mean "concept"' in cli("explain", recipe, "--by", "concpet", code=1).stderr


def test_bad_arguments(lake):
    for wrong, message in [
        (lambda: lake.select().balance("captions"), "one value for each row"),
        (lambda: lake.select().balance("n", power=2), "power"),
        (lambda: lake.select().balance("n", max_repeat=0.5), "max_repeat"),
        (lambda: lake.select().balance("n").balance("concept"), "already balanced"),
        (lambda: Column("mask", size=Buckets(64, min_rows=2)), "cannot apply to a Column"),
    ]:
        with pytest.raises(PacklakeError, match=message):
            wrong()


def test_rare_buckets_are_folded_and_every_row_is_still_seen_once(lake):
    plain, folding = (Dataset(lake.select(), size=Buckets(64, step=4, min_rows=n), batch_size=32) for n in (None, 32))
    before, after = plain.explain(), folding.explain()
    assert min(before.buckets.values()) < 10 and min(after.buckets.values()) >= 32
    assert after.buckets.keys() < before.buckets.keys() and before.cropped < after.cropped < 0.12
    batches = list(folding)
    assert sorted(ids(batches)) == all_ids(lake.select())
    assert {"{3}x{2}".format(*batch["pixels"].shape) for batch in batches} == after.buckets.keys()
    halves = mix([lake.select("n % 2 = 0"), lake.select("n % 2 = 1")])
    assert Dataset(halves, size=Buckets(64, step=4, min_rows=32)).explain().buckets == after.buckets


def test_folding_upscales_nothing_that_must_not_be(lake):
    before, after = (
        Dataset(lake.select(), size=Buckets(64, step=4, upscale=False, min_rows=n)).explain() for n in (None, 16)
    )
    assert len(after.buckets) < len(before.buckets) and after.upscaled == before.upscaled == 0


@settings(max_examples=60, deadline=None, derandomize=True)
@given(
    st.dictionaries(st.tuples(st.integers(1, 9), st.integers(1, 9), st.integers(1, 2)), st.integers(1, 20), min_size=1)
)
def test_after_folding_only_the_last_bucket_of_a_clip_length_may_be_rare(counts):
    shapes, rows = np.array(list(counts)), np.array(list(counts.values()))
    widths, heights = folded_sizes(choose_folds(shapes, rows, np.full((len(rows), 2), 99), 10), *shapes.T)
    after = Counter()
    for shape, count in zip(zip(widths, heights, shapes[:, 2], strict=True), rows, strict=True):
        after[shape] += count
    lengths = Counter(frames for _, _, frames in after)
    assert all(count >= 10 or lengths[shape[2]] == 1 for shape, count in after.items())
    assert {shape for shape, count in counts.items() if count >= 10} <= after.keys() <= counts.keys()
