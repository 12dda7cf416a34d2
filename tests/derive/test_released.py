"""What the first release derived stays in use as long as it is right.

Its lake holds pictures with masks and smaller copies of quality 80, and two videos. Two of them now decode to other
pixels: clear.jpg has a transparent mask, and hd.mp4 is untagged HD. fine.jpg is five times as large as the crop, so it
is decoded at another scale, to pixels that agree to 51 dB.
"""

import shutil

import pytest
import torch
from caches import Counting
from fixtures import ROOT, column

import packlake
from packlake import Clips, Column, Dataset, PacklakeError, derive
from packlake._load.caches import released
from packlake._media import revisions

SETTINGS = {"size": 16, "batch_size": 8, "dtype": torch.uint8}
STILLS = "kind = 'image'"


@pytest.fixture
def lake(tmp_path, monkeypatch):
    monkeypatch.setenv("PACKLAKE_CACHE", str(tmp_path / "cache"))  # copies of a lake would share what was checked
    return packlake.open(shutil.copytree(ROOT / "tests/data/format1/outdated", tmp_path / "lake"))


def computed(dataset, key, name, on="pixels"):
    derive(dataset, counting := Counting(lambda batch: batch[key]), name=name, revision="1", on=on)
    return [name.removeprefix("in/") for name in counting.ids]


def check(selection, name, key="pixels", **settings):
    for batch in Dataset(selection, derived={name: "1"}, **SETTINGS, **settings):
        assert (batch[name].int() - batch[key]).abs().max() <= 3


@pytest.mark.parametrize(("decibels", "changed"), [(None, ["hd.mp4"]), (60, ["fine.jpg", "hd.mp4"])])
def test_only_entries_of_changed_pixels_are_made_again(lake, monkeypatch, decibels, changed):
    if decibels:
        monkeypatch.setattr(revisions, "_SAME_DECIBELS", decibels)
    check(lake.select(f"key NOT IN {changed}"), "vae", clips=Clips(1))
    with pytest.raises(PacklakeError, match=rf"lacks {len(changed)} of the 6 .*earlier release.*to other pixels"):
        check(lake.select(), "vae", clips=Clips(1))
    assert computed(Dataset(lake.select(), clips=Clips(1), **SETTINGS), "pixels", "vae") == changed
    lake.compact()
    monkeypatch.setattr(released, "is_decoded_otherwise", pytest.fail)  # derive has recorded the outcome
    check(lake.select(), "vae", clips=Clips(1))


def test_training_stops_checking_soon_after_the_first_miss(lake, monkeypatch):
    monkeypatch.setattr(released, "_AT_ONCE", 1)
    with pytest.raises(PacklakeError, match="lacks at least 1 of the 6 "):
        Dataset(lake.select(), derived={"vae": "1"}, size=8, clips=Clips(1))


def test_a_revision_keeps_its_columns_and_loses_entries_of_changed_masks(lake):
    columns = [Column("mask", mode="L"), "width"]
    assert computed(Dataset(lake.select(STILLS), columns=columns, **SETTINGS), "mask", "masked") == ["clear.jpg"]
    check(lake.select(STILLS), "masked", "mask", columns=columns)


@pytest.mark.parametrize(("quality", "made"), [(80, 0), (30, 4)])
def test_entries_of_copies_stay_until_the_copies_are_made_again(lake, quality, made):
    assert lake.shrink(24, quality=quality, threads=1, where="kind = 'image'").made == made
    assert len(computed(Dataset(lake.select(STILLS), media="small", **SETTINGS), "pixels", "copied")) == made
    check(lake.select(STILLS), "copied", media="small")


def test_scores_stay_unless_their_pixels_or_captions_have_changed(lake):
    def run(**settings):
        return computed(Dataset(lake.select(), clips=Clips(1), **SETTINGS | settings), "caption", "said", "sample")

    lake.annotate(set={"caption": "'new'"}, where="key = 'edited.jpg'")
    assert run() == ["edited.jpg", "hd.mp4"] and column(lake, "said") == column(lake, "caption")
    assert run() == [] and len(run(size=8)) == 6
