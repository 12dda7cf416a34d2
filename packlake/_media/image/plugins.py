"""Opening a still image with Pillow, one of its plugins, or FFmpeg for the few variants that Pillow lacks."""

from __future__ import annotations

import importlib
import io
from functools import cache
from types import FunctionType, SimpleNamespace
from typing import Any

import numpy as np
from PIL import Image, ImageFile

from packlake._errors import BadSample, PacklakeError
from packlake._media.image import jpeg, png
from packlake._media.image.box_fields import jxl_size
from packlake._media.image.jpeg_damage import checked_jpeg
from packlake._media.image.orientation_tags import exif_orientation, xmp_orientation

MAX_PIXELS = 250_000_000

# Opened by class: Image.open's pixel limit and list of plugins are settings of the user's process.
FORMATS = {
    "jpeg": ("PIL.JpegImagePlugin", "JpegImageFile"),
    "png": ("PIL.PngImagePlugin", "PngImageFile"),
    "webp": ("PIL.WebPImagePlugin", "WebPImageFile"),
    "gif": ("PIL.GifImagePlugin", "GifImageFile"),
    "bmp": ("PIL.BmpImagePlugin", "BmpImageFile"),
    "tiff": ("PIL.TiffImagePlugin", "TiffImageFile"),
    "avif": ("PIL.AvifImagePlugin", "AvifImageFile"),
    "heic": ("pillow_heif.as_plugin", "HeifImageFile"),
    "jxl": ("pillow_jxl.JpegXLImagePlugin", "JXLImageFile"),
}
_EXTRAS = {"heic": "HEIC", "jxl": "JPEG XL"}
_FFMPEG_DECODERS = {"jpeg": "mjpeg", "tiff": "tiff"}
_PILLOW_LACKS = ("-bit layers", "unknown pixel mode")
_ORIENTATION_TAG, _PROFILE_TAG = 0x0112, 0x8773
_STRIP_TAGS = (0x0111, 0x0117)


class MissingExtra(PacklakeError):
    """A format's plugin is not installed. That is no fault of a sample: a loader stops, and uses no stand-ins."""


def check_image_size(width: int, height: int) -> None:
    """Raise `BadSample` if an image of this size is empty or larger than the limit."""
    if not 0 < width * height <= MAX_PIXELS:
        raise BadSample(f"the image is {width}x{height}, and the limit is {MAX_PIXELS // 10**6} megapixels")


def open_image(data: bytes, name: str) -> Image.Image:
    """Return the first frame of a file of the format `name`. Its size is within the limit; it may not be loaded yet."""
    opener = opener_of(name)
    if name == "jxl":  # its plugin decodes on opening
        check_image_size(*jxl_size(data))
    try:
        image: Image.Image = opener(io.BytesIO(png.essential_chunks(data) if name == "png" else data))
    except SyntaxError as error:
        if name in _FFMPEG_DECODERS and any(lack in str(error) for lack in _PILLOW_LACKS):
            return _with_ffmpeg(data, name)
        raise
    check_image_size(*image.size)
    if name == "jpeg":
        image = opener(io.BytesIO(checked_jpeg(data, opener)))
    return image


def orientations(image: Any, data: bytes, name: str) -> tuple[int, int]:
    """Return the orientations that are still to be applied to an opened picture: by its EXIF data, and by other tags.

    Each is 0 where the file states none.
    """
    if name == "png":
        return png.orientations(data)
    # These decoders turn the picture themselves; that of JPEG XL does not if it is a repacked JPEG.
    if image.format and (name in ("tiff", "heic") or (name == "jxl" and not image.jpeg)):
        return 0, 0
    exif, xmp = (value if isinstance(value := image.info.get(key), bytes) else b"" for key in ("exif", "xmp"))
    return exif_orientation(exif), 0 if name == "avif" else xmp_orientation(xmp)  # in AVIF only the boxes count


def opener_of(name: str) -> Any:
    """Return the class that opens files of a format, whatever Pillow's settings are in this process."""
    module, opener = FORMATS[name]
    try:
        return _without_settings(getattr(importlib.import_module(module), opener))
    except ImportError:
        if name not in _EXTRAS:
            raise
        raise MissingExtra(f"{_EXTRAS[name]} images need an extra: pip install 'packlake[{name}]'") from None


@cache
def _without_settings(plugin: type) -> type:
    """Return a subclass of a Pillow plugin that refuses cut files and has our pixel limit.

    LOAD_TRUNCATED_IMAGES and MAX_IMAGE_PIXELS are globals that belong to the user's program, and Pillow has no such
    options for one file. So the subclass has the same methods, bound to globals of their own.
    """

    def check_limit(size: tuple[int, int], **_: object) -> None:
        if all(size):
            check_image_size(*size)

    settings = {"LOAD_TRUNCATED_IMAGES": False, "_decompression_bomb_check": check_limit}
    modules = {
        "Image": SimpleNamespace(**vars(Image) | settings),
        "ImageFile": SimpleNamespace(**vars(ImageFile) | settings),
    }

    def rebound(base: type) -> dict[str, FunctionType]:
        return {
            name: FunctionType(
                method.__code__, method.__globals__ | modules | settings, name, method.__defaults__, method.__closure__
            )
            for name, method in vars(base).items()
            if isinstance(method, FunctionType) and settings.keys() & method.__code__.co_names
        }

    strict_file = type("ImageFile", (ImageFile.ImageFile,), rebound(ImageFile.ImageFile))
    return type(plugin.__name__, (plugin, strict_file), rebound(plugin))


def _with_ffmpeg(data: bytes, name: str) -> Image.Image:
    """Decode 12-bit JPEG, and TIFF layouts such as CMYK with alpha."""
    import av

    if name == "jpeg":
        header = jpeg.read_header(data, bits=12)
        if header is None or not jpeg.has_closing_marker(data):
            raise BadSample("the JPEG data is cut off, or of a kind that cannot be read")
        check_image_size(header.width, header.height)
        orientation, profile = header.orientation, header.profile
    else:
        tags = Image.Exif()
        tags.load(data)
        # FFmpeg's strict mode refuses every tag that it does not know, and its lax one fills in missing strips.
        starts, sizes = (np.atleast_1d(tags[tag]) for tag in _STRIP_TAGS)
        if (starts + sizes).max() > len(data):
            raise BadSample("the TIFF data is cut off")
        orientation, profile = tags.get(_ORIENTATION_TAG, 1), tags.get(_PROFILE_TAG, b"")
    decoder: Any = av.CodecContext.create(_FFMPEG_DECODERS[name], "r")
    decoder.options = {"max_pixels": str(MAX_PIXELS)} | ({"err_detect": "explode"} if name == "jpeg" else {})
    decoder.thread_count = 1
    frame = (decoder.decode(av.Packet(data)) or decoder.decode(None))[0]
    image = Image.fromarray(frame.to_ndarray(format="rgba"))
    exif = Image.Exif()
    exif[_ORIENTATION_TAG] = orientation
    image.info |= {"icc_profile": profile, "exif": exif.tobytes()}
    return image
