"""A range's frames are those of a plain sequential decode, and every part of packlake takes it as a sample."""

import io
import itertools
from fractions import Fraction

import av
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from deltalake import DeltaTable
from fixtures import column, damage, lake_of, write
from video_fixtures import copy_stream, encode_video, grey_frames, grey_number, moving_frames, plain_decode, psnr

import packlake
from packlake import Clips, Column, Dataset
from packlake._lake.index.commits import IndexWriter

pytestmark = pytest.mark.filterwarnings("ignore:There is no caption")

SCENE = moving_frames(48)
UNEVEN = list(itertools.accumulate([0, *np.random.default_rng(0).choice([20, 40, 70], 47).tolist()]))
OPEN_GOP = {"x264-params": "scenecut=0:b-adapt=0:bframes=3:open-gop=1"}
VIDEOS = {
    "open.mp4": lambda: encode_video(SCENE, gop=10, options=OPEN_GOP, fps=Fraction(30000, 1001)),
    "open.ts": lambda: encode_video(SCENE, gop=10, options=OPEN_GOP, container="ts"),
    "hevc.mkv": lambda: encode_video(SCENE, gop=10, codec="hevc", container="mkv"),
    "uneven.mp4": lambda: encode_video(SCENE, gop=10, fps=1000, stamps=UNEVEN),
    "edited.mp4": lambda: copy_stream(encode_video(SCENE, gop=10), "mp4", hide_seconds=0.12),
}
SPANS = [(0, 6), (7, 19), (9, 14), (28, 45)]


def plain_times(data):
    with av.open(io.BytesIO(data)) as source:
        times = np.array([frame.time for frame in source.decode(video=0)])
    return times - times[0]


def epoch(selection, clips, size="96x64", **options):
    return list(Dataset(selection, clips=clips, size=size, dtype=torch.uint8, shuffle=False, batch_size=1, **options))


def pictures(batch, name="pixels"):
    return batch[name][0].permute(1, 2, 3, 0).numpy()


@pytest.fixture(scope="module")
def ranged(tmp_path_factory):
    """A lake with each video whole and with its `SPANS`, whose times are rounded to milliseconds; and the files."""
    folder, files = tmp_path_factory.mktemp("ranges"), {name: make() for name, make in VIDEOS.items()}
    lake, _ = lake_of(folder, files)
    rows = [
        {
            "video": folder / "in" / name,
            "a": round(times[first], 3),
            "b": round(times[stop], 3) if stop < len(times) else None,
        }
        | {"file": name, "first": first, "stop": stop}
        for name, times in ((name, plain_times(data)) for name, data in files.items())
        for first, stop in SPANS
    ]
    assert packlake.ingest(folder / "lake", rows, source="cut", start="a", end="b").added == len(rows)
    return lake, files


@pytest.mark.parametrize("name", VIDEOS)
def test_every_window_of_a_range_has_the_frames_of_a_plain_decode(ranged, name):
    lake, files = ranged
    plain, times = np.stack(plain_decode(files[name])), plain_times(files[name])
    (whole,) = epoch(lake.select(f"id = 'in/{name}'"), Clips(100, window="full", multiple=1))
    assert psnr(pictures(whole), plain) > 38
    cut = lake.select(f"source = 'cut' AND file = '{name}'")
    for row in cut.to_polars().iter_rows(named=True):
        assert (row["media"]["start_frame"], row["frames"]) == (row["first"], row["stop"] - row["first"])
        assert row["stop"] == len(times) or row["duration"] == pytest.approx(times[row["stop"]] - times[row["first"]])
    batches = epoch(cut, Clips(4, window="slide", stride=1))
    starts = [batch["geometry"]["start_frame"].item() for batch in batches]
    assert sorted(starts) == sorted(start for first, stop in SPANS for start in range(first, stop - 3))
    for batch, start in zip(batches, starts, strict=True):
        assert np.array_equal(pictures(batch), pictures(whole)[start : start + 4])
    without_pixels = epoch(cut, Clips(4, window="slide", stride=1), media=None)
    assert [batch["geometry"]["start_frame"].item() for batch in without_pixels] == starts
    for batch in epoch(cut, Clips(200, window="full", multiple=1, fps=60), columns=["first", "stop"]):
        first, stop = batch["first"].item(), batch["stop"].item()
        shown = np.searchsorted(times, times[first] + np.arange(len(pictures(batch))) / 60 + 0.0011, "right") - 1
        assert shown[-1] == stop - 1 and np.array_equal(pictures(batch), pictures(whole)[shown])


def grey_ranges(folder, *spans, **more):
    write(folder, {"v.mp4": encode_video(grey_frames(100, 32, 16))})
    rows = [{"video": folder / "v.mp4", "key": "x", "a": a, "b": b, **more} for a, b in spans]
    packlake.ingest(folder / "lake", rows, source="s", start="a", end="b", key="{a}", blob=list(more))
    return packlake.open(folder / "lake")


def numbers(batch, name="pixels"):
    return [grey_number(picture) for picture in pictures(batch, name)]


@pytest.mark.parametrize(
    ("control", "expected"),
    [
        ({"frames": grey_frames(100, 32, 16)}, [54, 55, 56]),  # that of the whole file
        ({"frames": grey_frames(120, 32, 16)[:80], "fps": 20}, [43, 44, 44]),
        ({"frames": grey_frames(10, 32, 16)}, [4, 5, 6]),  # one that was cut for the range
        ({"frames": grey_frames(9, 32, 16)}, [4, 5, 6]),
    ],
)
def test_an_attached_video_follows_a_range(tmp_path, control, expected):
    lake = grey_ranges(tmp_path, (2, 2.4), control=write(tmp_path, {"c.mp4": encode_video(**control)}) / "c.mp4")
    batch = epoch(lake.select(), Clips(3, window="slide", stride=4), "32x16", columns=[Column("control")])[1]
    assert (numbers(batch), numbers(batch, "control")) == ([54, 55, 56], expected)


def test_derive_measure_and_dedupe_tell_ranges_apart(tmp_path):
    lake = grey_ranges(tmp_path, (0, 1), (1, 2), (1.04, 2.04), (0.99, 1.99))
    settings = {"clips": Clips(5), "size": 16, "batch_size": 1, "dtype": torch.uint8, "shuffle": False}
    mean = lambda batch: batch["pixels"][:, :, 0].float().mean((1, 2, 3))  # noqa: E731
    report = packlake.derive(Dataset(lake.select(), **settings), mean, name="grey", revision="1", on="pixels")
    assert report.computed == 3  # two rows have the same frames
    cached = Dataset(lake.select(), **settings, media=None, derived={"grey": "1"})
    assert {batch["id"][0]: grey_number(batch["grey"].numpy()) for batch in cached} == {
        "s/0": 0,
        "s/1": 25,
        "s/0.99": 25,
        "s/1.04": 26,
    }
    lake.measure()
    brightness = column(lake, "brightness")
    assert brightness["0"] < brightness["1"] < brightness["1.04"]


def test_ranges_of_one_still_scene_are_no_duplicates_but_those_of_a_copy_are(tmp_path):
    still = moving_frames(1, 96, 64) * 40
    write(
        tmp_path,
        {"a.mp4": encode_video(still), "copy.mkv": encode_video(still, container="mkv", options={"crf": "22"})},
    )
    rows = [{"video": tmp_path / "a.mp4", "clips": [[0, 0.8], [0.8, 1.6]]}]
    packlake.ingest(tmp_path / "lake", rows, source="s")
    lake = packlake.open(tmp_path / "lake")
    lake.dedupe()
    assert all(column(lake, "duplicate_best").values())
    lake.annotate(set={"look": "[1.0, 0.5]::FLOAT[]"})
    assert lake.dedupe(by="look").duplicates == 0
    packlake.ingest(tmp_path / "lake", [{"video": tmp_path / "copy.mkv", "clips": [[0, 0.8]]}], source="t")
    lake.dedupe()
    assert not all(column(lake, "duplicate_best").values())


def formats(lake):
    properties = DeltaTable(lake._storage.path("index")).metadata().configuration
    return int(properties["packlake.minReaderVersion"]), int(properties["packlake.minWriterVersion"])


def test_format_3_lasts_as_long_as_a_range_and_the_bytes_as_long_as_their_last(tmp_path):
    lake, _ = lake_of(tmp_path, {"a.jpg": 1, "w.mp4": encode_video(grey_frames(9, 32, 16))})
    before, plain = lake.version, lake.select().to_polars()
    assert formats(lake) == (1, 1) and set(lake.sql("SELECT media.start_frame FROM samples").to_series()) == {None}
    grey_ranges(tmp_path, (0, 1), (1, 2), (3, 4))
    with_ranges = lake.version
    assert formats(lake) == (3, 3) and set(lake.diff(before)["change"]) == {"added"}
    lake.restore(before)
    assert lake.select().to_polars().equals(plain)
    lake.compact()
    assert formats(lake) == (1, 1)
    lake.restore(with_ranges)
    assert formats(lake) == (3, 3)
    lake.compact(rewrite_all=True)
    lake.delete("id = 's/0'")
    assert lake.compact().packs_replaced == 0  # the file is not copied again for one range
    lake.vacuum(keep_days=0)
    assert not lake.verify().damaged
    assert [numbers(batch) for batch in epoch(lake.select("source = 's'"), Clips(2), "32x16")] == [[25, 26], [75, 76]]
    lake.delete("source = 's'")
    lake.compact()
    lake.vacuum(keep_days=0)
    video = (tmp_path / "v.mp4").read_bytes()
    assert not any(video in pack.read_bytes() for pack in (tmp_path / "lake/packs").rglob("*.parquet"))
    assert formats(lake) == (1, 1) and "start_frame" not in str(DeltaTable(tmp_path / "lake/index").schema().to_json())


def test_the_first_range_may_come_after_other_files_of_its_commit(tmp_path):
    lake, _ = lake_of(tmp_path, {"v.mp4": encode_video(grey_frames(100, 32, 16))})

    def prepare(edit):
        edit.rewrite(edit.snapshot.files)
        (row,) = edit.read(*edit.snapshot.files).to_pylist()
        part = {"id": "in/part", "media": row["media"] | {"start_frame": 95, "frames": 5}}
        edit.append(pa.Table.from_pylist([row | part], edit.schema))

    IndexWriter(lake._storage).transact("test", prepare)
    files = list((tmp_path / "lake/index").glob("*.parquet"))
    assert sorted("start_frame" in pq.read_schema(file).field("media").type.names for file in files) == [0, 1, 1]
    assert [numbers(batch)[0] for batch in epoch(lake.select(), Clips(5), "32x16")] == [95, 0]


@pytest.mark.parametrize("link", [False, True])
def test_shots_follow_their_video_when_it_is_healed_or_has_moved(tmp_path, link):
    lake, _ = lake_of(tmp_path, {"v.mp4": encode_video(grey_frames(100, 32, 16))}, link=link)
    lake.shots(max_seconds=2)
    if link:
        (tmp_path / "in").rename(tmp_path / "moved")
    else:
        damage(tmp_path / "lake", "in/v.mp4")
    assert len(lake.verify().damaged) == 3
    source, version = tmp_path / ("moved" if link else "in"), lake.version
    packlake.ingest(tmp_path / "lake", source, source="in", link=link, dry_run=True)
    assert lake.version == version
    packlake.ingest(tmp_path / "lake", source, source="in", link=link)
    assert not lake.verify().damaged
    assert packlake.ingest(tmp_path / "lake", source, source="in", link=link).version == lake.version == version + 2
