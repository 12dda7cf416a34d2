"""A range leaves the lake as a file of exactly its frames, with its sound; into another lake, as a range."""

import io
import itertools
from fractions import Fraction
from functools import partial

import av
import numpy as np
import pyarrow.parquet as pq
import pytest
from fixtures import damage, write
from sound_fixtures import lag_and_likeness, sounding_video
from video_fixtures import (
    Video,
    encode_animation,
    encode_video,
    grey_frames,
    grey_number,
    moving_frames,
    plain_decode,
    psnr,
)
from view.client import viewing

import packlake
from packlake import PacklakeError
from packlake._export import samples
from packlake._media.video.encode.cut import cut_video

SCENE = moving_frames(24)
HDR = {"colorspace": 9, "color_trc": 16, "color_primaries": 9}
VIDEOS = {
    "open GOP": partial(encode_video, SCENE, gop=8, options={"x264-params": "open-gop=1"}, fps=Fraction(30000, 1001)),
    "uneven": partial(encode_video, SCENE, fps=1000, stamps=list(itertools.accumulate([0, *[20, 70, 40] * 8]))),
    "odd size": partial(encode_video, moving_frames(24, 95, 63), codec="vp9", container="webm"),
    "anamorphic": partial(encode_video, SCENE, pixel_aspect=Fraction(4, 3), rotation=90),
    "full range": partial(encode_video, SCENE, colour={"colorspace": 1, "color_range": 2}),
    "HDR": partial(encode_video, SCENE, pixel_format="yuv420p10le", colour=HDR),
    "RGB": partial(encode_video, SCENE, codec="ffv1", container="mkv", pixel_format="bgr0"),
    "animation": partial(encode_animation, SCENE, "png"),
    **{
        f"turned {turn} {mirrored}": partial(encode_video, SCENE, rotation=turn, mirrored=mirrored)
        for turn, mirrored in itertools.product((0, 90, 180, -90), (False, True))
    },
}


def cut(video, first, stop):
    seconds, file = np.append(video.index.seconds, video.info.duration), io.BytesIO()
    size, duration = (video.info.width, video.info.height), seconds[stop] - seconds[first]
    cut_video(video.read, video.index.of_range(first, stop - first), size, duration, file)
    return file.getvalue(), duration


@pytest.mark.parametrize("name", VIDEOS)
def test_a_cut_shows_the_same_frames_at_the_same_times(name):
    video = Video(VIDEOS[name]())
    for first, stop in [(7, 18), (23, 24)]:
        data, duration = cut(video, first, stop)
        part = Video(data)
        assert len(plain_decode(data)) == part.info.frames == stop - first
        assert (part.whole, part.info.hdr) == (video.whole, video.info.hdr)
        assert part.info.duration == pytest.approx(duration, abs=1e-4)
        assert part.index.seconds == pytest.approx(
            video.index.seconds[first:stop] - video.index.seconds[first], abs=1e-4
        )
        assert psnr(part.clip(range(stop - first)), video.clip(range(first, stop))) > (30 if name == "HDR" else 36)


@pytest.mark.parametrize("later", [{"colorspace": 6}, {"colorspace": 1, "color_range": 2}])
def test_a_cut_across_joined_recordings_keeps_the_colours_of_both(later):
    green = [np.full((64, 96, 3), (20, 220, 40), np.uint8)] * 8
    recordings = [encode_video(green, container="ts", colour=tags) for tags in ({"colorspace": 1}, later)]
    for order in (recordings, recordings[::-1]):
        part = Video(cut(Video(b"".join(order)), 5, 11)[0])
        assert np.abs(part.clip(range(6)).astype(int) - green[0]).max() <= 7


@pytest.mark.parametrize("options", [{"layout": "stereo"}, {"container": "webm", "codec": "libopus"}, {"rate": 44100}])
def test_a_cut_has_the_sound_of_its_frames(options):
    data, duration = cut(Video(sounding_video(**options)), 13, 38)
    with av.open(io.BytesIO(data)) as source:
        stream = source.streams.audio[0]
        frames = list(source.decode(stream))
        assert float(stream.duration * stream.time_base) == pytest.approx(duration, abs=0.002) and frames[0].time == 0
    sound, rate = np.concatenate([frame.to_ndarray() for frame in frames], axis=1), frames[0].sample_rate
    assert len(sound) == (2 if "layout" in options else 1)
    for channel, samples_of_channel in enumerate(sound):
        lag, likeness = lag_and_likeness(samples_of_channel[: rate // 5], 13 / 25, rate, channel)
        assert abs(lag) < 1 and likeness > 0.95


def numbers(data):
    return [grey_number(picture) for picture in plain_decode(data)]


EXPECTED = [list(range(5, 15)), list(range(45, 50))]


@pytest.fixture(scope="module")
def lake(tmp_path_factory):
    """Two ranges of one video, which has a control video."""
    folder = write(
        tmp_path_factory.mktemp("cuts"), {"v.mkv": sounding_video("mkv"), "c.mp4": encode_video(grey_frames(50))}
    )
    rows = [{"video": "v.mkv", "control_path": "c.mp4", "clips": [[0.2, 0.6], [1.8, 2]], "caption": ["one", "two"]}]
    packlake.ingest(folder / "lake", rows, source="s", root=folder)
    return packlake.open(folder / "lake")


@pytest.mark.parametrize("to", ["folder", "webdataset", "parquet"])
def test_exported_ranges_come_back_as_whole_videos(lake, tmp_path, to):
    packlake.export(lake, tmp_path / "out", to=to)
    assert packlake.ingest(tmp_path / "back", tmp_path / "out/s").added == 2
    back = packlake.open(tmp_path / "back")
    rows = back.sql(
        "SELECT id, caption, frames, control.frames, has_audio, media.start_frame FROM samples ORDER BY id"
    ).rows()
    assert rows == [("s/v.mkv#0.2-0.6", "one", 10, 10, True, None), ("s/v.mkv#1.8-2", "two", 5, 5, True, None)]
    assert [numbers(back.read(row[0])) for row in rows] == [numbers(lake.read(row[0])) for row in rows] == EXPECTED
    if to == "parquet":
        facts = "hash", "bytes", "format"
        exported = pq.read_table(tmp_path / "out/s/00000.parquet", columns=list(facts)).to_pylist()
        assert exported == back.sql(f"SELECT {', '.join(facts)} FROM samples ORDER BY id").to_dicts()


def test_an_exported_lake_has_each_file_once(lake, tmp_path, monkeypatch):
    monkeypatch.setattr(samples, "SHARD_ROWS", 1)
    report = packlake.export(lake, tmp_path / "out", to="lake")
    out = packlake.open(tmp_path / "out")
    query = "SELECT id, hash, frames, media.start_frame, control.start_frame AS b FROM samples ORDER BY id"
    assert out.sql(query).equals(lake.sql(query)) and not out.verify().damaged
    stored = pq.read_table(list((tmp_path / "out/packs").rglob("*.parquet"))).to_pylist()
    assert sorted(row["kind"] for row in stored) == ["frame_index", "frame_index", "video", "video"]
    assert report.bytes == sum(len(row["media"]) for row in stored if row["kind"] == "video")
    assert numbers(out.read("s/v.mkv#1.8-2")) == EXPECTED[1]


def test_damage_inside_a_range_is_named(tmp_path):
    write(tmp_path, {"v.mp4": encode_video(moving_frames(24))})
    packlake.ingest(tmp_path / "lake", [{"video": "v.mp4", "clips": [[0, 0.9]]}], source="s", root=tmp_path)
    damage(tmp_path / "lake", "s/v.mp4#0-0.9")
    with pytest.raises(PacklakeError, match=r'"s/v.mp4#0-0.9" is damaged'):
        packlake.export(packlake.open(tmp_path / "lake"), tmp_path / "out", to="folder")


def test_the_viewer_shows_and_saves_only_the_range(lake):
    with viewing(lake) as client:
        first, second = client.samples()
        assert first["stamp"] != second["stamp"] and grey_number(client.picture(second["id"])) in EXPECTED[1]
        assert grey_number(client.picture(second["id"], frame=1)) == 46
        assert not any(blob["playable"] for blob in client.json("/sample", id=first["id"])["blobs"])
        assert numbers(client.get("/blob", id=first["id"], part=0, h264=1).body) == pytest.approx(EXPECTED[0], abs=1)
        saved = client.get("/blob", id=first["id"])
        assert numbers(saved.body) == EXPECTED[0] and "0.2-0.6.mp4" in saved.headers["Content-Disposition"]
