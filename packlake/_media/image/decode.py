"""Checking and decoding still images."""

from __future__ import annotations

from typing import NamedTuple

from packlake._media.colour import WHITE, Colour, flatten, from_coded, stretched, to_srgb
from packlake._media.geometry import as_displayed, displayed_size, stored_axes
from packlake._media.image import jpeg, png
from packlake._media.image.box_fields import coded_colours
from packlake._media.image.formats import known_format
from packlake._media.image.opening import chosen_orientation, jpeg_header, opened_image
from packlake._media.image.plugins import check_image_size
from packlake._media.resample import Pixels, resample
from packlake._plan.crop import Crop

# A JPEG is decoded at 1/8, 1/4 or 1/2 if it is at least so many times as large as the resized picture. The decoder
# only averages squares of pixels, which turns fine patterns into false broad ones, so the resize must have enough left
# to do to smooth those away. A halving needs no such room: it mistakes only patterns of under four pixels, and faintly.
JPEG_SHRINKS = ((8, 20), (4, 6.5), (2, 2))
COARSE_JPEG_SHRINKS = ((8, 8), (4, 4), (2, 2))


class ImageInfo(NamedTuple):
    """An image's format, and its size as it is displayed."""

    format: str
    width: int
    height: int


class StoredPicture(NamedTuple):
    """A decoded picture as its file stores it, at 1/`shrink` of its `width` and `height`.

    Its EXIF `orientation` and its ICC `profile` are still to be applied.
    """

    pixels: Pixels
    width: int
    height: int
    orientation: int
    profile: bytes
    shrink: int = 1


def probe_image(data: bytes) -> ImageInfo:
    """Return an image's format and displayed size. Raises `BadSample` unless its pixel data is whole."""
    name = known_format(data)
    if name == "jpeg" and (stored := _decode_plain_jpeg(data, None, coarse=True)) and jpeg.has_closing_marker(data):
        return ImageInfo(name, *displayed_size(stored.width, stored.height, stored.orientation))
    with opened_image(data) as (image, orientation):
        if name == "png":
            png.check_pixel_data(data)
        else:
            image.load()
            flatten(stretched(image.crop((0, 0, 1, 1))), WHITE)  # some modes cannot be converted
        return ImageInfo(name, *displayed_size(*image.size, orientation or 1))


def decode_image(data: bytes, crop: Crop, *, background: Colour = WHITE, preview: bool = False) -> Pixels:
    """Return the crop's (H, W, 3) sRGB pixels, of the first frame if there are several. The result may be a view.

    See `decode_stored` for `preview`.
    """
    return crop_stored(decode_stored(data, crop, background, preview=preview), crop)


def crop_stored(stored: StoredPicture, crop: Crop) -> Pixels:
    """Return a crop of a decoded picture as (H, W, 3) pixels, resized, in sRGB and as displayed. It may be a view."""
    axes = stored_axes(crop, stored.width / stored.shrink, stored.height / stored.shrink, stored.orientation)
    pixels = resample(stored.pixels, *axes)
    return as_displayed(to_srgb(pixels, stored.profile), stored.orientation, crop.flipped)


def decode_stored(
    data: bytes, crop: Crop | None, background: Colour = WHITE, *, preview: bool = False
) -> StoredPicture:
    """Decode a file as small as `crop` allows; without a crop, as small as possible.

    A `preview` is for looking at or measuring. It takes a JPEG's cheapest scale, and shows numbers that are no colours,
    such as a depth in metres, from black to white.
    """
    name = known_format(data)
    if name == "jpeg" and (stored := _decode_plain_jpeg(data, crop, coarse=preview)):
        return stored
    if name == "png" and crop is not None and (pixels := png.decode(data)) is not None:
        height, width = pixels.shape[:2]
        orientation = chosen_orientation(*png.orientations(data), (width, height), crop)
        return StoredPicture(pixels, width, height, orientation or 1, b"")
    with opened_image(data, crop) as (image, orientation):
        image.load()
        if name in ("avif", "heic") and not image.info.get("icc_profile") and (coded := coded_colours(data)):
            image = from_coded(image, *coded)
        pixels, profile = flatten(stretched(image) if preview else image, background)
        return StoredPicture(pixels, *image.size, orientation or 1, profile)


def _jpeg_shrink(header: jpeg.JpegHeader, crop: Crop | None, *, coarse: bool = False) -> int:
    """Return by how much the decoder may shrink a JPEG for this crop: 1, 2, 4 or 8."""
    width, height = displayed_size(header.width, header.height, header.orientation)
    most = min(width, height) / 8  # below eight pixels, different scales round to the same size
    room = min(width / crop.resized_width, height / crop.resized_height) if crop else width
    for shrink, least_room in COARSE_JPEG_SHRINKS if coarse else JPEG_SHRINKS:
        if room >= least_room and shrink <= most:
            return shrink
    return 1


def _decode_plain_jpeg(data: bytes, crop: Crop | None, *, coarse: bool) -> StoredPicture | None:
    """Decode a JPEG by the fast path, or return None if it is not an ordinary one."""
    if header := jpeg_header(data, crop):
        check_image_size(header.width, header.height)
        shrink = _jpeg_shrink(header, crop, coarse=coarse)
        if (pixels := jpeg.decode(data, header, shrink)) is not None:
            return StoredPicture(pixels, *header, shrink)
    return None
