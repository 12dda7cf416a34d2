"""A rerun writes or clears just the fields whose own input has changed, in today's lakes and in the first release's."""

from dataclasses import replace

import pytest
from fixtures import ROOT, as_first_released, column, counts, lake_of, write

import packlake
from packlake._media import video

FILES = {
    **{f"{name}.jpg": seed for seed, name in enumerate("abc")},
    **{f"{name}.txt": f"caption {name}" for name in "abc"},
    **{f"{name}.json": {"score": 5, "author": "Ann", "note": None} for name in "abc"},
    "c.json": {"score": 5.5, "author": "Ann"},
}


@pytest.fixture(params=["today", "first release"])
def aged(request, tmp_path):
    """Call it to make the lake one of the release under test."""
    return lambda: request.param == "today" or as_first_released(tmp_path / "lake")


@pytest.fixture
def lake(tmp_path, aged):
    lake, _ = lake_of(tmp_path, FILES)
    lake.annotate([{"key": "a.jpg", "caption": "edited", "rating": 3}, {"key": "b.jpg", "rating": 4}], on="key")
    lake.compact()
    lake.vacuum(keep_days=0)
    aged()
    return lake


def fields(lake):
    return lake.sql("SELECT caption, score, author, rating FROM samples ORDER BY key").rows()


def test_attaching_a_column_leaves_annotations(lake, tmp_path):
    before = fields(lake)
    _, report = lake_of(tmp_path, {}, attach={"mask": write(tmp_path / "masks", {"a.png": 7, "b.png": 8})})
    assert counts(report) == (0, 2, 1) and fields(lake) == before
    assert [mask is not None for mask in column(lake, "mask").values()].count(True) == 2


def test_only_the_changed_field_is_written(lake, tmp_path):
    _, report = lake_of(tmp_path, {"a.json": {"score": 6, "author": "Ann", "note": None}, "b.txt": "new b"})
    assert fields(lake) == [("edited", 6, "Ann", 3), ("new b", 5, "Ann", 4), ("caption c", 5.5, "Ann", None)]
    assert report.notes == []


def test_changed_media_leaves_annotations(lake, tmp_path):
    before = fields(lake)
    lake_of(tmp_path, {"a.jpg": 9, "b.jpg": 10})
    assert fields(lake) == before and lake.read("in/a.jpg") == (tmp_path / "in/a.jpg").read_bytes()


def test_a_removed_field_or_sidecar_is_cleared_unless_a_person_has_set_it(lake, tmp_path):
    for name in ("a.txt", "b.txt"):
        (tmp_path / "in" / name).unlink()
    lake_of(tmp_path, {"c.json": {"score": 5.5}})
    assert fields(lake) == [("edited", 5, "Ann", 3), (None, 5, "Ann", 4), ("caption c", 5.5, None, None)]


def test_a_dropped_column_stays_away_until_its_input_changes(lake, tmp_path):
    lake.annotate(drop="author")
    lake_of(tmp_path, {"b.txt": "new b"})
    assert "author" not in lake.sql("FROM samples").columns
    lake_of(tmp_path, {"b.json": {"score": 5, "author": "Bea"}})
    assert column(lake, "author") == {"a.jpg": None, "b.jpg": "Bea", "c.jpg": None}


def test_what_was_attached_is_cleared_only_by_a_run_that_attaches_it(tmp_path, aged):
    attach = {"mask": write(tmp_path / "masks", {"a.png": 7}), "caption": write(tmp_path / "texts", {"a.txt": "x"})}
    lake, _ = lake_of(tmp_path, {"a.jpg": 1}, attach=attach)
    aged()
    lake_of(tmp_path, {"a.json": {"score": 1}})
    assert lake.sql("SELECT caption, mask IS NULL, score FROM samples").rows() == [("x", False, 1)]
    (tmp_path / "masks/a.png").unlink()
    (tmp_path / "texts/a.txt").unlink()
    write(tmp_path, {"masks/b.png": 8, "texts/b.txt": "y"})
    lake_of(tmp_path, {"a.json": {"score": 2}}, attach=attach)
    assert lake.sql("SELECT caption, mask IS NULL, score FROM samples").rows() == [(None, True, 2)]


def test_an_empty_folder_clears_nothing_that_was_attached_from_it(tmp_path, aged):
    write(tmp_path, {"masks/a.png": 7, "texts/a.txt": "x", "depth/a.png": 8, "depth/b.png": 9})
    attach = {"mask": tmp_path / "masks", "caption": tmp_path / "texts", "depth": tmp_path / "depth"}
    lake, _ = lake_of(tmp_path, {"a.jpg": 1}, attach=attach)
    aged()
    for name in ("masks/a.png", "texts/a.txt", "depth/a.png"):
        (tmp_path / name).unlink()
    lake_of(tmp_path, {}, attach=attach)
    assert lake.sql("SELECT caption, mask IS NULL, depth IS NULL FROM samples").rows() == [("x", False, True)]


def test_a_manifest_adds_to_the_fields_of_a_folder(tmp_path, aged):
    lake, _ = lake_of(tmp_path, {"a.jpg": 1, "a.json": {"score": 1}})
    aged()
    manifest = write(tmp_path, {"more.csv": "file_name,rating\na.jpg,4\n"}) / "more.csv"
    packlake.ingest(tmp_path / "lake", manifest, source="in", root=tmp_path / "in")
    lake_of(tmp_path, {}, source="in")
    assert lake.sql("SELECT score, rating FROM samples").rows() == [(1, 4)]


def test_a_changed_input_replaces_an_annotation_and_says_so(tmp_path):
    lake, _ = lake_of(tmp_path, FILES)
    lake.annotate(set={"caption": "'edited'"})
    _, report = lake_of(tmp_path, {"a.txt": "new a"})
    assert column(lake, "caption") == {"a.jpg": "new a", "b.jpg": "edited", "c.jpg": "edited"}
    assert "caption of in/a.jpg" in report.notes[0]


def test_an_annotation_stays_where_the_lake_cannot_tell_who_set_it(tmp_path):
    lake, _ = lake_of(tmp_path, FILES)
    lake.annotate(set={"caption": "'edited'", "split": "'val'"}, where="key < 'c'")
    as_first_released(tmp_path / "lake")
    _, report = lake_of(tmp_path, {"a.txt": "new a", "b.json": FILES["b.json"] | {"split": "train"}})
    assert lake.sql("SELECT caption, split FROM samples WHERE key < 'c'").rows() == [("edited", "val")] * 2
    assert "caption of in/a.jpg." in report.notes[0]


def test_many_touched_files_are_not_opened_again(tmp_path, monkeypatch):
    monkeypatch.setattr("packlake._ingest.commit.writer._RESTAMPED_ROWS", 2)
    lake, _ = lake_of(tmp_path, FILES)
    first = lake.version
    assert counts(lake_of(tmp_path, FILES)[1]) == (0, 0, 3) and lake.diff(first).is_empty()
    monkeypatch.setattr("packlake._ingest.check.checking.read_sample", None)
    assert counts(lake_of(tmp_path, {})[1]) == (0, 0, 3)


def test_the_first_rerun_checks_the_samples_of_the_first_release_again(tmp_path, monkeypatch):
    """That release took some videos' rates wrongly, and let some damaged files in."""
    cut = (ROOT / "tests/data/faults/stream_copy_fps/cut.mp4").read_bytes()
    damaged = (ROOT / "tests/data/faults/jpeg_damage_unseen/photos/overwritten.jpg").read_bytes()
    with monkeypatch.context() as lax:
        probe_video = video.probe_video
        lax.setattr(video, "probe_video", lambda *given, **options: replace(probe_video(*given, **options), fps=25.26))
        lax.setattr("packlake._ingest.check.contents.probe_image", lambda data: ("jpeg", 64, 48))
        lake, _ = lake_of(tmp_path, {"cut.mp4": cut, "bad.jpg": damaged})
    lake_of(tmp_path, {"good.jpg": 1}, source="in")
    lake.annotate(set={"caption": "'edited'"})
    as_first_released(tmp_path / "lake")
    _, report = lake_of(tmp_path, {}, prune=True)
    assert (*counts(report), len(report.rejected)) == (0, 1, 1, 1) and "in/bad.jpg" in report.notes[-1]
    assert column(lake, "fps") == {"bad.jpg": None, "cut.mp4": pytest.approx(30), "good.jpg": None}
    assert set(column(lake, "caption").values()) == {"edited"}
    (tmp_path / "in/bad.jpg").unlink()
    monkeypatch.setattr("packlake._ingest.check.checking.read_sample", None)
    assert counts(lake_of(tmp_path, {})[1]) == (0, 0, 2)


def test_a_caption_that_has_moved_to_the_list_is_not_kept_twice(tmp_path):
    lake, _ = lake_of(tmp_path, {"a.jpg": 1, "a.txt": "a kite"})
    as_first_released(tmp_path / "lake")
    lake_of(tmp_path, {}, caption_per_line=True)
    assert lake.sql("SELECT caption, captions FROM samples").rows() == [(None, ["a kite"])]


def test_annotating_nan_over_null_changes_nothing(tmp_path):
    lake, _ = lake_of(tmp_path, {"a.jpg": 1, "b.jpg": 2, "b.json": {"score": 1.5}})
    assert lake.annotate({"id": ["in/a.jpg", "in/b.jpg"], "score": [float("nan")] * 2}).changed == 1
    assert column(lake, "score") == {"a.jpg": None, "b.jpg": None}


@pytest.mark.parametrize("manifest_first", [False, True])
def test_a_sync_of_a_folder_and_a_manifest_changes_only_what_has_changed(tmp_path, manifest_first):
    path, folder = (
        tmp_path / "lake",
        write(tmp_path / "in", {"a.jpg": 1, "a.txt": "side a", "b.jpg": 2, "b.txt": "side b"}),
    )
    rows = "file_name,caption,rating\na.jpg,listed a,4\nb.jpg,listed b,5\n"
    runs = [(folder, {}), (write(tmp_path, {"more.csv": rows}) / "more.csv", {"root": folder})]
    for source, options in runs[:: -1 if manifest_first else 1]:
        packlake.ingest(path, source, source="in", **options)
    packlake.open(path).annotate([{"key": "a.jpg", "caption": "edited"}], on="key")
    later = "side" if manifest_first else "listed"

    reports = [packlake.sync(path) for _ in range(2)]
    assert [report.updated for report in reports] == [0, 0] and reports[0].version == reports[1].version
    assert column(packlake.open(path), "caption") == {"a.jpg": "edited", "b.jpg": f"{later} b"}

    write(tmp_path, {"more.csv": rows.replace("4", "3")})
    write(folder, {"b.txt": "new side b"} if manifest_first else {})
    write(tmp_path, {} if manifest_first else {"more.csv": rows.replace("4", "3").replace("listed b", "new listed b")})
    assert packlake.sync(path).updated == 2 and packlake.sync(path).updated == 0
    lake = packlake.open(path)
    assert lake.sql("SELECT caption, rating FROM samples ORDER BY id").rows() == [("edited", 3), (f"new {later} b", 5)]
    assert not lake.verify().damaged
