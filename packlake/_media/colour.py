"""Converting pictures of any Pillow mode and colour profile to 8-bit sRGB."""

from __future__ import annotations

import io
from functools import lru_cache

import numpy as np
from PIL import Image, ImageCms, ImageColor

from packlake._errors import BadSample, PacklakeError
from packlake._media import tonemap
from packlake._media.resample import Pixels

Colour = tuple[int, int, int]
WHITE: Colour = (255, 255, 255)

# Pillow's conversions make several copies, so a larger picture than this is converted in strips.
_WHOLE_PIXELS, _STRIP_PIXELS = 32_000_000, 2_000_000
_OVERSHOOT = 1.05  # what resizing or sharpening may add to white
_PROFILE_MODES = {b"RGB ": "RGB", b"GRAY": "L", b"CMYK": "CMYK"}


def checked_colour(colour: object) -> Colour:
    """Return the red, green and blue of a colour that a user gave by name, in hexadecimal or as three levels."""
    try:
        levels = ImageColor.getrgb(colour) if isinstance(colour, str) else colour
    except ValueError:
        levels = None
    if not (isinstance(levels, tuple | list) and len(levels) == 3 and all(level in range(256) for level in levels)):
        raise PacklakeError(
            f'{colour!r} is not a colour. Use a name such as "black", "#808080", or (r, g, b) up to 255.'
        )
    return int(levels[0]), int(levels[1]), int(levels[2])


def flatten(image: Image.Image, background: Colour) -> tuple[Pixels, bytes]:
    """Return a picture's opaque (H, W, 3) pixels over `background`, and the profile that is still to be applied."""
    if image.width * image.height <= _WHOLE_PIXELS:
        return _flatten(image, background)
    pixels, rows = np.empty((image.height, image.width, 3), np.uint8), -(-_STRIP_PIXELS // image.width)
    for top in range(0, image.height, rows):
        strip = image.crop((0, top, image.width, min(top + rows, image.height)))
        pixels[top : top + rows], profile = _flatten(strip, background)
    return pixels, profile


def is_deep(image: Image.Image) -> bool:
    """Tell whether a picture is one channel of more than 8 bits: 16-bit grey, or whole or real numbers of 32 bits."""
    return image.mode.startswith("I") or image.mode == "F"


def stretched(image: Image.Image) -> Image.Image:
    """Return a picture of 32-bit numbers, for people to look at, with those beyond white brought into view."""
    if image.mode not in ("F", "I"):
        return image
    values = np.nan_to_num(np.asarray(image, np.float32), posinf=0, neginf=0)
    return Image.fromarray(values / max(values.max(), 1 if image.mode == "F" else 65535))


def _flatten(image: Image.Image, background: Colour) -> tuple[Pixels, bytes]:
    profile = image.info.get("icc_profile")
    profile = profile if isinstance(profile, bytes) else b""
    if is_deep(image):
        image = _to_eight_bits(image)
    if image.mode == "CMYK":
        transform = _transform(profile)
        image = transform.apply(image) if transform and transform.input_mode == "CMYK" else image.convert("RGB")
        return np.asarray(image), b""
    if profile[16:20] == b"GRAY" and image.mode not in ("1", "L", "LA"):
        profile = b""  # left over from an earlier version of the picture
    if not image.has_transparency_data:
        return np.asarray(image if image.mode == "RGB" else image.convert("RGB")), profile
    # The background is an sRGB colour, so the profile has to go first.
    image = image.convert("RGBA")
    alpha = image.getchannel("A")
    if needs_conversion(profile):
        image = Image.fromarray(to_srgb(np.asarray(image)[:, :, :3], profile))
    canvas = Image.new("RGB", image.size, background)
    canvas.paste(image, mask=alpha)
    return np.asarray(canvas), b""


def from_coded(image: Image.Image, primaries: int, transfer: int) -> Image.Image:
    """Return an AVIF or HEIC picture in sRGB, given the code points of ITU-T H.273 by which it names its colours.

    HDR is tone-mapped and wide primaries are converted, as in videos.
    """
    if transfer not in tonemap.HDR_TRANSFERS and primaries not in tonemap.WIDE_PRIMARIES:
        return image
    planes = list(np.asarray(image.convert("RGB")).transpose(2, 0, 1))
    if transfer in tonemap.HDR_TRANSFERS:
        planes = tonemap.tone_map([plane.astype(np.uint16) << 4 for plane in planes], transfer, primaries)
    else:
        planes = tonemap.to_srgb_primaries(planes, primaries)
    converted = Image.fromarray(np.stack(planes, axis=-1))
    if image.has_transparency_data:
        converted.putalpha(image.convert("RGBA").getchannel("A"))
    return converted


def _to_eight_bits(image: Image.Image) -> Image.Image:
    """Scale a deep grey picture to 8 bits. Pillow's own conversion would clip 16-bit grey to white."""
    values = np.asarray(image)
    white = 1 if image.mode == "F" else 65535
    if (highest := values.max(initial=0, where=np.isfinite(values))) > white * _OVERSHOOT:
        raise BadSample(
            f"the picture holds numbers up to {highest:g}, which are no colours, since white is {white}; "
            'Column(…, mode="F") gives them as they are'
        )
    if image.mode == "F":
        scaled = np.nan_to_num(values).clip(0, 1) * 255 + 0.5
    else:
        scaled = (values.clip(0, 65535).astype(np.uint32) + 128) // 257
    grey = Image.fromarray(scaled.astype(np.uint8))
    if isinstance(clear := image.info.get("transparency"), int):
        grey.putalpha(Image.fromarray(values != clear).convert("L"))
    return grey


def needs_conversion(profile: bytes) -> bool:
    """Tell whether an ICC profile describes other colours than sRGB."""
    return _transform(profile) is not None


def to_srgb(pixels: Pixels, profile: bytes) -> Pixels:
    """Convert (H, W, 3) pixels from an ICC profile's colours to sRGB. `flatten` has already converted CMYK."""
    transform = _transform(profile)
    if transform is None or transform.input_mode == "CMYK":
        return pixels
    source = pixels[:, :, 0] if transform.input_mode == "L" else pixels
    return np.asarray(transform.apply(Image.fromarray(np.ascontiguousarray(source))))


@lru_cache(maxsize=64)
def _transform(profile: bytes) -> ImageCms.ImageCmsTransform | None:
    """Return the conversion from a profile to sRGB, if one is needed.

    None stands for no profile, a damaged one (viewers ignore those too), or one of the many spellings of sRGB.
    """
    mode = _PROFILE_MODES.get(profile[16:20])
    if mode is None:
        return None
    try:
        transform = ImageCms.buildTransform(io.BytesIO(profile), ImageCms.createProfile("sRGB"), mode, "RGB")
    except (ImageCms.PyCMSError, OSError):
        return None
    if mode == "RGB":
        levels = np.arange(0, 256, 17, dtype=np.uint8)
        cube = np.stack(np.meshgrid(levels, levels, levels), axis=-1).reshape(64, 64, 3)
        error = np.abs(np.asarray(transform.apply(Image.fromarray(cube))).astype(int) - cube)
        if error.mean() < 0.5 and error.max() <= 4:
            return None
    return transform
