"""Measuring sharpness, brightness, motion, borders and a fingerprint from pixels. Lakes store these: see `REVISION`."""

from __future__ import annotations

import math
import statistics
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from packlake._media.borders import Borders, find_borders, may_have_borders
from packlake._media.file_bytes import ReadBytes
from packlake._media.image import decode_image
from packlake._media.resample import Pixels
from packlake._media.video import decode_clip
from packlake._media.video.index import FrameIndex
from packlake._plan.crop import Crop

REVISION = "2"
"""Raise it with any new or changed value, so that old and new ones are never compared."""

HASH_BYTES = 32
SKETCH_GREYS, SKETCH_BYTES = 64, 96
"""A picture's sketch is its mean grey in 8 × 8 cells, and then Cb and Cr in 4 × 4 cells."""
VIDEO_FRAMES = 8

_SIDE, _MOST_ASPECT = 256, 16
_SMALL_SIDE = 64
_COSINES = math.sqrt(2 / _SMALL_SIDE) * np.cos(
    np.outer(np.arange(16), np.arange(_SMALL_SIDE) + 0.5) * np.pi / _SMALL_SIDE
)
_COSINES[0] /= math.sqrt(2)
_BLANK_CONTRAST, _BACKGROUND_NOISE, _NEARLY_BLANK_SHARE = 1.5, 16, 0.06
# Smooth or symmetric pictures have many coefficients of zero, whose signs would be those of the noise.
_DEAD_ZONE = 0.1
_MOTION_SECONDS = 0.2
_ROUNDING_SECONDS = 0.002  # Matroska keeps whole milliseconds


class Measures(NamedTuple):
    """The measures of one image or video. An image has no `motion`, and a blank picture no `phash`."""

    sharpness: float
    brightness: float
    motion: float | None
    phash: str | None
    sketch: bytes
    borders: Borders


class _MeasuredFrame(NamedTuple):
    """What is kept of one picture or frame, from which the measures are made."""

    sharpness: float
    grey: NDArray[np.int16]
    small: NDArray[np.float64]
    """The grey picture at 64 × 64."""
    sketch: bytes


def measure_image(data: bytes, width: int, height: int) -> Measures:
    """Measure an image that is displayed at this size."""
    frame, borders = _measure_frame(decode_image(data, _measuring_crop(width, height), preview=True)), Borders()
    if may_have_borders(frame.grey):
        borders = find_borders(_grey(decode_image(data, Crop(width, height, 0, 0, width, height))))
    return _summary([frame], None, borders)


def measure_video(read: ReadBytes, index: FrameIndex, width: int, height: int) -> Measures:
    """Measure a video from evenly spread frames, chosen by time whatever its rate. Each has a partner for motion."""
    seconds = index.seconds - index.seconds[0]
    duration = seconds[-1] * len(seconds) / max(1, len(seconds) - 1)
    times = (np.arange(VIDEO_FRAMES) + 0.5) / VIDEO_FRAMES * duration
    chosen = (np.searchsorted(seconds, times + _ROUNDING_SECONDS, "right") - 1).tolist()
    pairs = [(number, _motion_partner(seconds, number)) for number in chosen]
    numbers, frames = sorted({number for pair in pairs for number in pair}), dict[int, _MeasuredFrame]()

    def keep(position: int, picture: Pixels) -> None:
        frames[numbers[position]] = _measure_frame(picture.transpose(1, 2, 0))

    decode_clip(read, index, numbers, _measuring_crop(width, height), keep)
    changes = [
        np.abs(frames[number].small - frames[partner].small).mean() * _MOTION_SECONDS / apart
        if (apart := abs(seconds[number] - seconds[partner]))
        else 0.0
        for number, partner in pairs
    ]
    borders = Borders()
    if may_have_borders(np.max([frames[number].grey for number in chosen], axis=0)):
        brightest = np.zeros((height, width), np.uint8)  # a border is black in every frame

        def brighten(_: int, picture: Pixels) -> None:
            np.maximum(brightest, _grey(picture.transpose(1, 2, 0)), out=brightest)

        decode_clip(read, index, sorted(set(chosen)), Crop(width, height, 0, 0, width, height), brighten)
        borders = find_borders(brightest)
    return _summary([frames[number] for number in chosen], round(float(np.mean(changes)), 3), borders)


def _grey(pixels: Pixels) -> Pixels:
    return np.asarray(Image.fromarray(np.ascontiguousarray(pixels)).convert("L"))


def _motion_partner(seconds: NDArray[np.float64], number: int) -> int:
    """Return the frame that is most nearly `_MOTION_SECONDS` from this one; of two such, the later."""
    apart = seconds - seconds[number]
    misfit = np.abs(np.abs(apart) - _MOTION_SECONDS) + _ROUNDING_SECONDS * (apart < 0)
    return int(np.argmin(np.where(apart == 0, np.inf, misfit)))


def _measuring_crop(width: int, height: int) -> Crop:
    """Return the crop that shows a whole picture, with about the same number of pixels for every picture."""
    stretch = math.sqrt(min(max(width / height, 1 / _MOST_ASPECT), _MOST_ASPECT))
    width, height = 4 * round(_SIDE * stretch / 4), 4 * round(_SIDE / stretch / 4)
    return Crop(width, height, 0, 0, width, height)


def _measure_frame(pixels: Pixels) -> _MeasuredFrame:
    image = Image.fromarray(np.ascontiguousarray(pixels))
    luma = image.convert("L")
    grey = np.asarray(luma).astype(np.int16)
    edges = grey[:-2, 1:-1] + grey[2:, 1:-1] + grey[1:-1, :-2] + grey[1:-1, 2:] - 4 * grey[1:-1, 1:-1]
    small = luma.resize((_SMALL_SIDE, _SMALL_SIDE), Image.Resampling.BILINEAR)
    colours = np.asarray(image.reduce((image.width // 4, image.height // 4)).convert("YCbCr"))[..., 1:]
    sketch = small.reduce(_SMALL_SIDE // 8).tobytes() + colours.tobytes()
    sharpness = math.sqrt(np.einsum("ij,ij", edges, edges, dtype=np.int64) / edges.size)
    return _MeasuredFrame(sharpness, grey, np.asarray(small, np.float64), sketch)


def _summary(frames: Sequence[_MeasuredFrame], motion: float | None, borders: Borders) -> Measures:
    """Combine the frames of a video, or the one of an image, into its measures."""
    small = np.mean([frame.small for frame in frames], axis=0)
    return Measures(
        sharpness=round(statistics.median(frame.sharpness for frame in frames), 3),
        brightness=round(float(small.mean()) / 255, 4),
        motion=motion,
        phash=_perceptual_hash(_part_to_hash(small, frames)),
        sketch=b"".join(frame.sketch for frame in frames),
        borders=borders,
    )


def _part_to_hash(small: NDArray[np.float64], frames: Sequence[_MeasuredFrame]) -> NDArray[np.float64]:
    """Return the whole picture, or a closer look where it is nearly blank: from afar, all small marks have one hash.

    The part follows from moments and not from a threshold, so that a copy of the picture gets nearly the same.
    """
    background = np.sort(small, axis=None)[small.size * 2 // 5 : small.size * 3 // 5].mean()
    weights = np.maximum(np.abs(small - background) - _BACKGROUND_NOISE, 0)
    marked = np.count_nonzero(weights) / weights.size
    if not 0 < marked < 2 * _NEARLY_BLANK_SHARE:
        return small
    closeness = min(1, 2 - marked / _NEARLY_BLANK_SHARE)
    places, spans = (np.arange(_SMALL_SIDE) + 0.5) / _SMALL_SIDE, []
    for profile in (weights.sum(0), weights.sum(1)):
        centre = profile @ places / profile.sum()
        reach = 3 * math.sqrt(profile @ (places - centre) ** 2 / profile.sum()) + 1 / _SMALL_SIDE
        spans.append((closeness * max(0, centre - reach), 1 - closeness * max(0, 1 - centre - reach)))
    grey = Image.fromarray(np.mean([frame.grey for frame in frames], axis=0, dtype=np.float32))
    (left, right), (top, bottom) = spans
    box = (left * grey.width, top * grey.height, right * grey.width, bottom * grey.height)
    return np.asarray(grey.resize((_SMALL_SIDE, _SMALL_SIDE), Image.Resampling.BILINEAR, box), np.float64)


def _perceptual_hash(small: NDArray[np.float64]) -> str | None:
    """Return, in hexadecimal, a bit for each of the 16 × 16 lowest frequencies; or None for a blank picture."""
    if (contrast := small.std()) < _BLANK_CONTRAST:
        return None
    return np.packbits(_COSINES @ (small - small.mean()) @ _COSINES.T > _DEAD_ZONE * contrast).tobytes().hex()
