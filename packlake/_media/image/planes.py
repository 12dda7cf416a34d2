"""One channel of a still image, as masks, depth maps and class maps need it: at full depth, and not made a colour."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from packlake._errors import BadSample
from packlake._media.colour import is_deep
from packlake._media.geometry import AxisCrop, as_displayed, box_for_pillow, stored_axes
from packlake._media.image import png
from packlake._media.image.decode import decode_image
from packlake._media.image.formats import image_format
from packlake._media.image.opening import opened_image
from packlake._media.resample import Pixels, resample
from packlake._plan.crop import Crop

BLACK = (0, 0, 0)
_TIFF_BITS_TAG = 0x0102
_LUMA = np.array([19595, 38470, 7471], dtype=np.uint32)  # Pillow's weights, in 16 bits


def decode_grey(data: bytes, crop: Crop) -> Pixels | NDArray[np.float32]:
    """Return the crop's (H, W) grey levels, in which clear counts as 0.

    A picture of 8 bits gives uint8. A deeper one gives float32: whole numbers over 65535, real numbers as they are.
    """
    if image_format(data) in ("png", "tiff", "jxl", "heic"):
        with opened_image(data, crop) as (image, orientation):
            if is_deep(image):
                values = np.array(image, np.float32)
                if isinstance(clear := image.info.get("transparency"), int):
                    values[values == clear] = 0
                if image.mode != "F":
                    values /= 65535
                return _smooth(values, crop, orientation or 1)
    return luma(decode_image(data, crop, background=BLACK))


def decode_alpha(data: bytes, crop: Crop) -> Pixels:
    """Return the crop's (H, W) opacity, which is 255 throughout for a picture without transparency."""
    if image_format(data) != "jpeg":
        with opened_image(data, crop) as (image, orientation):
            image.load()
            if image.has_transparency_data:
                if is_deep(image):
                    alpha = (np.asarray(image) != image.info["transparency"]) * np.uint8(255)
                else:
                    alpha = np.asarray(image.convert("RGBA").getchannel("A"))
                axes = stored_axes(crop, *image.size, orientation or 1)
                return as_displayed(resample(alpha[:, :, None], *axes), orientation or 1, crop.flipped)[:, :, 0]
    return np.full((crop.height, crop.width), 255, np.uint8)


def decode_classes(data: bytes, crop: Crop) -> NDArray[np.int64]:
    """Return the crop's (H, W) palette numbers or grey levels, each that of the nearest stored pixel."""
    with opened_image(data, crop) as (image, orientation):
        values = _one_channel(image, data, 'class numbers: mode="P" needs one with a palette, or a grey one')
    classes = _nearest(values, *stored_axes(crop, values.shape[1], values.shape[0], orientation or 1))
    if classes.dtype.kind == "f" and not (np.isfinite(classes) & (classes == classes.round())).all():
        raise BadSample('the picture holds no class numbers, but fractions; mode="F" gives those')
    return as_displayed(classes, orientation or 1, crop.flipped).astype(np.int64)


def decode_numbers(data: bytes, crop: Crop) -> NDArray[np.float32]:
    """Return the crop's (H, W) grey levels or real numbers as the file holds them, without any scale."""
    with opened_image(data, crop) as (image, orientation):
        shown = image.convert("RGBA") if image.mode in ("P", "PA") else image
        values = _one_channel(shown, data, 'single numbers: mode="F" needs a grey one')
        return _smooth(values.astype(np.float32), crop, orientation or 1)


def _one_channel(image: Image.Image, data: bytes, wanted: str) -> NDArray[Any]:
    """Return the (H, W) stored numbers of a picture that has one channel, or three equal ones, beside any alpha."""
    tiff_tags = getattr(image, "tag_v2", {})
    bits = png.read_header(data).bits if image.format == "PNG" else max(tiff_tags.get(_TIFF_BITS_TAG, [8]))
    if bits > 8 and not is_deep(image):  # Pillow would give their upper halves
        raise BadSample(f"the picture has several channels of {bits} bits; save its numbers as one grey channel")
    values, bands = np.asarray(image), image.getbands()
    values = values.reshape(*values.shape[:2], -1)
    if len(bands) > 2 and not (bands[0] == "R" and (values[:, :, 1:3] == values[:, :, :1]).all()):
        raise BadSample(f"the picture holds no {wanted}")
    return values[:, :, 0]


def luma(pixels: Pixels) -> Pixels:
    """Return the (…, H, W) brightness of (…, H, W, 3) pixels."""
    grey: Pixels = ((np.einsum("...c,c->...", pixels, _LUMA) + 0x8000) >> 16).astype(np.uint8)
    return grey


def _smooth(values: NDArray[np.float32], crop: Crop, orientation: int) -> NDArray[np.float32]:
    """Resize real numbers like pixels, but never beyond their range, and without spreading NaN or infinity."""
    height, width = values.shape
    across, down = stored_axes(crop, width, height, orientation)
    resized = _nearest(values, across, down)
    if across.scale != 1 or down.scale != 1:
        box = box_for_pillow(across, down, width, height)
        smooth = np.asarray(Image.fromarray(values).resize((across.length, down.length), Image.Resampling.BICUBIC, box))
        finite = np.isfinite(values)
        within = smooth.clip(values.min(where=finite, initial=np.inf), values.max(where=finite, initial=-np.inf))
        resized = np.where(np.isfinite(smooth), within, resized)
    return as_displayed(resized, orientation, crop.flipped)


def _nearest(values: NDArray[Any], across: AxisCrop, down: AxisCrop) -> NDArray[Any]:
    """Return the stored value that lies nearest to the centre of each pixel of the crop."""
    rows, columns = (
        ((np.arange(axis.start, axis.start + axis.length) + 0.5) / axis.scale).astype(np.intp)
        for axis in (down, across)
    )
    return values[rows[:, None], columns]
