"""Damaged pictures are refused, and those that are only irregular give their pixels."""

import io
import struct
import tracemalloc
import warnings
import zlib

import numpy as np
import pytest
from fixtures import ROOT, encoded, picture
from PIL import Image, ImageFile

from packlake._errors import BadSample
from packlake._media import colour
from packlake._media.image import decode_image, probe_image
from packlake._media.video import probe_video
from packlake._plan.crop import covering_crop

FAULTS = ROOT / "tests/data/faults"
END, MP4 = b"\xff\xd9", (FAULTS / "control_video_too_short/depth/b.mp4").read_bytes()
NOISE = Image.fromarray(np.random.default_rng(0).integers(0, 256, (48, 64, 3), np.uint8))
JPEGS = {
    "baseline": encoded(NOISE),
    "progressive": encoded(NOISE, progressive=True),
    "restarts": encoded(NOISE, restart_marker_rows=1),
    "grey": encoded(NOISE.convert("L"), optimize=True),
    "cmyk": encoded(NOISE.convert("CMYK")),
}


def whole(data):
    size = probe_image(data)[1:]
    return decode_image(data, covering_crop(size, *size))


def by_pillow(data):
    return np.asarray(Image.open(io.BytesIO(data)).convert("RGB"))


def padded(data):
    """With a harmless fault in the header, whose warning hides all later ones."""
    return data.replace(b"\xff\xdb", b"\0\0\xff\xdb", 1)


def chunk(name, body):
    return struct.pack(">I", len(body)) + name + body + struct.pack(">I", zlib.crc32(name + body))


def png_of(width, height, compressed, colour_type=0):
    header = chunk(b"IHDR", struct.pack(">IIBBBBB", width, height, 8, colour_type, 0, 0, 0))
    return b"\x89PNG\r\n\x1a\n" + header + chunk(b"IDAT", compressed) + chunk(b"IEND", b"")


@pytest.mark.parametrize("name", ["overwritten", "padded_and_cut", "cmyk_cut"])
def test_a_damaged_jpeg_is_refused_by_ingest_and_by_the_loader(name):
    data = (FAULTS / f"jpeg_damage_unseen/photos/{name}.jpg").read_bytes()
    with pytest.raises(BadSample, match="damaged"):
        probe_image(data)
    with pytest.raises(BadSample, match="damaged"):
        decode_image(data, covering_crop((8, 8), 8, 8))


def test_irregular_files_as_they_are_found():
    data = (FAULTS / "jpeg_damage_unseen/photos/padded_and_whole.jpg").read_bytes()
    assert (whole(data) == by_pillow(data)).all()
    for name in ("jpeg_trailer_without_end/panorama.jpg", "png_bad_side_checksum/bad_phys.png"):
        pixels = whole((FAULTS / name).read_bytes())
        assert pixels.shape == (32, 48, 3) and np.abs(pixels - np.array([200, 60, 30])).max() <= 3


@pytest.mark.parametrize("kind", JPEGS)
@pytest.mark.parametrize("header", [bytes, padded])
def test_whatever_follows_the_pixels_of_a_jpeg_is_ignored(kind, header):
    data = header(JPEGS[kind])[:-2]
    for ending in (b"", MP4, END + MP4, b"trailer" * 9, bytes(99), bytes(99) + END, b"\1\2\3" + END, JPEGS["grey"]):
        assert (whole(data + ending) == by_pillow(JPEGS[kind])).all()


@pytest.mark.parametrize("kind", JPEGS)
@pytest.mark.parametrize("header", [bytes, padded])
def test_whatever_follows_a_cut_does_not_hide_it(kind, header):
    data = header(JPEGS[kind])
    for ending in (b"", END, MP4, bytes(9000), bytes(9000) + END):
        with pytest.raises(BadSample, match="cut off"):
            probe_image(data[:-150] + ending)


def test_a_progressive_jpeg_that_is_cut_between_two_scans_is_refused():
    data = JPEGS["progressive"]
    with pytest.raises(BadSample, match="cut off"):
        probe_image(data[: data.rindex(b"\xff\xc4")])


def test_padding_before_a_restart_marker_is_ignored_and_hides_no_cut():
    data = JPEGS["restarts"].replace(b"\xff\xd0", bytes(30) + b"\xff\xd0")
    assert (whole(data) == by_pillow(JPEGS["restarts"])).all()
    with pytest.raises(BadSample, match="cut off"):
        probe_image(data[:-150] + END)


@pytest.mark.parametrize("name", [b"pHYs", b"iCCP", b"gAMA", b"tEXt", b"prVt"])
def test_a_side_chunk_with_a_wrong_checksum_is_skipped(name):
    data = encoded(NOISE, "png")
    assert (whole(data[:33] + chunk(name, b"damaged!!")[:-4] + bytes(4) + data[33:]) == np.asarray(NOISE)).all()


def test_damage_in_the_pixel_data_of_a_png_is_refused():
    data = encoded(picture(1), "png")
    middle = len(data) // 2
    for damaged in (
        data[:middle] + bytes([data[middle] ^ 4]) + data[middle + 1 :],
        data[:middle] + bytes(len(data) - middle),
        png_of(4, 4, zlib.compress(bytes(15))),
        png_of(4, 4, zlib.compress(bytes(15) + b"\7" + bytes(4))),
    ):
        with pytest.raises(BadSample):
            probe_image(damaged)


@pytest.mark.parametrize("kind", ["jpeg", "png", "gif", "bmp", "tiff", "webp"])
def test_the_settings_of_pillow_neither_count_nor_change(monkeypatch, kind):
    data = encoded(NOISE, kind)
    expected = by_pillow(data)
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", True)
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 100)
    with warnings.catch_warnings(action="error"):
        assert (whole(data) == expected).all()
    for read in (probe_image, lambda cut: decode_image(cut, covering_crop(NOISE.size, 8, 8))):
        with pytest.raises(BadSample):
            read(data[: len(data) * 2 // 3])
    assert ImageFile.LOAD_TRUNCATED_IMAGES and Image.MAX_IMAGE_PIXELS == 100


def test_a_large_png_is_checked_without_room_for_its_pixels():
    data = png_of(3000, 3000, zlib.compress(bytes(12001 * 3000), 1), colour_type=6)
    tracemalloc.start()
    try:
        assert probe_image(data) == ("png", 3000, 3000) and tracemalloc.get_traced_memory()[1] < 8 << 20
    finally:
        tracemalloc.stop()


def test_a_tiff_between_the_limit_of_pillow_and_ours_goes_in():
    assert probe_image(encoded(Image.new("1", (14000, 14000)), "tiff", compression="packbits"))[1:] == (14000, 14000)


@pytest.mark.parametrize("mode", ["RGBA", "P", "LA", "I;16"])
def test_a_picture_that_is_converted_in_strips_has_the_same_pixels(monkeypatch, mode):
    image = NOISE.copy()
    image.putalpha(NOISE.getchannel("G"))
    data = encoded((NOISE.convert("L") if mode == "I;16" else image).convert(mode), "png")
    expected = whole(data)
    monkeypatch.setattr(colour, "_WHOLE_PIXELS", 100)
    monkeypatch.setattr(colour, "_STRIP_PIXELS", 300)
    assert (whole(data) == expected).all()


@pytest.mark.parametrize("kind", ["gif", "png"])
def test_an_animation_is_checked_like_a_still(monkeypatch, kind):
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", True)
    data = encoded(NOISE, kind, save_all=True, append_images=[NOISE.rotate(180)])
    with pytest.raises(BadSample):
        probe_video(data[:-300])
    monkeypatch.undo()
    if kind == "png":
        assert probe_video(data[:33] + chunk(b"pHYs", bytes(9))[:-4] + bytes(4) + data[33:]).frames == 2
