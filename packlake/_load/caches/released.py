"""What the first release derived: the keys that it gave to entries, and which of its results are still right.

Its keys name neither the decoder nor the smaller copy that was read, so each result is checked before it is used.
`derive` then stores today's key with it, after which nothing here runs again.
"""

from __future__ import annotations

import json
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from packlake._common.progress import progress_bar
from packlake._errors import BadSample
from packlake._lake.derived.lookup import EntryLookup
from packlake._lake.local.threads import RequestThreads
from packlake._lake.remote.options import CONNECTIONS
from packlake._lake.schema import LOCATOR
from packlake._lake.store.blobs import read_blob
from packlake._lake.store.locators import Locators, locator_at
from packlake._load.caches.keys import KeyMaker, attached_blobs, crop_words, text_keys
from packlake._load.caches.required import plan_required
from packlake._load.plan.batch_plan import BatchPlan
from packlake._load.plan.sample_planner import SamplePlanner
from packlake._load.run.stats import WorkTally
from packlake._load.stages.read import read
from packlake._media.revisions import is_decoded_finer, is_grey_otherwise, may_be_turned, shows_coarse_decode
from packlake._plan.arrays import Ints
from packlake._plan.buckets import Buckets, assign_buckets
from packlake._plan.clips import frame_step
from packlake._plan.crop import Crops, covering_crops, each_crop

_LOCATOR_FIELDS = set(LOCATOR.names)
_AT_ONCE, _LOCAL_THREADS = 1024, 16


def released_keys(keys: KeyMaker, planned: BatchPlan) -> list[bytes]:
    """Return the keys that the first release gave to the pixels of these samples, which are of one part."""
    media, colour = planned.originals, bytes(keys.background).hex()
    columns = [values.to_pylist() for key, values in keys.values(planned).items() if keys.columns[key]["name"]]
    windows = ["1" if keys.has_clips else ""] * len(planned)
    for row in np.flatnonzero(media["kind"] == "video").tolist():
        clips = planned.clips[row]
        rate = f"@{clips.fps!r}" if clips.fps else f"/{frame_step(clips, planned.fps[row])}"
        windows[row] = f"{planned.starts[row]}+{planned.frames[row]}{rate}"
    backgrounds = ["" if name == "jpeg" and not columns else colour for name in media["format"].tolist()]
    hashes = keys.parts[planned.parts[0]].hashes(planned.candidates)
    fields = hashes, media["checksum"].tolist(), *crop_words(planned).T.tolist(), windows, backgrounds
    texts = list(map("{} {} {}x{} {},{} {}x{} {} {} {}".format, *fields))
    if columns:
        rows = zip(texts, *columns, strict=True)
        texts = [f"{text} {json.dumps(_content(values), default=str)}" for text, *values in rows]
    return text_keys(texts)


class ReleasedEntries:
    """The entries that the first release left in one lake's cache, checked against what would be computed today."""

    def __init__(self, plan: SamplePlanner, keys: KeyMaker, lookup: EntryLookup) -> None:
        self._plan, self._keys, self._lookup = plan, keys, lookup
        self._copied_anew: dict[int, pa.Array] = {}

    def check(
        self, lacking: Callable[[], Iterator[NDArray[Any]]]
    ) -> Iterator[tuple[NDArray[Any], NDArray[np.bool_], list[bytes]]]:
        """Yield the lacking keys a few at a time, with which of them have a usable entry, and those entries' keys."""
        total = sum(map(len, lacking()))
        with progress_bar("Checking earlier entries", lambda: total, None if total > _AT_ONCE else False) as advance:
            for block in lacking():
                for required in (block[first : first + _AT_ONCE] for first in range(0, len(block), _AT_ONCE)):
                    yield required, *self._find(required)
                    advance(len(required))

    def _find(self, required: NDArray[Any]) -> tuple[NDArray[np.bool_], list[bytes]]:
        is_usable, old_keys = np.zeros(len(required), bool), np.empty(len(required), "V16")
        for number in set(required["part"].tolist()):
            rows = np.flatnonzero(required["part"] == number)
            planned = plan_required(self._plan, required[rows])
            old_keys[rows] = released_keys(self._keys, planned)
            if (stored := self._lookup.locators(old_keys[rows].tolist())["size"] > 0).any():
                planned = planned[stored]
                is_usable[rows[stored]] = ~self._has_new_copy(planned) & ~is_decoded_otherwise(self._keys, planned)
        return is_usable, old_keys[is_usable].tolist()

    def _has_new_copy(self, planned: BatchPlan) -> NDArray[np.bool_]:
        """Say for which samples of one part the smaller copy has changed since the cache was filled."""
        if (column := self._keys.inputs["media"]) == "media":
            return np.zeros(len(planned), bool)
        lake = self._plan.parts[planned.parts[0]].catalog.selection._snapshot
        if lake.version not in self._copied_anew:
            from packlake._lake.derived.history import changed_since, versions_filled_from  # it loads DuckDB

            versions = versions_filled_from(self._lookup.snapshot, self._lookup.revision)
            self._copied_anew[lake.version] = changed_since(lake, versions, [column])
        return is_among(planned, self._copied_anew[lake.version])


def is_among(planned: BatchPlan, ids: pa.Array) -> NDArray[np.bool_]:
    """Say which of some planned samples have one of these ids."""
    among: NDArray[np.bool_] = pc.is_in(pa.array(planned.ids, pa.string()), ids).to_numpy(zero_copy_only=False)
    return among


def is_decoded_otherwise(keys: KeyMaker, planned: BatchPlan) -> NDArray[np.bool_]:
    """Say for which samples of one part any picture that is given has other pixels than in the first release.

    It reads the start of each video, each JPEG that is now decoded at another scale, and each attached picture that is
    given as grey levels.
    """
    differs = np.zeros(len(planned), bool)
    if "pixels" in keys.given:
        differs = _differ(planned, np.arange(len(planned)), keys.pixel_blobs(planned), planned.crops, "RGB")
    for key, values in keys.values(planned).items():
        if key in keys.pictures:
            column, (rows, blobs) = keys.columns[key], attached_blobs(planned, values)
            crops = planned.crops[rows] if column["align"] else _unaligned_crops(blobs, column["size"])
            is_turned = may_be_turned(blobs, planned.originals[rows]) & column["align"]
            differs[rows[is_turned | _differ(planned, rows, blobs, crops, column["mode"])]] = True
    return differs


def _differ(planned: BatchPlan, rows: Ints, blobs: Locators, crops: Crops, mode: str) -> NDArray[np.bool_]:
    """Say which of these blobs, which belong to these rows of `planned`, are now decoded to other pixels."""
    is_video, is_jpeg, is_finer = blobs["kind"] == "video", blobs["format"] == "jpeg", is_decoded_finer(blobs, crops)

    def is_changed(number: int) -> bool:
        try:
            if is_video[number]:
                return _is_video_changed(blobs[[number]], planned.frame_indexes[rows[[number]]])
            data = read_blob(*locator_at(blobs, number))
            return (
                shows_coarse_decode(data, each_crop(crops[[number]])[0]) if is_jpeg[number] else is_grey_otherwise(data)
            )
        except BadSample:
            return True

    differs: NDArray[np.bool_] = is_finer & ~is_jpeg
    differs |= (mode == "L") & is_video & (blobs["format"] != "mp4")  # it may be transparent
    unsure = np.flatnonzero(~differs & (is_video | is_finer | ((mode == "L") & ~is_jpeg)))
    alike = np.column_stack([blobs["checksum"].astype(np.int64), crops * is_jpeg[:, None]])[unsure]
    _, firsts, inverse = np.unique(alike, axis=0, return_index=True, return_inverse=True)
    threads = CONNECTIONS if planned.originals["storage"][0].is_remote else _LOCAL_THREADS
    with RequestThreads(threads, "packlake-fetch") as pool:
        differs[unsure] = np.array(list(pool.map(is_changed, unsure[firsts].tolist())), bool)[inverse.ravel()]
    return differs


def _is_video_changed(video: Locators, frame_indexes: NDArray[Any]) -> bool:
    from packlake._media.video import pixel_revision  # image runs need not load FFmpeg

    blobs = read(video, frame_indexes, lambda *_: np.zeros(1, np.int64), WorkTally(), {})
    return bool(blobs.faults or pixel_revision(blobs.windows[0].read, blobs.windows[0].frame_index))


def _unaligned_crops(blobs: Locators, size: Any) -> Crops:
    """Return the crops of attached pictures that have a described `size` of their own, or none."""
    sizes = outputs = np.stack([blobs["width"], blobs["height"]], axis=1).clip(min=1)
    if size and len(blobs):
        outputs = np.stack(assign_buckets(Buckets(**size) if isinstance(size, dict) else tuple(size), *sizes.T), axis=1)
    return covering_crops(sizes, np.where(outputs > 0, outputs, sizes))


def _content(value: Any) -> Any:
    """Return a column's value as the first release hashed it: a blob counts by its size and checksum."""
    if isinstance(value, dict):
        if value.keys() == _LOCATOR_FIELDS:
            return [value["size"], value["checksum"]]
        return {key: _content(inner) for key, inner in value.items()}
    if isinstance(value, list):
        return list(map(_content, value))
    return int(value) if isinstance(value, float) and value.is_integer() else value
