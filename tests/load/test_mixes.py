from collections import Counter

import pytest
from batches import all_ids, ids, rows
from fixtures import lake_of, photo_lake

from packlake import Buckets, Captions, Dataset, Loader, PacklakeError, mix


def epochs(selection, count=1, **options):
    dataset = Dataset(selection, **{"batch_size": 8, "size": 8} | options)
    loader = Loader(dataset)
    found = [list(loader) for _ in range(count)]
    assert {len(batches) for batches in found} == {len(dataset)}
    return found


def test_concatenation_across_lakes_with_options_per_part(photos, tmp_path):
    other, _ = lake_of(tmp_path, {"a.jpg": 77, "a.json": {"tags": "x, y"}})
    parts = [photos.select("n < 5"), other.select().options(size=16, captions=Captions("tags", trigger="sks"))]
    (batches,) = epochs(mix(parts))
    found = {b["id"][n]: (b["part"][n].item(), b["pixels"].shape[-1], b["caption"][n]) for b, n in rows(batches)}
    assert found == {f"photos/00{n}.jpg": (0, 8, f"short {n}") for n in range(5)} | {"in/a.jpg": (1, 16, "sks, x, y")}


def test_a_caption_column_may_be_missing_from_some_lakes(photos, tmp_path):
    other, _ = lake_of(tmp_path, {"a.jpg": 77, "a.txt": "only short"})
    (batches,) = epochs(mix([photos.select("n = 0"), other.select()]), captions={"caption_long": 1000, "caption": 1})
    assert sorted(text[:6] for text in batches[0]["caption"]) == ["long 0", "only s"]


def test_weights_are_shares_and_every_row_gets_its_turn(photos):
    large, small = photos.select("n < 36"), photos.select("n >= 36")
    found = epochs(mix([(large, 3), (small, 2)], epoch_size=20), 3)
    for batches in found:
        assert Counter(b["part"][n].item() for b, n in rows(batches)) == {0: 12, 1: 8}
    uses = Counter(name for batches in found for name in ids(batches))
    assert uses == dict.fromkeys(all_ids(large), 1) | dict.fromkeys(all_ids(small), 6)


def test_no_bucket_of_a_light_part_starves(photos):
    (batches,) = epochs(mix([(photos.select("n < 20"), 1000), (photos.select("n >= 20"), 1)]), size=Buckets(32))
    assert len({b["pixels"].shape[2:] for b in batches if b["part"].any()}) == len(
        {b["pixels"].shape[2:] for b in batches}
    )


def test_repeats_get_crops_of_their_own(photos):
    (batches,) = epochs(photos.select("n = 3").repeat(2).repeat(4), size=32, crop="random")
    assert len(batches[0]["id"]) == 8 and len(set(batches[0]["geometry"]["left"].tolist())) > 4


def test_a_fraction_takes_turns(photos):
    found = epochs(photos.select().repeat(0.25), 4)
    assert [len(ids(batches)) for batches in found] == [10] * 4
    assert sorted(name for batches in found for name in ids(batches)) == all_ids(photos.select())


def test_repeat_by_column(tmp_path):
    lake = photo_lake(tmp_path, 6)
    lake.annotate({"n": [0, 1, 2, 3, 4], "times": [3, 0, 0.5, 0.5, 2]}, on="n")
    with pytest.warns(UserWarning, match='1: "times" is 0'):
        found = epochs(lake.select().repeat("times"), 2, columns=["n"])
    assert Counter(b["n"][n].item() for batches in found for b, n in rows(batches)) == {0: 6, 2: 1, 3: 1, 4: 4, 5: 2}
    with pytest.raises(PacklakeError, match=r"is -1 for photos/000\.jpg"):
        Dataset(lake.select("SELECT *, n - 1 AS r FROM samples").repeat("r"), size=8)


def test_many_small_fractions_take_nothing_from_whole_repeats(photos):
    weighted = photos.select("SELECT *, if(n < 10, 1, n / 200) AS w FROM samples").repeat("w")
    uses = Counter(name for batches in epochs(weighted, 20) for name in ids(batches))
    counts = [uses[name] for name in all_ids(photos.select())]
    assert counts[:10] == [20] * 10 and 1 <= min(counts[10:]) <= max(counts[10:]) <= 7
    assert sum(counts[10:]) == pytest.approx(20 * sum(range(10, 40)) / 200, rel=0.15)


@pytest.mark.parametrize(
    "make",
    [
        lambda s: mix([]),
        lambda s: mix([s, (s, 1)]),
        lambda s: mix([(s, 0)]),
        lambda s: mix([s], epoch_size=0),
        lambda s: s.repeat(-1),
        lambda s: s.repeat("caption"),
        lambda s: s.options(batch_size=4),
    ],
)
def test_wrong_arguments(photos, make):
    with pytest.raises(PacklakeError):
        make(photos.select())
