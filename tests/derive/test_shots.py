import json
from functools import cache

import numpy as np
import pyarrow as pa
import pytest
import torch
from fixtures import column, damage, lake_of, psnr, write
from video_fixtures import encode_video, moving_frames, plain_decode

import packlake
from packlake import Clips, Dataset, PacklakeError
from packlake._derive import shots
from packlake._lake.edit.computations import writer as results
from packlake._lake.index.commits import IndexWriter

pytestmark = pytest.mark.filterwarnings("ignore:There is no caption")


@cache
def film(*lengths, seed=0):
    """At 10 frames a second, with a shot of each length."""
    takes = (moving_frames(length, seed=seed + number) for number, length in enumerate(lengths))
    return encode_video([frame for take in takes for frame in take], fps=10)


@pytest.fixture
def lake(tmp_path):
    files = {"a.mp4": film(14, 30, 5, 12), "a.txt": "a film", "a.json": {"licence": "cc"}, "photo.jpg": 0}
    return lake_of(tmp_path, files)[0]


def spans(lake, parent="in/a.mp4"):
    sql = f"SELECT media.start_frame, media.start_frame + frames FROM samples WHERE parent = '{parent}' ORDER BY id"
    return lake.sql(sql).rows()


def ids(selection):
    return selection.to_polars()["id"].to_list()


def test_shots_take_their_video_s_place(lake, tmp_path, cli):
    packs = sorted((tmp_path / "lake/packs").rglob("*.parquet"))
    before = lake.select().save("before")
    assert "1 video cut: 3 shots added, 1 under 1 s left out." in cli("shots", tmp_path / "lake").stdout
    assert spans(lake) == [(0, 14), (14, 44), (49, 61)] and column(lake, "shots")["a.mp4"] == 3
    assert sorted((tmp_path / "lake/packs").rglob("*.parquet")) == packs
    names = [f"in/a.mp4#shot-{first:06}-{stop:06}" for first, stop in spans(lake)]
    assert ids(lake.select()) == [*names, "in/photo.jpg"]
    assert ids(lake.select("FROM samples WHERE caption != 'shots' ORDER BY duration DESC LIMIT 1")) == names[1:2]
    assert ids(lake.select("shots > 0").select("kind = 'video'")) == ["in/a.mp4"]
    assert ids(lake.subset("before")) == ids(before)
    with pytest.raises(PacklakeError, match="shots > 0"):
        Dataset(lake.select("id = 'in/a.mp4'"), size=8)

    frames, options = np.stack(plain_decode(film(14, 30, 5, 12))), {"dtype": torch.uint8, "shuffle": False}
    dataset = Dataset(
        lake.select("licence = 'cc'"), size="96x64", clips=Clips(99, window="full", multiple=1), **options
    )
    batches = sorted(dataset, key=lambda batch: batch["id"])
    for batch, (first, stop) in zip(batches, spans(lake), strict=True):
        assert psnr(batch["pixels"][0].permute(1, 2, 3, 0), frames[first:stop]) > 45 and batch["caption"] == ["a film"]
    version = lake.version
    assert lake.shots().done_before == 1 and not packlake.ingest(tmp_path / "lake", tmp_path / "in", prune=True).missing
    assert lake.version == version


def test_other_lengths_need_redo_which_keeps_equal_shots_and_deletions(lake):
    lake.shots()
    lake.annotate(set={"caption": "'mine'"}, where="parent IS NOT NULL")
    report = lake.shots(max_seconds=1.4)
    assert (report.videos, report.other_lengths) == (0, 1)
    report = lake.shots(max_seconds=1.4, redo=True)
    assert (report.added, report.kept, report.removed) == (3, 2, 1)
    assert spans(lake) == [(0, 14), (14, 24), (24, 34), (34, 44), (49, 61)]
    assert lake.select("kind = 'video'").to_polars()["caption"].to_list() == ["mine", *["a film"] * 3, "mine"]
    lake.delete("media.start_frame = 24")
    assert lake.shots(min_seconds=0, redo=True).deleted == 1 and spans(lake) == [(0, 14), (44, 49), (49, 61)]
    lake.delete("parent IS NOT NULL")
    assert lake.shots(min_seconds=2, redo=True).added == 0 and ids(lake.select()) == ["in/photo.jpg"]


def test_shots_follow_their_video(lake, tmp_path):
    lake.shots()
    lake.delete("media.start_frame = 49")
    lake_of(tmp_path, {"a.txt": "another caption"})
    assert spans(lake) == [(0, 14), (14, 44)] and len(lake.select("caption = 'a film'")) == 2
    _, report = lake_of(tmp_path, {"a.mp4": film(49, 12, seed=7)})
    assert "Removed 2 shots" in " ".join(report.notes) and ids(lake.select()) == ["in/a.mp4", "in/photo.jpg"]
    assert lake.shots().added == 2
    lake.delete("id = 'in/a.mp4'")
    lake_of(tmp_path, {"c.mp4": film(12, 12)})
    assert lake.shots().added == 2 and len(lake.select()) == 5
    (tmp_path / "in/c.mp4").unlink()
    packlake.ingest(tmp_path / "lake", tmp_path / "in", prune=True)
    assert spans(lake, "in/c.mp4") == [] and len(lake.select()) == 3


def test_shots_that_went_to_another_lake_stay_and_are_not_doubled(lake, tmp_path):
    lake.shots()
    packlake.export(lake.select(), tmp_path / "exported", to="lake")
    packlake.ingest(tmp_path / "merged", tmp_path / "lake")
    for other in map(packlake.open, (tmp_path / "exported", tmp_path / "merged")):
        packlake.ingest(other._storage.root, write(tmp_path / "more", {"b.mp4": film(12)}))
        assert other.shots(redo=True).added == 1 and other.shots().removed == 0
        assert ids(other.select("source = 'in'")) == ids(lake.select()) and len(other.select()) == 5


def test_an_undeleted_video_gets_its_shots_back(lake, tmp_path):
    lake.shots()
    lake.annotate(set={"caption": "'mine'"}, where="parent IS NOT NULL")
    lake.delete("id = 'in/a.mp4' OR media.start_frame = 49")
    packlake.ingest(tmp_path / "lake", tmp_path / "in", undelete=True)
    assert lake.select("kind = 'video'").to_polars()["caption"].to_list() == ["mine"] * 2
    assert column(lake, "shots")["a.mp4"] == 2 and lake.shots().other_lengths == 0
    assert lake.shots(min_seconds=1.1, redo=True).deleted == 1


def test_a_range_that_grows_under_its_key_is_cut_again(tmp_path):
    write(tmp_path, {"a.mp4": film(14, 30, 5, 12)})
    for end, found in ((1.4, 1), (4.4, 2)):
        write(tmp_path, {"l.csv": f"path,name,from,to\na.mp4,x,0,{end}\n"})
        packlake.ingest(tmp_path / "lake", tmp_path / "l.csv", start="from", end="to", key="name")
        assert packlake.open(tmp_path / "lake").shots().added == found


@pytest.mark.parametrize("media", [True, False])
def test_a_video_that_joins_its_exported_shots_counts_as_cut_and_brings_their_bytes(lake, tmp_path, media):
    lake.shots()
    packlake.export(lake.select(), tmp_path / "exported", to="lake", media=media)
    packlake.ingest(tmp_path / "exported", tmp_path / "in")
    other = packlake.open(tmp_path / "exported")
    assert ids(other.select()) == ids(lake.select()) and column(other, "shots")["a.mp4"] == 3
    ours, theirs = (Dataset(one.select("kind = 'video'"), size=16, clips=Clips(5)) for one in (lake, other))
    assert all(torch.equal(a["pixels"], b["pixels"]) for a, b in zip(ours, theirs, strict=True))


def test_a_renamed_video_takes_its_shots_along(lake):
    lake.shots()
    lake.delete("media.start_frame = 49")

    def rename(edit):
        for file in edit.snapshot.files:
            rows = [row | {"id": "in/b.mp4"} if row["id"] == "in/a.mp4" else row for row in edit.read(file).to_pylist()]
            edit.replace(file, pa.Table.from_pylist(rows, edit.schema))

    IndexWriter(lake._storage).transact("ingest", rename)
    assert lake.shots(min_seconds=1.1, redo=True).deleted == 1
    assert ids(lake.select("parent = 'in/b.mp4'")) == ["in/b.mp4#shot-000000-000014", "in/b.mp4#shot-000014-000044"]


def test_ranges_are_cut_and_attached_videos_follow(tmp_path):
    grey = [np.full((64, 96, 3), 4 * number, np.uint8) for number in range(61)]
    files = {"a.mp4": film(14, 30, 5, 12), "depth.mp4": encode_video(grey, fps=10)}
    rows = [{"path": "a.mp4", "control_path": "depth.mp4", "from": 0.2, "to": 3.0}]
    write(tmp_path / "in", files | {"list.jsonl": json.dumps(rows[0])})
    packlake.ingest(tmp_path / "lake", tmp_path / "in/list.jsonl", start="from", end="to")
    lake = packlake.open(tmp_path / "lake")
    (parent,) = ids(lake.select())
    lake.shots()
    assert spans(lake, parent) == [(2, 14), (14, 30)]
    for batch in Dataset(lake.select(), size=16, clips=Clips(5), columns=["control"], dtype=torch.uint8):
        first = batch["geometry"]["start_frame"].item()
        assert first in (2, 14)
        assert np.abs(batch["control"].float().mean(dim=(0, 1, 3, 4)).numpy() - 4 * (first + np.arange(5))).max() < 2.1


def test_it_resumes_names_bad_videos_and_passes_over_changed_ones(tmp_path, monkeypatch, cli):
    lake, _ = lake_of(tmp_path, {f"{n}.mp4": film(12, 12, seed=2 * n) for n in range(4)} | {"4.mp4": film(3)})
    real = shots._commit

    def meanwhile(*arguments):
        monkeypatch.setattr(shots, "_commit", real)
        lake_of(tmp_path, {"1.mp4": film(12, 12, 12)})
        real(*arguments)
        raise KeyboardInterrupt

    monkeypatch.setattr(shots, "_TASK_FRAMES_PER_CORE", 100)
    monkeypatch.setattr(shots, "_commit", meanwhile)
    monkeypatch.setattr(results, "COMMIT_SECONDS", 0)
    with pytest.raises(KeyboardInterrupt):
        lake.shots(threads=1)
    assert [key for key, count in column(lake, "shots").items() if count] == ["0.mp4"]
    assert lake.shots(where="key = '2.mp4'").videos == 1
    damage(tmp_path / "lake", "in/3.mp4")
    report = json.loads(cli("shots", tmp_path / "lake", "--json", code=1).stdout)
    assert (report["done_before"], report["added"], report["without_shots"]) == (2, 3, ["in/4.mp4"])
    assert list(report["failed"]) == ["in/3.mp4"] and ids(lake.select("parent IS NULL")) == ["in/3.mp4"]


def test_a_video_is_no_duplicate_of_its_only_shot(tmp_path):
    lake, _ = lake_of(tmp_path, {"a.mp4": film(12)})
    lake.shots()
    lake.dedupe()
    assert ids(lake.select("duplicate_best")) == ["in/a.mp4#shot-000000-000012"]


def test_bad_settings_and_users_columns_are_refused(tmp_path):
    lake, _ = lake_of(tmp_path, {"a.mp4": film(12), "a.json": {"shots": 3}})
    for options, words in (({"min_seconds": -1}, "min-seconds"), ({"max_seconds": 0.5}, "less than"), ({}, "--drop")):
        with pytest.raises(PacklakeError, match=words):
            lake.shots(**options)
    assert len(lake.select()) == 1
