"""The answers that the page asks for, as plain data."""

from __future__ import annotations

import tempfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from packlake._errors import BadSample, PacklakeError
from packlake._lake.browse.bounded import QueryLimits, QueryRunner
from packlake._lake.browse.listing import TABLE_ROWS, TextTable
from packlake._lake.browse.query import Query, as_written
from packlake._lake.column_names import caption_columns, find_column
from packlake._lake.column_types import is_list, is_number
from packlake._lake.index.snapshot import Snapshot
from packlake._lake.local import cache_folder
from packlake._lake.schema import BUILT_IN, as_seen, describe_type, is_locator, visible
from packlake._lake.show.thumbnails import first_caption
from packlake._lake.store.blobs import Locator
from packlake._lake.store.storage import PathLike, Storage
from packlake._plan.arrays import Floats
from packlake._view.converted import PART_SECONDS
from packlake._view.listings import Listing, Listings
from packlake._view.media import Blob
from packlake._view.search import searchable_columns
from packlake._view.text import as_text
from packlake._view.versions import Versions
from packlake._view.views import StoredView

if TYPE_CHECKING:
    from packlake._view.recipe import Recipe

Answer = dict[str, Any]
Unwanted = Callable[[], bool]

PAGE_SAMPLES = 100
_CARD_CHARACTERS, _MOST_BLOBS = 400, 200


class Viewer:
    """Safe to call from many threads. Whatever is shown of a sample is looked up in the index by its id."""

    def __init__(
        self,
        storage: Storage,
        limits: QueryLimits,
        *,
        recipe: PathLike | None = None,
        linked: bool = False,
        edit: bool = False,
    ) -> None:
        self._storage, self.linked, self._edit = storage, linked, edit
        self.versions = Versions(storage)
        self.recipe: Recipe | None = None
        if recipe is not None:
            from packlake._view import recipe as recipes  # only this needs torch

            self.recipe = recipes.Recipe(recipe, self.versions)
        self._scratch = tempfile.TemporaryDirectory(dir=cache_folder.scratch_folder(), ignore_cleanup_errors=True)
        self._runner = QueryRunner(Path(self._scratch.name), limits)
        self._listings = Listings(self.versions, self._runner, Path(self._scratch.name))

    def close(self) -> None:
        self._runner.close()
        self._scratch.cleanup()

    def newest(self) -> Answer:
        """Return the newest version's number, and stamps that change when the lake is replaced or the recipe edited."""
        return {
            "newest": self.versions.newest().version,
            "lake_stamp": self.versions.generation,
            "recipe_stamp": self.recipe and self.recipe.stamp(),
        }

    def lake(self, version: str | None) -> Answer:
        """Return the versions to pick from, and the columns of one: by default the newest."""
        self._runner.prepare()
        stamps = self.newest()
        number = stamps["newest"] if version is None else self.versions.newest().resolve(version)
        schema = self.versions.snapshot(number).schema
        fields = [as_seen(schema.field(name)) for name in visible(schema)]
        return stamps | {
            "root": self._storage.root,
            "edit": self._edit and self.versions.snapshot(number).table_id,
            "version": number,
            "versions": self.versions.listed(number),
            "columns": [
                {"name": name, "sql": as_written(name), "type": describe_type(kind), "numeric": is_number(kind)}
                for name, kind in ((field.name, field.type) for field in fields)
            ],
            **searchable_columns(schema),
            "subsets": [
                {"name": name, "rows": entry["rows"], "version": entry["version"]}
                for name, entry in sorted(self.versions.newest().subsets.items())
            ],
            "recipe": self.recipe and _refreshed(self.recipe, stamps["newest"]),
        }

    def page(self, version: int, query: Query, page: int, epoch: int, unwanted: Unwanted) -> Answer:
        """Pages count from 1. Past the end is the last."""
        listing = self.listing(version, query, unwanted)
        if isinstance(listing, TextTable):
            return listing._asdict() | {
                "rows": listing.rows[:TABLE_ROWS],
                "more": len(listing.rows) > TABLE_ROWS,
            }
        samples = self.versions.samples(version)
        pages = max(1, -(-len(listing.rows) // PAGE_SAMPLES))
        page = min(max(page, 1), pages)
        listed = listing.rows.slice((page - 1) * PAGE_SAMPLES, PAGE_SAMPLES).to_pylist()
        captions = caption_columns(samples.rows.schema)
        badge = "similarity" if query.asks_for_similar else None if query.clusters else query.sort
        sort = find_column(badge or "", visible(samples.rows.schema))
        rows = samples.take([one["id"] for one in listed], ["id", "media", "duration", *captions, sort or "id"])
        cards, types = [], dict(zip(samples.rows.schema.names, samples.rows.schema.types, strict=True))
        for row, own in zip(rows, listed, strict=True):
            values = row | own
            cards.append(
                {
                    "id": own.pop("id"),
                    **_facts(row["media"]),
                    "duration": row["duration"],
                    "caption": first_caption(values, captions)[:_CARD_CHARACTERS],
                    "sorted_by": own.get(badge) if badge in own else sort and as_text(row[sort], types[sort], 40),
                    "computed": list(own.items()),
                }
            )
        if rows and (crops := self.recipe and self.recipe.crops):
            for card, fate in zip(cards, crops.fates(rows, epoch, version), strict=True):
                card["recipe"] = fate.described(most=1) | {"read_at": crops.read_at}
        return {
            "samples": cards,
            "computed": listing.rows.column_names[1:],
            "count": len(listing.rows),
            "total": max(len(samples.selected_ids), len(listing.rows)),
            "first": (page - 1) * PAGE_SAMPLES,
            "page": page,
            "pages": pages,
            "python": listing.python,
        }

    def histograms(self, version: int, query: Query, unwanted: Unwanted) -> Answer:
        return {"histograms": self._listings.histograms(version, query, unwanted)}

    def sample(self, version: int, sample_id: str, epoch: int) -> Answer:
        samples = self.versions.samples(version)
        schema = samples.rows.schema
        row = samples.whole(sample_id)
        captions = caption_columns(schema)
        blobs = [name for name in visible(schema) if is_locator(schema.field(name).type)]
        others = [name for name in visible(schema) if name not in captions + blobs]
        others.sort(key=lambda name: row[name] is None)
        answer = {
            "id": sample_id,
            "part_seconds": PART_SECONDS,
            "captions": [
                [name, [as_text(text) for text in (row[name] if isinstance(row[name], list) else [row[name]])]]
                for name in captions
                if row[name] not in (None, [])
            ],
            "columns": [
                [name, as_text(row[name], schema.field(name).type), name in BUILT_IN] for name in others if name != "id"
            ],
            "blobs": [
                self._describe(row, name, at if is_list(schema.field(name).type) else None, locator)
                for name in blobs
                for at, locator in enumerate(_locators(row[name])[:_MOST_BLOBS])
                if locator
            ],
        }
        if crops := self.recipe and self.recipe.crops:
            seconds = None
            with suppress(PacklakeError):  # the blob's own entry has the reason
                seconds = StoredView(Blob(self._storage, row, row["media"], linked=self.linked)).seconds
            answer["recipe"] = crops.fates([row], epoch, version)[0].described(seconds=seconds) | {
                "read_at": crops.read_at
            }
        return answer

    def blob(self, version: int, sample_id: str, column: str, at: int) -> Blob:
        samples = self.versions.samples(version)
        schema = samples.rows.schema
        if column in visible(schema) and is_locator(schema.field(column).type):
            (row,) = samples.take([sample_id], ["id", "media", column, "_frame_index"])
            if at < len(locators := _locators(row[column])) and locators[at]:
                return Blob(self._storage, row, locators[at], linked=self.linked)
        raise PacklakeError(f'The sample "{sample_id}" has no such blob in column "{column}".')

    def _describe(self, row: dict[str, Any], column: str, at: int | None, locator: Locator) -> Answer:
        found = {"column": column, "at": at, **_facts(locator), "bytes": locator["size"]}
        try:
            blob = Blob(self._storage, row, locator, linked=self.linked)
            blob.check_present()
            if locator["kind"] == "tensor":
                found["tensors"] = blob.tensors()
            elif locator["kind"] == "video":
                # A browser would map HDR to other colours than the loader does.
                found["playable"] = blob.plays_as_stored() and not (column == "media" and row.get("hdr") is True)
                found["sound"] = bool(blob.frame_index().header.get("audio"))
                found |= {"start_frame": locator["start_frame"], **_timing(StoredView(blob).seconds)}
        except PacklakeError as error:
            found["error"] = sentence(error)
        return found

    def run(self, snapshot: Snapshot, job: Callable[..., Any], *arguments: Any, unwanted: Unwanted) -> Any:
        """Return `job(db, *arguments)`, which runs within the limits of any query."""
        return self._runner.run(snapshot, job, *arguments, unwanted=unwanted)

    def listing(self, version: int, query: Query, unwanted: Unwanted) -> Listing | TextTable:
        """Return the rows that a query gives. The last few answers are remembered."""
        return self._listings.listing(version, query, unwanted)


def sentence(error: PacklakeError) -> str:
    return f"This cannot be shown: {error}." if isinstance(error, BadSample) else str(error)


def _refreshed(recipe: Recipe, newest: int) -> Answer:
    """Read the recipe as it is now, and return its name with the version that it reads, or with its error."""
    try:
        recipe.refresh()
    except PacklakeError as error:
        return {"name": recipe.name, "error": str(error), "read_at": newest}
    crops = recipe.crops
    return {"name": recipe.name, "version": crops and crops.version, "read_at": crops and crops.read_at}


def _timing(seconds: Floats) -> Answer:
    """Return when a video's frames are shown: their common `step`, or else each one's time."""
    step = float(seconds[-1]) / (len(seconds) - 1) if len(seconds) > 1 else 1
    is_steady = step > 0 and np.abs(seconds - step * np.arange(len(seconds))).max() < 0.001
    return {"step": step} if is_steady else {"seconds": seconds.round(4).tolist()}


def _locators(value: Any) -> list[Locator]:
    return value if isinstance(value, list) else [value]


def _facts(locator: Locator) -> Answer:
    """`stamp` goes into a picture's address, so that a browser may keep the picture."""
    facts: Any = locator
    stamp = f"{(locator['checksum'] or 0) % 2**64:x}"
    stamp += "" if locator["start_frame"] is None else f"-{locator['start_frame']}-{locator['frames']}"
    return {name: facts[name] for name in ("kind", "format", "width", "height", "frames")} | {"stamp": stamp}
