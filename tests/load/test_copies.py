import json

import pytest
import torch
from batches import plain
from fixtures import column, damage, encoded, lake_of, picture, psnr
from PIL import Image

from packlake import Buckets, Dataset, Loader, PacklakeError
from packlake._derive import shrink
from packlake._derive.copies import images
from packlake._lake.edit.computations.writer import ComputedWriter

pytestmark = pytest.mark.filterwarnings("ignore:There is no caption")


@pytest.fixture
def lake(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    files = {
        "wide.jpg": encoded(picture(1, 900, 600)),
        "turned.jpg": encoded(picture(2, 900, 600), exif=exif),
        "flat.png": encoded(picture(3, 500, 500), "png"),
        "clear.png": encoded(Image.new("RGBA", (500, 500)), "png"),
        "tiny.jpg": 4,
    }
    return lake_of(tmp_path, files)[0]


@pytest.fixture
def run(cli, tmp_path):
    return lambda *options, **more: json.loads(cli("shrink", tmp_path / "lake", "--json", *options, **more).stdout)


def sizes(lake):
    return {key: copy and (copy["width"], copy["height"]) for key, copy in column(lake, "small").items()}


def test_copies_are_made_only_where_smaller_and_only_once(lake, run):
    report = run("--size", 200)
    assert (report["made"], report["not_smaller"], report["transparent"]) == (3, 1, 1)
    assert sizes(lake) == {
        "wide.jpg": (300, 200),
        "turned.jpg": (200, 300),
        "flat.png": (200, 200),
        "clear.png": None,
        "tiny.jpg": None,
    }
    version = lake.version
    assert run("--size", 200)["done_before"] == 3 and lake.version == version
    assert run("--size", 100)["made"] == 3 and sizes(lake)["wide.jpg"] == (150, 100)


def test_copies_give_the_same_geometry_and_are_skipped_when_too_small(lake, run):
    run("--size", 200)
    for size, uses_copies in ((Buckets(192), True), (200, True), (201, False)):
        options = {"size": size, "crop": "random", "flip": True, "dtype": torch.uint8}
        small, original = (Loader(Dataset(lake.select(), media=media, **options)) for media in ("small", "media"))
        for ours, theirs in zip(list(small), list(original), strict=True):
            assert plain(ours | {"pixels": None}) == plain(theirs | {"pixels": None})
            assert psnr(ours["pixels"].numpy(), theirs["pixels"].numpy()) > 38
        assert (small.stats()["bytes_read"] < original.stats()["bytes_read"] / 2) == uses_copies


def test_a_copy_cannot_outlive_its_original(lake, run, tmp_path, monkeypatch):
    run("--size", 200)
    lake_of(tmp_path, {"wide.jpg": encoded(picture(9, 900, 600))})
    assert sizes(lake)["wide.jpg"] is None
    real = ComputedWriter.commit

    def edited_meanwhile(*arguments):
        lake_of(tmp_path, {"wide.jpg": encoded(picture(10, 900, 600))})
        real(*arguments)

    monkeypatch.setattr(ComputedWriter, "commit", edited_meanwhile)
    assert run("--size", 200)["made"] == 0 and sizes(lake)["wide.jpg"] is None


def test_an_interrupted_run_continues(lake, run, monkeypatch):
    real = ComputedWriter.add

    def then_stop(*arguments):
        real(*arguments)
        raise PacklakeError("stopped")

    with monkeypatch.context() as patch, pytest.raises(PacklakeError, match="stopped"):
        patch.setattr(ComputedWriter, "add", then_stop)
        patch.setattr(images, "_tasks", lambda rows, most: ([row] for row in rows if row["id"] != "in/clear.png"))
        shrink.shrink(lake._storage, size=200, name="small", quality=90, threads=1)
    report = run("--size", 200)
    assert (report["done_before"], report["made"]) == (1, 2)


def test_faults_are_named(lake, run, cli, tmp_path):
    with pytest.raises(PacklakeError, match="packlake shrink"):
        Dataset(lake.select(), size=8, media="small")
    assert "--name" in cli("shrink", tmp_path / "lake", "--size", 64, "--name", "caption", code=1).stderr
    damage(tmp_path / "lake", "in/wide.jpg")
    report = run("--size", 200, code=1)
    assert report["made"] == 2 and "checksum" in report["failed"]["in/wide.jpg"]
