"""Binding the caches that a dataset trains from to its plan, and saying how to fill one that lacks entries."""

from __future__ import annotations

import json
from collections.abc import Mapping
from itertools import product
from typing import Any

from packlake._errors import PacklakeError, counted, did_you_mean, listed
from packlake._lake.derived.lookup import EntryLookup
from packlake._lake.derived.table import before_pruning, list_caches, read_cache, stored_revision, table_folder_of
from packlake._lake.store.locators import Locators
from packlake._load.caches.keys import Inputs, KeyMaker
from packlake._load.caches.missing import MissingEntries, find_missing_entries
from packlake._load.caches.released import released_keys
from packlake._load.caches.required import RequiredKeys
from packlake._load.column import BATCH_KEYS, Column
from packlake._load.plan.batch_plan import BatchPlan
from packlake._load.plan.sample_planner import SamplePlanner
from packlake._load.plan.settings import PlanSettings
from packlake._media.tensor_header import TensorHeader


def checked_cache_name(name: str) -> str:
    """Return a cache's name, unless it cannot be a folder's or is one of the batch's own keys."""
    table_folder_of(name)
    if name in BATCH_KEYS:
        raise PacklakeError(f'The batch already has "{name}", so a cache needs another name.')
    return name


def checked_revision(revision: object) -> str:
    """Return a revision, unless it is not one short line of text."""
    if not isinstance(revision, str) or not 0 < len(revision) <= 200 or not revision.isprintable():
        raise PacklakeError(
            f'A revision is one line of text of at most 200 characters, such as "v1"; not {revision!r}.'
        )
    return revision


def checked_derived(derived: Mapping[str, str] | None, columns: Mapping[str, Any]) -> dict[str, str]:
    """Return a Dataset's `derived` as name → revision, unless a name clashes with one of its `columns`."""
    if derived is not None and not isinstance(derived, Mapping):
        raise PacklakeError(f'derived takes each cache\'s name and revision, as in {{"vae": "v1"}}; not {derived!r}.')
    for name in derived or ():
        if clash := {checked_cache_name(name), f"{name}_mask"} & columns.keys():
            raise PacklakeError(f'The cache "{name}" and the column "{min(clash)}" clash. Rename the column.')
    return {name: checked_revision(revision) for name, revision in (derived or {}).items()}


def columns_behind_caches(settings: PlanSettings) -> dict[str, Column]:
    """Return the lake's columns that a dataset's caches were made from, since their videos confine its windows."""
    with_clips = [part for part in settings.mix.parts if part._options.get("clips", settings.options.clips)]
    behind: dict[str, Column] = {}
    for storage, (name, revision) in product({part._snapshot.storage for part in with_clips}, settings.derived.items()):
        if (cache := read_cache(storage, name)) and (stored := stored_revision(cache, revision)):
            columns = stored.described.get("columns", {}).values()
            behind |= {
                f"{name}: {described['name']}": Column(described["name"]) for described in columns if described["name"]
            }
    return behind


class BoundCache:
    """One revision of a cache, in each lake of a plan. An entry that a later batch would miss is an error here."""

    def __init__(self, plan: SamplePlanner, name: str, revision: str) -> None:
        self.name, self._revision = name, revision
        self.lookups: dict[int, EntryLookup] = {}
        lakes = plan.parts_by_lake()
        caches = [read_cache(plan.storage(parts[0]), name) for parts in lakes]
        lookups = [EntryLookup(cache, revision) if cache else None for cache in caches]
        inputs = self._stored_inputs(plan, lookups)
        self.given: list[str] = inputs["given"]
        self.known_headers: dict[tuple[int, int], TensorHeader] = {}
        """By bucket and size, the header of an entry that has been read. `read_entries` guesses the next from it."""
        self.keys: dict[int, KeyMaker] = {}
        """What makes the keys of each part, by its number. `lookups` goes by part too."""
        missed, wanted = list[MissingEntries](), 0
        for parts, lookup in zip(lakes, lookups, strict=True):
            stored = lookup and lookup.revisions.get(revision)
            keys = KeyMaker(plan, stored.described if stored else inputs)
            if keys.follows_crop and plan.by_shape:
                raise PacklakeError(
                    f'The cache "{name}" holds what was made from crops: give the size that derive had.'
                )
            required = RequiredKeys(plan, parts, keys)
            if (misses := find_missing_entries(plan, required, lookup)).entries:
                lookup = lookup and _unpruned(plan, lookup, required)
                missed += [] if lookup else [misses]
            wanted += required.count
            self.keys |= dict.fromkeys(parts, keys)
            self.lookups |= dict.fromkeys(parts, lookup) if lookup else {}
        self.follows_shape = any(keys.is_framed or keys.pictures or keys.gets_audio for keys in self.keys.values())
        """Whether an entry may be right for one bucket only."""
        self.is_ragged = self.follows_shape or any(keys.gets_tensors for keys in self.keys.values())
        """Whether entries may have another shape in each bucket."""
        if missed:
            raise self._lacking_entries_error(
                missed, wanted, keys, any(lookup and lookup.has_released_keys for lookup in lookups)
            )

    def locators(self, planned: BatchPlan) -> Locators:
        """Return where the entries of some samples lie. The samples are of one part."""
        lookup, keys = self.lookups[int(planned.parts[0])], self.keys[int(planned.parts[0])]
        stored = lookup.locators(keys.of(planned))
        if (
            lookup.has_released_keys and (lacking := stored["size"] == 0).any()
        ):  # `find_missing_entries` has checked them
            stored[lacking] = lookup.locators(released_keys(keys, planned[lacking]))
        if not stored["size"].all():
            raise PacklakeError(
                f'The cache "{self.name}" has no entry for "{planned.ids[stored["size"].argmin()]}", although it was '
                "checked. Remove this machine's cache folder (PACKLAKE_CACHE), and run this again."
            )
        return stored

    def _stored_inputs(self, plan: SamplePlanner, lookups: list[EntryLookup | None]) -> Inputs:
        """Return what the function of this revision was given, which must be the same in all lakes of a mix."""
        known = [
            lookup.revisions[self._revision] for lookup in lookups if lookup and self._revision in lookup.revisions
        ]
        if not known:
            raise self._unknown_cache_error(plan, [name for lookup in lookups if lookup for name in lookup.revisions])
        # One lake may have smaller copies and another none.
        made_with = [(revision.described | {"media": None}, revision.fields) for revision in known]
        if any(revision != made_with[0] for revision in made_with):
            raise PacklakeError(
                f'Revision "{self._revision}" of the cache "{self.name}" was made with other settings, or has other '
                "fields, in one lake of this mix than in another. Derive a new revision from the whole mix."
            )
        return known[0].described

    def _lacking_entries_error(
        self, missed: list[MissingEntries], wanted: int, keys: KeyMaker, is_released: bool
    ) -> PacklakeError:
        ids = [sample_id for misses in missed for sample_id in misses.ids]
        such_as = f", such as for {listed(map(json.dumps, ids[:3]))}" if ids else ""
        causes = dict.fromkeys(cause for misses in missed for cause in misses.causes)
        why = f"What differs from the entries that it has for such samples: {'; '.join(causes)}. " if causes else ""
        if is_released and not causes:
            why = (
                f"An earlier release filled it, so any of its inputs may have changed ({listed(self.given)}), or "
                "such a sample is new, has a new smaller copy, or is now decoded to other pixels. "
            )
        same = ["rows", *["size, crop, flip, clips, background"] * keys.follows_crop]
        same += [*["captions"] * ("caption" in self.given), *["columns"] * bool(keys.columns)]
        on = json.dumps(self.given[0] if len(self.given) == 1 else self.given, ensure_ascii=False)
        count = "at least " * any(misses.may_be_more for misses in missed)
        count += f"{sum(misses.entries for misses in missed):,}"
        video_columns = (
            sorted({name for part in keys.parts for name in part.catalog.video_columns}) * keys.follows_window
        )
        confined = f" It needs the videos of {listed(video_columns)} in columns=, since they confine the windows."
        on += ", inputs=[]" * bool(video_columns and self.given == ["pixels"])
        return PacklakeError(
            f'The cache "{self.name}" lacks {count} of the '
            f"{counted(wanted, 'entry', 'entries')} that this dataset needs{such_as}. {why}To fill them: "
            f"{self._derive_call(on)}, where source is a Dataset of the same {', '.join(same)} and variants, without "
            f"derived= and media=None.{confined if video_columns else ''}"
        )

    def _unknown_cache_error(self, plan: SamplePlanner, revisions: list[str]) -> PacklakeError:
        if revisions:
            known = listed(sorted(set(revisions)))
            what = f'The cache "{self.name}" has no revision "{self._revision}". Revisions: {known}.'
        else:
            names = sorted({row["name"] for row in list_caches(plan.storage(0))})
            what = f'This lake has no cache "{self.name}".{did_you_mean(self.name, names)} Caches: {listed(names)}.'
        rows = counted(sum(len(part.catalog.selection) for part in plan.parts), "selected row")
        call = self._derive_call('"pixels"')
        return PacklakeError(f'{what} To fill it for the {rows}: {call}, or with on="caption".')

    def _derive_call(self, on: str) -> str:
        """Return the call that fills this revision, as text for a message."""
        revision = json.dumps(self._revision, ensure_ascii=False)
        return f'packlake.derive(source, function, name="{self.name}", revision={revision}, on={on})'


def _unpruned(plan: SamplePlanner, latest: EntryLookup, required: RequiredKeys) -> EntryLookup | None:
    """Return a version of the cache from before a compaction that has every required entry, if there is one.

    So a compaction does not keep a run from resuming on the version of the lake that it began with.
    """
    version, same = min(plan.versions[number] for number in required.parts), latest.revisions.get(latest.revision)
    older = (EntryLookup(cache, latest.revision) for cache in before_pruning(latest.snapshot, latest.revision, version))
    alike = (lookup for lookup in older if lookup.revisions.get(lookup.revision) == same)
    return next((lookup for lookup in alike if not find_missing_entries(plan, required, lookup).entries), None)
