from itertools import product

import numpy as np
import pytest
import torch
from fixtures import column, encoded, lake_of, psnr
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageDraw, ImageOps
from video_fixtures import encode_animation, encode_video, moving_frames

import packlake
from packlake import Buckets, Clips, Dataset, PacklakeError
from packlake._derive import measure
from packlake._media.measures import measure_image
from packlake._plan.borders import in_whole_pictures, inner_sizes
from packlake._plan.crop import covering_crops

pytestmark = pytest.mark.filterwarnings("ignore:There is no caption")


def scene(width, height):
    return Image.fromarray(moving_frames(1, 80, 60)[0]).resize((width, height), Image.Resampling.BICUBIC)


def borders(lake):
    return {key: tuple(sides) for key, *sides in lake.sql("SELECT key, COLUMNS('^border_') FROM samples").rows()}


def test_bars_are_found_to_the_pixel_and_a_black_backdrop_is_none(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    backdrop, night = Image.new("RGB", (300, 200)), scene(300, 200)
    ImageDraw.Draw(backdrop).ellipse((60, 30, 240, 170), "white")
    night.paste(0, (0, 0, 300, 50))
    ImageDraw.Draw(night).ellipse((100, 20, 200, 120), "white")
    frames = [np.pad(frame, ((10, 14), (0, 0), (0, 0))) for frame in moving_frames(9)]
    files = {
        "box.png": encoded(ImageOps.expand(scene(400, 300), (7, 31, 0, 50)), "png"),
        "grey_bars.jpg": encoded(ImageOps.expand(scene(400, 300), (45, 0), (16, 16, 16)), quality=40),
        "thin.jpg": encoded(ImageOps.expand(scene(1200, 900), (0, 3))),
        "turned.jpg": encoded(ImageOps.expand(scene(400, 300), (0, 32, 0, 0)), exif=exif),
        "dark_edge.png": encoded(ImageOps.expand(night, (0, 30)), "png"),
        "backdrop.png": encoded(backdrop, "png"),
        "black.png": encoded(Image.new("RGB", (64, 64)), "png"),
        "plain.jpg": 0,
        "wide.mp4": encode_video(frames),
        "turned.mp4": encode_video(frames, rotation=90),
    }
    lake, _ = lake_of(tmp_path, files)
    lake.measure()
    assert borders(lake) == dict.fromkeys(files, (0, 0, 0, 0)) | {
        "box.png": (7, 31, 0, 50),
        "grey_bars.jpg": (45, 0, 45, 0),
        "thin.jpg": (0, 3, 0, 3),
        "turned.jpg": (0, 0, 32, 0),
        "dark_edge.png": (0, 30, 0, 30),
        "wide.mp4": (0, 10, 0, 14),
        "turned.mp4": (10, 0, 14, 0),
    }


def test_real_photos_have_no_bars_until_they_get_some(data_dir):
    for path in sorted((data_dir / "photos/coco").rglob("*.jpg"))[:12]:
        photo = Image.open(path).convert("RGB")
        assert measure_image(path.read_bytes(), *photo.size).borders == (0, 0, 0, 0), path
        boxed = ImageOps.expand(photo, (0, 61))
        found = measure_image(encoded(boxed, quality=75), *boxed.size).borders
        assert np.abs(np.subtract(found, (0, 62, 0, 62))).max() <= 1, (path, found)


def test_still_stretches_are_found_through_grain_and_keyframes(tmp_path):
    frames, grain = moving_frames(20, 256, 144), np.random.default_rng(0)
    paused = frames[:10] + frames[10:11] * 25 + frames[11:15] + frames[15:16] * 5 + frames[16:]
    grainy = [(frame + grain.normal(0, 2, (144, 256, 1))).clip(0, 255).astype(np.uint8) for frame in paused]
    files = {
        "paused.mp4": encode_video(grainy),
        "moving.mp4": encode_video(frames),
        "short.mp4": encode_video(frames[:1] * 5),
        "slides.gif": encode_animation(frames[:3], "gif", [100, 2000, 100]),
        "photo.jpg": 0,
    }
    lake, _ = lake_of(tmp_path, files, animations=True)
    lake.measure()
    assert {
        key: rest for key, *rest in lake.sql("SELECT key, stills, longest_still, still_share FROM samples").rows()
    } == {
        "paused.mp4": [[{"start": 0.4, "stop": 1.4}], 1.0, round(25 / 48, 3)],
        "moving.mp4": [[], 0, 0],
        "short.mp4": [[{"start": 0, "stop": 0.2}], 0.2, 1],
        "slides.gif": [[{"start": 0.1, "stop": 2.1}], 2, round(2 / 2.2, 3)],
        "photo.jpg": [None, None, None],
    }


def test_a_lake_that_was_measured_before_gets_the_new_columns(tmp_path, monkeypatch):
    lake, _ = lake_of(tmp_path, {"box.png": encoded(ImageOps.expand(scene(40, 30), (0, 9)), "png")})
    with monkeypatch.context() as first_release:
        first_release.setattr(measure, "REVISION", "1")
        first_release.setattr(measure, "_TYPES", dict(list(measure._TYPES.items())[:4]))
        lake.measure()
    phashes = column(lake, "phash")
    with pytest.raises(PacklakeError, match="packlake measure"):
        Dataset(lake.select(), size=8, trim_borders=True)
    assert lake.measure().measured == 1 and borders(lake) == {"box.png": (0, 9, 0, 9)}
    assert column(lake, "phash") == phashes


@given(st.data())
def test_a_moved_crop_lies_inside_the_borders_and_barely_changes_scale(data):
    inner, output = (np.array([data.draw(st.tuples(*[st.integers(8, 3000)] * 2))]) for _ in range(2))
    bars = np.array([data.draw(st.tuples(*[st.just(0) | st.integers(1, 900)] * 4))])
    sizes = inner + bars[:, :2] + bars[:, 2:]
    planned = covering_crops(inner_sizes(sizes, bars), output, data.draw(st.sampled_from([0, 0.5, 0.99999])))
    moved = in_whole_pictures(planned, sizes, bars)
    assert (moved[:, 2:4] * sizes >= bars[:, :2] * moved[:, :2]).all()
    assert ((moved[:, 2:4] + output) * sizes <= (sizes - bars[:, 2:]) * moved[:, :2]).all()
    assert (moved[:, :2] * inner / sizes - planned[:, :2] <= 4 + planned[:, :2] / inner).all()
    assert bars.any() or (moved == planned).all()


@pytest.fixture
def boxed(tmp_path):
    """A square file that holds a picture of 2:1, with a mask of half its size; and a video like it."""
    mask = Image.new("L", (160, 160))
    mask.paste(255, (0, 30, 160, 70))
    frames = [np.pad(frame, ((12, 36), (0, 0), (0, 0))) for frame in moving_frames(5, 96, 48)]
    files = {
        "a.png": encoded(ImageOps.expand(scene(320, 160), (0, 60, 0, 100)), "png"),
        "a.mask.png": encoded(mask, "png"),
        "b.mp4": encode_video(frames),
    }
    lake, _ = lake_of(tmp_path, files)
    lake.measure(prefix="my_")
    return lake


def test_buckets_crops_and_masks_go_by_what_is_inside(boxed, tmp_path):
    options = {"size": Buckets(["64x32", 48]), "dtype": torch.uint8, "trim_borders": True}
    (batch,) = Dataset(boxed.select("kind = 'image'"), columns={"mask": packlake.Column("mask", mode="L")}, **options)
    expected = scene(320, 160).resize((64, 32), Image.Resampling.BICUBIC)
    assert psnr(batch["pixels"][0].permute(1, 2, 0), expected) > 38
    assert batch["mask"][0, 0, :15].min() > 230 and batch["mask"][0, 0, 17:].max() < 25
    assert (batch["geometry"]["resized_height"].item(), batch["geometry"]["top"].item()) == (64, 12)
    assert packlake.preprocess(tmp_path / "in/a.png", **options)["pixels"].equal(batch["pixels"][0])
    (batch,) = Dataset(boxed.select("kind = 'video'"), clips=Clips(5), **options)
    expected = Image.fromarray(moving_frames(5, 96, 48)[4]).resize((64, 32), Image.Resampling.BICUBIC)
    assert psnr(batch["pixels"][0, :, 4].permute(1, 2, 0), expected) > 30
    assert packlake.preprocess(tmp_path / "in/b.mp4", clips=Clips(5), **options)["pixels"].equal(batch["pixels"][0])
    (batch,) = Dataset(boxed.select("kind = 'image'").options(trim_borders=False), **options)
    assert batch["pixels"].shape == (1, 3, 48, 48)


def test_no_crop_shows_a_border(boxed):
    options = {"flip": True, "dtype": torch.uint8, "clips": Clips([1, 5]), "trim_borders": True}
    for size, crop in product([16, "37x90", "300x150"], ["random", "pad", packlake.Zoom()]):
        for batch in Dataset(boxed.select().repeat(2), size=size, crop=crop, **options):
            rows = batch["pixels"].float().mean(dim=(0, 1, 2, 4))
            rows = rows[rows < 255]  # without the white bars of "pad"
            assert rows[0] > 0.85 * rows[1] > 30 and rows[-1] > 0.85 * rows[-2] > 30, (size, crop)


def test_unknown_borders_are_warned_of_and_impossible_ones_refused(boxed, tmp_path):
    with pytest.raises(PacklakeError, match=r"borders of in/a.png, \[0, 400, 0, 100\]"):
        Dataset(boxed.select("SELECT * REPLACE (400 AS my_border_top) FROM samples"), size=8, trim_borders=True)
    lake_of(tmp_path, {"new.jpg": 1})
    with pytest.warns(UserWarning, match="borders of 1 selected row are not known"):
        Dataset(boxed.select("kind = 'image'"), size=8, trim_borders=True)
