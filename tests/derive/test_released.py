"""What the first release derived stays in use as long as it is right.

Its lake holds pictures with masks and smaller copies of quality 80, and two videos. Three of them now decode to other
pixels: fine.jpg is five times as large as the crop, clear.jpg has a transparent mask, and hd.mp4 is untagged HD.
"""

import shutil

import pytest
import torch
from caches import Counting
from fixtures import ROOT, column

import packlake
from packlake import Clips, Column, Dataset, PacklakeError, derive
from packlake._derive.shrink import shrink
from packlake._load.caches import released

SETTINGS = {"size": 16, "batch_size": 8, "dtype": torch.uint8}
STILLS = "kind = 'image'"


@pytest.fixture
def lake(tmp_path):
    return packlake.open(shutil.copytree(ROOT / "tests/data/format1/outdated", tmp_path / "lake"))


def computed(dataset, key, name, on="pixels"):
    derive(dataset, counting := Counting(lambda batch: batch[key]), name=name, revision="1", on=on)
    return [name.removeprefix("in/") for name in counting.ids]


def check(selection, name, key="pixels", **settings):
    for batch in Dataset(selection, derived={name: "1"}, **SETTINGS, **settings):
        assert (batch[name].int() - batch[key]).abs().max() <= 3


def test_only_entries_of_changed_pixels_are_made_again(lake, monkeypatch):
    check(lake.select("key NOT IN ('fine.jpg', 'hd.mp4')"), "vae", clips=Clips(1))
    with pytest.raises(PacklakeError, match=r"lacks 2 of the 6 .*earlier release.*decoded to other pixels"):
        check(lake.select(), "vae", clips=Clips(1))
    assert computed(Dataset(lake.select(), clips=Clips(1), **SETTINGS), "pixels", "vae") == ["fine.jpg", "hd.mp4"]
    lake.compact()
    monkeypatch.setattr(released, "is_decoded_otherwise", pytest.fail)  # derive has recorded the outcome
    check(lake.select(), "vae", clips=Clips(1))


def test_a_revision_keeps_its_columns_and_loses_entries_of_changed_masks(lake):
    columns = [Column("mask", mode="L"), "width"]
    assert computed(Dataset(lake.select(STILLS), columns=columns, **SETTINGS), "mask", "masked") == [
        "clear.jpg",
        "fine.jpg",
    ]
    check(lake.select(STILLS), "masked", "mask", columns=columns)


@pytest.mark.parametrize(("quality", "made"), [(80, 0), (30, 4)])
def test_entries_of_copies_stay_until_the_copies_are_made_again(lake, quality, made):
    assert shrink(lake._storage, size=24, name="small", quality=quality, threads=1).made == made
    assert len(computed(Dataset(lake.select(STILLS), media="small", **SETTINGS), "pixels", "copied")) == made
    check(lake.select(STILLS), "copied", media="small")


def test_scores_stay_unless_their_pixels_or_captions_have_changed(lake):
    def run(**settings):
        return computed(Dataset(lake.select(), clips=Clips(1), **SETTINGS | settings), "caption", "said", "sample")

    lake.annotate(set={"caption": "'new'"}, where="key = 'edited.jpg'")
    assert run() == ["edited.jpg", "fine.jpg", "hd.mp4"] and column(lake, "said") == column(lake, "caption")
    assert run() == [] and len(run(size=8)) == 6
