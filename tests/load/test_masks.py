"""Masks, depth maps, class maps and control videos, from ingest to the Loader."""

import shutil

import av
import numpy as np
import pytest
import torch
from batches import rows
from fixtures import ROOT, encoded, lake_of, picture, psnr, write
from PIL import Image, ImageFile, ImageOps
from video_fixtures import encode_animation, encode_video, grey_frames, grey_number

import packlake
from packlake import Clips, Column, Dataset, Loader, PacklakeError

FAULTS = ROOT / "tests/data/faults"
pytestmark = pytest.mark.filterwarnings("ignore:There is no caption")


def ingested(tmp_path, source, **options):
    report = packlake.ingest(tmp_path / "lake", FAULTS / source, **options)
    return packlake.open(tmp_path / "lake"), report


def batch_of(lake, size, where=None, **options):
    (batch,) = Loader(Dataset(lake.select(where), batch_size=16, size=size, shuffle=False, **options))
    assert not batch["failed"].any()
    return batch


def test_class_numbers_are_not_blended(tmp_path):
    lake, _ = ingested(tmp_path, "class_index_mask/photos", attach={"classes": "{stem}_classes.png"})
    for dtype in (torch.bfloat16, torch.uint8):
        classes = batch_of(lake, "24x16", columns=[Column("classes", mode="P")], dtype=dtype)["classes"]
        assert classes.dtype == torch.int64 and classes.tolist() == [[[[0] * 8 + [1] * 8 + [7] * 8] * 16]]


def test_clear_is_0_and_16_bits_are_kept(tmp_path):
    names = ("mask", "depth")
    lake, _ = ingested(tmp_path, "mask_on_transparent/photos", attach={name: f"{{stem}}_{name}.png" for name in names})
    columns = {name: Column(name, mode="L") for name in names} | {"millimetres": Column("depth", mode="F")}
    batch, stored = batch_of(lake, "48x32", columns=columns), 500 + 55 * torch.arange(48)
    assert batch["mask"].tolist() == [[[[1] * 24 + [0] * 24] * 32]]
    assert (batch["depth"] - stored / 65535).abs().max() < 2e-5 and (batch["millimetres"] == stored).all()
    levels = batch_of(lake, "48x32", columns=columns, dtype=torch.uint8)
    assert levels["depth"].dtype == torch.uint8 and (levels["depth"] == (stored / 257).round()).all()
    assert (levels["millimetres"] == stored).all()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.uint8])
def test_pictures_of_every_depth_and_defaults_share_a_batch(tmp_path, dtype):
    greys = {"a.png": ("L", 51), "b.png": ("I;16", 13107), "c.tiff": ("F", 0.2)}
    files = {f"maps/{name}": encoded(Image.new(m, (8, 6), v), name[2:]) for name, (m, v) in greys.items()}
    files |= {f"views/a_{n}{name[1:]}": files[f"maps/{name}"] for n, name in enumerate(greys)}
    files |= {f"{name}.jpg": 1 for name in "abcd"}
    lake, _ = lake_of(tmp_path, files, attach={"map": "maps", "views": "views/{stem}_{n}"})
    columns = {
        "map": Column("map", mode="L", default=0.2),
        "views": Column("views", mode="L", collate="pad"),
        "numbers": Column("map", mode="F", default=-1.5),
    }
    batch = batch_of(lake, "16x12", columns=columns, dtype=dtype)
    for values, shape in ((batch["map"], (4, 1, 12, 16)), (batch["views"][0], (3, 1, 12, 16))):
        torch.testing.assert_close(values, torch.full(shape, 51 if dtype == torch.uint8 else 0.2, dtype=dtype))
    assert batch["numbers"].dtype == torch.float32
    assert batch["numbers"][:, 0, 5, 5].tolist() == pytest.approx([51, 13107, 0.2, -1.5])
    classes = batch_of(lake, 4, "key != 'c.jpg'", columns=[Column("map", mode="P", default=-100)], dtype=dtype)
    assert classes["map"][:, 0, 0, 0].tolist() == [51, 13107, -100]


def test_a_depth_map_in_metres_keeps_its_values(tmp_path, cli):
    metres = np.tile(np.linspace(0.3, 4, 64, dtype=np.float32), (48, 1))
    files = {"a.jpg": 1, "depth/a.tiff": encoded(Image.fromarray(metres), "tiff")}
    lake, _ = lake_of(tmp_path, files, attach={"depth": "depth"})
    for mode in "LF":
        assert np.array_equal(batch_of(lake, "64x48", columns=[Column("depth", mode=mode)])["depth"][0, 0], metres)
    for options in ({"columns": ["depth"]}, {"columns": [Column("depth", mode="L")], "dtype": torch.uint8}):
        with pytest.raises(PacklakeError, match='mode="F"'):
            batch_of(lake, 8, **options)
    recipe = "lake = 'lake'\nsize = '64x48'\ncolumns = {depth = {name = 'depth', mode = 'L'}}"
    cli("preview", write(tmp_path, {"r.toml": recipe}) / "r.toml", "--out", tmp_path / "p.png")
    sheet = np.asarray(Image.open(tmp_path / "p.png"))[100]
    assert len(np.unique(sheet[np.ptp(sheet, axis=1) == 0])) > 200  # the ramp, from dark to white


def test_numbers_are_never_cut_to_8_bits(tmp_path):
    encoder = av.CodecContext.create("png", "w")
    encoder.width, encoder.height, encoder.pix_fmt = 4, 4, "rgb48be"
    (deep,) = encoder.encode(av.VideoFrame.from_ndarray(np.full((4, 4, 3), 300, np.uint16), "rgb48be"))
    lake, _ = lake_of(tmp_path, {"a.jpg": 1, "map/a.png": bytes(deep)}, attach={"map": "map"})
    for mode in "PF":
        with pytest.raises(PacklakeError, match="one grey channel"):
            batch_of(lake, 8, columns=[Column("map", mode=mode)])
    with pytest.raises(PacklakeError, match="whole number"):
        batch_of(lake, 8, columns=[Column("map", mode="P", default=0.5)])


def test_a_pictures_own_alpha_is_a_mask(tmp_path):
    ingested(tmp_path, "own_alpha_as_mask/photos")
    lake, _ = lake_of(tmp_path, {"opaque.jpg": 1, "opaque.png": 2})
    options = {"size": "48x32", "flip": True, "columns": {"mask": Column("media", mode="A")}}
    seen = set()
    for batch, place in rows(Loader(Dataset(lake.select().repeat(6), batch_size=18, **options))):
        flipped, is_cutout = bool(batch["geometry"]["flipped"][place]), "cutout" in batch["id"][place]
        levels = ([255] * 16 + [128] * 16 + [0] * 16)[:: -1 if flipped else 1] if is_cutout else [255] * 48
        torch.testing.assert_close(batch["mask"][place], (torch.tensor(levels) / 255).expand(1, 32, 48))
        seen.add((flipped, is_cutout))
    assert len(seen) == 4


def test_an_animation_has_an_alpha_in_each_frame(tmp_path):
    frames = np.full((3, 8, 8, 4), 200, np.uint8)
    frames[..., 3] = np.reshape([255, 128, 0], (3, 1, 1))
    files = {"a.png": encode_animation(frames, "png"), "b.mp4": encode_video(grey_frames(3))}
    lake, _ = lake_of(tmp_path, files, animations=True)
    columns = {mode: Column("media", mode=mode) for mode in "AL"}
    batch = batch_of(lake, 8, clips=Clips(3), columns=columns, dtype=torch.uint8)
    assert batch["A"].shape == (2, 1, 3, 8, 8)
    assert batch["A"][:, 0, :, 4, 4].tolist() == [pytest.approx([255, 128, 0], abs=1), [255] * 3]
    assert batch["L"][0, 0, :, 4, 4].tolist() == pytest.approx([200, 100, 0], abs=1)
    with pytest.raises(PacklakeError, match="reads only images"):
        batch_of(lake, 8, clips=Clips(3), columns={"classes": Column("media", mode="P")})


def test_a_mask_on_a_photos_stored_pixels_is_turned_with_it(tmp_path):
    lake, _ = ingested(tmp_path, "mask_of_turned_photo/photos", attach={"mask": "{stem}_mask.png"})
    for media in ("media", None):
        batch = batch_of(lake, "32x48", columns=[Column("mask", mode="L")], media=media)
        assert batch["mask"].tolist() == [[[[1] * 32] * 24 + [[0] * 32] * 24]] * 2


def test_a_turned_mask_follows_every_quarter_turn_crop_and_flip(tmp_path):
    files, grey = {}, picture(1, 60, 30).convert("L")
    for orientation in (5, 6, 7, 8):
        exif = Image.Exif()
        exif[0x0112] = orientation
        files |= {f"{orientation}.png": encoded(grey, "png", exif=exif), f"m/{orientation}.png": encoded(grey, "png")}
    lake, _ = lake_of(tmp_path, files, attach={"m": "m"})
    columns = {mode: Column("m", mode=mode) for mode in ("RGB", "L", "P", "F")} | {"own": Column("m", align=False)}
    options = {"size": "30x20", "crop": "random", "flip": True, "columns": columns, "dtype": torch.uint8}
    for batch in Loader(Dataset(lake.select().repeat(4), batch_size=8, **options)):
        assert all((batch[mode] == batch["pixels"]).all() for mode in ("RGB", "L", "P", "F"))
        assert all(np.array_equal(whole[0], grey) for whole in batch["own"])


def test_an_orientation_outside_exif_reaches_the_row_and_the_batch(tmp_path):
    lake, _ = ingested(tmp_path, "orientation_outside_exif/photos")
    assert lake.sql("SELECT width, height FROM samples").rows() == [(48, 32)] * 3
    for batch, place in rows([batch_of(lake, "48x32", dtype=torch.uint8)]):
        with Image.open(FAULTS / "orientation_outside_exif" / batch["id"][place]) as file:
            assert psnr(batch["pixels"][place].permute(1, 2, 0), ImageOps.exif_transpose(file).convert("RGB")) > 40


def test_damaged_files_are_rejected_and_irregular_ones_load(tmp_path, monkeypatch):
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", True)
    shutil.copytree(FAULTS / "jpeg_damage_unseen/photos", tmp_path / "in")
    for name in ("jpeg_trailer_without_end/panorama.jpg", "png_bad_side_checksum/bad_phys.png"):
        shutil.copy(FAULTS / name, tmp_path / "in")
    lake, report = lake_of(tmp_path, {"cut.png": encoded(picture(1), "png")[:-200]})
    rejected = sorted(name.rpartition("/")[2] for name, _ in report.rejected)
    assert rejected == ["cmyk_cut.jpg", "cut.png", "overwritten.jpg", "padded_and_cut.jpg"]
    batch = batch_of(lake, "48x32", dtype=torch.uint8)
    assert batch["id"] == ["in/bad_phys.png", "in/padded_and_whole.jpg", "in/panorama.jpg"]
    assert (batch["pixels"][::2] - torch.tensor([200, 60, 30]).view(3, 1, 1)).abs().max() <= 3


def test_fine_stripes_stay_fine_in_a_batch(tmp_path):
    lake, _ = ingested(tmp_path, "jpeg_scaled_decode/stripes.jpg")
    with Image.open(FAULTS / "jpeg_scaled_decode/stripes.jpg") as file:
        expected = file.convert("RGB").resize((32, 32), Image.Resampling.BICUBIC)
    assert psnr(batch_of(lake, 32, dtype=torch.uint8)["pixels"][0].permute(1, 2, 0), expected) >= 33


def test_windows_are_planned_on_the_frames_that_a_control_video_has(tmp_path):
    case = "control_video_too_short"
    lake, _ = ingested(tmp_path, f"{case}/clips", attach={"control": str(FAULTS / case / "depth")})

    def lengths(dataset):
        batches = list(Loader(dataset))
        assert not any(batch["failed"] for batch in batches)
        return sorted((batch["id"][0], batch["pixels"].shape[2]) for batch in batches)

    with pytest.warns(UserWarning, match="attached video ends"):
        dataset = Dataset(lake.select(), size="32x24", clips=Clips(17), columns=["control"])
    assert list(dataset.explain().left_out.values()) == [1] and lengths(dataset) == [("clips/a.mp4", 17)]
    options = {"size": "32x24", "clips": Clips([9, 17])}
    assert lengths(Dataset(lake.select(), columns=["control"], **options)) == [("clips/a.mp4", 17), ("clips/b.mp4", 9)]
    assert lengths(Dataset(lake.select(), **options)) == [("clips/a.mp4", 17), ("clips/b.mp4", 17)]


@pytest.mark.parametrize(("options", "step"), [({}, 1), ({"frame_step": 2}, 2), ({"fps": 12.5}, 2)])
def test_random_windows_reach_the_end_of_the_shortest_control_and_no_further(tmp_path, options, step):
    files = {f"{name}.mp4": encode_video(grey_frames(12, 16, 16)) for name in ("cut", "slow")}
    files |= {f"c/cut_{n}.mp4": encode_video(grey_frames(count, 16, 16)) for n, count in enumerate((14, 7))}
    files["c/slow_0.mp4"] = encode_video(grey_frames(6, 16, 16), fps=12)  # fewer frames, but it lasts as long
    lake, _ = lake_of(tmp_path, files, attach={"controls": "c/{stem}_{n}"})
    clips, ends = Clips(3, window="random", **options), {"in/cut.mp4": set(), "in/slow.mp4": set()}
    dataset = Dataset(
        lake.select().repeat(30), size=8, clips=clips, columns=["controls"], media=None, dtype=torch.uint8
    )
    for batch in dataset:
        last = int(batch["geometry"]["start_frame"]) + 2 * step
        ends[batch["id"][0]].add(last)
        assert not batch["failed"]
        if batch["id"] == ["in/cut.mp4"]:
            assert [grey_number(control[:, -1].numpy()) for control in batch["controls"][0]] == [last] * 2
    assert ends["in/cut.mp4"] == set(range(2 * step, 7, step)) and max(ends["in/slow.mp4"]) >= 10
