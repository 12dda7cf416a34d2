"""Masks, depth maps and class maps lie where Pillow puts them, and keep their values."""

import numpy as np
import pytest
from fixtures import encoded, psnr
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageOps

from packlake._errors import BadSample
from packlake._media.geometry import as_displayed, crop_before_turning
from packlake._media.image.planes import decode_alpha, decode_classes, decode_grey
from packlake._plan.crop import covering_crop


def tagged(image, orientation):
    image.getexif()[0x0112] = orientation
    return encoded(image, "png", exif=image.getexif())


def reference(image, crop, method=Image.Resampling.BICUBIC):
    resized = ImageOps.exif_transpose(image).resize(crop[:2], method)
    box = np.asarray(resized)[crop.top : crop.top + crop.height, crop.left : crop.left + crop.width]
    return box[:, ::-1] if crop.flipped else box


@given(
    st.tuples(st.integers(1, 60), st.integers(1, 60)),
    st.tuples(st.integers(1, 30), st.integers(1, 30)),
    st.floats(0, 1, exclude_max=True),
    st.integers(1, 8),
    st.booleans(),
)
def test_any_crop_of_a_plane_lies_where_pillow_puts_it(size, out, where, orientation, flipped):
    levels = np.random.default_rng(0).integers(20000, 40000, size[::-1], np.uint16)
    crop = covering_crop(size[::-1] if orientation > 4 else size, *out, x=where, y=where, flipped=flipped)
    deep, alpha = Image.fromarray(levels), Image.fromarray((levels >> 8).astype(np.uint8))
    data = tagged(deep, orientation)
    expected = reference(deep, crop).clip(levels.min(), levels.max())
    assert np.abs(decode_grey(data, crop) * 65535 - expected).max() < 3

    untagged = decode_grey(encoded(Image.fromarray(levels), "png"), crop_before_turning(crop, orientation))
    assert (as_displayed(untagged[:, :, None], orientation, flipped)[:, :, 0] == decode_grey(data, crop)).all()

    tagged(alpha, orientation)
    clear = Image.merge("LA", [Image.new("L", size), alpha])
    assert psnr(decode_alpha(tagged(clear, orientation), crop), reference(alpha, crop)) > 43

    places = Image.fromarray(np.add.outer(np.arange(size[1]) * 100, np.arange(size[0])).astype(np.uint16))
    found = np.divmod(decode_classes(tagged(places, orientation), crop), 100)
    nearest = np.divmod(reference(places, crop, Image.Resampling.NEAREST).astype(int), 100)
    # The centre of an output pixel can lie on the border of two stored ones only at some scales.
    ties = any(((2 * np.arange(new) + 1) * old % (2 * new) == 0).any() for new in crop[:2] for old in size)
    assert np.abs(np.subtract(found, nearest)).max() <= ties


def test_holes_in_a_depth_map_do_not_spread_and_edges_do_not_overshoot():
    metres = np.full((16, 16), 0.3, np.float32)
    metres[:, 8:], metres[:2, :2], metres[14:, 14:] = 4, np.nan, np.inf
    small = decode_grey(encoded(Image.fromarray(metres), "tiff"), covering_crop((16, 16), 8, 8))
    assert np.argwhere(~np.isfinite(small)).tolist() == [[0, 0], [7, 7]]
    assert small[np.isfinite(small)].min() == np.float32(0.3) and small[np.isfinite(small)].max() == 4


def test_class_numbers_are_read_from_grey_pictures_and_not_from_colours():
    crop = covering_crop((4, 4), 2, 2)
    for mode, value, expected in (
        ("1", 1, 1),
        ("L", 7, 7),
        ("LA", (7, 0), 7),
        ("RGB", (7, 7, 7), 7),
        ("I;16", 300, 300),
    ):
        assert (decode_classes(encoded(Image.new(mode, (4, 4), value), "png"), crop) == expected).all()
    with pytest.raises(BadSample, match="no class numbers"):
        decode_classes(encoded(Image.new("RGB", (4, 4), "red"), "png"), crop)
