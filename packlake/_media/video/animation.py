"""Animated GIF, WebP, PNG and AVIF as videos. Each frame is drawn over those before it, so a file is read whole."""

from __future__ import annotations

import io
import struct
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from fractions import Fraction
from itertools import accumulate

import numpy as np
from PIL import Image

from packlake._errors import BadSample
from packlake._media.colour import flatten, from_coded, is_deep, needs_conversion, to_srgb
from packlake._media.file_bytes import ReadBytes
from packlake._media.geometry import as_displayed, box_for_pillow, displayed_size, stored_axes
from packlake._media.image import image_format, png
from packlake._media.image.box_fields import coded_colours
from packlake._media.image.opening import stated_orientations
from packlake._media.image.plugins import opener_of
from packlake._media.video.extents import extent_columns, extent_of, read_extents, stored_extents
from packlake._media.video.index import FrameIndex, build_index
from packlake._media.video.info import VideoInfo, check_frame_size
from packlake._media.video.probe.timing import Timing, constant_timing, standard_rate
from packlake._plan.crop import Crop

# Browsers show a frame with a delay of 10 ms or less for 100 ms, and animations are made to look right in browsers.
_IGNORED_DELAY_MS, _DEFAULT_DELAY_MS = 10, 100
_PILLOW_ERRORS = (OSError, RuntimeError, EOFError, SyntaxError, ValueError, IndexError, struct.error)


def animation_format(head: bytes) -> str | None:
    """Return the format of a file that starts with `head`, if that format can be animated."""
    name = image_format(head)
    return name if name in ("gif", "png", "webp") or head[4:12] == b"ftypavis" else None


def is_animated(data: bytes) -> bool:
    """Whether these bytes are a GIF, WebP, PNG or AVIF with several frames."""
    kind = animation_format(data[:12])
    if kind is None:
        return False
    try:
        with _damage_reported(kind), _open(data, kind) as image:
            return bool(getattr(image, "is_animated", False)) and (
                kind != "png" or len(_pillow_frame_numbers(image)) > 1
            )
    except BadSample:
        return False


def probe_animation(data: bytes) -> VideoInfo:
    """Decode every frame of an animation, and build its frame index."""
    kind = animation_format(data[:12]) or ""
    delays = []
    with _damage_reported(kind), _open(data, kind) as image:
        width, height = image.size
        header = {"kind": "animation", "codec": kind, "converted": _needs_converting(image)}
        for number in _pillow_frame_numbers(image):
            image.seek(number)
            check_frame_size(*image.size)  # a GIF's frame may be larger than its screen
            image.load()
            delay = Fraction(image.info.get("duration") or 0).limit_denominator(65535)
            delays.append((delay if delay > _IGNORED_DELAY_MS else Fraction(_DEFAULT_DELAY_MS)) / 1000)
    by_exif, by_other_tags = stated_orientations(data)
    if (orientation := by_exif or by_other_tags) > 1:
        header["exif_orientation"], (width, height) = orientation, displayed_size(width, height, orientation)
    timing = _timing(delays)
    index = build_index(header, timing.seconds, extent_columns([extent_of(data, 0, len(data))]))
    return VideoInfo(kind, width, height, len(delays), timing.fps, timing.duration, kind, False, index)


def animation_pictures(
    read: ReadBytes, index: FrameIndex, wanted: Sequence[int], crop: Crop, background: tuple[int, int, int]
) -> Iterator[np.ndarray]:
    """Yield the frames with these rising numbers over the background, cropped, as (3, height, width) in sRGB."""
    data, kind = _whole_file(read, index), index.header["codec"]
    with _damage_reported(kind), _open(data, kind) as image:
        coded = coded_colours(data) if kind == "avif" and not image.info.get("icc_profile") else None
        first = 1 if image.info.get("default_image") else 0
        for number in wanted:
            image.seek(first + number)
            image.load()
            pixels, profile = flatten(from_coded(image, *coded) if coded else image, background)
            flat = Image.fromarray(as_displayed(pixels, index.header.get("exif_orientation", 1), flipped=False))
            box = box_for_pillow(*stored_axes(crop, *flat.size), *flat.size)
            resized = flat.resize((crop.width, crop.height), Image.Resampling.BICUBIC, box)
            picture = to_srgb(np.asarray(resized), profile)
            yield (picture[:, ::-1] if crop.flipped else picture).transpose(2, 0, 1)


def has_converted_colours(read: ReadBytes, index: FrameIndex) -> bool:
    """Whether an animation has 16-bit grey or a profile other than sRGB. Reads the file if the index does not say."""
    if "converted" in index.header:
        return bool(index.header["converted"])
    kind = index.header["codec"]
    with _damage_reported(kind), _open(_whole_file(read, index), kind) as image:
        return _needs_converting(image)


def _needs_converting(image: Image.Image) -> bool:
    return is_deep(image) or needs_conversion(image.info.get("icc_profile") or b"")


def _whole_file(read: ReadBytes, index: FrameIndex) -> bytes:
    (data,) = read_extents(read, stored_extents(index, [0]))
    return bytes(data)


def _open(data: bytes, kind: str) -> Image.Image:
    # The size is checked first, since Pillow would warn about a huge one, or allocate it.
    if kind == "gif":
        check_frame_size(*struct.unpack_from("<HH", data, 6))
    elif kind == "png":
        check_frame_size(*png.read_header(data)[:2])
    elif data[12:16] == b"VP8X":
        check_frame_size(int.from_bytes(data[24:27], "little") + 1, int.from_bytes(data[27:30], "little") + 1)
    image: Image.Image = opener_of(kind)(io.BytesIO(png.essential_chunks(data, frames=True) if kind == "png" else data))
    return image


def _pillow_frame_numbers(image: Image.Image) -> range:
    """Return Pillow's numbers of the frames. A PNG may start with a still for viewers that cannot animate."""
    return range(1 if image.info.get("default_image") else 0, getattr(image, "n_frames", 1))


def _timing(delays: Sequence[Fraction]) -> Timing:
    """Return the timing of frames that are shown for these many seconds each."""
    if len(set(delays)) == 1:
        return constant_timing(len(delays), standard_rate(1 / delays[0]))
    *starts, end = accumulate(delays, initial=Fraction(0))
    return Timing(np.array(starts, np.float64), float(len(delays) / end), float(end))


@contextmanager
def _damage_reported(kind: str) -> Iterator[None]:
    try:
        yield
    except _PILLOW_ERRORS as error:
        raise BadSample(f"the {kind} animation is truncated or damaged ({error})") from error
