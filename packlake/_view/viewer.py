"""The viewer's answers about a lake, its pages and its samples, as plain data."""

from __future__ import annotations

import tempfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from packlake._errors import PacklakeError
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
from packlake._view.listings import Listing, Listings
from packlake._view.media.blobs import SampleBlob
from packlake._view.media.converted import SEGMENT_SECONDS
from packlake._view.media.descriptions import describe_blob, describe_locator
from packlake._view.media.drawables import StoredMedia
from packlake._view.messages import Answer, Unwanted
from packlake._view.search import searchable_columns
from packlake._view.text import as_text
from packlake._view.versions import Versions

if TYPE_CHECKING:
    from packlake._view.recipe.watched import WatchedRecipe

PAGE_SAMPLES = 100
_CARD_CHARACTERS, _MOST_BLOBS = 400, 200


class Viewer:
    """Answers the page's questions about one lake. Threads may share it.

    Whatever is shown of a sample is looked up in the index by its id, and never taken from the result of a user's SQL.
    """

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
        self.recipe: WatchedRecipe | None = None
        if recipe is not None:
            from packlake._view.recipe import watched  # only this needs torch

            self.recipe = watched.WatchedRecipe(recipe, self.versions)
        self._scratch = tempfile.TemporaryDirectory(dir=cache_folder.scratch_folder(), ignore_cleanup_errors=True)
        self._runner = QueryRunner(Path(self._scratch.name), limits)
        self._listings = Listings(self.versions, self._runner, Path(self._scratch.name))

    def close(self) -> None:
        """End the processes that run queries, and remove their files."""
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
                {"name": name, "rows": subset["rows"], "version": subset["version"]}
                for name, subset in sorted(self.versions.newest().subsets.items())
            ],
            "recipe": self.recipe and _refresh_recipe(self.recipe, stamps["newest"]),
        }

    def page(self, version: int, query: Query, page: int, epoch: int, unwanted: Unwanted) -> Answer:
        """Return one page of a query's samples as cards, or its table if the SQL gives no ids.

        Pages count from 1, and a page past the end is the last. `epoch` is the recipe's.
        """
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
        rows = samples.take(
            [listed_row["id"] for listed_row in listed], ["id", "media", "duration", *captions, sort or "id"]
        )
        cards, types = [], dict(zip(samples.rows.schema.names, samples.rows.schema.types, strict=True))
        for row, computed in zip(rows, listed, strict=True):
            values = row | computed
            cards.append(
                {
                    "id": computed.pop("id"),
                    **describe_locator(row["media"]),
                    "duration": row["duration"],
                    "caption": first_caption(values, captions)[:_CARD_CHARACTERS],
                    "sorted_by": computed.get(badge)
                    if badge in computed
                    else sort and as_text(row[sort], types[sort], 40),
                    "computed": list(computed.items()),
                }
            )
        if rows and (plan := self.recipe and self.recipe.plan):
            for card, fate in zip(cards, plan.fates(rows, epoch, version), strict=True):
                card["recipe"] = fate.described(most=1) | {"read_at": plan.read_at}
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
        """Return the histograms of a query's rows."""
        return {"histograms": self._listings.histograms(version, query, unwanted)}

    def sample(self, version: int, sample_id: str, epoch: int) -> Answer:
        """Return one sample's captions, columns and blobs, and what this epoch of the recipe makes of it."""
        samples = self.versions.samples(version)
        schema = samples.rows.schema
        row = samples.whole(sample_id)
        captions = caption_columns(schema)
        blobs = [name for name in visible(schema) if is_locator(schema.field(name).type)]
        others = [name for name in visible(schema) if name not in captions + blobs]
        others.sort(key=lambda name: row[name] is None)
        answer = {
            "id": sample_id,
            "segment_seconds": SEGMENT_SECONDS,
            "captions": [
                [name, [as_text(text) for text in (row[name] if isinstance(row[name], list) else [row[name]])]]
                for name in captions
                if row[name] not in (None, [])
            ],
            "columns": [
                [name, as_text(row[name], schema.field(name).type), name in BUILT_IN] for name in others if name != "id"
            ],
            "blobs": [
                describe_blob(self._storage, row, name, locator, linked=self.linked)
                | {"at": at if is_list(schema.field(name).type) else None}
                for name in blobs
                for at, locator in enumerate(_locators(row[name])[:_MOST_BLOBS])
                if locator
            ],
        }
        if plan := self.recipe and self.recipe.plan:
            seconds = None
            with suppress(PacklakeError):  # the blob's description has the reason
                seconds = StoredMedia(SampleBlob(self._storage, row, row["media"], linked=self.linked)).seconds
            answer["recipe"] = plan.fates([row], epoch, version)[0].described(seconds=seconds) | {
                "read_at": plan.read_at
            }
        return answer

    def blob(self, version: int, sample_id: str, column: str, at: int) -> SampleBlob:
        """Return a sample's blob in a column. `at` is its place in a list of blobs, or else 0."""
        samples = self.versions.samples(version)
        schema = samples.rows.schema
        if column in visible(schema) and is_locator(schema.field(column).type):
            (row,) = samples.take([sample_id], ["id", "media", column, "_frame_index"])
            if at < len(locators := _locators(row[column])) and locators[at]:
                return SampleBlob(self._storage, row, locators[at], linked=self.linked)
        raise PacklakeError(f'The sample "{sample_id}" has no such blob in column "{column}".')

    def run(self, snapshot: Snapshot, job: Callable[..., Any], *arguments: Any, unwanted: Unwanted) -> Any:
        """Return `job(db, *arguments)`, which runs within the limits of any query."""
        return self._runner.run(snapshot, job, *arguments, unwanted=unwanted)

    def listing(self, version: int, query: Query, unwanted: Unwanted) -> Listing | TextTable:
        """Return the rows that a query gives. The last few answers are remembered."""
        return self._listings.listing(version, query, unwanted)


def _refresh_recipe(recipe: WatchedRecipe, newest: int) -> Answer:
    """Read the recipe as it is now, and return its name with the version that it reads, or with its error."""
    try:
        recipe.refresh()
    except PacklakeError as error:
        return {"name": recipe.name, "error": str(error), "read_at": newest}
    plan = recipe.plan
    return {"name": recipe.name, "version": plan and plan.version, "read_at": plan and plan.read_at}


def _locators(value: Any) -> list[Locator]:
    return value if isinstance(value, list) else [value]
