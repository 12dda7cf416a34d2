"""Opening a still image without decoding it, and choosing the orientation that it is displayed in."""

from __future__ import annotations

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

from PIL import Image

from packlake._errors import BadSample, PacklakeError
from packlake._media.image import jpeg, png
from packlake._media.image.formats import image_format, known_format
from packlake._media.image.plugins import open_image, orientations
from packlake._plan.crop import Crop

# Larger pictures than this take a gigabyte or so each, so the threads of a process take turns with them.
_HUGE_PIXELS = 100_000_000
_huge_turn = [threading.RLock()]
os.register_at_fork(after_in_child=lambda: _huge_turn.__setitem__(0, threading.RLock()))


@contextmanager
def opened_image(data: bytes, crop: Crop | None = None) -> Iterator[tuple[Image.Image, int]]:
    """Give a file's first frame, not yet loaded, and the orientation to apply to it, which is 0 if none is stated.

    Whatever Pillow raises within the block becomes a BadSample.
    """
    name = known_format(data)
    try:
        image = open_image(data, name)
        with _huge_turn[0] if image.width * image.height > _HUGE_PIXELS else nullcontext():
            try:
                yield image, chosen_orientation(*orientations(image, data, name), image.size, crop)
            finally:
                image.close()  # frees its pixels before the next thread's turn
    except (PacklakeError, MemoryError):
        raise
    except Exception as error:  # Pillow's plugins raise nearly every kind
        raise BadSample(f"the {name.upper()} data cannot be decoded ({error})") from None


def jpeg_header(data: bytes, crop: Crop | None) -> jpeg.JpegHeader | None:
    """Return an ordinary JPEG's header, with the orientation that `crop` was planned for (`chosen_orientation`)."""
    header = jpeg.read_header(data)
    if header and crop and header.orientation > 4 and _lies_as_stored((header.width, header.height), crop):
        return jpeg.read_header(data, xmp=False)
    return header


def stated_orientations(data: bytes) -> tuple[int, int]:
    """Return a file's orientation by its EXIF data and by its other tags, each 0 or 1 if there is no turn."""
    name = known_format(data)
    if name == "png":
        return png.orientations(data)
    if name == "jpeg" and (header := jpeg.read_header(data)):
        is_by_exif = header.orientation == 1 or header == jpeg.read_header(data, xmp=False)
        return (header.orientation, 0) if is_by_exif else (0, header.orientation)
    with opened_image(data) as (image, _):
        return orientations(image, data, name)


def is_turned_outside_exif(data: bytes) -> bool:
    """Tell whether a tag in XMP or in a PNG's text turns or mirrors a picture. False for a damaged file."""
    name = image_format(data)
    if name not in ("jpeg", "png") and not (name in ("webp", "jxl") and b"tiff:Orientation" in data):
        return False
    try:
        by_exif, by_other_tags = stated_orientations(data)
    except PacklakeError:
        return False
    return not by_exif and by_other_tags > 1


def inherited_orientation(attached: bytes, photo: bytes) -> int:
    """Return the orientation that an attached picture takes from its photo, or 1 if it takes none.

    Call it where `has_swapped_ratio` holds for their displayed sizes. If the photo's tag turns it by a quarter and the
    attached picture has no turn of its own, the latter was drawn on the photo's stored pixels.
    """
    turn, attached_turn = (by_exif or by_tags for by_exif, by_tags in map(stated_orientations, (photo, attached)))
    return turn if turn > 4 and attached_turn <= 1 else 1


def chosen_orientation(by_exif: int, by_other_tags: int, size: tuple[int, int], crop: Crop | None) -> int:
    """Return the orientation that counts: that of the EXIF data, or else that of other tags.

    A lake may hold the size of a picture without its other tags applied. A crop that was planned for that size would
    distort the turned picture, so the picture then stays as it is stored, until an ingest corrects its row.
    """
    if by_exif or (crop and by_other_tags > 4 and _lies_as_stored(size, crop)):
        return by_exif
    return by_other_tags


def _lies_as_stored(size: tuple[int, int], crop: Crop) -> bool:
    """Tell whether a crop was planned for a picture that is upright or wide just as this stored size is."""
    width, height = crop.planned_for or crop[:2]
    return (size[0] - size[1]) * (width - height) > 0
