"""The pictures of a further column, decoded on the CPU in the column's mode."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from packlake._errors import BadSample
from packlake._load.decoders.image import IMAGES
from packlake._load.decoders.video import VIDEOS
from packlake._load.stages.decode import Decoder, PictureField, decode
from packlake._media.colour import WHITE, Colour
from packlake._media.geometry import as_displayed, crop_before_turning
from packlake._media.image import decode_image, planes
from packlake._media.resample import Pixels

_PLANE_DECODERS = {
    "L": planes.decode_grey,
    "A": planes.decode_alpha,
    "P": planes.decode_classes,
    "F": planes.decode_numbers,
}


def decode_attached(
    pictures: PictureField, mode: str, orientations: Mapping[int, int], *, as_levels: bool
) -> dict[int, NDArray[Any]]:
    """Return a (C, T, H, W) array for each picture that can be decoded, by number. A still has one frame.

    Args:
        pictures: their canvases are scratch space for videos, new at each call.
        orientations: by number, the turns that stills take from their photos.
        as_levels: whether mode "L" gives uint8 also for pictures of more than 8 bits, in place of float32.
    """
    decoded: dict[int, NDArray[Any]] = {}

    def decode_still(pictures: PictureField, number: int) -> bool:
        data, crop = pictures.blobs.bytes_of(number), pictures.crops[number]
        orientation = orientations.get(number, 1)
        stored_crop = crop if orientation == 1 else crop_before_turning(crop, orientation)
        if mode == "RGB":
            values: NDArray[Any] = decode_image(data, stored_crop, background=pictures.background)
        else:
            values = _PLANE_DECODERS[mode](data, stored_crop)[:, :, None]
        if mode == "L" and as_levels and values.dtype != np.uint8:
            values = _levels(values)
        if orientation != 1:
            values = as_displayed(values, orientation, crop.flipped)
        decoded[number] = values.transpose(2, 0, 1)[:, None]
        return True

    def decode_video(pictures: PictureField, number: int) -> bool:
        def decode_on(background: Colour) -> Pixels:
            canvas = pictures.canvas(number)
            VIDEOS.decode(pictures._replace(background=background, canvas=lambda _: canvas), number)
            return canvas

        if mode == "RGB":
            decoded[number] = decode_on(pictures.background)
        elif mode == "L":
            decoded[number] = planes.luma(np.moveaxis(decode_on(planes.BLACK), 0, -1))[None]
        else:  # the opacity is what a change of background does not change
            clear = decode_on(WHITE)[1:2].astype(np.int16) - decode_on(planes.BLACK)[1:2]
            decoded[number] = (255 - clear.clip(0, 255)).astype(np.uint8)
        return True

    decode(pictures, (Decoder(IMAGES.accepts, decode_still), Decoder(VIDEOS.accepts, decode_video)))
    return decoded


def _levels(values: NDArray[Any]) -> Pixels:
    """Return numbers from 0 to 1 as uint8 levels, or raise BadSample for others."""
    scaled = np.rint(values * 255)
    if not ((scaled >= 0) & (scaled <= 255)).all():
        raise BadSample(
            "the picture holds numbers outside 0 to 1, which are no uint8 levels; "
            'Column(…, mode="F") gives them as they are'
        )
    levels: Pixels = scaled.astype(np.uint8)
    return levels
