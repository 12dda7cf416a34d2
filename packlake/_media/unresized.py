"""Pictures that are only decoded, or not even that, together with the resize that a device still has to do."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from packlake._media import jpeg
from packlake._media.colour import Colour, needs_conversion
from packlake._media.image import cropped, decode_stored, jpeg_header
from packlake._media.orientation import stored_spans
from packlake._media.resample import Cut, Pixels, Span, cut
from packlake._plan.crop import Crop

# A clip that has more than this many times its output's pixels is scaled on the CPU: that bounds what waits in memory.
MOST_CLIP_GROWTH = 4
# CUDA's antialiased resize runs out of shared memory at about twice this reduction.
_LEAST_SCALE = 1 / 24


class Unresized(NamedTuple):
    """Resize by `across` and `down`, then turn by the EXIF `orientation`, then mirror if `flipped`."""

    content: Pixels | bytearray
    """(T, H, W, 3), of which the cuts' `source` has already been taken; or a whole JPEG file."""
    across: Cut
    down: Cut
    orientation: int
    flipped: bool


def finished(frames: Pixels) -> Unresized:
    """(T, H, W, 3) pixels that need nothing more."""
    height, width = frames.shape[1:3]
    return Unresized(np.require(frames, requirements=["C", "W"]), _whole(width), _whole(height), 1, False)


def decoded_only(data: bytes, crop: Crop, background: Colour) -> Unresized:
    stored = decode_stored(data, crop, background)
    spans = stored_spans(crop, stored.width / stored.shrink, stored.height / stored.shrink, stored.orientation)
    # A profile is cheap to apply only after the resize, and only on the CPU.
    if needs_conversion(stored.profile) or _too_steep(spans):
        return finished(cropped(stored, crop)[None])
    across, down = cut(spans[0], stored.pixels.shape[1]), cut(spans[1], stored.pixels.shape[0])
    pixels = np.require(stored.pixels[None, down.source, across.source], requirements=["C", "W"])
    return Unresized(pixels, across, down, stored.orientation, crop.flipped)


def still_encoded(data: bytes, crop: Crop) -> Unresized | None:
    """None for all but baseline sRGB JPEGs: nvJPEG is slow at progressive ones, and knows no profiles or CMYK."""
    header = jpeg_header(data, crop) if data.startswith(b"\xff\xd8\xff") else None
    plain = header and not needs_conversion(header.profile) and jpeg.baseline_without_exif(data)
    if not header or not plain:
        return None
    spans = stored_spans(crop, header.width, header.height, header.orientation)
    if _too_steep(spans):
        return None
    return Unresized(plain, cut(spans[0], header.width), cut(spans[1], header.height), header.orientation, crop.flipped)


def video_window(crop: Crop, width: int, height: int) -> tuple[Crop, Cut, Cut]:
    """The part of a video's frames to decode, unscaled, and the resize that makes `crop` of it."""
    spans = stored_spans(crop, width, height, 1)
    across, down = cut(spans[0], width), cut(spans[1], height)
    left, top = across.source.start, down.source.start
    return Crop(width, height, left, top, across.source.stop - left, down.source.stop - top), across, down


def _too_steep(spans: tuple[Span, Span]) -> bool:
    return min(span.scale for span in spans) < _LEAST_SCALE


def _whole(length: int) -> Cut:
    return cut(Span(1, 0, length), length)
