"""Still images, decoded on the CPU."""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

from packlake._lake.store.locators import Locators
from packlake._load.stages.decode import Decoder, PictureField
from packlake._media.colour import needs_conversion
from packlake._media.image import crop_stored, decode_image, decode_stored


def _is_image(locators: Locators) -> NDArray[np.bool_]:
    return locators["kind"] == "image"


def _decode(pictures: PictureField, number: int) -> bool:
    pixels = decode_image(pictures.blobs.bytes_of(number), pictures.crops[number], background=pictures.background)
    pictures.canvas(number)[:] = pixels.transpose(2, 0, 1)[:, None]  # beside a clip, an image fills every frame
    return True


def _decode_for_device(pictures: PictureField, number: int) -> bool:
    assert pictures.parcel is not None
    crop = pictures.crops[number]
    stored = decode_stored(pictures.blobs.bytes_of(number), crop, pictures.background)
    if needs_conversion(stored.profile):  # a profile is cheap to apply only after the resize, and only on the CPU
        pictures.canvas(number)[:, 0] = crop_stored(stored, crop).transpose(2, 0, 1)
    else:
        pictures.parcel.add_decoded(number, stored)
    return True


IMAGES = Decoder(_is_image, _decode)
"""The decoder that finishes a still image on the CPU."""
IMAGES_FOR_DEVICE = Decoder(_is_image, _decode_for_device)
"""The decoder that leaves an image's resize, crop and flip to the device."""
