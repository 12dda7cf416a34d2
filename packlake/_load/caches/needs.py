"""Every key that training can ask of a cache in one lake. Listed once per machine, from metadata."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from packlake._errors import PacklakeError
from packlake._lake.derived.lookup import Lookup, mapped
from packlake._lake.store import cache
from packlake._load.caches.keys import PixelKeys, text_key
from packlake._load.plan.batch_plan import Uses, plan_part
from packlake._plan.buckets import Ints
from packlake._plan.variants import count_views, endless_captions, endless_views
from packlake._progress import progress_bar

if TYPE_CHECKING:
    from packlake._load.plan.plan import Plan

# The key, and how to make its input: a bucket of the plan, an entry of a part, and which of its views or captions.
NEED = np.dtype(
    [("high", "<u8"), ("low", "<u8"), ("bucket", "<u4"), ("part", "<u4"), ("entry", "<u4"), ("choice", "<i4")]
)
EMPTY_CAPTION, _REPEATED = -1, -2
_WHICH = ["part", "entry"]
_BLOCK = 1 << 14
_SORTED_AT_ONCE = 1 << 21
_BAR_FROM_ENTRIES = 200_000


class Needs:
    """`on` is "pixels", "caption", or "sample" for one need per row. `columns` enter the keys of pixels."""

    def __init__(self, plan: Plan, parts: Sequence[int], on: str, columns: Sequence[str] = ()) -> None:
        self.parts, self._plan, self._on = list(parts), plan, on
        self._keys = PixelKeys(plan.has_clips, plan.settings.background, list(columns))
        self._refuse_endless()
        settings = [
            (number, part.catalog.key, part.caption_columns, part.captions)
            if on == "caption"
            else (number, part.catalog.key, part.catalog.options._replace(captions=None), self._keys)
            for number in parts
            for part in [plan.parts[number]]
        ]
        buckets = [str(slots.bucket) for slots in plan.buckets]
        self._entry = cache.entry("needs", on, plan.settings.variants, buckets, settings)
        self.count: int = cache.fill(self._entry, self._write)["count"]

    def blocks(self, lacking_in: Lookup | None = None) -> Iterator[NDArray[Any]]:
        """Each key once, by bucket."""
        for block in _blocks(self._entry / "needs"):
            block = block[block["choice"] != _REPEATED]
            yield block if lacking_in is None else block[~lacking_in.has(block["high"], block["low"])]

    def lacking(self, lookup: Lookup | None) -> tuple[int, list[str]]:
        """How many are not in a cache, and the first few samples that need those."""

        def count(_: Path) -> dict[str, Any]:
            total, ids = 0, list[str]()
            for block in self.blocks(lookup):
                total += len(block)
                first = block[block["choice"] != EMPTY_CAPTION][: max(0, 3 - len(ids))]
                ids += [self._plan.parts[part].rows([entry])["id"][0].as_py() for part, entry in first[_WHICH].tolist()]
            return {"count": total, "ids": list(dict.fromkeys(ids))}

        facts = cache.fill(cache.entry(self._entry.name, lookup and lookup.key), count)
        return facts["count"], facts["ids"]

    def _refuse_endless(self) -> None:
        for part in (self._plan.parts[number] for number in self.parts):
            causes = {"pixels": endless_views(part.catalog.options), "caption": endless_captions(part.captions)}
            if (cause := causes.get(self._on)) and not self._plan.settings.variants:
                raise PacklakeError(
                    f"{cause} draws afresh in every epoch, and no cache can hold all of that. Give each row a few "
                    "fixed draws with Dataset(…, variants=4), both for derive and for training."
                )

    def _write(self, folder: Path) -> dict[str, Any]:
        plan = self._plan
        # Also the entries that a mix or a repeat leaves for a later epoch.
        pools = [(n, pool) for n, slots in enumerate(plan.buckets) for pool in slots.pools if pool.part in self.parts]
        total = sum(pool.size for _, pool in pools)
        shown = None if total >= _BAR_FROM_ENTRIES else False
        with (folder / "needs").open("wb") as file, progress_bar("Listing keys", lambda: total, shown) as advance:
            if self._on == "caption":
                file.write(_needs([text_key("")], 0, self.parts[0], 0, EMPTY_CAPTION))
            for bucket, pool in pools:
                views = count_views(plan.parts[pool.part].catalog.options, plan.settings.variants)
                step, stop = max(1, _BLOCK // views), pool.start + pool.size
                for first in range(pool.start, stop, step):
                    entries = np.arange(first, min(first + step, stop))
                    file.write(self._needs_of(bucket, pool.part, entries, views))
                    advance(len(entries))
        return {"count": _mark_repeats(folder / "needs")}

    def _needs_of(self, bucket: int, number: int, entries: Ints, views: int) -> bytes:
        """Return the needs of some entries of one part and bucket, as they are stored."""
        settings, part, shape = self._plan.settings, self._plan.parts[number], self._plan.buckets[bucket].bucket
        if self._on == "sample":
            return _needs(list(map(text_key, part.rows(entries)["id"].to_pylist())), bucket, number, entries, 0)
        if self._on == "caption":
            captions = part.fixed_captions(entries, settings.variants)
            keys = [text_key(text) for texts in captions for text in texts]
            choices = [choice for texts in captions for choice in range(len(texts))]
            return _needs(keys, 0, number, np.repeat(entries, list(map(len, captions))), choices)
        entries, turns = np.repeat(entries, views), np.tile(np.arange(views), len(entries))
        shapes = np.tile((shape.width, shape.height, shape.frames), (len(entries), 1))
        uses = Uses(np.full_like(entries, number), entries, shapes, turns, None)
        planned = plan_part(settings, part._replace(caption_columns={}), uses, self._keys.columns)
        return _needs(self._keys.of(planned), bucket, number, entries, turns)


def _needs(keys: list[bytes], bucket: int, part: int, entries: ArrayLike, choices: ArrayLike) -> bytes:
    needs = np.empty(len(keys), NEED)
    needs["high"], needs["low"] = np.frombuffer(b"".join(keys), ">u8").reshape(-1, 2).T
    needs["bucket"], needs["part"], needs["entry"], needs["choice"] = bucket, part, entries, choices
    return needs.tobytes()


def _blocks(path: Path) -> Iterator[NDArray[Any]]:
    needs = mapped(path, NEED)
    return (needs[first : first + 4 * _BLOCK] for first in range(0, len(needs), 4 * _BLOCK))


def _mark_repeats(path: Path) -> int:
    """All but the first of each key, in passes of bounded memory. Returns the number of keys."""
    needs = np.memmap(path, NEED, "r+")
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
        needs["choice"][repeated] = _REPEATED
        distinct -= len(repeated)
    return distinct
