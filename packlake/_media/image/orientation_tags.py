"""Reading a picture's orientation from EXIF data or an XMP packet."""

from __future__ import annotations

import re
import struct

from packlake._media.geometry import EXIF_ORIENTATIONS

_ORIENTATION_TAG = 0x0112
_XMP_ORIENTATION = re.compile(rb"""tiff:Orientation\s*(?:=\s*["']|>)\s*([1-8])\b""")


def exif_orientation(exif: bytes) -> int:
    """Return the orientation that EXIF data states, from 1 to 8, or 0 if it has no such tag.

    Pillow's reader costs a tenth of a small decode, and warns about damage in tags that do not matter here.
    """
    exif = exif.removeprefix(b"Exif\0\0")
    order = "<" if exif.startswith(b"II") else ">"
    try:
        (directory,) = struct.unpack_from(order + "I", exif, 4)
        (tag_count,) = struct.unpack_from(order + "H", exif, directory)
        for at in range(directory + 2, directory + 2 + 12 * tag_count, 12):
            tag, kind = struct.unpack_from(order + "HH", exif, at)
            if tag == _ORIENTATION_TAG:
                (value,) = struct.unpack_from(order + ("I" if kind == 4 else "H"), exif, at + 8)
                return value if value in EXIF_ORIENTATIONS else 1
    except struct.error:
        pass
    return 0


def xmp_orientation(xmp: bytes) -> int:
    """Return the orientation that an XMP packet states, from 1 to 8, or 0 if it states none."""
    found = _XMP_ORIENTATION.search(xmp)
    return int(found[1]) if found else 0
