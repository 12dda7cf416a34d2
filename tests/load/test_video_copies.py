import numpy as np
import pytest
import torch
from batches import plain
from fixtures import column, lake_of, psnr, write
from PIL import Image
from video_fixtures import encode_animation, encode_video, moving_frames

import packlake
from packlake import Clips, Dataset, PacklakeError
from packlake._lake.store.videos import open_video

pytestmark = pytest.mark.filterwarnings("ignore:There is no caption")


def footage(count, seed=0):
    """Soft enough for a copy to keep, and fast enough for no frame to pass for its neighbour."""
    return [np.asarray(Image.fromarray(frame).resize((170, 96))) for frame in moving_frames(count, 40, 24, seed=seed)]


def assert_alike(lake, *, decibels=32, **options):
    copied, original = (
        Dataset(lake.select(), media=media, dtype=torch.uint8, **options) for media in ("small", "media")
    )
    for ours, theirs in zip(copied, original, strict=True):
        assert plain(ours | {"pixels": None}) == plain(theirs | {"pixels": None})
        assert decibels < psnr(ours["pixels"], theirs["pixels"]) < 90, ours["id"]
        assert abs(ours["pixels"].float().mean() - theirs["pixels"].float().mean()) < 0.7, ours["id"]


def test_copies_have_the_same_frames_times_turn_and_colours(tmp_path):
    frames, deep = footage(30), {"colorspace": 9, "color_trc": 18, "color_primaries": 9}
    files = {
        "plain.mp4": encode_video(frames, gop=250),
        "uneven.mkv": encode_video(frames, container="mkv", fps=50, stamps=np.cumsum([1, 1, 5] * 10).tolist()),
        "turned.mp4": encode_video(frames[:9], rotation=90),
        "hdr.mp4": encode_video(frames[:9], pixel_format="yuv420p10le", colour=deep),
        "loop.webp": encode_animation(frames[:9], "webp", 70),
        "clear.png": encode_animation([np.dstack([frame, frame[..., 0]]) for frame in frames[:9]], "png"),
        "tiny.mp4": encode_video(moving_frames(9, 48, 48)),
    }
    lake, _ = lake_of(tmp_path, files, animations=True)
    report = lake.shrink(56)
    assert (report.made, report.transparent, report.not_smaller) == (5, 1, 1)
    rows = lake.select()._rows.read(["key", "small", "media", "_frame_index"]).to_pylist()
    for row in (row for row in rows if row["small"]):
        copy, original = (open_video(lake._storage, row, row[name]) for name in ("small", "media"))
        assert (row["small"]["width"], row["small"]["height"]) == ((56, 99) if "turned" in row["key"] else (99, 56))
        assert copy.seconds.tolist() == original.seconds.tolist()
        assert max(np.arange(copy.frames) - copy.take("start", range(copy.frames))) < 12
    lake.delete("small IS NULL")
    assert_alike(lake, size=56, crop="random", flip=True, clips=Clips(5, window="chunk"))
    assert_alike(lake, size=40, clips=Clips(3, window="random", fps=9))
    version = lake.version
    assert lake.shrink(56).done_before == 5 and lake.version == version


def test_ranges_share_one_copy_whenever_they_are_added(tmp_path):
    lake, _ = lake_of(tmp_path, {"a.mp4": encode_video(footage(14) + footage(14, 1), fps=10), "photo.jpg": 0})
    lake.delete("kind = 'image'")
    assert lake.shrink(56, where="kind = 'image'").made == 0
    lake.shots()
    report = lake.shrink(56)
    assert (report.made, report.original_bytes) == (3, column(lake, "bytes")["a.mp4"])
    lake.shots(min_seconds=0.5, max_seconds=0.7, redo=True)
    rows = [{"key": "part", "video": str(tmp_path / "in/a.mp4"), "from": 0.3, "to": 1.2}]
    packlake.ingest(tmp_path / "lake", rows, source="list", start="from", end="to")
    report = lake.shrink(56)
    assert (report.made, report.done_before, report.copy_bytes) == (1, 5, 0)
    assert len({(copy["pack"], copy["offset"]) for copy in column(lake, "small").values()}) == 1
    assert lake.shrink(48).made == 6
    assert {len(one) for one in lake.select()._rows.read(["_frame_index"])["_frame_index"].to_pylist()} == {2}
    lake.compact()
    lake.vacuum(keep_days=0)
    assert_alike(lake, size=48, clips=Clips(5, window="middle"))


def test_a_copy_can_cover_the_size_inside_the_borders(tmp_path):
    lake, _ = lake_of(
        tmp_path, {"a.mp4": encode_video([np.pad(frame, ((22, 26), (0, 0), (0, 0))) for frame in footage(5)])}
    )
    lake.measure()
    lake.shrink(56, trim_borders=True)
    assert_alike(lake, size=56, clips=Clips(5), trim_borders=True, decibels=30)


def test_cache_keys_tell_a_copy_s_pixels_from_the_original_s(tmp_path):
    lake, _ = lake_of(tmp_path, {"a.mp4": encode_video(footage(5))})
    calls = []

    def dataset(**options):
        return Dataset(lake.select(), size=48, clips=Clips(5), media="small", **options)

    def derive():
        packlake.derive(
            dataset(), lambda batch: calls.append(1) or batch["pixels"].half(), name="vae", revision="1", on="pixels"
        )

    for count, (size, quality) in enumerate([(40, 90), (48, 90), (48, 50)], 1):  # the first is too small to be read
        lake.shrink(size, quality=quality)
        with pytest.raises(PacklakeError, match="vae"):
            dataset(derived={"vae": "1"})
        derive()
        (batch,) = dataset(derived={"vae": "1"})
        assert len(calls) == count and batch["vae"].equal(batch["pixels"].half())


def test_the_end_of_a_long_video_in_a_bucket(tmp_path, s3_url, s3_options, monkeypatch):
    monkeypatch.setattr("packlake._media.video.decode.clip._PIECE_FRAMES", 900)
    frames = moving_frames(1, 48, 32) * 2100 + [frame[:32, :48] for frame in footage(40)]
    packlake.ingest(s3_url, write(tmp_path / "in", {"a.mp4": encode_video(frames)}), storage_options=s3_options)
    lake = packlake.open(s3_url, storage_options=s3_options)
    assert lake.shrink(24).made == 1 and lake.shots().added == 2
    lake.delete("media.start_frame = 0")
    assert lake.sql("SELECT small.start_frame, small.frames FROM samples WHERE parent NOT NULL").rows() == [(2100, 40)]
    assert_alike(lake, size=24, clips=Clips(5, window="random", fps=10), decibels=28)
