"""Listing every key that training can ask of a cache in one lake. It is done once on a machine, from metadata."""

from __future__ import annotations

import json
from collections.abc import Iterator, Sequence
from itertools import chain
from operator import getitem
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from packlake._common.progress import progress_bar
from packlake._errors import PacklakeError
from packlake._lake.derived.lookup import EntryLookup, map_array
from packlake._lake.local import cache_folder
from packlake._load.caches.keys import KeyMaker, as_bytes, text_keys
from packlake._load.plan.batch_plan import BatchPlan, SamplePicks, plan_part
from packlake._load.plan.sample_planner import SamplePlanner
from packlake._plan.arrays import Ints
from packlake._plan.options import Options
from packlake._plan.variants import count_views, endless_captions, endless_views

_KEY = [("high", "<u8"), ("low", "<u8")]
REQUIRED_KEY = np.dtype(
    [*_KEY, ("bucket", "<u4"), ("candidate", "<u4"), ("part", "<u2"), ("view", "<u2"), ("caption", "<i4")]
)
"""A key, and how to make its input: a bucket of the plan, a candidate of a part, and which of its views and captions.
"""
EMPTY_CAPTION, _REPEATED = -1, -2
_BLOCK = 1 << 14
_SORTED_AT_ONCE = 1 << 21
_BAR_FROM_CANDIDATES = 200_000


class RequiredKeys:
    """The keys that some parts of a plan can ask for. For computed columns each sample has one, from its id."""

    def __init__(self, plan: SamplePlanner, parts: Sequence[int], keys: KeyMaker) -> None:
        self.parts, self.keys, self._plan = list(parts), keys, plan
        self._has_captions = "caption" in keys.given
        if self.keys.is_cache and not plan.settings.variants:
            self._refuse_endless()
        settings = [
            (
                number,
                part.catalog.key,
                self._options(number),
                self._has_captions and (part.caption_columns, part.captions),
            )
            for number in parts
            for part in [plan.parts[number]]
        ]
        shaping = json.dumps(keys.inputs, sort_keys=True), keys.pictures, keys.has_clips, keys.background
        buckets = [str(slots.bucket) for slots in plan.buckets]
        self._result = cache_folder.result_path("required", shaping, plan.settings.variants, buckets, settings)
        self.name = self._result.name
        self.count: int = cache_folder.fill(self._result, self._write)["count"]

    def blocks(self, lacking_in: EntryLookup | None = None) -> Iterator[NDArray[Any]]:
        """Yield arrays of `REQUIRED_KEY` with each key once, by bucket. With a lookup, only those that it lacks."""
        for block in _blocks(self._result / "required"):
            block = block[block["caption"] != _REPEATED]
            yield block if lacking_in is None else block[~lacking_in.has(block["high"], block["low"])]

    def _options(self, number: int) -> Options:
        """Return a part's options, without those that have no effect on the function's pictures."""
        options = self._plan.parts[number].catalog.options._replace(captions=None)
        options = options if self.keys.follows_crop else options._replace(crop="center", flip=False)
        return options if self.keys.follows_window else options._replace(clips=None)

    def _refuse_endless(self) -> None:
        """Raise if a part draws new crops, windows or captions in every epoch."""
        for number in self.parts:
            of_captions = self._has_captions and endless_captions(self._plan.parts[number].captions)
            if cause := endless_views(self._options(number)) or of_captions:
                raise PacklakeError(
                    f"{cause} draws afresh in every epoch, and no cache can hold all of that. Give each row a few "
                    "fixed draws with Dataset(…, variants=4), both for derive and for training."
                )

    def _write(self, folder: Path) -> dict[str, Any]:
        plan, variants = self._plan, self._plan.settings.variants
        # Also the candidates that a mix or a repeat leaves for a later epoch.
        pools = [(n, pool) for n, slots in enumerate(plan.buckets) for pool in slots.pools if pool.part in self.parts]
        total = sum(pool.size for _, pool in pools)
        shown = None if total >= _BAR_FROM_CANDIDATES else False
        with (folder / "required").open("wb") as file, progress_bar("Listing keys", lambda: total, shown) as advance:
            if self.keys.is_cache and self.keys.is_caption_alone:
                file.write(_records(text_keys([""]), 0, self.parts[0], 0, 0, EMPTY_CAPTION))
            for bucket, pool in pools:
                views = count_views(self._options(pool.part), variants) if self.keys.is_cache else 1
                each = views * (variants if variants and self._has_captions else 1)
                step, stop = max(1, _BLOCK // each), pool.start + pool.size
                for first in range(pool.start, stop, step):
                    candidates = np.arange(first, min(first + step, stop))
                    file.write(self._records_of(bucket, pool.part, candidates, views))
                    advance(len(candidates))
        return {"count": _mark_repeats(folder / "required")}

    def _records_of(self, bucket: int, number: int, candidates: Ints, views: int) -> bytes:
        """Return the bytes of the `REQUIRED_KEY` records for some candidates of one part and bucket."""
        settings, part = self._plan.settings, self._plan.parts[number]
        if not self.keys.is_cache:
            return _records(text_keys(part.rows(candidates)["id"].to_pylist()), bucket, number, candidates, 0, 0)
        texts, captions = [""] * len(candidates), np.zeros(len(candidates), np.int64)
        if self._has_captions:
            # Dropout gives one more input for each row, unless the caption is all that the function gets.
            dropped = [""] * (part.captions.dropout > 0 and not self.keys.is_caption_alone)
            offers = [[*dropped, *offer] for offer in part.fixed_captions(candidates, settings.variants)]
            counts, texts = np.array(list(map(len, offers))), list(chain.from_iterable(offers))
            captions = np.arange(len(texts)) - np.repeat(counts.cumsum() - counts, counts) - len(dropped)
            candidates = np.repeat(candidates, counts)
        if self.keys.is_caption_alone:
            return _records(text_keys(texts), 0, number, candidates, 0, captions)
        candidates, turns = np.repeat(candidates, views), np.tile(np.arange(views), len(candidates))
        picks = SamplePicks(
            np.full_like(candidates, number),
            candidates,
            self._plan.shapes[np.full_like(candidates, bucket)],
            turns,
            None,
        )
        planned = plan_part(settings, part._replace(caption_columns={}), picks, ())
        planned.captions = np.repeat(np.array(texts, object), views)
        return _records(self.keys.of(planned), bucket, number, candidates, turns, np.repeat(captions, views))


def plan_required(plan: SamplePlanner, required: NDArray[Any]) -> BatchPlan:
    """Plan the samples that some `REQUIRED_KEY` records name, each with its view and caption."""
    parts, candidates, views = (required[name].astype(np.int64) for name in ("part", "candidate", "view"))
    planned = plan.samples(SamplePicks(parts, candidates, plan.shapes[required["bucket"]], views, None))
    planned.captions[required["caption"] == EMPTY_CAPTION] = ""
    for number in set(parts[required["caption"] > 0].tolist()):
        rows = np.flatnonzero((parts == number) & (required["caption"] > 0))
        offers = plan.parts[number].fixed_captions(candidates[rows], plan.settings.variants)
        planned.captions[rows] = list(map(getitem, offers, required["caption"][rows].tolist()))
    return planned


def key_bytes(required: NDArray[Any]) -> list[bytes]:
    """Return the 16 bytes of the key in each `REQUIRED_KEY` record."""
    return as_bytes(np.column_stack([required["high"], required["low"]]).astype(">u8"))


def _records(
    keys: list[bytes], bucket: int, part: int, candidates: ArrayLike, views: ArrayLike, captions: ArrayLike
) -> bytes:
    required = np.empty(len(keys), REQUIRED_KEY)
    required["high"], required["low"] = np.frombuffer(b"".join(keys), ">u8").reshape(-1, 2).T
    required["bucket"], required["part"], required["candidate"] = bucket, part, candidates
    required["view"], required["caption"] = views, captions
    return required.tobytes()


def _blocks(path: Path) -> Iterator[NDArray[Any]]:
    required = map_array(path, REQUIRED_KEY)
    return (required[first : first + 4 * _BLOCK] for first in range(0, len(required), 4 * _BLOCK))


def _mark_repeats(path: Path) -> int:
    """Mark all but the first record of each key in a file, in passes of bounded memory. Return the number of keys."""
    required = np.memmap(path, REQUIRED_KEY, "r+")
    passes, distinct = -(-len(required) // _SORTED_AT_ONCE), len(required)
    for turn in range(passes):
        places, first = [], 0
        for block in _blocks(path):
            places.append(first + np.flatnonzero(block["low"] % passes == turn))
            first += len(block)
        of_pass = np.concatenate(places)
        high, low = required["high"][of_pass], required["low"][of_pass]
        order = np.lexsort((low, high))
        repeated = of_pass[order[1:]][(np.diff(high[order]) == 0) & (np.diff(low[order]) == 0)]
        required["caption"][repeated] = _REPEATED
        distinct -= len(repeated)
    return distinct
