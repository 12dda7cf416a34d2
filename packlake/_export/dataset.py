"""What a dataset needs of an exported lake to give the same batches there. Only this file of the room loads torch."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa
import tomlkit

from packlake._errors import PacklakeError, warn
from packlake._export.caches import ENTRY_COLUMNS, CacheEntries
from packlake._lake.column_names import find_column
from packlake._lake.selections.selection import Selection
from packlake._lake.store.locators import locator_at
from packlake._load.caches.bound import BoundCache
from packlake._load.caches.keys import as_bytes
from packlake._load.caches.required import RequiredKeys, key_bytes, plan_required
from packlake._load.dataset import Dataset
from packlake._load.plan.plan import Plan
from packlake._load.recipes.read import SELECTING
from packlake._load.recipes.toml import read_toml

_PLANNED_AT_ONCE = 16384


class ExportedDataset:
    """A dataset that is being exported.

    Args:
        recipe: the values of the recipe that it was made from, if it was.
    """

    def __init__(self, dataset: Dataset, recipe: dict[str, Any] | None = None) -> None:
        self._plan, self._recipe = dataset._plan, recipe
        self.selections = self._plan.settings.mix.parts
        self.has_caches = bool(self._plan.caches)

    @staticmethod
    def of(given: object) -> ExportedDataset:
        """Wrap a `Dataset`, or the one that the path of a recipe gives."""
        if isinstance(given, Dataset):
            return ExportedDataset(given)
        if not isinstance(given, str | os.PathLike) or not str(given).lower().endswith(".toml"):
            raise PacklakeError(
                f"export takes a selection, an opened lake, a mix, a Dataset or a recipe, not {given!r}. "
                "For a lake, use packlake.open(…)."
            )
        return ExportedDataset(Dataset.from_config(given), read_toml(given).values)

    def picture_columns(self) -> set[str]:
        """Return the columns of pictures and videos that go into the batches, and so stay in a lake without media."""
        read = {key: bound.name for key, bound in self._plan.columns.items() if bound.is_picture}
        for key in (key for key, name in read.items() if name == "media"):
            raise PacklakeError(
                f'The dataset reads the media as its column "{key}", so that cannot be left out. '
                "Export a dataset without that column, or with the media."
            )
        if self._plan.audio:
            raise PacklakeError(
                "The dataset reads sound from the media, so that cannot be left out. Cache what is made of the sound "
                'with derive(on="audio"), and export a dataset whose Clips have no audio=.'
            )
        return self._spelled(list(read.values()))

    @property
    def columns_used(self) -> set[str]:
        """The columns that the batches, the plan of an epoch or the keys of cached entries depend on."""
        names = [bound.name for bound in self._plan.columns.values()]
        names += ["has_audio"] * bool(self._plan.audio)
        for part in self._plan.parts:
            names += part.planned_from(part.catalog.video_columns)
        for inputs in (keys.inputs for cache in self._plan.caches for keys in cache.keys.values()):
            names += [inputs.get("media"), *(column["name"] for column in inputs.get("columns", {}).values())]
        return self._spelled(names)

    def entries(self) -> Iterator[CacheEntries]:
        """Yield exactly the entries that any epoch can draw from the dataset's caches."""
        for cache in self._plan.caches:
            lakes = [(parts, cache.lookups[parts[0]]) for parts in self._plan.parts_by_lake()]
            # Of the lakes of a mix, one may have smaller copies and another none.
            revisions = [lookup.revisions[lookup.revision] for _, lookup in lakes]
            about = max(revisions, key=lambda revision: revision.described.get("media") != "media")
            for parts, lookup in lakes:
                needs = RequiredKeys(self._plan, parts, cache.keys[parts[0]])
                rows = self._rows(cache, needs)
                yield CacheEntries(lookup.snapshot.storage, cache.name, lookup.revision, about, needs.count, rows)

    def check(self, subsets: Sequence[Selection], *, media: bool, caches: bool) -> None:
        """Plan the dataset on the exported lake, which fails if that lacks a column or an entry."""
        settings = self._plan.settings
        again = Plan(
            replace(
                settings,
                mix=replace(settings.mix, parts=tuple(subsets)),
                media=settings.media if media or not self._plan.reads_pixels else None,
                derived=settings.derived if caches else {},
            )
        )
        if [blocks.digest for blocks in again.blocks] != [blocks.digest for blocks in self._plan.blocks]:
            warn(
                'shuffle="blocks" goes by where the files that it reads lie, so the exported lake gives the same '
                "samples in another order."
            )

    def recipe_text(self, *, media: bool, caches: bool) -> str | None:
        """Return the recipe as it stands in the exported lake, whose subsets choose its rows. None without a recipe."""
        if self._recipe is None:
            return None
        top, *parts = (
            {key: value for key, value in table.items() if key not in (*SELECTING, "mix")}
            for table in (self._recipe, *self._recipe.get("mix", ()))
        )
        top = {"lake": ".", **({} if parts else {"subset": "part-0"}), **top}
        top |= {"media": False} if self._plan.reads_pixels and not media else {}
        top = {key: value for key, value in top.items() if caches or key != "derived"}
        mix = [{"subset": f"part-{number}", **part} for number, part in enumerate(parts)]
        return tomlkit.dumps(top | ({"mix": mix} if mix else {}))

    def _spelled(self, names: Sequence[str | None]) -> set[str]:
        """Return those of these columns that a selection has, as it spells them."""
        found = (
            find_column(name, selection._rows.schema.names) for selection in self.selections for name in names if name
        )
        return set(filter(None, found))

    def _rows(self, cache: BoundCache, needs: RequiredKeys) -> Iterator[pa.Table]:
        plan, keys = self._plan.reading_only(()), needs.keys
        for block in needs.blocks():
            for first in range(0, len(block), _PLANNED_AT_ONCE):
                some = block[first : first + _PLANNED_AT_ONCE]
                for of_part in (some[some["part"] == number] for number in np.unique(some["part"])):
                    planned = plan_required(plan, of_part)
                    locators = cache.locators(planned)
                    columns = {
                        "key": [key.hex() for key in key_bytes(of_part)],
                        "id": planned.ids.tolist(),
                        "hash": plan.hashes(planned) if keys.is_framed else [None] * len(of_part),
                        "tensors": [locator_at(locators, row)[1] for row in range(len(of_part))],
                        "fingerprint": as_bytes(keys.fingerprints(planned)),
                    }
                    yield pa.table(columns, schema=ENTRY_COLUMNS)
