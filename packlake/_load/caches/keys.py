"""The keys of cached tensors. They are part of the stored format.

All that decides what a function was given is either in an entry's key or in the `inputs` of its revision.
"""

from __future__ import annotations

import json
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import xxhash

from packlake._lake.schema import LOCATOR
from packlake._load.plan.batch_plan import BatchPlan
from packlake._media.colour import Colour
from packlake._plan.clips import frame_step

_LOCATOR_FIELDS = set(LOCATOR.names)


def text_key(text: str) -> bytes:
    return xxhash.xxh3_128_digest(text.encode())


class PixelKeys(NamedTuple):
    """Makes the keys of a cache on pixels."""

    time_axis: bool
    background: Colour
    columns: Sequence[str]
    """The further ones that the function was given."""

    def of(self, plan: BatchPlan) -> list[bytes]:
        media, colour = plan.originals, bytes(self.background).hex()
        whens = ["1" if self.time_axis else ""] * len(plan.hashes)
        for row in np.flatnonzero(media["kind"] == "video").tolist():
            clips = plan.clips[row]
            rate = f"@{clips.fps!r}" if clips.fps else f"/{frame_step(clips, plan.fps[row])}"
            whens[row] = f"{plan.starts[row]}+{plan.frames[row]}{rate}"
        # A control image may be transparent too.
        unders = ["" if name == "jpeg" and not self.columns else colour for name in media["format"].tolist()]
        fields = plan.hashes.tolist(), media["checksum"].tolist(), *plan.crops.T.tolist(), whens, unders
        texts = list(map("{} {} {}x{} {},{} {}x{} {} {} {}".format, *fields))
        if self.columns:
            rows = zip(texts, *(plan.values[name] for name in self.columns), strict=True)
            texts = [f"{text} {json.dumps(_content(values), default=str)}" for text, *values in rows]
        return list(map(text_key, texts))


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
