"""Making attached grey pictures, such as masks, class maps and depths, visible without hiding what they hold."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from PIL import Image

from packlake._errors import BadSample
from packlake._lake.show.thumbnails import crop_to_fit
from packlake._media.image.planes import decode_alpha, decode_grey, decode_numbers
from packlake._view.media.blobs import SampleBlob

_LEAST_VISIBLE = 0.25


class Mask(NamedTuple):
    """A grey picture at its full size, and a sentence on how it differs from what `mode="L"` gives, if it does."""

    picture: Image.Image
    note: str


def read_mask(blob: SampleBlob) -> Mask | None:
    """Return an attached picture as `Column(mode="L")` gives it, but brighter if that looks black.

    None is for a sample's own media, and for colours and JPEGs, which are shown like any picture.
    """
    locator = blob.locator
    if locator == blob.row["media"] or locator["kind"] != "image" or locator["format"] == "jpeg":
        return None
    data, crop = blob.read(0, locator["size"]), crop_to_fit(locator, (locator["width"] or 1, locator["height"] or 1))
    try:
        numbers = decode_numbers(data, crop)
    except BadSample:
        return None
    grey, note = decode_grey(data, crop), ""
    levels = np.nan_to_num(grey.astype(np.float32) / (255 if grey.dtype == np.uint8 else 1), posinf=1, neginf=0)
    ordinary = levels != 1  # class maps mark the pixels to ignore as white
    highest = float(levels.max(where=ordinary, initial=0))
    if not levels.any() and (alpha := decode_alpha(data, crop)).min() < 255:
        levels, note = alpha / np.float32(255), 'Its opacity is shown, which mode="A" gives. With mode="L" it is all 0.'
    elif highest > 1 or 0 < highest < _LEAST_VISIBLE:
        levels = levels / highest
        value = numbers.max(where=ordinary & np.isfinite(numbers), initial=0)
        mode = "P" if grey.dtype == np.uint8 else "F"
        note = f'Its values 0 to {value:g} are shown from black to white. mode="{mode}" gives them'
        note += "." if highest > 1 else f', and mode="L" at most {highest:.2g}.'
    return Mask(Image.fromarray(np.rint(levels.clip(0, 1) * 255).astype(np.uint8)), note)
