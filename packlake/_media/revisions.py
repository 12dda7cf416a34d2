"""Telling which still pictures decode to other pixels than in the first release.

Whatever is computed from pixels and stored by that release is computed again for just those pictures.
Videos have `video.pixel_revision`.
"""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from packlake._media.colour import is_deep
from packlake._media.geometry import has_swapped_ratio
from packlake._media.image import decode_image, opened_image
from packlake._media.image.decode import COARSE_JPEG_SHRINKS, JPEG_SHRINKS
from packlake._plan.crop import Crop

PictureRecords = NDArray[Any]
"""Records with a picture's `kind`, `format`, `width` and `height`, such as locators."""

# Pixels that agree this well count as the same, as those from a GPU's decoder and the CPU's do.
_SAME_DECIBELS = 38


def is_decoded_finer(pictures: PictureRecords, crops: NDArray[np.int64]) -> NDArray[np.bool_]:
    """Say which pictures are JPEGs that the first release decoded at a smaller scale, each for its crop.

    A folder of frames counts as a JPEG, since its metadata does not name the format of its frames.
    """
    widths, heights = pictures["width"], pictures["height"]
    room = np.minimum(widths / crops[:, 0].clip(min=1), heights / crops[:, 1].clip(min=1))
    most = np.minimum(widths, heights) / 8

    def shrinks(table: tuple[tuple[int, float], ...]) -> NDArray[np.int64]:
        return np.max([shrink * ((room >= least) & (shrink <= most)) for shrink, least in table], axis=0)

    is_jpeg = (pictures["format"] == "jpeg") | (pictures["format"] == "frames")
    changed: NDArray[np.bool_] = is_jpeg & (shrinks(JPEG_SHRINKS) != shrinks(COARSE_JPEG_SHRINKS))
    return changed


def shows_coarse_decode(data: bytes, crop: Crop) -> bool:
    """Say whether the first release's smaller scale marred this crop of a JPEG, as it did those of fine patterns."""
    difference = decode_image(data, crop).astype(np.float32) - decode_image(data, crop, preview=True)
    return bool(np.mean(difference**2) > 255**2 / 10 ** (_SAME_DECIBELS / 10))


def may_be_turned(attached: PictureRecords, photos: PictureRecords) -> NDArray[np.bool_]:
    """Say which attached pictures may have been drawn on the stored pixels of a photo that its tag turns."""
    are_stills: NDArray[np.bool_] = (attached["kind"] == "image") & (photos["kind"] == "image")
    return are_stills & has_swapped_ratio((attached["width"], attached["height"]), (photos["width"], photos["height"]))


def is_grey_otherwise(data: bytes) -> bool:
    """Say whether a picture's grey levels (`mode="L"`) have changed: clear is now 0, and depth is kept."""
    with opened_image(data) as (image, _):
        return image.has_transparency_data or is_deep(image)
