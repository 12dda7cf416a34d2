"""A row that holds the unturned size of a picture whose orientation is in XMP loads whole, and a rerun corrects it."""

import os

import numpy as np
import torch
from fixtures import counts, encoded, lake_of, picture, psnr

import packlake
from packlake._derive.shrink import shrink
from packlake._media.image import jpeg


def test_a_rerun_turns_the_row_and_drops_its_smaller_copy(tmp_path, monkeypatch):
    photo = picture(1, 128, 192)
    files = {name: encoded(photo, xmp=b'<x tiff:Orientation="6"/>') for name in ("a.jpg", "depth/a.jpg")}
    with monkeypatch.context() as without_xmp:
        without_xmp.setattr(jpeg, "xmp_orientation", lambda packet: 0)
        lake, _ = lake_of(tmp_path, files | {"a.txt": "a photo"}, attach={"depth": "depth"})
        assert shrink(lake._storage, size=64, name="small", quality=90, threads=1).made == 1

    def pixels(size, media):
        rows = packlake.open(tmp_path / "lake").select()
        (batch,) = packlake.Dataset(rows, batch_size=1, size=size, media=media, dtype=torch.uint8)
        return batch["pixels"][0].permute(1, 2, 0).numpy()

    assert psnr(pixels("64x96", "media"), photo.reduce(2)) > 30
    os.utime(tmp_path / "in/a.jpg", (1, 1))
    assert counts(packlake.ingest(tmp_path / "lake", tmp_path / "in", attach={"depth": "depth"})) == (0, 1, 0)
    sizes = packlake.open(tmp_path / "lake").sql("SELECT width, height, depth.width AS depth_width FROM samples")
    assert sizes.rows() == [(192, 128, 192)]
    for media in ("media", "small"):
        assert psnr(pixels("48x32", media), np.rot90(photo.reduce(4), -1)) > 30
