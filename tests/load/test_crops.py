"""`crop=Zoom()` and `crop="pad"`, against Pillow."""

import io

import numpy as np
import pytest
import torch
from batches import plain, rows
from caches import Counting, cached, check_cached, copy_of, encode, fill
from fixtures import damage, encoded, lake_of, picture, psnr, write
from PIL import Image, ImageOps
from video_fixtures import encode_video, moving_frames, plain_decode

import packlake
from packlake import Buckets, Clips, Column, Dataset, Loader, PacklakeError, Zoom

pytestmark = pytest.mark.filterwarnings("ignore:There is no caption", "ignore:Each epoch leaves out")
RED = (200, 10, 30)
RAW = {"dtype": torch.uint8, "flip": True, "background": RED}


@pytest.fixture(scope="module")
def files():
    exif = Image.Exif()
    exif[0x0112] = 6
    return {
        "wide.jpg": encoded(picture(1, 301, 140)),
        "tall.png": encoded(picture(2, 90, 201), "png"),
        "turned.jpg": encoded(picture(3, 200, 150), exif=exif),
        # A zoom may stretch this past a square, and it must be turned all the same.
        "xmp.jpg": encoded(picture(4, 160, 150), xmp=b'<x tiff:Orientation="6"/>'),
        "clip.mp4": encode_video(moving_frames(6, 160, 96)),
    }


@pytest.fixture(scope="module")
def lake(tmp_path_factory, files):
    masks = {"mask/wide.png": encoded(shown(files, "wide.jpg")[0].convert("L"), "png")}
    return lake_of(tmp_path_factory.mktemp("crops"), files | masks, attach={"mask": "mask"})[0]


def shown(files, sample_id):
    data = files[sample_id.removeprefix("in/")]
    if sample_id.endswith(".mp4"):
        return [Image.fromarray(frame) for frame in plain_decode(data)]
    return [ImageOps.exif_transpose(Image.open(io.BytesIO(data))).convert("RGB")]


def by_geometry(image, batch, place, fill=RED):
    """What Pillow makes of a picture from the batch's geometry alone."""
    geometry = {name: values[place].item() for name, values in batch["geometry"].items()}
    assert image.size == (geometry["original_width"], geometry["original_height"])
    output = Image.new(image.mode, batch["pixels"][place].shape[:-3:-1], fill)
    resized = image.resize((geometry["resized_width"], geometry["resized_height"]), Image.BICUBIC)
    output.paste(resized, (-geometry["left"], -geometry["top"]))
    return np.asarray(ImageOps.mirror(output) if geometry["flipped"] else output)


@pytest.mark.parametrize("crop", [Zoom(), "pad"])
@pytest.mark.parametrize("size", [49, "80x41"])
def test_pixels_and_masks_are_what_the_geometry_says(lake, files, crop, size):
    columns = {"mask": Column("mask", mode="L", default=1), "again": Column("media")}
    dataset = Dataset(lake.select().repeat(6), batch_size=7, size=size, crop=crop, clips=[1, 3], columns=columns, **RAW)
    for batch, place in rows(Loader(dataset, threads=2)):
        sample_id, pixels = batch["id"][place], batch["pixels"][place]
        frames = shown(files, sample_id)
        for ours, frame in zip(pixels.permute(1, 2, 3, 0), frames, strict=False):
            assert psnr(ours, by_geometry(frame, batch, place)) > (30 if len(frames) > 1 else 40), sample_id
        assert torch.equal(batch["again"][place], pixels)
        white = Image.new("L", frames[0].size, 255)
        mask = frames[0].convert("L") if sample_id == "in/wide.jpg" else white
        assert psnr(batch["mask"][place][0, 0], by_geometry(mask, batch, place, 0)) > 45
        if crop == "pad":
            assert np.array_equal(batch["pixels_mask"][place], by_geometry(white, batch, place, 0)[None, None] > 0)
        else:
            assert "pixels_mask" not in batch


def test_real_photos_are_zoomed_as_by_pillow(data_dir, tmp_path):
    paths = sorted((data_dir / "photos/coco").rglob("*.jpg"))[:12]
    lake, _ = lake_of(tmp_path, {path.name: path.read_bytes() for path in paths})
    files = {path.name: encoded(Image.open(path), "png", compress_level=0, icc_profile=None) for path in paths}
    (batch,) = Dataset(lake.select(), batch_size=12, size=224, crop=Zoom(), **RAW)
    found = [
        psnr(batch["pixels"][place].permute(1, 2, 0), by_geometry(shown(files, name)[0], batch, place))
        for place, name in enumerate(batch["id"])
    ]
    assert np.median(found) > 45 and min(found) > 33


def test_a_smaller_copy_serves_only_the_zooms_that_it_is_large_enough_for(tmp_path):
    lake, _ = lake_of(tmp_path, {"a.jpg": encoded(picture(1, 600, 400))})
    lake.shrink(100, quality=20)
    selection = packlake.open(tmp_path / "lake").select().repeat(40)
    ours, originals = (
        next(iter(Dataset(selection, batch_size=40, size=50, crop=Zoom(), media=media))) for media in ("small", "media")
    )
    assert plain(ours["geometry"]) == plain(originals["geometry"])
    too_small = (ours["geometry"]["resized_width"] > 150) | (ours["geometry"]["resized_height"] > 100)
    assert torch.equal((ours["pixels"] == originals["pixels"]).flatten(1).all(1), too_small)
    assert 0 < too_small.sum() < 40


def test_zooms_are_cached_by_variant(photos, tmp_path):
    selection, settings = copy_of(photos, tmp_path).select("n < 6"), {"size": 16, "batch_size": 4, "crop": Zoom()}
    with pytest.raises(PacklakeError, match=r"crop=Zoom\(\) draws afresh"):
        fill(Dataset(selection, **settings))
    fill(Dataset(selection, variants=3, **settings), function=(counting := Counting(encode)))
    assert len(counting.ids) == 18
    check_cached(selection, epochs=(0, 1, 2), variants=3, seed=5, **settings)
    with pytest.raises(PacklakeError, match="size, crop or flip"):
        cached(selection, variants=3, **settings | {"crop": Zoom(scale=0.5)})


def test_the_bars_are_part_of_a_cache_key(photos, tmp_path):
    selection, settings = copy_of(photos, tmp_path).select("width = 64"), {"size": 32, "batch_size": 4, "crop": "pad"}
    fill(Dataset(selection, size="32x24"))  # the same crops, without bars
    with pytest.raises(PacklakeError, match="size, crop or flip"):
        cached(selection, **settings)
    fill(Dataset(selection, flip=True, **settings))
    assert not check_cached(selection, flip=True, **settings)[0]["pixels_mask"].all()
    with pytest.raises(PacklakeError, match="samples: background"):
        cached(selection, background="black", **settings)


def test_a_stand_in_brings_its_own_bars_and_a_transform_gets_the_mask(photos, tmp_path):
    def blacken_bars(sample, rng):
        return sample | {"pixels": sample["pixels"] * sample["pixels_mask"]}

    selection, settings = copy_of(photos, tmp_path).select("n < 5"), {"size": 24, "batch_size": 5, "crop": "pad"}
    (sound,) = Dataset(selection, background="black", **settings)
    damage(tmp_path / "lake", "photos/003.jpg")
    (batch,) = Dataset(selection, transform=blacken_bars, **settings)
    assert batch["failed"].sum() == 1
    for key in ("pixels", "pixels_mask"):
        assert torch.equal(batch[key], sound[key][list(map(sound["id"].index, batch["id"]))])


def test_preprocess_pads_as_training_does(lake, files):
    settings = {"size": 33, "crop": "pad", "clips": Clips([1, 3]), "background": RED}
    for batch in Dataset(lake.select(), **settings):
        one = packlake.preprocess(files[batch["id"][0].removeprefix("in/")], **settings)
        assert all(torch.equal(one[key], batch[key][0]) for key in ("pixels", "pixels_mask"))
        assert all(value == batch["geometry"][name] for name, value in one["geometry"].items())


def test_a_recipe_gives_each_part_its_crop_and_explain_measures_them(photos, tmp_path, cli):
    text = f"lake = '{photos._storage.root}'\nsize = 60\nbatch_size = 20\n[[mix]]\nsql = 'n < 20'\ncrop = 'pad'\n"
    recipe = write(tmp_path, {"r.toml": text + "[[mix]]\nsql = 'n >= 20'\ncrop = {scale = [0.2, 0.4]}"}) / "r.toml"
    dataset = Dataset.from_config(recipe)
    batches, explanation = list(dataset), dataset.explain()
    masks, parts = (torch.cat([batch[key] for batch in batches]) for key in ("pixels_mask", "part"))
    areas = torch.cat([batch["geometry"]["resized_width"] * batch["geometry"]["resized_height"] for batch in batches])
    assert masks[parts == 1].all() and explanation.bars == pytest.approx(1 - masks.numpy().mean(), abs=0.005)
    assert explanation.cropped == pytest.approx((1 - 3600 / areas[parts == 1].numpy()).sum() / 40)
    assert explanation.upscaled == 4 + 20
    assert "of the output is bars" in cli("explain", recipe).stdout
    cli("preview", recipe, "--out", tmp_path / "sheet.png")


def test_wrong_arguments(photos):
    for wrong in ("zoom", Zoom):
        with pytest.raises(PacklakeError, match=r"packlake.Zoom\(\)"):
            Dataset(photos.select(), size=8, crop=wrong)
    with pytest.raises(PacklakeError, match="another name"):
        Dataset(photos.select(), size=Buckets(32), crop="pad", columns={"pixels_mask": "n"})
