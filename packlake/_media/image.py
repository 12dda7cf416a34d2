"""Still images: what they are, and their pixels as displayed."""

from __future__ import annotations

from typing import NamedTuple

from packlake._errors import BadSample, PacklakeError
from packlake._media import jpeg, png
from packlake._media.boxes import coded_colours
from packlake._media.colour import WHITE, Colour, flatten, from_coded, to_srgb
from packlake._media.orientation import display, displayed_size, read_orientation, stored_spans
from packlake._media.plugins import FORMATS, check_size, open_image
from packlake._media.resample import Pixels, resample
from packlake._plan.crop import Crop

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


def probe_image(data: bytes) -> ImageInfo:
    """The format and displayed size, after decoding to check that the file is whole."""
    name = _known_format(data)
    stored = decode_stored(data, None)
    return ImageInfo(name, *displayed_size(stored.width, stored.height, stored.orientation))


def decode_image(data: bytes, crop: Crop, *, background: Colour = WHITE) -> Pixels:
    """The crop's (H, W, 3) sRGB pixels, of the first frame if there are several. The result may be a view."""
    return cropped(decode_stored(data, crop, background), crop)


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


def decode_stored(data: bytes, crop: Crop | None, background: Colour = WHITE) -> Stored:
    """As small as `crop` allows; without one, as small as possible."""
    name = _known_format(data)
    if name == "png" and crop is not None and (pixels := png.decode(data)) is not None:
        return Stored(pixels, pixels.shape[1], pixels.shape[0], 1, b"")
    if name == "jpeg" and (header := jpeg.read_header(data)):
        check_size(header.width, header.height)
        shrink = _jpeg_shrink(header, crop)
        if (pixels := jpeg.decode(data, header, shrink)) is not None:
            return Stored(pixels, *header, shrink)
    try:
        image, exif = open_image(data, name)
        if name in ("avif", "heic") and not image.info.get("icc_profile") and (coded := coded_colours(data)):
            image = from_coded(image, *coded)
        pixels, profile = flatten(image, background)
        return Stored(pixels, *image.size, read_orientation(exif), profile)
    except (PacklakeError, MemoryError):
        raise
    except Exception as error:  # Pillow's plugins raise nearly every kind
        raise BadSample(f"the {name.upper()} data cannot be decoded ({error})") from None


def _jpeg_shrink(header: jpeg.Header, crop: Crop | None) -> int:
    width, height = displayed_size(header.width, header.height, header.orientation)
    room = min(width, height) / 8  # below eight pixels, different scales round to the same size
    if crop is not None:
        room = min(room, width / crop.resized_width, height / crop.resized_height)
    return next((shrink for shrink in (8, 4, 2) if shrink <= room), 1)
