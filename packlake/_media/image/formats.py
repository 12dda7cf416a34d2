"""Telling an image's format from its first bytes."""

from __future__ import annotations

from packlake._errors import BadSample
from packlake._media.image import png
from packlake._media.image.plugins import FORMATS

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


def image_format(data: bytes) -> str | None:
    """Return the format that a file's first bytes announce, or None if it is not an image's."""
    if data[:4] == b"RIFF" and data[8:12] == b"WEBP":
        return "webp"
    if data[4:8] == b"ftyp":
        brands = {data[at : at + 4] for at in range(8, min(int.from_bytes(data[:4]), 64), 4)}
        return "avif" if brands & {b"avif", b"avis"} else "heic" if brands & {b"heic", b"heix", b"mif1"} else None
    return next((name for signature, name in _SIGNATURES.items() if data.startswith(signature)), None)


def known_format(data: bytes) -> str:
    """Return an image's format, or raise `BadSample` with a guess at what the file is instead."""
    if name := image_format(data):
        return name
    if not data:
        raise BadSample("the file is empty")
    if data.startswith(b"version https://git-lfs"):
        raise BadSample("this is a Git LFS pointer, not an image; run git lfs pull")
    if data.lstrip()[:1] == b"<":
        raise BadSample("this is a web page or other markup, not an image; download the file again")
    raise BadSample(f"this is not an image in a known format ({', '.join(FORMATS)})")


def may_have_frames(data: bytes) -> bool:
    """Whether a GIF, PNG, WebP or AVIF file may be an animation. It is quick, and false for most stills."""
    name = image_format(data)
    if name == "webp":
        return data[12:16] == b"VP8X" and b"ANIM" in data
    return name == "gif" or data[4:12] == b"ftypavis" or (name == "png" and png.has_animation_chunk(data))
