"""The answers that the page asks for, as plain data."""

from __future__ import annotations

import os
import tempfile
import threading
from collections import OrderedDict
from collections.abc import Callable
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import pyarrow as pa

from packlake._errors import BadSample, PacklakeError
from packlake._lake.browse.bounded import Limits, Runner
from packlake._lake.browse.histograms import histograms
from packlake._lake.browse.listing import TABLE_ROWS, Table, read_listing, write_listing
from packlake._lake.browse.query import Query
from packlake._lake.browse.samples import Samples
from packlake._lake.index.snapshot import read_snapshot
from packlake._lake.index.versions import history
from packlake._lake.schema import BUILT_IN, as_seen, describe, find_column, is_list, is_locator, is_number, visible
from packlake._lake.show.thumbnails import caption_columns, first_caption
from packlake._lake.store import cache
from packlake._lake.store.blobs import Locator
from packlake._lake.store.storage import Storage
from packlake._view.converted import PART_SECONDS
from packlake._view.media import VIDEO_TYPES, Blob
from packlake._view.text import as_python, as_text

if TYPE_CHECKING:
    from packlake._view.crops import Crops

Answer = dict[str, Any]
Unwanted = Callable[[], bool]

PAGE_SAMPLES = 100
_KEPT_ANSWERS, _KEPT_VERSIONS, _LISTED_VERSIONS = 12, 4, 200
_CARD_CHARACTERS, _MOST_BLOBS = 400, 200


class _Listing(NamedTuple):
    sql: str
    rows: pa.Table


class Viewer:
    """Safe to call from many threads. Whatever is shown of a sample is looked up in the index by its id."""

    def __init__(self, storage: Storage, limits: Limits, *, linked: bool = False) -> None:
        self._storage, self._linked = storage, linked
        self.recipe: tuple[str, Crops] | None = None
        self._scratch = tempfile.TemporaryDirectory(dir=cache.scratch_folder(), ignore_cleanup_errors=True)
        self._runner = Runner(Path(self._scratch.name), limits)
        self._snapshots = lru_cache(_KEPT_VERSIONS)(lambda number: read_snapshot(storage, number))
        self._versions = lru_cache(_KEPT_VERSIONS)(lambda number: Samples(self._snapshots(number)))
        self._answers: OrderedDict[object, Any] = OrderedDict()
        self._lock = threading.Lock()

    def close(self) -> None:
        self._runner.close()
        self._scratch.cleanup()

    def lake(self, version: str | None) -> Answer:
        """The versions to pick from, and the columns of one: by default the latest."""
        self._runner.prepare()
        latest = read_snapshot(self._storage)
        snapshot = latest if version is None else self._snapshots(latest.resolve(version))
        versions = {row["version"]: row for row in history(latest, _LISTED_VERSIONS).to_pylist() if row["kept"]}
        for number in {snapshot.version, *latest.tags.values()} - versions.keys():
            tags = sorted(name for name, tagged in latest.tags.items() if tagged == number)
            versions[number] = {"version": number, "command": "", "changes": "", "time": None, "tags": tags}
        fields = [as_seen(snapshot.schema.field(name)) for name in visible(snapshot.schema)]
        return {
            "root": self._storage.root,
            "version": snapshot.version,
            "versions": [
                row | {"time": row["time"] and row["time"].isoformat()} for _, row in sorted(versions.items())[::-1]
            ],
            "columns": [
                {"name": one.name, "type": describe(one.type), "numeric": is_number(one.type)} for one in fields
            ],
            "recipe": self.recipe and self.recipe[0],
        }

    def page(self, version: int, query: Query, page: int, epoch: int, unwanted: Unwanted) -> Answer:
        """Pages count from 1. Past the end is the last."""
        listing = self._listing(version, query, unwanted)
        if isinstance(listing, Table):
            return listing._asdict() | {
                "rows": listing.rows[:TABLE_ROWS],
                "more": len(listing.rows) > TABLE_ROWS,
                "python": as_python(self._storage.root, version, listing.sql, table=True),
            }
        samples = self._versions(version)
        pages = max(1, -(-len(listing.rows) // PAGE_SAMPLES))
        page = min(max(page, 1), pages)
        listed = listing.rows.slice((page - 1) * PAGE_SAMPLES, PAGE_SAMPLES).to_pylist()
        captions = caption_columns(samples.rows.schema)
        sort = find_column(query.sort or "", visible(samples.rows.schema))
        rows = samples.take([one["id"] for one in listed], ["id", "media", "duration", *captions, sort or "id"])
        cards = []
        for row, own in zip(rows, listed, strict=True):
            values = row | own
            cards.append(
                {
                    "id": own.pop("id"),
                    **_facts(row["media"]),
                    "duration": row["duration"],
                    "caption": first_caption(values, captions)[:_CARD_CHARACTERS],
                    "sorted_by": as_text(values.get(sort or query.sort or ""), 40),
                    "computed": list(own.items()),
                }
            )
        self._add_fates(cards, rows, epoch, most=1)
        return {
            "samples": cards,
            "count": len(listing.rows),
            "total": len(samples.ids),
            "first": (page - 1) * PAGE_SAMPLES,
            "page": page,
            "pages": pages,
            "python": as_python(self._storage.root, version, listing.sql, table=False),
        }

    def histograms(self, version: int, query: Query, unwanted: Unwanted) -> Answer:
        unsorted, snapshot = Query(query.sql, query.filters), self._snapshots(version)
        found = self._remembered(
            ("histograms", version, unsorted),
            lambda: self._runner.run(snapshot, histograms, unsorted, unwanted=unwanted),
        )
        return {"histograms": found}

    def sample(self, version: int, sample_id: str, epoch: int) -> Answer:
        samples = self._versions(version)
        schema = samples.rows.schema
        row = samples.whole(sample_id)
        captions = caption_columns(schema)
        blobs = [name for name in visible(schema) if is_locator(schema.field(name).type)]
        others = [name for name in visible(schema) if name not in captions + blobs]
        others.sort(key=lambda name: row[name] is None)
        answer = {
            "id": sample_id,
            "captions": [
                [name, [as_text(text) for text in (row[name] if isinstance(row[name], list) else [row[name]])]]
                for name in captions
                if row[name] not in (None, [])
            ],
            "columns": [[name, as_text(row[name]), name in BUILT_IN] for name in others if name != "id"],
            "blobs": [
                self._describe(row, name, at if is_list(schema.field(name).type) else None, locator)
                for name in blobs
                for at, locator in enumerate(_locators(row[name])[:_MOST_BLOBS])
                if locator
            ],
        }
        self._add_fates([answer], [row], epoch)
        return answer

    def blob(self, version: int, sample_id: str, column: str, at: int) -> Blob:
        samples = self._versions(version)
        schema = samples.rows.schema
        if column in visible(schema) and is_locator(schema.field(column).type):
            (row,) = samples.take([sample_id], ["id", "media", column, "_frame_index"])
            if at < len(locators := _locators(row[column])) and locators[at]:
                return Blob(self._storage, row, locators[at], linked=self._linked)
        raise PacklakeError(f'The sample "{sample_id}" has no such blob in column "{column}".')

    def _describe(self, row: dict[str, Any], column: str, at: int | None, locator: Locator) -> Answer:
        found = {"column": column, "at": at, **_facts(locator), "bytes": locator["size"]}
        try:
            blob = Blob(self._storage, row, locator, linked=self._linked)
            if locator["kind"] == "tensor":
                found["tensors"] = blob.tensors()
            elif locator["kind"] == "video":
                found["playable"] = locator["format"] in VIDEO_TYPES
                found["parts"] = int(blob.frame_index().seconds[-1] // PART_SECONDS) + 1
                found["part_seconds"] = PART_SECONDS
        except PacklakeError as error:
            found["error"] = sentence(error)
        return found

    def _add_fates(
        self, answers: list[Answer], rows: list[dict[str, Any]], epoch: int, most: int | None = None
    ) -> None:
        if self.recipe and rows:
            for answer, fate in zip(answers, self.recipe[1].fates(rows, epoch), strict=True):
                answer["recipe"] = fate.described(most)

    def _listing(self, version: int, query: Query, unwanted: Unwanted) -> _Listing | Table:
        if query == Query():
            return _Listing("", pa.table({"id": self._versions(version).ids}))

        def run() -> _Listing | Table:
            path = Path(self._scratch.name) / f"{os.urandom(8).hex()}.arrow"
            try:
                found = self._runner.run(self._snapshots(version), write_listing, query, path, unwanted=unwanted)
                return found if isinstance(found, Table) else _Listing(found, read_listing(path))
            finally:
                with suppress(OSError):  # a mapped file needs no name; on Windows it stays until the viewer ends
                    path.unlink()

        return self._remembered(("listing", version, query), run)

    def _remembered(self, key: object, find: Callable[[], Any]) -> Any:
        with self._lock:
            answer = self._answers.get(key)
        answer = find() if answer is None else answer
        with self._lock:
            self._answers[key] = answer
            self._answers.move_to_end(key)
            if len(self._answers) > _KEPT_ANSWERS:
                self._answers.popitem(last=False)
        return answer


def sentence(error: PacklakeError) -> str:
    return f"This cannot be shown: {error}." if isinstance(error, BadSample) else str(error)


def _locators(value: Any) -> list[Locator]:
    return value if isinstance(value, list) else [value]


def _facts(locator: Locator) -> Answer:
    """`stamp` goes into a picture's address, so that a browser may keep the picture for good."""
    facts: Any = locator
    stamp = f"{(locator['checksum'] or 0) % 2**64:x}"
    return {name: facts[name] for name in ("kind", "format", "width", "height", "frames")} | {"stamp": stamp}
