"""Finding the entries that a dataset needs and a cache lacks, and saying which of their inputs has changed."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from packlake._lake.derived.lookup import EntryLookup
from packlake._lake.derived.table import fingerprints_of
from packlake._lake.local import cache_folder
from packlake._load.caches.keys import changed_facets
from packlake._load.caches.released import ReleasedEntries
from packlake._load.caches.required import EMPTY_CAPTION, REQUIRED_KEY, RequiredKeys, plan_required
from packlake._load.plan.sample_planner import SamplePlanner

_EXAMINED = 200


class MissingEntries(NamedTuple):
    """What a cache lacks of the entries that a dataset needs in one lake."""

    entries: int
    """How many it lacks."""
    ids: list[str]
    """The first few samples that need them."""
    causes: list[str]
    """What differs, for those samples, from the most similar entry that each has."""
    may_be_more: bool
    """Checking the first release's entries reads media, so it ends soon after the first miss."""


def find_missing_entries(plan: SamplePlanner, required: RequiredKeys, lookup: EntryLookup | None) -> MissingEntries:
    """Compare once on each machine what a dataset needs of one lake with what a version of its cache holds."""

    def count(_: Path) -> dict[str, Any]:
        blocks: Iterator[NDArray[Any]] = required.blocks(lookup)
        if lookup and lookup.has_released_keys:
            checked = ReleasedEntries(plan, required.keys, lookup).check(partial(required.blocks, lookup))
            blocks = (some[~is_usable] for some, is_usable, _ in checked)
        total, first, may_be_more = 0, np.empty(0, REQUIRED_KEY), False
        for block in blocks:
            if may_be_more := bool(total and lookup and lookup.has_released_keys):
                break
            total, first = total + len(block), np.concatenate([first, block[: _EXAMINED - len(first)]])
        ids, causes = _examine(plan, required, first, lookup) if total else ([], [])
        return MissingEntries(total, ids, causes, may_be_more)._asdict()

    return MissingEntries(**cache_folder.fill(cache_folder.result_path(required.name, lookup and lookup.key), count))


def _examine(
    plan: SamplePlanner, required: RequiredKeys, missed: NDArray[Any], lookup: EntryLookup | None
) -> tuple[list[str], list[str]]:
    """Return a few ids of the samples with these missed keys, and the facets in which their stored entries differ."""
    planned, causes = plan_required(plan, missed), list[str]()
    names = list(required.keys.facets(planned[:1]))
    stored = fingerprints_of(lookup.snapshot, lookup.revision, planned.ids.tolist()) if lookup else {}
    for sample_id, now, caption in zip(
        planned.ids, required.keys.fingerprints(planned), missed["caption"], strict=True
    ):
        if others := [other for other in stored.get(sample_id, ()) if len(other) == len(now)]:
            before = np.frombuffer(b"".join(others), np.uint8).reshape(len(others), -1)
            changed = changed_facets(np.broadcast_to(now, before.shape), before, names)
            nearest = np.sum(list(changed.values()), axis=0).argmin()
            dropped = {"caption": "caption, which dropout empties"} if caption == EMPTY_CAPTION else {}
            causes += [dropped.get(name, name) for name, differs in changed.items() if differs[nearest]]
    ids = planned.ids[missed["caption"] != EMPTY_CAPTION] if required.keys.is_caption_alone else planned.ids
    return list(dict.fromkeys(ids.tolist()))[:3], list(dict.fromkeys(causes))
