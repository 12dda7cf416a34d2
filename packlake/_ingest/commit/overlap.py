"""Keeping a file from going in twice, once from its folder and once from a manifest."""

from __future__ import annotations

import posixpath
from collections.abc import Iterator
from functools import cache, cached_property, lru_cache

import numpy as np
import pyarrow.compute as pc

from packlake._ingest.commit.ledger import Ledger
from packlake._ingest.commit.lookup import Int64Array, are_among, text_keys
from packlake._ingest.commit.missing import is_list_of_samples
from packlake._ingest.find.files import origin_of
from packlake._ingest.find.items import Item, Source
from packlake._ingest.find.names import nfc


class SourceOverlap:
    """Finds the id that a file has in another source, of the lake or of this run."""

    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self.sources: list[Source] = []
        """The sources of this run."""
        self._origin_of, self._keys_of = lru_cache(64)(origin_of), cache(self._read_keys)
        self._others = cache(self._other_kind)

    def fault_of(self, item: Item) -> str | None:
        """Return why a new input is rejected, if it is. A name that was given with --source settles the matter."""
        for other_id in self._ids_elsewhere(item) if item.source.named_by_default and not item.times else ():
            other, _, key = other_id.partition("/")
            if self._ledger.was_seen(other_id) or are_among(np.array([hash(other_id)]), self._keys_of(other))[0]:
                can_join = key == item.key and is_list_of_samples(item.source.origin)
                remedy = (
                    f'--source "{other}" adds its fields to that' if can_join else "a new lake can have it from here"
                )
                return (
                    f'it is the sample "{other_id}" already; {remedy}, '
                    f'and --source "{item.source.name}" takes it in a second time'
                )
        return None

    def _ids_elsewhere(self, item: Item) -> Iterator[str]:
        if (others := self._others(item.source)) and item.media.filesystem:
            folder = posixpath.dirname(item.media.path)
            for spelling in (folder, self._origin_of(item.media.filesystem, folder)):  # either may lead through a link
                path = f"{spelling}/{item.media.name}"
                yield from (f"{name}/{nfc(path[len(top) :])}" for name, top in others if path.startswith(top))

    def _other_kind(self, source: Source) -> list[tuple[str, str]]:
        """Return the folders for a manifest, and the manifests for a folder: the name, and where the keys start."""
        is_list = is_list_of_samples(source.origin)
        return [
            (name, f"{origin if is_list else posixpath.dirname(origin)}/")
            for name, origin in self._origins
            if name != source.name and origin and is_list_of_samples(origin) != is_list
        ]

    @cached_property
    def _origins(self) -> set[tuple[str, str]]:
        origins = {(source.name, source.origin) for source in self.sources}
        for table in self._ledger.all_rows("source", "_origin"):
            origins.update(zip(*table.group_by(table.schema.names).aggregate([]).to_pydict().values(), strict=True))
        return origins

    def _read_keys(self, name: str) -> Int64Array:
        tables = self._ledger.all_rows("source", "id")
        keys = [text_keys(table.filter(pc.equal(table["source"], name))["id"]) for table in tables]
        return np.sort(np.concatenate([np.empty(0, np.int64), *keys]))
