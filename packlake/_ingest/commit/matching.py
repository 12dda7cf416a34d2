"""Telling which sample of the lake an input is, where its id does not.

An input whose id and media the lake has is that sample. Any other takes over a row of its source that has the same
media bytes, if that row's id has no input any more, or one with other media. So annotations and deletions follow a
picture when files are renamed or renumbered, or keys are chosen differently.

A key that is a row's number says nothing, so those inputs always go by their content.
"""

from __future__ import annotations

import hashlib
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from functools import cached_property, lru_cache
from itertools import count, groupby
from typing import Any, NamedTuple

import pyarrow.compute as pc

from packlake._errors import BadSample
from packlake._ingest.check.contents import ContentReader
from packlake._ingest.check.samples import read_sample
from packlake._ingest.commit.ledger import KnownRow, Ledger
from packlake._ingest.commit.tombstones import BareTombstones
from packlake._ingest.find.items import Item, Settings, Source
from packlake._media.tensors import to_safetensors

_WAITING = """
CREATE TABLE waiting (id, listed_id, source, hash, input, stamp, shard, is_id_in_use, taken_over);
CREATE INDEX waiting_by_hash ON waiting (hash);
CREATE INDEX waiting_by_id ON waiting (id);
CREATE TABLE reopened (id TEXT PRIMARY KEY) WITHOUT ROWID;
"""
# A file that was moved over another, with no further move before or after it, is a live sample's new media.
_OVERWRITES = """
WHERE is_id_in_use AND taken_over NOT IN (SELECT id FROM waiting)
AND id NOT IN (SELECT taken_over FROM waiting WHERE taken_over IS NOT NULL)
"""
# Past this many, new pictures under known ids are written at once, so that re-encoding a source commits as it goes.
_WAITING_REPLACEMENTS = 10_000
_REPEATS = re.compile(r"/\d+_(?=[^/]+/)")
_MAY_BE_DELETED = (
    "rows of its file have moved, and it may be {}, whose picture the lake has not recorded; "
    "run with --undelete to take it in, and then delete again what is unwanted"
)


class WaitingItem(NamedTuple):
    """A checked input whose sample may be in the lake under another id."""

    id: str
    listed_id: str
    source: Source
    hash: str
    input: str
    stamp: str | None
    shard: str | None
    is_id_in_use: bool
    """True if the lake has other media under this id."""
    taken_over: str | None
    """The id of the row that it has turned out to be."""


def digests_of(item: Item, settings: Settings) -> tuple[str, str]:
    """Return the `hash` and `_input` that the item's sample would have. Raises BadSample if it cannot be read."""
    read = read_sample(item, settings, ContentReader(settings), None)
    assert read is not None
    if read.content.kind == "tensor":
        return hashlib.sha256(to_safetensors(read.content.data[:])).hexdigest(), read.digest
    return read.content.digest.hex(), read.digest


def listed_id(item: Item) -> str:
    """Return the id under which an item's reader gave it, before it took the key of a sample in the lake."""
    return f"{item.source.name}/{item.listed_key or item.key}"


class RowMatcher:
    """Holds back the items that may be in the lake under another id, and pairs them with those rows at the end."""

    def __init__(self, ledger: Ledger, settings: Settings) -> None:
        self._ledger, self._settings = ledger, settings
        ledger.scratch.executescript(_WAITING)
        self._sources: dict[Source, int] = {}
        self._shifted_tables: set[str] = set()
        self._replacements = 0
        self._with_hash = lru_cache(64)(self._rows_with_hash)  # a placeholder picture may stand in thousands of rows
        self.matched_by_name: list[str] = []
        """The inputs that were taken for a deleted sample whose picture is unknown."""

    def give_key(self, item: Item, stamp: str | None) -> None:
        """Give a numbered item the key of its sample in the same table. Ids stay, so a holdout stays too."""
        table = _folder(item.id)
        at_place = self._ledger.known(item.id)
        if self._ledger.began_empty or (at_place is None and table not in self._tables):
            return
        if at_place and stamp and at_place.stamp == stamp and not self._ledger.was_seen(item.id):
            return
        try:
            media_hash, digest = item.digests or digests_of(item, self._settings)
        except BadSample as error:
            item.fault = str(error)
            return
        rows = [row for row in self._with_hash(media_hash) if _folder(row.id) == table]
        rows.sort(key=lambda row: row.input != digest)
        if found := next((row for row in rows if not self._ledger.was_seen(row.id)), None):
            self._rekey(item, found.id.partition("/")[2])
            return
        unknown = [old for old in self._unknown_by_table.get(table, ()) if not self._ledger.was_seen(old)]
        if unknown and (item.id not in unknown or table in self._shifted_tables):
            item.fault = _MAY_BE_DELETED.format(f'the deleted sample "{unknown[0]}"')
        elif not unknown and (at_place or self._ledger.was_seen(item.id)):
            keys = (f"{item.key}-{media_hash[:8]}{number or ''}" for number in count())
            self._rekey(item, next(key for key in keys if not self._ledger.known(f"{item.source.name}/{key}")))

    def may_have_replaced(self, item: Item, deleted: KnownRow, stamp: str | None) -> bool:
        """Return True if the input under a deleted sample's id has to be read, to tell whether it is that picture."""
        # Bytes that were left in their shard are not at hand. A range's hash is known only once its video is probed.
        if item.numbered or item.place_in_shard or item.times or not deleted.hash:
            return False
        return self._can_move(item) and not (stamp and stamp == deleted.stamp)

    def reopen(self, sample_id: str) -> None:
        """Note that the input of a known id is being read, and may turn out to have other media."""
        self._ledger.scratch.execute("INSERT OR IGNORE INTO reopened VALUES (?)", (sample_id,))

    def holds_back(self, item: Item, built_in: Mapping[str, Any]) -> bool:
        """Return True if the input has to wait until the listing has shown which rows are unclaimed."""
        if not self._can_move(item):
            return False
        known = self._ledger.known(item.id)
        if known and known.hash in (None, built_in["hash"]):
            return False
        others = [row.id for row in self._with_hash(built_in["hash"]) if row.id.startswith(f"{item.source.name}/")]
        if known:
            self._replacements += not others
            if not (others or known.deleted) and self._replacements > _WAITING_REPLACEMENTS:
                return False
        elif all(map(self._is_claimed_for_good, (*others, *self._unknown_akin(item.id)))):
            return False
        source = self._sources.setdefault(item.source, len(self._sources))
        facts = (item.id, listed_id(item), source, built_in["hash"], built_in["_input"], built_in["_stamp"])
        self._ledger.scratch.execute(
            "INSERT INTO waiting VALUES (?, ?, ?, ?, ?, ?, ?, ?, NULL)",
            (*facts, item.implied.get("shard"), bool(known)),
        )
        return True

    def pair(self, was_read: Callable[[Source, str | None], bool]) -> None:
        """Pair the waiting inputs with unclaimed rows. `was_read` says whether a shard was among the inputs."""
        for media_hash, group in groupby(self._select("ORDER BY hash, is_id_in_use, rowid"), lambda pair: pair[1].hash):
            waiting = dict(group)
            rows = [row for row in self._rows_with_hash(media_hash) if self._is_free(row.id)]
            for likeness in _LIKENESSES:
                alike: dict[object, list[KnownRow]] = defaultdict(list)
                for row in rows:
                    alike[row.id.partition("/")[0], likeness(row)].append(row)
                for number, new in list(waiting.items()):
                    candidates = alike[new.source.name, likeness(new)]
                    if old := next((row for row in candidates if _has_left(row, new, was_read)), None):
                        self._take_over(number, old.id)
                        candidates.remove(old)
                        del waiting[number]
                rows = [row for candidates in alike.values() for row in candidates]
        for number, new in list(self._select(_OVERWRITES)):
            if (known := self._ledger.known(new.id)) and not known.deleted:
                self._take_over(number, None)
        for _, new in self._select("WHERE taken_over IS NOT NULL"):
            self._ledger.first_sight(str(new.taken_over))
        self._pair_by_name()

    def waiting(self) -> Iterator[WaitingItem]:
        """Yield the inputs that were held back, in their order."""
        return (new for _, new in self._select("ORDER BY rowid"))

    def unclaimed_deletions(self) -> list[str]:
        """Return the ids of the deleted samples whose picture is unknown, and that no input was taken for."""
        return [old for old in self._bare.unknown if not self._ledger.was_seen(old)]

    def _pair_by_name(self) -> None:
        """Pair the remaining inputs with deleted samples whose picture is unknown."""
        taken: set[str] = set()
        for number, new in self._select("WHERE taken_over IS NULL AND NOT is_id_in_use ORDER BY rowid"):
            for old_id in self._unknown_akin(new.id):
                # The sample "photo" may have been any of photo.v1 and photo.v2, so both stay out.
                if not self._ledger.was_seen(old_id) or (old_id in taken and new.id.startswith(f"{old_id}.")):
                    self._take_over(number, old_id)
                    self._ledger.first_sight(old_id)
                    taken.add(old_id)
                    self.matched_by_name.append(new.id)
                    break

    def _can_move(self, item: Item) -> bool:
        return not self._ledger.began_empty and bool(item.source.whole or item.implied.get("shard"))

    def _is_claimed_for_good(self, row_id: str) -> bool:
        return self._ledger.was_seen(row_id) and not self._is_in("reopened", row_id)

    def _is_free(self, row_id: str) -> bool:
        """Return True if the row's id has no input, or one with other media."""
        return not self._ledger.was_seen(row_id) or self._is_in("waiting", row_id)

    def _is_in(self, table: str, row_id: str) -> bool:
        return bool(self._ledger.scratch.execute(f"SELECT 1 FROM {table} WHERE id = ?", (row_id,)).fetchone())

    def _select(self, clauses: str) -> Iterator[tuple[int, WaitingItem]]:
        sources = list(self._sources)
        for number, *facts in self._ledger.scratch.execute(f"SELECT rowid, * FROM waiting {clauses}"):
            yield number, WaitingItem(*facts)._replace(source=sources[facts[2]])

    def _take_over(self, number: int, old_id: str | None) -> None:
        self._ledger.scratch.execute("UPDATE waiting SET taken_over = ? WHERE rowid = ?", (old_id, number))

    def _rekey(self, item: Item, key: str) -> None:
        if key != item.key:
            self._shifted_tables.add(_folder(item.id))
            item.listed_key, item.key = item.key, key

    def _rows_with_hash(self, media_hash: str) -> list[KnownRow]:
        rows = [*self._ledger.with_hash(media_hash), *self._bare.with_hash(media_hash)]
        return sorted(rows, key=lambda row: row.id)

    def _unknown_akin(self, sample_id: str) -> list[str]:
        return [old for old in self._unknown_by_name.get(_name(sample_id), ()) if _are_akin(old, sample_id)]

    @cached_property
    def _bare(self) -> BareTombstones:
        return BareTombstones(self._ledger)

    @cached_property
    def _unknown_by_name(self) -> dict[str, list[str]]:
        return {name: list(ids) for name, ids in groupby(sorted(self._bare.unknown, key=_name), _name)}

    @cached_property
    def _unknown_by_table(self) -> dict[str, list[str]]:
        return {table: list(ids) for table, ids in groupby(sorted(self._bare.unknown, key=_folder), _folder)}

    @cached_property
    def _tables(self) -> set[str]:
        """The texts that the lake's ids have in front of their last slash."""
        ids = (table["id"] for table, _ in self._ledger.our_rows("id"))
        folders = (pc.list_element(pc.split_pattern(some, "/", max_splits=1, reverse=True), 0) for some in ids)
        return {folder for some in folders for folder in pc.unique(some).to_pylist()}


# Of several rows with one picture, an input takes that with its name and fields, else its name, else its fields.
_LIKENESSES: tuple[Callable[[KnownRow | WaitingItem], object], ...] = (
    lambda row: (_name(row.id), row.input),
    lambda row: _name(row.id),
    lambda row: row.input,
    lambda row: None,
)


def _has_left(row: KnownRow, new: WaitingItem, was_read: Callable[[Source, str | None], bool]) -> bool:
    """Return True if this run has looked where the row came from. Otherwise the input may be a copy of its file."""
    is_from_here = row.origin == new.source.origin or _are_akin(row.id, new.id)
    shard_is_unknown = row.deleted and row.shard is None
    return is_from_here and (new.source.whole or shard_is_unknown or was_read(new.source, row.shard))


def _are_akin(first_id: str, second_id: str) -> bool:
    """Return True for keys such as data/7 and data/test/7, photo and photo.v1, or 10_dog/a.jpg and dog/a.jpg."""
    first, second = (_REPEATS.sub("/", sample_id).split("/") for sample_id in (first_id, second_id))
    fewer, more = sorted((first[1:-1], second[1:-1]), key=len)
    folders = iter(more)
    shorter, longer = sorted((first[-1], second[-1]), key=len)
    return first[0] == second[0] and f"{longer}.".startswith(f"{shorter}.") and all(name in folders for name in fewer)


def _name(sample_id: str) -> str:
    return sample_id.rpartition("/")[2].partition(".")[0]


def _folder(sample_id: str) -> str:
    return sample_id.rpartition("/")[0]
