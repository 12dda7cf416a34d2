import numpy as np
import pytest
import torch
from batches import plain, rows
from fixtures import AWKWARD, column, counts, damage, encoded, lake_of, psnr
from PIL import Image
from video_fixtures import (
    encode_animation,
    encode_video,
    grey_frames,
    grey_number,
    moving_frames,
    plain_crop,
    plain_decode,
)

import packlake
from packlake import Buckets, Clips, Column, Dataset, Loader, PacklakeError
from packlake._load.stages import read
from packlake._plan.crop import Crop

pytestmark = pytest.mark.filterwarnings("ignore:There is no caption")


@pytest.fixture(scope="module")
def awkward(tmp_path_factory):
    path = tmp_path_factory.mktemp("videos") / "lake"
    report = packlake.ingest(path, AWKWARD / "videos")
    return packlake.open(path), report


def clips_of(lake, key, clips, **options):
    selection = lake.select(f"key = '{key}'")
    return list(Loader(Dataset(selection, clips=clips, dtype=torch.uint8, shuffle=False, **{"size": 32} | options)))


def numbers(clip):
    return [grey_number(frame.numpy()) for frame in clip.unbind(1)]


def test_awkward_videos_are_measured_or_rejected(awkward):
    lake, report = awkward
    assert sorted(name.rsplit("/")[-1] for name, _ in report.rejected) == ["audio_only.mp4", "unfinished_download.mp4"]
    frames, widths = column(lake, "frames"), column(lake, "width")
    assert [frames[key] for key in ("cut_by_stream_copy.mp4", "transport_stream.ts", "vp8.webm")] == [87, 100, 100]
    assert (widths["anamorphic.mp4"], widths["odd_size.webm"]) == (192, 827)
    row = lake.sql("SELECT kind, format, codec, hdr, fps, duration FROM samples WHERE key = 'vp8.webm'").row(0)
    assert row == ("video", "webm", "vp8", False, 25, 4)


@pytest.mark.parametrize(
    ("key", "first"), [("transport_stream.ts", 0), ("vp8.webm", 0), ("cut_by_stream_copy.mp4", 13)]
)
def test_a_window_from_any_start_is_exact(awkward, key, first):
    batches = clips_of(awkward[0], key, Clips(5, window="slide", stride=1))
    assert len(batches) == 96 - first
    for start, batch in enumerate(batches):
        assert numbers(batch["pixels"][0]) == list(range(first + start, first + start + 5))
        assert (batch["geometry"]["start_frame"].item(), batch["geometry"]["fps"].item()) == (start, 25)


def test_start_frame_counts_the_files_frames_also_without_pixels(awkward):
    selection, clips = awkward[0].select("key = 'variable_rate.mp4'"), Clips(3, fps=10, window="chunk")
    for media in ({}, {"media": None}):
        batches = Dataset(selection, size=32, clips=clips, shuffle=False, **media)
        assert [batch["geometry"]["start_frame"].item() for batch in batches][:5] == [0, 9, 18, 27, 32]


def test_retiming(awkward):
    lake, _ = awkward
    for clips in (Clips(89), Clips(89, fps=16)):
        assert numbers(clips_of(lake, "exactly_89_frames.mp4", clips)[0]["pixels"][0]) == list(range(89))
    (batch,) = clips_of(lake, "variable_rate.mp4", Clips(40, fps=10))
    assert numbers(batch["pixels"][0]) == [*range(0, 30, 3), *range(30, 60)] and batch["geometry"]["fps"] == 10
    assert numbers(clips_of(lake, "variable_rate.mp4", Clips(60))[0]["pixels"][0]) == list(range(60))
    (batch,) = clips_of(lake, "vp8.webm", Clips(4, frame_step=3, window="middle"))
    assert numbers(batch["pixels"][0]) == [45, 48, 51, 54] and batch["geometry"]["fps"].item() == pytest.approx(25 / 3)


@pytest.mark.parametrize("key", ["bt709.mp4", "full_range.webm"])
def test_colour(awkward, key):
    pixels = clips_of(awkward[0], key, Clips(3))[0]["pixels"][0].permute(1, 2, 3, 0)
    assert (pixels - torch.tensor([200, 60, 30])).abs().max() <= 3


def test_random_windows_are_fresh_each_epoch_and_resume_exactly(awkward):
    def loader():
        clips = Clips(9, window="random")
        return Loader(
            Dataset(awkward[0].select("frames = 100"), size=16, clips=clips, crop="random", dtype=torch.uint8), epochs=6
        )

    first = loader()
    steps = [(batch, first.state_dict()) for batch in first]
    starts = [batch["geometry"]["start_frame"].item() for batch, _ in steps]
    assert len(set(starts)) > 8 and [numbers(batch["pixels"][0])[0] for batch, _ in steps] == starts
    second = loader()
    second.load_state_dict(steps[4][1])
    assert plain(list(second)) == plain([batch for batch, _ in steps[5:]])


def test_images_and_videos_share_a_run_and_what_is_left_out_is_counted(tmp_path):
    lake, _ = lake_of(
        tmp_path, {"a.jpg": 1, "long.mp4": encode_video(grey_frames(20)), "short.mp4": encode_video(grey_frames(3))}
    )
    dataset = Dataset(lake.select(), size=16, batch_size=4, clips=Clips([1, 9], window="chunk"))
    found = {batch["pixels"].shape[2]: sorted(batch["id"]) for batch in dataset}
    assert found == {1: ["in/a.jpg", *["in/short.mp4"] * 3], 9: ["in/long.mp4"] * 2}
    assert (dataset.explain().buckets, dataset.explain().repeated) == ({"16x16": 4, "16x16x9": 2}, 0)
    with pytest.warns(UserWarning, match="an image.*fewer than 9 frames"):
        assert Dataset(lake.select(), size=16, clips=Clips(9)).explain().used == 1
    with pytest.warns(UserWarning, match="2: a video, and clips= is not set"):
        assert [batch["pixels"].shape for batch in Dataset(lake.select(), size=16)] == [(1, 3, 16, 16)]


def test_one_crop_for_all_frames_and_for_the_control_video(tmp_path):
    frames = moving_frames(30, 128, 64)
    files = {"a.mp4": encode_video(frames), "control/a.mkv": encode_video(frames, container="mkv", gop=7)}
    lake, _ = lake_of(tmp_path, files | {"mask/a.png": 1}, attach={"control": "control", "mask": "mask"})
    lake_of(tmp_path, {"a.txt": "an update that does not name the control again"}, source="in")
    columns = ["control", Column("mask", mode="L")]
    options = {"size": 40, "crop": "random", "flip": True, "columns": columns, "dtype": torch.uint8}
    dataset = Dataset(lake.select("key = 'a.mp4'"), clips=Clips(5, window="chunk"), batch_size=2, **options)
    decoded = {"pixels": plain_decode(files["a.mp4"]), "control": plain_decode(files["control/a.mkv"])}
    for batch, place in rows(dataset):
        where = {name: values[place].item() for name, values in batch["geometry"].items()}
        crop = Crop(80, 40, where["left"], where["top"], 40, 40, where["flipped"])
        assert batch["mask"].shape == (2, 1, 1, 40, 40)
        for name, source in decoded.items():
            expected = np.stack([plain_crop(frame, crop) for frame in source[where["start_frame"] :][:5]])
            assert psnr(batch[name][place].permute(1, 2, 3, 0).numpy(), expected) >= 38


def test_only_the_windows_bytes_are_read_and_checked(tmp_path, monkeypatch):
    data = encode_video(moving_frames(240), gop=12)
    lake, _ = lake_of(tmp_path, {"a.mp4": data})
    sizes, real = [], read.read_byte_range
    monkeypatch.setattr(read, "read_byte_range", lambda *arguments: sizes.append(arguments[-1]) or real(*arguments))
    clips_of(lake, "a.mp4", Clips(9, window="middle"))
    assert 0 < sum(sizes) < len(data) / 8
    damage(tmp_path / "lake", "in/a.mp4")
    assert not clips_of(lake, "a.mp4", Clips(9))[0]["failed"].any()
    with pytest.raises(PacklakeError, match="checksum"):
        clips_of(lake, "a.mp4", Clips(240))


def test_animations_and_folders_of_frames_on_request(tmp_path):
    files = {f"walk/{n}.png": encoded(Image.fromarray(frame), "png") for n, frame in enumerate(grey_frames(12))}
    files |= {"walk.txt": "a walk", "wave.gif": encode_animation(grey_frames(6), "gif"), "still.jpg": 1}
    lake, _ = lake_of(tmp_path, files, animations=True, frame_folders_fps=8)
    assert lake.sql("SELECT key, kind, frames, fps, caption FROM samples ORDER BY key").rows() == [
        ("still.jpg", "image", 1, None, None),
        ("walk", "video", 12, 8, "a walk"),
        ("wave.gif", "video", 6, 25, None),
    ]
    assert numbers(clips_of(lake, "walk", Clips(12))[0]["pixels"][0]) == list(range(12))
    assert numbers(clips_of(lake, "wave.gif", Clips(6))[0]["pixels"][0]) == list(range(6))
    assert counts(packlake.ingest(tmp_path / "plain", tmp_path / "in")) == (14, 0, 0)


def test_a_file_past_the_limit_is_refused_unread(tmp_path):
    (tmp_path / "in").mkdir()
    with open(tmp_path / "in/huge.mp4", "wb") as file:
        file.truncate(5 << 30)
    assert "the limit is 1,024 MiB" in packlake.ingest(tmp_path / "lake", tmp_path / "in").rejected[0].reason


def test_preprocess_equals_training(awkward):
    settings = {"size": Buckets(48), "clips": Clips([9, 17], window="middle", fps=12)}
    (batch,) = Dataset(awkward[0].select("key = 'transport_stream.ts'"), **settings)
    alone = packlake.preprocess(AWKWARD / "videos/transport_stream.ts", **settings)
    assert torch.equal(alone["pixels"], batch["pixels"][0])
    assert alone["geometry"] == {name: values[0] for name, values in batch["geometry"].items()}
    with pytest.raises(PacklakeError, match="gives 3 frames"):
        packlake.preprocess(AWKWARD / "videos/bt709.mp4", **settings)


def test_real_videos(data_dir, tmp_path):
    assert packlake.ingest(tmp_path / "lake", data_dir / "videos").added == 8
    lake = packlake.open(tmp_path / "lake")
    assert sorted(column(lake, "frames").values()) == [30, 58, 60, 90, 96, 132, 250, 1189]
    assert lake.sql("SELECT codec FROM samples WHERE hdr").rows() == [("av1",)]
    batches = list(Loader(Dataset(lake.select(), size=Buckets(128), clips=Clips(5, window="random", fps=8))))
    assert len(batches) == 8 and not any(batch["failed"].any() for batch in batches)
