"""Opening a still image with Pillow, one of its plugins, or FFmpeg for the few variants that Pillow lacks."""

from __future__ import annotations

import importlib
import io
from typing import Any

import numpy as np
from PIL import Image

from packlake._errors import BadSample, PacklakeError
from packlake._media import png
from packlake._media.boxes import jxl_size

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
    """No fault of the sample: a loader must stop, and not put stand-ins in place of a whole format."""


def check_size(width: int, height: int) -> None:
    if not 0 < width * height <= MAX_PIXELS:
        raise BadSample(f"the image is {width}x{height}, and the limit is {MAX_PIXELS // 10**6} megapixels")


def open_image(data: bytes, name: str) -> tuple[Image.Image, bytes]:
    """The first frame, loaded, and the EXIF data whose orientation is still to be applied."""
    opener = _opener(name)
    if name == "jxl":  # its plugin decodes on opening
        check_size(*jxl_size(data))
    try:
        image = opener(io.BytesIO(png.without_text(data) if name == "png" else data))
    except SyntaxError as error:
        if name in _FFMPEG_DECODERS and any(lack in str(error) for lack in _PILLOW_LACKS):
            return _with_ffmpeg(data, name)
        raise
    check_size(*image.size)
    image.load()
    # These decoders have turned the picture already; JPEG XL has not if it is a repacked JPEG.
    is_upright = name in ("tiff", "heic") or (name == "jxl" and not image.jpeg)
    exif = image.info.get("exif")
    return image, exif if isinstance(exif, bytes) and not is_upright else b""


def _opener(name: str) -> Any:
    module, opener = FORMATS[name]
    try:
        return getattr(importlib.import_module(module), opener)
    except ImportError:
        if name not in _EXTRAS:
            raise
        raise MissingExtra(f"{_EXTRAS[name]} images need an extra: pip install 'packlake[{name}]'") from None


def _with_ffmpeg(data: bytes, name: str) -> tuple[Image.Image, bytes]:
    """12-bit JPEG, and TIFF layouts such as CMYK with alpha."""
    import av

    from packlake._media.jpeg import read_header

    if name == "jpeg":
        header = read_header(data, bits=12)
        if header is None or b"\xff\xd9" not in data[data.rfind(b"\xff\xda") :]:
            raise BadSample("the JPEG data is cut off, or of a kind that cannot be read")
        check_size(header.width, header.height)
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
    image.info["icc_profile"] = profile
    exif = Image.Exif()
    exif[_ORIENTATION_TAG] = orientation
    return image, exif.tobytes()
