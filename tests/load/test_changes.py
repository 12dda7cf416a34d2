"""on_change="continue", as users meet it. test_changes_model.py holds its order against naive models."""

import json
import pickle
import re
import shutil
from collections import Counter
from itertools import islice

import pytest
from batches import all_ids, ids, plain, rows
from fixtures import ROOT, lake_of, photo_folder, photo_lake
from video_fixtures import encode_video, grey_frames

import packlake
from packlake import Buckets, Clips, Dataset, Loader, PacklakeError, mix
from packlake._load.changes.resume import unpacked

pytestmark = pytest.mark.filterwarnings(
    "ignore:The dataset has changed", "ignore:Each epoch leaves out", "ignore:There is no caption"
)


def loader(selection, state=None, *, earlier=(), on_change="continue", processes=0, epochs=1, **options):
    dataset = Dataset(selection, **{"batch_size": 3, "size": 8, "media": None} | options)
    made = Loader(dataset, on_change=on_change, earlier=earlier, processes=processes, epochs=epochs, threads=1)
    if state:
        made.load_state_dict(state)
    return made


def run(selection, state=None, steps=None, **options):
    """The batches of some steps or of the rest of the epoch, and the state after the last."""
    made, batches = loader(selection, state, **options), []
    for batch in islice(made, steps):
        batches.append(batch)
        state = json.loads(json.dumps(made.state_dict()))
    return batches, state


@pytest.mark.filterwarnings("ignore:.*use of fork")
@pytest.mark.parametrize("shuffle", [True, "blocks"])
def test_a_larger_size_gives_the_unseen_rows_as_they_would_have_come(photos, shuffle):
    everything, options = photos.select(), {"media": "media", "crop": "random", "flip": True, "shuffle": shuffle}
    early, state = run(everything, steps=5, **options)
    options |= {"size": Buckets(32), "batch_size": 2}
    said = r"size: Buckets\(size='32x32', step=8\) here and 8x8 before. Epoch 0 goes on with the 25 samples left"
    with pytest.warns(UserWarning, match=said):
        rest, _ = run(everything, state, **options)
    assert sorted(ids(early + rest)) == all_ids(everything)
    assert plain(run(everything, state, processes=2, **options)[0]) == plain(rest)
    assert plain(list(pickle.loads(pickle.dumps(loader(everything, state, **options))))) == plain(rest)
    fresh = loader(everything, **options).dataset
    assert plain([fresh.batch_at(json.loads(json.dumps(batch["position"]))) for batch in rest]) == plain(rest)
    usual = {batch["id"][n]: plain(batch["pixels"][n]) for batch, n in rows(fresh)}
    assert all(usual[batch["id"][n]] == plain(batch["pixels"][n]) for batch, n in rows(rest))
    _, later = run(everything, state, 2, **options)
    assert plain(run(everything, later, on_change="error", **options)[0]) == plain(rest[2:])


def test_new_weights_apply_to_the_rest_of_the_epoch(photos):
    large, small = photos.select("n < 30"), photos.select("n >= 30")
    early, state = run(mix([(large, 3), (small, 1)]), steps=5, batch_size=4)
    with pytest.warns(UserWarning, match=r"weights: \[1, 3\] here and \[3, 1\] before"):
        rest, _ = run(mix([(large, 1), (small, 3)]), state, size=Buckets(32))
    assert Counter(batch["part"][n].item() for batch, n in rows(rest)) == {0: 5, 1: 15}
    uses = Counter(ids(early + rest))
    assert {uses[name] for name in all_ids(large)} == {0, 1}
    assert max(uses[name] for name in all_ids(small)) - min(uses[name] for name in all_ids(small)) <= 1


def test_the_same_weights_keep_the_epoch_exact_in_other_buckets(photos):
    parts = mix([(photos.select("n < 30"), 1), (photos.select("n >= 30"), 1)], epoch_size=60)
    early, state = run(parts, steps=7)
    rest, _ = run(parts, state, size=Buckets(32))
    assert Counter(Counter(ids(early + rest)).values()) == {1: 30, 3: 10}


def test_a_fractional_repeat_goes_on_through_its_rows(photos):
    half = photos.select().repeat(0.25)
    early, state = run(half, steps=5, epochs=2)
    rest, _ = run(half, state, size=16, epochs=4)
    assert sorted(ids(early + rest)) == all_ids(half)


def test_cached_latents_go_on_at_another_size(tmp_path):
    lake = photo_lake(tmp_path, 9)
    for size in (8, 16):
        source = Dataset(lake.select(), size=size, batch_size=9)
        packlake.derive(source, lambda batch: batch["pixels"][..., ::4, ::4], name="vae", revision="1", on="pixels")
    early, state = run(lake.select(), steps=1, derived={"vae": "1"})
    rest, _ = run(lake.select(), state, size=16, derived={"vae": "1"})
    assert sorted(ids(early + rest)) == all_ids(lake.select()) and rest[0]["vae"].shape == (3, 3, 4, 4)


def test_a_balance_keeps_its_shares_and_repeats_nothing_too_often(photos):
    balanced = photos.select("SELECT *, n < 8 AS rare FROM samples").balance("rare", power=0)
    early, state = run(balanced, steps=7)
    rest, _ = run(balanced, state, size=16)
    uses = Counter(ids(early + rest))
    rare, common = ([uses[name] for name in names] for names in (all_ids(balanced)[:8], all_ids(balanced)[8:]))
    assert (sum(rare), set(rare), sum(common), set(common)) == (20, {2, 3}, 20, {0, 1})


def test_windows_count_one_by_one(tmp_path):
    lake, _ = lake_of(tmp_path, {f"{n}.mp4": encode_video(grey_frames(16 + 4 * n, 16, 16)) for n in range(3)})

    def windows(batches):
        return [(batch["id"][n], batch["geometry"]["start_frame"][n].item()) for batch, n in rows(batches)]

    clips = Clips(4, window="chunk")
    early, state = run(lake.select(), steps=2, clips=clips)
    rest, _ = run(lake.select("key != '0.mp4'"), state, clips=clips, size=16)
    every = {(f"in/{n}.mp4", start) for n in (1, 2) for start in range(0, 16 + 4 * n, 4)}
    assert sorted(windows(rest)) == sorted(every - set(windows(early)))
    longer, _ = run(lake.select(), state, clips=Clips(8, window="chunk"))
    assert set(windows(longer)) == set(windows(run(lake.select(), clips=Clips(8, window="chunk"))[0])) - set(
        windows(early)
    )


def test_dropped_remainders_and_the_selections_order(photos):
    early, state = run(photos.select("n < 20"), steps=2, shuffle=False)
    rest, state = run(photos.select("n > 1"), state, shuffle=False, remainder="drop", batch_size=5)
    assert ids(early + rest) == all_ids(photos.select())[:36] and unpacked(state)["ended"]


def test_an_epoch_that_has_ended_stays_ended(photos):
    _, state = run(photos.select("n < 9"), size=16)
    with pytest.warns(UserWarning, match="the whole of epoch 1"):
        resumed = loader(photos.select(), state)
    usual = loader(photos.select())
    usual.set_epoch(1)
    assert not list(resumed) and plain(list(resumed)) == plain(list(usual))


def test_going_back_before_the_change_gives_the_usual_epoch(photos):
    _, state = run(photos.select(), steps=2, frozen=True)
    resumed = loader(photos.select(), state, size=16, frozen=True)
    resumed.set_epoch(0)
    usual = plain(run(photos.select(), size=16, frozen=True)[0])
    assert len(ids(resumed)) == 34 and plain(list(resumed)) == usual
    resumed.set_epoch(0)
    assert plain(list(resumed)) == usual


def test_a_part_that_comes_back_goes_on(photos):
    low, high = photos.select("n < 20"), photos.select("n >= 20")
    seen, state = [], None
    for selection, steps in [(photos.select(), 2), (low, 1), (mix([high, low]), 1), (high, 1), (photos.select(), None)]:
        batches, state = run(selection, state, steps)
        seen += ids(batches)
    assert sorted(seen) == all_ids(photos.select())


def test_a_vacuumed_version_is_an_error_and_a_tag_keeps_it(tmp_path, monkeypatch):
    lake = photo_lake(tmp_path, 12)
    early, state = run(lake.select(), steps=2)
    lake.tag("run")
    lake.delete("n = 0")
    packlake.ingest(tmp_path / "lake", photo_folder(tmp_path / "more", 3, first=50))
    lake.compact()
    lake.vacuum(keep_days=0)
    with pytest.warns(UserWarning, match="14 rows of lake version .* reads version 1 of .*tag it"):
        middle, later = run(lake.select(), state, 1)
    assert sorted(ids(middle + run(lake.select(), later)[0])) == sorted(set(all_ids(lake.select())) - set(ids(early)))
    lake.tag("run", remove=True)
    lake.vacuum(keep_days=0)
    monkeypatch.setenv("PACKLAKE_CACHE", str(tmp_path / "another machine"))
    for saved in (state, later):
        with pytest.raises(PacklakeError, match=r"no longer has version 1: a vacuum removed it.*next_epoch"):
            loader(lake.select(), saved)
    with pytest.warns(UserWarning, match="starts epoch 1 afresh"):
        assert len(ids(loader(lake.select(), later, on_change="next_epoch"))) == 14
    assert loader(lake.select()).dataset.batch_at(middle[0]["position"])["id"] == middle[0]["id"]


@pytest.mark.parametrize("change", ["a removed subset", "an older table", "a resized picture"])
def test_the_versions_that_the_warning_names_are_enough(tmp_path, monkeypatch, change):
    lake, options = photo_lake(tmp_path, 9), {"size": Buckets(32)}
    old = lake.select("n < 7")
    if change == "a removed subset":
        old = old.save("train")
    elif change == "an older table":
        lake.delete("n = 8")
        old = lake.select("id IN (FROM chosen)", tables={"chosen": old})
    early, state = run(old, steps=1, **options)
    if change == "a resized picture":
        packlake.ingest(tmp_path / "lake", photo_folder(tmp_path / "photos", 1, sizes=[(16, 64)]))
    elif change == "a removed subset":
        lake.remove_subset("train")
    else:
        lake.delete("n = 0")
    sql = "n < 7" if change == "a resized picture" else "n < 8"
    with pytest.warns(UserWarning, match="before a vacuum") as said:
        middle, state = run(lake.select(sql), state, 1, **options)
    for version in re.search(r"reads versions? ([\d, ]+) of", str(said[0].message))[1].split(", "):
        packlake.open(tmp_path / "lake", version=int(version)).tag(f"run-{version}")
    lake.vacuum(keep_days=0)
    monkeypatch.setenv("PACKLAKE_CACHE", str(tmp_path / "another machine"))
    rest, _ = run(lake.select(sql), state, **options)
    assert sorted(ids(middle + rest)) == sorted(set(all_ids(lake.select(sql))) - set(ids(early)))


def test_new_rows_can_be_taken_up_after_a_load_that_kept_the_saved_version(tmp_path):
    lake = photo_lake(tmp_path, 6)
    early, state = run(lake.select(), steps=1)
    packlake.ingest(tmp_path / "lake", photo_folder(tmp_path / "more", 3, first=50))
    with pytest.warns(UserWarning, match="continues on version 1"):
        resumed = loader(lake.select(), state, on_change="error")
    resumed.load_state_dict(state, on_change="continue")
    assert sorted(ids([*early, *resumed])) == all_ids(lake.select())


def test_selections_of_every_kind_are_found_again(tmp_path):
    lake = photo_lake(tmp_path, 40)
    names, absent = all_ids(lake.select()), [f"absent {n}" for n in range(300)]

    def without(*bad):
        return lake.select("id NOT IN (FROM bad)", tables={"bad": list(bad)})

    long_sql = lake.select(f"id NOT IN {(*absent, names[9])}")
    selections = [
        lake.select("n != 1").save("kept").select("n != ?", params=[2]),
        without(names[4], names[3]),
        lake.select("n != 5") - lake.select("n = 6"),
        without(*absent, names[7]),
        without(*absent, names[7], names[8]),  # the list has grown at its end
    ]
    seen, state = [], None
    for selection in selections:
        batches, state = run(selection, state, 1)
        seen += ids(batches)
    assert "absent" not in json.dumps(state)
    with pytest.raises(PacklakeError, match=r'table "bad" was too large.*earlier='):
        loader(long_sql, state)
    batches, state = run(long_sql, state, 1, earlier=selections[-1:])
    with pytest.raises(PacklakeError, match=r"SQL was too long.*earlier="):
        loader(lake.select(), state, earlier=selections[-1:])
    rest, _ = run(lake.select(), state, earlier=[selections[-1], long_sql])
    assert sorted(seen + ids(batches + rest)) == names


def test_parts_of_another_lake_are_other_rows(photos, tmp_path):
    other = photo_lake(tmp_path, 6)  # with the same ids
    early, state = run(mix([photos.select("n < 12"), other.select("n < 3")]), steps=2)
    rest, _ = run(photos.select("n < 13"), state)
    seen = [batch["id"][n] for batch, n in rows(early) if batch["part"][n] == 0]
    assert sorted(seen + ids(rest)) == all_ids(photos.select("n < 13"))
    assert sorted(ids(run(other.select(), run(photos.select(), steps=9)[1])[0])) == all_ids(other.select())


def test_a_state_of_the_first_release(tmp_path):
    stored = ROOT / "tests/data/format1"
    lake = packlake.open(shutil.copytree(stored / "lake", tmp_path / "lake"))
    state = json.loads((stored / "checkpoint.json").read_text())
    options = {"batch_size": 2, "size": Buckets(["32x24", "24x32"]), "seed": 1}
    images = "kind = 'image'"
    unseen = ids(run(lake.select(images), state, **options)[0])
    with pytest.raises(PacklakeError, match="Load it into a Loader of the dataset as it was"):
        loader(lake.select(images), state, seed=1)
    described = loader(lake.select(images), state, **options).state_dict()
    assert unseen and sorted(ids(run(lake.select(images), described, seed=1)[0])) == sorted(unseen)
    packlake.ingest(tmp_path / "lake", photo_folder(tmp_path / "more", 1))
    assert sorted(ids(run(lake.select(images), state, **options)[0])) == sorted([*unseen, "more/000.jpg"])


def test_a_damaged_state_is_refused(photos):
    _, state = run(photos.select(), steps=1)
    for size in (8, 16):
        for damaged in (
            {"buckets": state["buckets"][:-9]},
            {"buckets": state["buckets"].replace("8", "9")},
            {"cursors": [99]},
        ):
            with pytest.raises(PacklakeError, match="Pass what state_dict"):
                loader(photos.select(), state | damaged, size=size)


@pytest.mark.filterwarnings("ignore:torch.distributed is", "ignore:TypedStorage")
def test_a_checkpoint_that_loads_into_a_new_loaders_keys(photos, tmp_path):
    from torch.distributed import checkpoint

    _, state = run(photos.select(), run(photos.select(), steps=2, size=16)[1], 2)
    checkpoint.save({"loader": loader(photos.select(), state)}, checkpoint_id=tmp_path)
    checkpoint.load({"loader": (resumed := loader(photos.select()))}, checkpoint_id=tmp_path)
    assert ids(resumed) == ids(run(photos.select(), state)[0])
