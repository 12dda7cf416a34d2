"""The caches that a dataset trains from."""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from packlake._errors import PacklakeError, counted, did_you_mean, listed
from packlake._lake.derived.lookup import Lookup
from packlake._lake.derived.table import before_pruning, folder_of, list_caches, read_cache
from packlake._lake.store.locators import Locators
from packlake._load.caches.keys import PixelKeys, digest_of, text_key
from packlake._load.caches.needs import Needs
from packlake._load.column import BATCH_KEYS
from packlake._load.decoders.tensor import EntryReader
from packlake._load.plan.batch_plan import BatchPlan
from packlake._load.stages.finish import PixelFormat
from packlake._plan.buckets import Buckets

if TYPE_CHECKING:
    from packlake._load.plan.plan import Plan


def checked_cache_name(name: str) -> str:
    folder_of(name)
    if name in BATCH_KEYS:
        raise PacklakeError(f'The batch already has "{name}", so a cache needs another name.')
    return name


def checked_revision(revision: object) -> str:
    if not isinstance(revision, str) or not 0 < len(revision) <= 200 or not revision.isprintable():
        raise PacklakeError(
            f'A revision is one line of text of at most 200 characters, such as "v1"; not {revision!r}.'
        )
    return revision


def checked_derived(derived: Mapping[str, str] | None, columns: Mapping[str, Any]) -> dict[str, str]:
    if derived is not None and not isinstance(derived, Mapping):
        raise PacklakeError(f'derived takes each cache\'s name and revision, as in {{"vae": "v1"}}; not {derived!r}.')
    for name in derived or ():
        if clash := {checked_cache_name(name), f"{name}_mask"} & columns.keys():
            raise PacklakeError(f'The cache "{name}" and the column "{min(clash)}" clash. Rename the column.')
    return {name: checked_revision(revision) for name, revision in (derived or {}).items()}


class BoundCache:
    """One revision, in each lake of a plan. Whatever could be missing at some later batch fails here instead."""

    def __init__(self, plan: Plan, name: str, revision: str) -> None:
        self.name, self._revision = name, revision
        self.lookups: dict[int, Lookup] = {}
        lakes = plan.parts_by_lake()
        caches = [read_cache(plan.storage(parts[0]), name) for parts in lakes]
        lookups = [Lookup(cache, revision) if cache else None for cache in caches]
        inputs = self._inputs(plan, lookups)
        self.on: str = inputs["on"]
        self.key_columns = key_columns(inputs)
        self._keys = PixelKeys(plan.has_clips, plan.settings.background, self.key_columns)
        self.reader = EntryReader(name, of_text=self.on == "caption")
        if self.on == "pixels" and plan.by_shape:
            raise PacklakeError(f'The cache "{name}" holds what was made from crops: give the size that derive had.')
        lacking, wanted, ids = 0, 0, list[str]()
        for parts, lookup in zip(lakes, lookups, strict=True):
            needs = Needs(plan, parts, self.on, self.key_columns)
            count, some = needs.lacking(lookup)
            if count and lookup and (older := _unpruned(lookup, needs, min(plan.versions[n] for n in parts))):
                count, some, lookup = 0, [], older
            lacking, wanted, ids = lacking + count, wanted + needs.count, ids + some
            self.lookups |= dict.fromkeys(parts, lookup) if lookup else {}
        if lacking:
            such_as = f", such as for {listed(map(json.dumps, ids[:3]))}" if ids else ""
            same = "size, crop, flip, clips, background" if self.on == "pixels" else "captions"
            raise PacklakeError(
                f'The cache "{name}" lacks {lacking:,} of the {counted(wanted, "entry", "entries")} that this dataset '
                f"needs{such_as}. To fill them: {self._call(self.on)}, where source is a Dataset of the same rows, "
                f"{same} and variants, without derived= and media=None."
            )

    def locators(self, plan: BatchPlan) -> Locators:
        """Return where the entries of some samples lie. The samples are of one part."""
        keys = list(map(text_key, plan.captions)) if self.on == "caption" else self._keys.of(plan)
        found = self.lookups[int(plan.parts[0])].locators(keys)
        if not found["size"].all():
            raise PacklakeError(
                f'The cache "{self.name}" has no entry for "{plan.ids[found["size"].argmin()]}", although it was '
                "checked. Remove this machine's cache folder (PACKLAKE_CACHE), and run this again."
            )
        return found

    def _inputs(self, plan: Plan, lookups: list[Lookup | None]) -> dict[str, Any]:
        known = [
            lookup.revisions[self._revision] for lookup in lookups if lookup and self._revision in lookup.revisions
        ]
        if not known:
            raise self._unknown(plan, [name for lookup in lookups if lookup for name in lookup.revisions])
        # One lake may have smaller copies and another none.
        made = [(json.loads(one.inputs) | {"media": None}, one.fields) for one in known]
        if any(one != made[0] for one in made):
            raise PacklakeError(
                f'Revision "{self._revision}" of the cache "{self.name}" was made with other settings, or has other '
                "fields, in one lake of this mix than in another. Derive a new revision from the whole mix."
            )
        return made[0][0]

    def _unknown(self, plan: Plan, revisions: list[str]) -> PacklakeError:
        if revisions:
            known = listed(sorted(set(revisions)))
            what = f'The cache "{self.name}" has no revision "{self._revision}". Revisions: {known}.'
        else:
            names = sorted({row["name"] for row in list_caches(plan.storage(0))})
            what = f'This lake has no cache "{self.name}".{did_you_mean(self.name, names)} Caches: {listed(names)}.'
        rows = counted(sum(len(part.catalog.selection) for part in plan.parts), "selected row")
        return PacklakeError(f'{what} To fill it for the {rows}: {self._call("pixels")}, or with on="caption".')

    def _call(self, on: str) -> str:
        revision = json.dumps(self._revision, ensure_ascii=False)
        return f'packlake.derive(source, function, name="{self.name}", revision={revision}, on="{on}")'


def inputs_of(plan: Plan, form: PixelFormat, on: str) -> dict[str, Any]:
    """What shapes the function's batches and is in no key, because training from the cache need not know it."""
    if on == "caption":
        return {"on": on}
    normalize = None
    if form.dtype != torch.uint8:
        std = 1 / (255 * np.broadcast_to(form.scale, 3))
        normalize = (np.array([-std * form.shift, std]).round(6) + 0.0).tolist()
    columns = {
        key: {
            "name": column.name and column.name.lower(),
            "default": digest_of(column.default),
            "align": column.align,
            "size": vars(column.size) if isinstance(column.size, Buckets) else column.size,
            "mode": column.mode,
            "collate": column.collate,
        }
        for key, column in plan.settings.columns.items()
    }
    dtype, media = str(form.dtype).removeprefix("torch."), (plan.settings.media or "").lower()
    return {"on": on, "dtype": dtype, "normalize": normalize, "media": media, "columns": columns}


def key_columns(inputs: Mapping[str, Any]) -> list[str]:
    """The lake's columns whose values a revision's function was given."""
    return [column["name"] for _, column in sorted(inputs.get("columns", {}).items()) if column["name"]]


def _unpruned(latest: Lookup, needs: Needs, lake_version: int) -> Lookup | None:
    """So that a compaction does not keep a run from resuming on the version of the lake that it began with."""
    older = (Lookup(cache, latest.revision) for cache in before_pruning(latest.snapshot, latest.revision, lake_version))
    same = latest.revisions.get(latest.revision)
    return next((one for one in older if one.revisions.get(one.revision) == same and not needs.lacking(one)[0]), None)
