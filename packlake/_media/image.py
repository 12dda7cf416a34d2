"""Still images: what they are, and their pixels as displayed."""

from __future__ import annotations

import importlib
import io
from typing import NamedTuple

from PIL import Image

from packlake._errors import BadSample
from packlake._media import jpeg
from packlake._media.colour import WHITE, Colour, flatten, to_srgb
from packlake._media.orientation import display, displayed_size, read_orientation, stored_spans
from packlake._media.resample import Pixels, resample
from packlake._plan.crop import Crop

MAX_PIXELS = 250_000_000

# Opened by class and not by Image.open, whose pixel limit is a setting of the user's process.
_PLUGINS = {
    "jpeg": "Jpeg",
    "png": "Png",
    "webp": "WebP",
    "gif": "Gif",
    "bmp": "Bmp",
    "tiff": "Tiff",
    "avif": "Avif",
}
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
_PNG_TEXT_CHUNKS = (b"tEXt", b"zTXt", b"iTXt")


class ImageInfo(NamedTuple):
    format: str
    width: int
    height: int


class _Stored(NamedTuple):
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
    stored = _decode(data, name, None, WHITE)
    return ImageInfo(name, *displayed_size(stored.width, stored.height, stored.orientation))


def decode_image(data: bytes, crop: Crop, *, background: Colour = WHITE) -> Pixels:
    """The crop's (H, W, 3) sRGB pixels, of the first frame if there are several. The result may be a view."""
    stored = _decode(data, _known_format(data), crop, background)
    spans = stored_spans(crop, stored.width / stored.shrink, stored.height / stored.shrink, stored.orientation)
    pixels = resample(stored.pixels, *spans)
    return display(to_srgb(pixels, stored.profile), stored.orientation, crop.flipped)


def _known_format(data: bytes) -> str:
    name = image_format(data)
    if name in _PLUGINS:
        return name
    if not data:
        raise BadSample("the file is empty")
    if name:
        raise BadSample(f"{name.upper()} images cannot be read; convert the file to JPEG or PNG")
    if data.lstrip()[:1] == b"<":
        raise BadSample("this is a web page or other markup, not an image; download the file again")
    raise BadSample(f"this is not an image in a known format ({', '.join(_PLUGINS)})")


def _decode(data: bytes, name: str, crop: Crop | None, background: Colour) -> _Stored:
    """As small as `crop` allows; without one, as small as possible."""
    if name == "jpeg" and (header := jpeg.read_header(data)):
        _check_size(header.width, header.height)
        shrink = _jpeg_shrink(header, crop)
        if (pixels := jpeg.decode(data, header, shrink)) is not None:
            return _Stored(pixels, *header, shrink)
    try:
        with _open(data, name) as image:
            _check_size(*image.size)
            image.load()
            exif = image.info.get("exif") if name != "tiff" else None  # Pillow has already turned a TIFF
            pixels, profile = flatten(image, background)
            return _Stored(pixels, *image.size, read_orientation(exif if isinstance(exif, bytes) else b""), profile)
    except (BadSample, MemoryError):
        raise
    except Exception as error:  # Pillow's plugins raise nearly every kind
        raise BadSample(f"the {name.upper()} data cannot be decoded ({error})") from None


def _jpeg_shrink(header: jpeg.Header, crop: Crop | None) -> int:
    width, height = displayed_size(header.width, header.height, header.orientation)
    room = min(width, height) / 8  # below eight pixels, different scales round to the same size
    if crop is not None:
        room = min(room, width / crop.resized_width, height / crop.resized_height)
    return next((shrink for shrink in (8, 4, 2) if shrink <= room), 1)


def _check_size(width: int, height: int) -> None:
    if not 0 < width * height <= MAX_PIXELS:
        raise BadSample(f"the image is {width}x{height}, and the limit is {MAX_PIXELS // 10**6} megapixels")


def _open(data: bytes, name: str) -> Image.Image:
    plugin = importlib.import_module(f"PIL.{_PLUGINS[name]}ImagePlugin")
    return getattr(plugin, f"{_PLUGINS[name]}ImageFile")(io.BytesIO(_without_text(data) if name == "png" else data))


def _without_text(png: bytes) -> bytes:
    """Pillow refuses a PNG with over 1 MB of text, and image generators embed whole workflows as text."""
    kept, keep_from, at = [], 0, 8
    while at + 8 <= len(png):
        stop = at + 12 + int.from_bytes(png[at : at + 4])
        if png[at + 4 : at + 8] in _PNG_TEXT_CHUNKS:
            kept.append(png[keep_from:at])
            keep_from = stop
        elif stop == at + 12 and png[at + 4 : at + 8] != b"IDAT":  # the end, or a run of zeros
            break
        at = stop
    return b"".join([*kept, png[keep_from:]]) if kept else png
