"""Every key that training can ask of a cache in one lake. Listed once per machine, from metadata."""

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
    [*_KEY, ("bucket", "<u4"), ("entry", "<u4"), ("part", "<u2"), ("view", "<u2"), ("caption", "<i4")]
)
"""A key, and how to make its input: a bucket of the plan, an entry of a part, and which of its views and captions."""
EMPTY_CAPTION, _REPEATED = -1, -2
_BLOCK = 1 << 14
_SORTED_AT_ONCE = 1 << 21
_BAR_FROM_ENTRIES = 200_000


class RequiredKeys:
    """The keys that some parts of a plan can ask for. For computed columns there is one need a sample, by its id."""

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
        self._entry = cache_folder.result_path("needs", shaping, plan.settings.variants, buckets, settings)
        self.name = self._entry.name
        self.count: int = cache_folder.fill(self._entry, self._write)["count"]

    def blocks(self, lacking_in: EntryLookup | None = None) -> Iterator[NDArray[Any]]:
        """Yield each key once, by bucket."""
        for block in _blocks(self._entry / "needs"):
            block = block[block["caption"] != _REPEATED]
            yield block if lacking_in is None else block[~lacking_in.has(block["high"], block["low"])]

    def _options(self, number: int) -> Options:
        """Return a part's options, without those that have no effect on the function's pictures."""
        options = self._plan.parts[number].catalog.options._replace(captions=None)
        options = options if self.keys.follows_crop else options._replace(crop="center", flip=False)
        return options if self.keys.follows_window else options._replace(clips=None)

    def _refuse_endless(self) -> None:
        for number in self.parts:
            of_captions = self._has_captions and endless_captions(self._plan.parts[number].captions)
            if cause := endless_views(self._options(number)) or of_captions:
                raise PacklakeError(
                    f"{cause} draws afresh in every epoch, and no cache can hold all of that. Give each row a few "
                    "fixed draws with Dataset(…, variants=4), both for derive and for training."
                )

    def _write(self, folder: Path) -> dict[str, Any]:
        plan, variants = self._plan, self._plan.settings.variants
        # Also the entries that a mix or a repeat leaves for a later epoch.
        pools = [(n, pool) for n, slots in enumerate(plan.buckets) for pool in slots.pools if pool.part in self.parts]
        total = sum(pool.size for _, pool in pools)
        shown = None if total >= _BAR_FROM_ENTRIES else False
        with (folder / "needs").open("wb") as file, progress_bar("Listing keys", lambda: total, shown) as advance:
            if self.keys.is_cache and self.keys.is_caption_alone:
                file.write(_needs(text_keys([""]), 0, self.parts[0], 0, 0, EMPTY_CAPTION))
            for bucket, pool in pools:
                views = count_views(self._options(pool.part), variants) if self.keys.is_cache else 1
                each = views * (variants if variants and self._has_captions else 1)
                step, stop = max(1, _BLOCK // each), pool.start + pool.size
                for first in range(pool.start, stop, step):
                    entries = np.arange(first, min(first + step, stop))
                    file.write(self._needs_of(bucket, pool.part, entries, views))
                    advance(len(entries))
        return {"count": _mark_repeats(folder / "needs")}

    def _needs_of(self, bucket: int, number: int, entries: Ints, views: int) -> bytes:
        """Return the needs of some entries of one part and bucket, as they are stored."""
        settings, part = self._plan.settings, self._plan.parts[number]
        if not self.keys.is_cache:
            return _needs(text_keys(part.rows(entries)["id"].to_pylist()), bucket, number, entries, 0, 0)
        texts, captions = [""] * len(entries), np.zeros(len(entries), np.int64)
        if self._has_captions:
            # Dropout gives one more input for each row, unless the caption is all that the function gets.
            dropped = [""] * (part.captions.dropout > 0 and not self.keys.is_caption_alone)
            offers = [[*dropped, *offer] for offer in part.fixed_captions(entries, settings.variants)]
            counts, texts = np.array(list(map(len, offers))), list(chain.from_iterable(offers))
            captions = np.arange(len(texts)) - np.repeat(counts.cumsum() - counts, counts) - len(dropped)
            entries = np.repeat(entries, counts)
        if self.keys.is_caption_alone:
            return _needs(text_keys(texts), 0, number, entries, 0, captions)
        entries, turns = np.repeat(entries, views), np.tile(np.arange(views), len(entries))
        uses = SamplePicks(
            np.full_like(entries, number), entries, self._plan.shapes[np.full_like(entries, bucket)], turns, None
        )
        planned = plan_part(settings, part._replace(caption_columns={}), uses, ())
        planned.captions = np.repeat(np.array(texts, object), views)
        return _needs(self.keys.of(planned), bucket, number, entries, turns, np.repeat(captions, views))


def plan_required(plan: SamplePlanner, needs: NDArray[Any]) -> BatchPlan:
    """Plan the samples that these needs name, each with its view and caption."""
    parts, entries, views = (needs[name].astype(np.int64) for name in ("part", "entry", "view"))
    planned = plan.samples(SamplePicks(parts, entries, plan.shapes[needs["bucket"]], views, None))
    planned.captions[needs["caption"] == EMPTY_CAPTION] = ""
    for number in set(parts[needs["caption"] > 0].tolist()):
        rows = np.flatnonzero((parts == number) & (needs["caption"] > 0))
        offers = plan.parts[number].fixed_captions(entries[rows], plan.settings.variants)
        planned.captions[rows] = list(map(getitem, offers, needs["caption"][rows].tolist()))
    return planned


def key_bytes(needs: NDArray[Any]) -> list[bytes]:
    return as_bytes(np.column_stack([needs["high"], needs["low"]]).astype(">u8"))


def _needs(
    keys: list[bytes], bucket: int, part: int, entries: ArrayLike, views: ArrayLike, captions: ArrayLike
) -> bytes:
    needs = np.empty(len(keys), REQUIRED_KEY)
    needs["high"], needs["low"] = np.frombuffer(b"".join(keys), ">u8").reshape(-1, 2).T
    needs["bucket"], needs["part"], needs["entry"] = bucket, part, entries
    needs["view"], needs["caption"] = views, captions
    return needs.tobytes()


def _blocks(path: Path) -> Iterator[NDArray[Any]]:
    needs = map_array(path, REQUIRED_KEY)
    return (needs[first : first + 4 * _BLOCK] for first in range(0, len(needs), 4 * _BLOCK))


def _mark_repeats(path: Path) -> int:
    """All but the first of each key, in passes of bounded memory. Returns the number of keys."""
    needs = np.memmap(path, REQUIRED_KEY, "r+")
    passes, distinct = -(-len(needs) // _SORTED_AT_ONCE), len(needs)
    for turn in range(passes):
        places, first = [], 0
        for block in _blocks(path):
            places.append(first + np.flatnonzero(block["low"] % passes == turn))
            first += len(block)
        own = np.concatenate(places)
        high, low = needs["high"][own], needs["low"][own]
        order = np.lexsort((low, high))
        repeated = own[order[1:]][(np.diff(high[order]) == 0) & (np.diff(low[order]) == 0)]
        needs["caption"][repeated] = _REPEATED
        distinct -= len(repeated)
    return distinct
