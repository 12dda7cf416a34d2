"""Viewing and editing a lake of shots and ranges."""

import pytest
from fixtures import column, write
from video_fixtures import encode_video, grey_frames
from view.client import TOGETHER, run_copied, viewing
from view.editing import Tab

import packlake

pytestmark = TOGETHER
VIDEO = "in/v.mp4"
RANGES = "path,a,b,caption\nin/v.mp4,0,0.4,one\nin/v.mp4,0.4,0.8,two\n"


@pytest.fixture(scope="module")
def footage(tmp_path_factory):
    """A viewer of a video that has been cut into two shots, and of two ranges from a manifest."""
    files = {VIDEO: encode_video(grey_frames(50)), "in/v.txt": "whole", "r.csv": RANGES}
    folder = write(tmp_path_factory.mktemp("footage"), files)
    packlake.ingest(folder / "lake", folder / "in")
    lake = packlake.open(folder / "lake")
    lake.shots(min_seconds=0.5, max_seconds=1)
    packlake.ingest(folder / "lake", folder / "r.csv", start="a", end="b")
    with viewing(lake, edit=True) as client:
        client.lake, client.folder = lake, folder
        yield client


@pytest.mark.parametrize(("sql", "count"), [("", 4), ("kind = 'video'", 4), ("shots > 0", 1)])
def test_a_video_that_was_cut_is_shown_where_a_selection_has_it(footage, sql, count):
    answer = footage.json("/page", sql=sql)
    ids = [card["id"] for card in answer["samples"]]
    assert ids == run_copied(answer["python"])["id"].to_list() and len(ids) == count and answer["total"] == 4
    histograms = footage.json("/histograms", sql=sql)["histograms"]
    assert all(sum(histogram["counts"]) + histogram["missing"] == count for histogram in histograms)
    assert footage.json("/sample", id=VIDEO)["blobs"][0]["frames"] == 50


def test_a_video_that_was_cut_takes_no_place_among_the_similar(footage):
    lake = footage.lake
    lake.annotate(set={"embedding": "[1, frames / 50]::FLOAT[]"})
    assert len(lake.similar(VIDEO, k=2)) == 2 and len(lake.similar(VIDEO, where="shots > 0")) == 1
    answer = footage.json("/page", version=lake.version, like=VIDEO, like_by="embedding")
    assert [card["id"] for card in answer["samples"]] == run_copied(answer["python"])["id"].to_list()


def test_edits_of_shots_and_ranges_outlast_a_sync_and_another_cut(footage, cli):
    lake = footage.lake
    tab, before = Tab(footage.port, footage.server.token, lake), column(lake, "caption", by="id")
    marked = {"query": {"sql": "shots > 0"}, "runs": [{"start": 0, "stop": 1}]}
    assert tab.post("subset", name="films", ids=None, **marked) == (200, {"rows": 1})

    _, first_shot, second_shot, first_range, second_range = sorted(before)
    retag = {"kind": "retag", "ids": [second_range, second_shot, VIDEO], "add": "kept"}
    tab.save(rejection := tab.edit({"kind": "reject", "ids": [first_range, first_shot]}), tab.edit(retag))
    edited = {name: f"{before[name]}, kept" for name in retag["ids"]}
    write(footage.folder, {"r.csv": RANGES.replace("caption\n", "caption\nin/v.mp4,1,1.4,new\n")})
    cli("sync", footage.folder / "lake")
    lake.shots(min_seconds=0.5, max_seconds=1, where="source = 'in'", redo=True)
    assert column(lake, "caption", by="id") == edited | {"r/in/v.mp4#1-1.4": "new"}

    tab.save(tab.edit({"kind": "undo", "of": rejection["name"]}))
    assert len(lake.select()) == 5 and lake.select(f"id = '{first_shot}'").to_polars()["parent"].item() == VIDEO
