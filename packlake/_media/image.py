"""Still images: what they are, and their pixels as displayed."""

from __future__ import annotations

import io
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any, NamedTuple

from PIL import Image

from packlake._errors import BadSample, PacklakeError
from packlake._media import jpeg, png
from packlake._media.boxes import coded_colours
from packlake._media.colour import WHITE, Colour, flatten, from_coded, stretched, to_srgb
from packlake._media.orientation import display, displayed_size, stored_spans
from packlake._media.plugins import FORMATS, check_size, open_image, orientations
from packlake._media.resample import Pixels, resample
from packlake._plan.crop import Crop

# A JPEG is decoded at 1/8, 1/4 or 1/2 if it is at least so many times as large as the resized picture. The decoder
# only averages squares of pixels, which turns fine patterns into false broad ones, so the resize must have enough left
# to do to smooth those away. A halving needs no such room: it mistakes only patterns of under four pixels, and faintly.
JPEG_SHRINKS = ((8, 20), (4, 6.5), (2, 2))
COARSE_JPEG_SHRINKS = ((8, 8), (4, 4), (2, 2))
# Larger pictures than this take a gigabyte or so each, so the threads of a process take turns with them.
_HUGE_PIXELS = 100_000_000
_huge_turn = [threading.RLock()]
os.register_at_fork(after_in_child=lambda: _huge_turn.__setitem__(0, threading.RLock()))

_SIGNATURES = {
    b"\xff\xd8\xff": "jpeg",
    b"\x89PNG\r\n\x1a\n": "png",
    b"GIF87a": "gif",
    b"GIF89a": "gif",
    b"BM": "bmp",
    b"II*\0": "tiff",
    b"MM\0*": "tiff",
    b"II+\0": "tiff",
    b"MM\0+": "tiff",
    b"\xff\x0a": "jxl",
    b"\0\0\0\x0cJXL ": "jxl",
}


class ImageInfo(NamedTuple):
    format: str
    width: int
    height: int


class Stored(NamedTuple):
    """Pixels as they lie in the file, at 1/`shrink` of its `width` and `height`."""

    pixels: Pixels
    width: int
    height: int
    orientation: int
    profile: bytes
    shrink: int = 1


def image_format(data: bytes) -> str | None:
    """The format that the first bytes announce."""
    if data[:4] == b"RIFF" and data[8:12] == b"WEBP":
        return "webp"
    if data[4:8] == b"ftyp":
        brands = {data[at : at + 4] for at in range(8, min(int.from_bytes(data[:4]), 64), 4)}
        return "avif" if brands & {b"avif", b"avis"} else "heic" if brands & {b"heic", b"heix", b"mif1"} else None
    return next((name for signature, name in _SIGNATURES.items() if data.startswith(signature)), None)


def lossless(picture: Image.Image, **options: Any) -> bytes:
    """Return a picture as a PNG file, or as a TIFF where PNG lacks its mode. `options` are Pillow's, for either."""
    file, is_png = io.BytesIO(), picture.mode in ("1", "L", "LA", "P", "RGB", "RGBA", "I;16")
    kept = {key: picture.info[key] for key in ("icc_profile", "exif") if picture.info.get(key)}
    picture.save(file, "png" if is_png else "tiff", **kept, **options)
    return file.getvalue()


def probe_image(data: bytes) -> ImageInfo:
    """Return the format and displayed size, after checking that the pixel data is whole."""
    name = _known_format(data)
    if name == "jpeg" and (stored := _plain_jpeg(data, None, coarse=True)) and jpeg.has_closing_marker(data):
        return ImageInfo(name, *displayed_size(stored.width, stored.height, stored.orientation))
    with opened(data) as (image, orientation):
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
    return cropped(decode_stored(data, crop, background, preview=preview), crop)


def cropped(stored: Stored, crop: Crop) -> Pixels:
    spans = stored_spans(crop, stored.width / stored.shrink, stored.height / stored.shrink, stored.orientation)
    pixels = resample(stored.pixels, *spans)
    return display(to_srgb(pixels, stored.profile), stored.orientation, crop.flipped)


def _known_format(data: bytes) -> str:
    if name := image_format(data):
        return name
    if not data:
        raise BadSample("the file is empty")
    if data.startswith(b"version https://git-lfs"):
        raise BadSample("this is a Git LFS pointer, not an image; run git lfs pull")
    if data.lstrip()[:1] == b"<":
        raise BadSample("this is a web page or other markup, not an image; download the file again")
    raise BadSample(f"this is not an image in a known format ({', '.join(FORMATS)})")


def decode_stored(data: bytes, crop: Crop | None, background: Colour = WHITE, *, preview: bool = False) -> Stored:
    """Decode a file as small as `crop` allows; without a crop, as small as possible.

    A `preview` is for looking at or measuring. It takes a JPEG's cheapest scale, and shows numbers that are no colours,
    such as a depth in metres, from black to white.
    """
    name = _known_format(data)
    if name == "jpeg" and (stored := _plain_jpeg(data, crop, coarse=preview)):
        return stored
    if name == "png" and crop is not None and (pixels := png.decode(data)) is not None:
        height, width = pixels.shape[:2]
        return Stored(pixels, width, height, _chosen(*png.orientations(data), (width, height), crop) or 1, b"")
    with opened(data, crop) as (image, orientation):
        image.load()
        if name in ("avif", "heic") and not image.info.get("icc_profile") and (coded := coded_colours(data)):
            image = from_coded(image, *coded)
        pixels, profile = flatten(stretched(image) if preview else image, background)
        return Stored(pixels, *image.size, orientation or 1, profile)


@contextmanager
def opened(data: bytes, crop: Crop | None = None) -> Iterator[tuple[Image.Image, int]]:
    """Give a file's first frame, not yet loaded, and the orientation to apply to it, which is 0 if none is stated.

    Whatever Pillow raises within the block becomes a BadSample.
    """
    name = _known_format(data)
    try:
        image = open_image(data, name)
        with _huge_turn[0] if image.width * image.height > _HUGE_PIXELS else nullcontext():
            try:
                yield image, _chosen(*orientations(image, data, name), image.size, crop)
            finally:
                image.close()  # frees its pixels before the next thread's turn
    except (PacklakeError, MemoryError):
        raise
    except Exception as error:  # Pillow's plugins raise nearly every kind
        raise BadSample(f"the {name.upper()} data cannot be decoded ({error})") from None


def stated_orientations(data: bytes) -> tuple[int, int]:
    """Return a file's orientation by its EXIF data and by its other tags, each 0 or 1 if there is no turn."""
    name = _known_format(data)
    if name == "png":
        return png.orientations(data)
    if name == "jpeg" and (header := jpeg.read_header(data)):
        is_by_exif = header.orientation == 1 or header == jpeg.read_header(data, xmp=False)
        return (header.orientation, 0) if is_by_exif else (0, header.orientation)
    with opened(data) as (image, _):
        return orientations(image, data, name)


def is_turned_outside_exif(data: bytes) -> bool:
    """Whether a picture is turned or mirrored by a tag in XMP or in a PNG's text. False for a damaged file."""
    name = image_format(data)
    if name not in ("jpeg", "png") and not (name in ("webp", "jxl") and b"tiff:Orientation" in data):
        return False
    try:
        by_exif, by_other_tags = stated_orientations(data)
    except PacklakeError:
        return False
    return not by_exif and by_other_tags > 1


def may_have_frames(data: bytes) -> bool:
    """Whether a GIF, PNG, WebP or AVIF file may be an animation. It is quick, and false for most stills."""
    name = image_format(data)
    if name == "webp":
        return data[12:16] == b"VP8X" and b"ANIM" in data
    return name == "gif" or data[4:12] == b"ftypavis" or (name == "png" and png.has_animation_chunk(data))


def jpeg_header(data: bytes, crop: Crop | None) -> jpeg.Header | None:
    """Return the header of an ordinary JPEG, with the orientation for which `crop` was planned (see `_chosen`)."""
    header = jpeg.read_header(data)
    if header and crop and header.orientation > 4 and _lies_as_stored((header.width, header.height), crop):
        return jpeg.read_header(data, xmp=False)
    return header


def jpeg_shrink(header: jpeg.Header, crop: Crop | None, *, coarse: bool = False) -> int:
    """Return by how much the decoder may shrink a JPEG for this crop: 1, 2, 4 or 8."""
    width, height = displayed_size(header.width, header.height, header.orientation)
    most = min(width, height) / 8  # below eight pixels, different scales round to the same size
    room = min(width / crop.resized_width, height / crop.resized_height) if crop else width
    for shrink, least_room in COARSE_JPEG_SHRINKS if coarse else JPEG_SHRINKS:
        if room >= least_room and shrink <= most:
            return shrink
    return 1


def _plain_jpeg(data: bytes, crop: Crop | None, *, coarse: bool) -> Stored | None:
    if header := jpeg_header(data, crop):
        check_size(header.width, header.height)
        shrink = jpeg_shrink(header, crop, coarse=coarse)
        if (pixels := jpeg.decode(data, header, shrink)) is not None:
            return Stored(pixels, *header, shrink)
    return None


def _chosen(by_exif: int, by_other_tags: int, size: tuple[int, int], crop: Crop | None) -> int:
    """Return the orientation that counts: that of the EXIF data, or else that of other tags.

    A lake may hold the size of a picture without its other tags applied. A crop that was planned for that size would
    distort the turned picture, so the picture then stays as it is stored, until an ingest corrects its row.
    """
    if by_exif or (crop and by_other_tags > 4 and _lies_as_stored(size, crop)):
        return by_exif
    return by_other_tags


def _lies_as_stored(size: tuple[int, int], crop: Crop) -> bool:
    width, height = crop.planned_for or crop[:2]
    return (size[0] - size[1]) * (width - height) > 0
