"""Every key that training can ask of a cache in one lake. Listed once per machine, from metadata."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from packlake._errors import PacklakeError
from packlake._lake.derived.lookup import Lookup, mapped
from packlake._lake.schema import find_column
from packlake._lake.store import cache
from packlake._load.caches.keys import PixelKeys, text_key
from packlake._plan.variants import count_views, endless_captions, endless_views, fixed_captions, fixed_view
from packlake._progress import progress_bar

if TYPE_CHECKING:
    from packlake._load.plan.plan import Plan

# The key, and how to make its input: a bucket of the plan, an entry of a part, and which of its views or captions.
NEED = np.dtype(
    [("high", "<u8"), ("low", "<u8"), ("bucket", "<u4"), ("part", "<u4"), ("entry", "<u4"), ("choice", "<i4")]
)
EMPTY_CAPTION, _REPEATED = -1, -2
_BLOCK = 1 << 14
_SORTED_AT_ONCE = 1 << 21
_BAR_FROM_ENTRIES = 200_000


class Needs:
    """`on` is "pixels", "caption", or "sample" for one need per row. `columns` enter the keys of pixels."""

    def __init__(self, plan: Plan, parts: Sequence[int], on: str, columns: Sequence[str] = ()) -> None:
        self.parts, self._plan, self._on = list(parts), plan, on
        self.keys = {number: _pixel_keys(plan, number, columns) for number in parts}
        self._refuse_endless()
        settings = [
            (number, part.catalog.key, part.caption_columns, part.captions)
            if on == "caption"
            else (number, part.catalog.key, part.catalog.options._replace(captions=None), self.keys[number])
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
                ids += [row["id"] for row, _ in self._plan.rows_of(first)]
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
        needs = self._each()
        with (folder / "needs").open("wb") as file:
            while some := list(islice(needs, _BLOCK)):
                keys, *others = zip(*some, strict=True)
                halves = np.frombuffer(b"".join(keys), ">u8").reshape(-1, 2).T
                file.write(np.rec.fromarrays([*halves, *others], dtype=NEED).tobytes())
        return {"count": _mark_repeats(folder / "needs")}

    def _each(self) -> Iterator[tuple[bytes, int, int, int, int]]:
        plan, variants = self._plan, self._plan.settings.variants
        if self._on == "caption":
            yield text_key(""), 0, self.parts[0], 0, EMPTY_CAPTION
        for bucket, number, entry, start, row in self._entries():
            part = plan.parts[number]
            if self._on == "pixels":
                options, shape = part.catalog.options, plan.buckets[bucket].bucket
                for choice in range(count_views(options, variants)):
                    view = fixed_view(options, variants, row, shape, start, choice)
                    yield self.keys[number].of(row, *view, shape.frames), bucket, number, entry, choice
            elif self._on == "caption":
                for choice, text in enumerate(fixed_captions(part.captions, variants, row["id"], part.texts(row))):
                    yield text_key(text), 0, number, entry, choice
            else:
                yield text_key(row["id"]), bucket, number, entry, 0

    def _entries(self) -> Iterator[tuple[int, int, int, int, dict[str, Any]]]:
        """Also those that a mix or a repeat leaves for a later epoch."""
        plan = self._plan
        pools = [(n, pool) for n, slots in enumerate(plan.buckets) for pool in slots.pools if pool.part in self.parts]
        total = sum(pool.size for _, pool in pools)
        with progress_bar("Listing keys", lambda: total, None if total >= _BAR_FROM_ENTRIES else False) as advance:
            for bucket, pool in pools:
                part = plan.parts[pool.part]
                wanted = {"pixels": self.keys[pool.part].fetched, "caption": part.caption_columns.values()}
                columns = list(dict.fromkeys(["id", *wanted.get(self._on, ())]))
                for first in range(pool.start, pool.start + pool.size, _BLOCK):
                    entries = part.catalog.entries[first : min(first + _BLOCK, pool.start + pool.size)]
                    rows = part.catalog.selection._rows.take(entries["row"].tolist(), columns)
                    for entry, (start, row) in enumerate(zip(entries["start"].tolist(), rows, strict=True), first):
                        advance()
                        yield bucket, pool.part, entry, start, row


def _pixel_keys(plan: Plan, number: int, columns: Sequence[str]) -> PixelKeys:
    catalog = plan.parts[number].catalog
    spelled = [find_column(name, catalog.selection._rows.schema.names) for name in columns]
    return PixelKeys(catalog.options.clips, plan.has_clips, plan.settings.background, spelled)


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
