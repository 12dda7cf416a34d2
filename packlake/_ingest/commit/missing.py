"""Samples whose files are gone from their source, and which of them `prune` may remove."""

from __future__ import annotations

import json
from array import array
from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from packlake._errors import counted, listed
from packlake._ingest.commit.ledger import Ledger
from packlake._ingest.commit.lookup import are_among
from packlake._ingest.commit.supplied import SUPPLIED, is_unchanged
from packlake._ingest.find.files import File, origin_of
from packlake._ingest.find.items import Item, Source
from packlake._ingest.find.names import MANIFEST_EXTENSIONS, nfc, split_name
from packlake._lake.schema import BUILT_IN, COMPUTED, LAKE_ORIGIN, VIDEO_COLUMNS, has_mark, visible
from packlake._lake.store.byte_ranges import is_linked

_FROM_ITS_PLACE_OR_BYTES = ("shard", "repeats", "class_tokens", *VIDEO_COLUMNS)


def is_list_of_samples(origin: str | None) -> bool:
    """Return True for the origin of a manifest, a lake or rows from Python, and False for that of a folder."""
    if origin is None or origin == "python" or origin.startswith(LAKE_ORIGIN):
        return True
    return split_name(origin)[1] in MANIFEST_EXTENSIONS


class PrunableRows(NamedTuple):
    """The missing samples that a prune may remove, and what it says of the others."""

    rows: dict[str, list[int]]
    """Index file → its rows that may be removed."""
    notes: list[str]
    """Why the other missing samples stay."""

    @property
    def total(self) -> int:
        """The number of rows."""
        return sum(map(len, self.rows.values()))


class SourceCoverage:
    """Remembers which shards and folders this run has found inputs in.

    An unmounted disk and a dangling link look just like a folder whose files were all removed. So a sample is pruned
    only if something else is still there in its shard or folder.
    """

    def __init__(self) -> None:
        self._shards: dict[Source, set[str | None]] = defaultdict(set)
        self._folders: dict[Source, set[str]] = defaultdict(set)
        self._attached_from: dict[str, str] = {}
        """The path of each folder that holds further files of some input → its origin."""
        self._rejected_sizes: dict[Source, set[int]] = defaultdict(set)
        self._rejected_ids: set[str] = set()
        self._with_unread_ranges: set[str] = set()
        """The ids, without times, of the videos for which a row names ranges that cannot be read."""
        self._pictures = array("q")
        """The `_picture_key` of each input's media and further files."""

    def add(self, item: Item) -> None:
        """Note the shard, the folders and the files of an input."""
        self._shards[item.source].add(item.implied.get("shard"))
        folders, path = self._folders[item.source], item.key
        while (path := path.rpartition("/")[0]) not in folders:
            folders.add(path)
        self._add_picture(item.media)
        for files in item.attached.values():
            for file in files if isinstance(files, list) else [files]:
                self._add_picture(file)
                if type(file) is File and (folder := file.path.rpartition("/")[0]) not in self._attached_from:
                    self._attached_from[folder] = origin_of(file.filesystem, folder)

    def add_rejected(self, item: Item, listed_id: str) -> None:
        """Note a rejected input that has no sample under its id. It may still be the file of one under another."""
        self._rejected_sizes[item.source].add(item.media.size)
        self._rejected_ids.add(listed_id)
        if item.row and not item.times:
            self._with_unread_ranges.add(listed_id.rpartition("#")[0])

    def has_shard(self, source: Source, shard: str | None) -> bool:
        """Tell whether this run has found an input in a shard."""
        return shard is not None and shard in self._shards[source]

    def prunable(self, ledger: Ledger, source: Source, skipped: set[str]) -> PrunableRows:
        """Choose the missing samples of a source that may be removed.

        `skipped` has the names of the files that are there and were not read. Such a shard's samples stay.
        """
        rows: dict[str, list[int]] = defaultdict(list)
        gone: Counter[str] = Counter()
        maybe_rejected, annotated = [], set(self._annotated_and_still_there(ledger, source))
        for origin in self._attached_from.values():  # files that were samples may have become masks
            if origin.startswith(f"{source.origin}/"):
                self._folders[source].add(origin.removeprefix(f"{source.origin}/"))
        for name, table in ledger.missing(source, "id", "key", "shard", "bytes"):
            for row, sample_id, key, shard, size in zip(*table.to_pydict().values(), strict=True):
                is_unread = shard and not self.has_shard(source, shard) and shard.rpartition("/")[2] in skipped
                if place := shard if is_unread else self._gone_place(source, key, shard):
                    gone[place] += 1
                elif self._may_be_rejected(source, sample_id, size):
                    maybe_rejected.append(sample_id)
                elif sample_id not in annotated:
                    rows[name].append(row)
        notes = []
        if gone:
            notes.append(
                f'Not pruned from "{source.name}": {counted(gone.total(), "sample")} of {listed(gone, 5)}, '
                "where nothing at all was found. If that is meant, remove them with packlake delete."
            )
        if maybe_rejected:
            notes.append(f"Not pruned, since their files may be among the rejected: {listed(maybe_rejected, 5)}.")
        if annotated:
            notes.append(
                "Not pruned, since they have annotations and their pictures are now part of other samples: "
                f"{listed(sorted(annotated), 5)}. If they are unwanted, remove them with packlake delete."
            )
        return PrunableRows(rows, notes)

    def unlinked(self, ledger: Ledger, source: Source) -> list[str]:
        """Return the ids of the missing samples that link into a shard which this run has read."""
        return [
            row["id"]
            for _, table in ledger.missing(source, "id", "shard", "media")
            for row in table.flatten().select(["id", "shard", "media.pack"]).to_pylist()
            if self.has_shard(source, row["shard"]) and is_linked(row["media.pack"])
        ]

    def _may_be_rejected(self, source: Source, sample_id: str, size: int) -> bool:
        is_unread_range = "#" in sample_id and sample_id.rpartition("#")[0] in self._with_unread_ranges
        return is_unread_range or size in self._rejected_sizes[source] or sample_id in self._rejected_ids

    def _add_picture(self, file: File) -> None:
        """Note a file under its name and its stem: a key ends in the name, or in an archive in the stem."""
        self._pictures.extend(_picture_key(name, file.size) for name in (nfc(file.name), split_name(file.name)[0]))

    def _annotated_and_still_there(self, ledger: Ledger, source: Source) -> Iterator[str]:
        """Yield the missing samples whose file an input has, and that hold a value which ingest may not have set."""
        assert ledger.snapshot
        schema, pictures = ledger.snapshot.schema, np.sort(np.array(self._pictures, np.int64))
        columns = [name for name in visible(schema) if name not in (*BUILT_IN, *_FROM_ITS_PLACE_OR_BYTES)]
        columns = [name for name in columns if not has_mark(schema.field(name), COMPUTED)]
        for _, table in ledger.missing(source, "id", "bytes", SUPPLIED, *columns):
            keys = map(_picture_key, table["id"].to_pylist(), table["bytes"].to_pylist())
            for row in table.filter(are_among(np.fromiter(keys, np.int64), pictures)).to_pylist():
                supplied = json.loads(row[SUPPLIED] or "{}")
                if any(row[name] is not None and not is_unchanged(supplied, name, row[name]) for name in columns):
                    yield row["id"]

    def _gone_place(self, source: Source, key: str, shard: str | None) -> str | None:
        """Return the source, shard or folder of a missing sample if no input was found there."""
        shards = self._shards[source]
        if not shards:
            return source.origin
        if is_list_of_samples(source.origin):
            return None
        if shard is not None and shards != {None}:
            return None if shard in shards else shard
        folder = key.rpartition("/")[0]
        return None if folder in self._folders[source] else folder


def _picture_key(path: str, size: int) -> int:
    """Return a number for a file's name and size."""
    return hash((path.rpartition("/")[2], size))
