"""Describing blobs to the page, which decides from that how to show them."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from packlake._errors import PacklakeError
from packlake._lake.store.blobs import Locator
from packlake._lake.store.storage import Storage
from packlake._plan.arrays import Floats
from packlake._view.media.blobs import SampleBlob
from packlake._view.media.drawables import StoredMedia
from packlake._view.messages import Answer
from packlake._view.text import error_sentence


def describe_locator(locator: Locator) -> Answer:
    """Return what the index says of a blob, without reading it.

    The `stamp` changes with the blob's content. It goes into a picture's address, so that a browser may keep the
    picture.
    """
    facts: Any = locator
    stamp = f"{(locator['checksum'] or 0) % 2**64:x}"
    stamp += "" if locator["start_frame"] is None else f"-{locator['start_frame']}-{locator['frames']}"
    return {name: facts[name] for name in ("kind", "format", "width", "height", "frames")} | {"stamp": stamp}


def describe_blob(storage: Storage, row: Mapping[str, Any], column: str, locator: Locator, *, linked: bool) -> Answer:
    """Return what a blob holds, such as its tensors or the times of its frames, or the `error` of reading it."""
    facts = {"column": column, **describe_locator(locator), "bytes": locator["size"]}
    try:
        blob = SampleBlob(storage, row, locator, linked=linked)
        blob.check_present()
        if locator["kind"] == "tensor":
            facts["tensors"] = blob.tensors()
        elif locator["kind"] == "video":
            # A browser would map HDR to other colours than the loader does.
            facts["playable"] = blob.plays_as_stored() and not (column == "media" and row.get("hdr") is True)
            facts["sound"] = bool(blob.frame_index().header.get("audio"))
            facts |= {"start_frame": locator["start_frame"], **_timing(StoredMedia(blob).seconds)}
    except PacklakeError as error:
        facts["error"] = error_sentence(error)
    return facts


def _timing(seconds: Floats) -> Answer:
    """Return when a video's frames are shown: their common `step`, or else each one's time."""
    step = float(seconds[-1]) / (len(seconds) - 1) if len(seconds) > 1 else 1
    is_steady = step > 0 and np.abs(seconds - step * np.arange(len(seconds))).max() < 0.001
    return {"step": step} if is_steady else {"seconds": seconds.round(4).tolist()}
