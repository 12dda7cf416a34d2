"""The keys of cached tensors. They are part of the stored format.

All that decides what a function was given is either in an entry's key or in the `inputs` of its revision.
"""

from __future__ import annotations

import json
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import xxhash

from packlake._lake.schema import LOCATOR
from packlake._media.colour import Colour
from packlake._plan.clips import Clips, frame_step
from packlake._plan.crop import Crop

_LOCATOR_FIELDS = set(LOCATOR.names)


def text_key(text: str) -> bytes:
    return xxhash.xxh3_128_digest(text.encode())


class PixelKeys(NamedTuple):
    """For the rows of one part."""

    clips: Clips | None
    time_axis: bool
    background: Colour
    columns: Sequence[str | None]
    """The further ones that the function was given; None for one that this lake lacks."""

    @property
    def fetched(self) -> list[str]:
        return ["id", "hash", "media", *(["fps", "duration"] if self.time_axis else []), *filter(None, self.columns)]

    def of(self, row: Mapping[str, Any], crop: Crop, start: int, frames: int) -> bytes:
        media, when = row["media"], "1" if self.time_axis else ""
        if self.clips and media["kind"] == "video":
            rate = f"@{self.clips.fps!r}" if self.clips.fps else f"/{frame_step(self.clips, row['fps'])}"
            when = f"{start}+{frames}{rate}"
        opaque = media["format"] == "jpeg" and not self.columns  # a control image may be transparent too
        under = "" if opaque else bytes(self.background).hex()
        text = (
            f"{row['hash']} {media['checksum']} {crop.resized_width}x{crop.resized_height} {crop.left},{crop.top} "
            f"{crop.width}x{crop.height} {crop.flipped:d} {when} {under}"
        )
        if self.columns:
            text += " " + json.dumps([_content(row[name]) if name else None for name in self.columns], default=str)
        return text_key(text)


def _content(value: Any) -> Any:
    """A blob that has only moved is the same blob, and a number whose column was widened the same number."""
    if isinstance(value, dict):
        if value.keys() == _LOCATOR_FIELDS:
            return [value["size"], value["checksum"]]
        return {key: _content(entry) for key, entry in value.items()}
    if isinstance(value, list):
        return list(map(_content, value))
    return int(value) if isinstance(value, float) and value.is_integer() else value


def digest_of(value: Any) -> Any:
    """A column's default, as JSON. An array's repr would leave most of it out."""
    if not hasattr(value, "shape"):
        is_json = math.isfinite(value) if isinstance(value, float) else isinstance(value, str | int | None)
        return value if is_json else repr(value)
    array = np.asarray(value.detach().cpu().double() if hasattr(value, "detach") else value)
    return xxhash.xxh3_64_hexdigest(repr(array.shape).encode() + array.tobytes())
