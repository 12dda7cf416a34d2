"""Saving a picture without loss."""

from __future__ import annotations

import io
from typing import Any

from PIL import Image


def encode_lossless(picture: Image.Image, **options: Any) -> bytes:
    """Return a picture as a PNG file, or as a TIFF where PNG lacks its mode. `options` are Pillow's, for either."""
    file, is_png = io.BytesIO(), picture.mode in ("1", "L", "LA", "P", "RGB", "RGBA", "I;16")
    kept = {key: picture.info[key] for key in ("icc_profile", "exif") if picture.info.get(key)}
    picture.save(file, "png" if is_png else "tiff", **kept, **options)
    return file.getvalue()
