import datetime
import shutil
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
from fixtures import AWKWARD, column, counts, damage, encoded, lake_of, picture, write
from layout_fixtures import blob, jpeg
from video_fixtures import encode_video, moving_frames

import packlake
from packlake import PacklakeError
from packlake._lake.schema import LOCATOR


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    folder = tmp_path_factory.mktemp("original")
    files = {"a.jpg": 1, "a.txt": "a cat", "b.jpg": 2, "m/a.png": 3, "r/a_0.png": 4, "r/a_1.png": 5}
    files |= {"v.mp4": (AWKWARD / "videos/bt709.mp4").read_bytes()}
    files |= {"g.gif": encoded(picture(6), "gif", save_all=True, append_images=[picture(7)], duration=100)}
    lake, _ = lake_of(folder, files, attach={"mask": "m", "refs": "r/{stem}_{n}"}, animations=True)
    packlake.ingest(
        folder / "lake", [{"key": "t", "tensor": np.arange(4)}, {"key": "x", "image": jpeg(8)}], source="py"
    )
    vectors = np.random.default_rng(0).random((2, 70), np.float32)
    vectors[0, 3] = np.nan
    values = {"id": ["in/a.jpg", "in/b.jpg"], "embedding": vectors, "text": ["no caption", "5"]}
    values |= {"day": [datetime.date(2020, 1, 2), None], "at": [datetime.datetime(2020, 1, 2, 3), None]}
    values |= {"box": [{"x": 1, "tags": ["p"]}, None], "grid": [[[1, 2], [3]], []], "raw": [b"\xff", None]}
    lake.annotate(values | {"small": pa.array([0.1, None], pa.float32()), "captions": [None, ["p", "q"]]})
    lake.measure()
    return folder


@pytest.fixture
def theirs(original, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return packlake.open(shutil.copytree(original / "lake", "A"))


def contents(lake):
    def value(cell):
        if isinstance(cell, list):
            return [value(entry) for entry in cell]
        return (blob(lake, cell), cell["kind"]) if isinstance(cell, dict) and list(cell) == LOCATOR.names else cell

    frame = lake.select().to_polars()
    return dict(frame.schema), [{name: value(cell) for name, cell in row.items()} for row in frame.to_dicts()]


def test_a_lake_comes_in_whole_and_what_was_computed_is_not_computed_again(theirs, cli):
    assert "6 added" in cli("ingest", "B", "A", "--dry-run").stdout and not Path("B").exists()
    report, ours = packlake.ingest("B", "A"), packlake.open("B")
    assert counts(report) == (6, 0, 0) and contents(ours) == contents(theirs)
    for name in ("embedding", "sharpness"):
        assert ours._snapshot.schema.field(name).metadata == theirs._snapshot.schema.field(name).metadata
    version = ours.version
    ours.measure()
    shutil.rmtree("A/packs")  # a rerun opens none
    assert counts(packlake.ingest("B", "A")) == (0, 0, 6) and ours.version == version and not ours.verify().damaged


def test_a_rerun_writes_what_changed_there_and_keeps_what_was_set_here(theirs):
    packlake.ingest("B", "A")
    ours = packlake.open("B")
    ours.annotate({"id": ["in/a.jpg"], "text": ["ours"], "box": [{"x": 9, "tags": ["q"]}]})
    ours.delete("key = 'v.mp4'")
    theirs.annotate({"id": ["in/a.jpg"], "caption": ["new"], "day": [None]})
    theirs.compact(rewrite_all=True), theirs.delete("key = 'g.gif'")
    version, packs = ours.version, sorted(Path("B/packs").rglob("*.parquet"))
    (synced,) = packlake.sync("B", prune=True).synced
    assert (*counts(synced.report), synced.report.pruned, synced.report.deleted) == (0, 1, 3, 1, 1)
    assert ours.diff(version).rows() == [("in/a.jpg", "changed", ["caption", "day"]), ("in/g.gif", "removed", [])]
    assert packs == sorted(Path("B/packs").rglob("*.parquet")) and not synced.report.notes


def test_new_media_brings_its_computed_values_even_where_they_equal_the_old(theirs):
    packlake.ingest("B", "A")
    packlake.ingest("A", [{"key": "x", "image": jpeg(8) + b"\0"}], source="py")
    theirs.measure()
    assert counts(packlake.ingest("B", "A")) == (0, 1, 5) and contents(packlake.open("B")) == contents(theirs)


def test_a_source_of_the_same_name_is_refused_until_it_is_named(theirs):
    packlake.ingest("B", write("in", {"a.jpg": 1, "a.json": {"n": 1}}))
    with pytest.raises(PacklakeError, match='already has a source "in"'):
        packlake.ingest("B", "A")
    with pytest.raises(PacklakeError, match="into itself"):
        packlake.ingest("A", "./A")
    assert counts(packlake.ingest("B", "A", source="in", rename={"text": "note"})) == (5, 1, 0)
    found = packlake.open("B").sql("SELECT id, n, note FROM samples WHERE key IN ('a.jpg', 'py/x') ORDER BY id")
    assert found.rows() == [("in/a.jpg", 1, "no caption"), ("in/py/x", None, None)]


def test_a_damaged_sample_is_rejected_by_name(theirs):
    damage("A", "in/b.jpg")
    report = packlake.ingest("B", "A")
    assert report.added == 5 and [Path(name).name for name, _ in report.rejected] == ["b.jpg"]


def test_linking_keeps_links_but_never_points_into_the_other_lakes_packs(theirs):
    packlake.ingest("A", write("loose", {"l.jpg": 9}), link=True)
    packlake.ingest("B", "A", link=True)
    linked = [key for key, media in column(packlake.open("B"), "media").items() if "://" in media["pack"]]
    assert linked == ["l.jpg"]


def test_ranges_and_shots_stay_what_they_are(tmp_path):
    film = encode_video([frame for seed in (0, 1) for frame in moving_frames(12, seed=seed)], fps=10)
    write(tmp_path, {"a.mp4": film, "l.csv": "path,from,to\na.mp4,0.1,2.4\n"})
    packlake.ingest(tmp_path / "A", tmp_path / "l.csv", start="from", end="to")
    write(tmp_path, {"l.csv": "path,from,to\na.mp4,0.1,2.4\na.mp4,0,1.1\n"})
    assert packlake.sync(tmp_path / "A").added == 1
    theirs = packlake.open(tmp_path / "A")
    assert theirs.shots().added == 3
    packlake.ingest(tmp_path / "B", tmp_path / "A", source="x")
    ours, facts = packlake.open(tmp_path / "B"), "hash, frames, media.start_frame FROM samples ORDER BY id"
    assert (
        ours.sql(f"SELECT id, parent, {facts}").rows()
        == theirs.sql(f"SELECT 'x/' || id, 'x/' || parent, {facts}").rows()
    )
    assert ours.shots(min_seconds=0.9, redo=True).kept == len(ours.select()) == 3
