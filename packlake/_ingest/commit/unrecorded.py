"""Finding out what ingest supplied for a row that has no `_supplied`, as the first release wrote them.

Such a row has `_input`, a digest of its whole input. Each field of that input is, as a rule, either still in the row
or still in the source. So the few combinations of the two are tried, and one that gives the digest is the proof.
"""

from __future__ import annotations

import hashlib
import json
from collections.abc import Collection, Iterator, Mapping
from itertools import combinations, islice, product
from typing import Any, NamedTuple

from packlake._errors import BadSample
from packlake._ingest.commit.packer import PackedRow
from packlake._ingest.commit.supplied import OPTIONAL, SuppliedRecord, digest_of, is_blob
from packlake._lake.index.log import commits_back_from
from packlake._lake.index.snapshot import Snapshot
from packlake._lake.schema import BUILT_IN, COMPUTED, VIDEO_COLUMNS, as_seen, has_mark, is_locator, visible
from packlake._lake.store.blobs import Locator, read_blob
from packlake._lake.store.byte_ranges import is_linked

_ABSENT: Any = object()
_MOST_TRIES = 200
_SET_NO_VALUES = ("create", "ingest", "delete", "compact", "vacuum", "tag", "subset", "reindex", "restore", "OPTIMIZE")
_to_json = json.JSONEncoder(sort_keys=True).encode


class InferredRecord(NamedTuple):
    """What ingest is taken to have supplied for a row."""

    record: SuppliedRecord
    doubtful: list[str]
    """The columns that keep a value which may be out of date."""


class RecordInference:
    """Infers the `_supplied` of the rows of one version that lack it."""

    def __init__(self, snapshot: Snapshot) -> None:
        self._storage = snapshot.storage
        fields = [as_seen(snapshot.schema.field(name)) for name in visible(snapshot.schema) if name not in BUILT_IN]
        self._columns = [field.name for field in fields if not has_mark(field, COMPUTED)]
        self._blob_columns = {field.name for field in fields if is_locator(field.type)}
        self._annotated = _annotated_columns(snapshot)

    def infer(
        self, old: Mapping[str, Any], new: PackedRow, attached: Collection[str], in_use: Collection[str]
    ) -> InferredRecord:
        """Return a record under which `merge_input` loses nothing that a person may have set.

        Args:
            attached: the columns that this run was asked to attach, in lower case.
            in_use: the columns that other inputs of this run fill, in lower case.
        """
        spellings = {column.lower(): column for column in self._columns}
        names = {spellings.get(name.lower(), name): name for name in new.fields}
        values = {column: new.fields[name] for column, name in names.items()}
        earlier = self._earlier_input(old, new, values, names) if old["_input"] else None
        record, doubtful = {}, []
        given = [entry for value in values.values() for entry in (value if isinstance(value, list) else [value])]
        for column, value in (earlier or {}).items():
            if value is None:
                continue
            # Text and blobs may have come with an --attach that this run lacks.
            is_field = bool(new.item.jsons or new.item.fields) and not column.startswith("caption")
            is_text = isinstance(value[0] if isinstance(value, list) and value else value, str)
            is_from_source = is_field or column.lower() in in_use or value in given  # the last, under another name
            is_optional = is_blob(value) or (is_text and not is_from_source)
            record[column] = OPTIONAL * is_optional + digest_of(value)
            if is_optional and is_text and column not in values and column.lower() not in attached:
                doubtful.append(column)
        for column, value in values.items():
            stored = old.get(column)
            if column in record or value is None or stored is None or is_blob(value):
                continue
            if not self._may_be_annotated(column):
                record[column] = digest_of(stored)
            elif earlier is None or column.lower() not in attached:
                record[column] = digest_of(value)
                if earlier is None and record[column] != digest_of(stored):
                    doubtful.append(column)
        return InferredRecord(record, doubtful)

    def _may_be_annotated(self, column: str) -> bool:
        return self._annotated is None or column.lower() in self._annotated

    def _earlier_input(
        self, old: Mapping[str, Any], new: PackedRow, values: Mapping[str, Any], names: Mapping[str, str]
    ) -> dict[str, Any] | None:
        """Return the fields that give the row's `_input`, by column, or None if no combination does."""
        columns = dict.fromkeys([*values, *self._columns])
        of_video = VIDEO_COLUMNS if "video" in (old["kind"], new.built_in["kind"]) else ()
        choices = {
            column: self._choices(column, values.get(column, _ABSENT), old.get(column))
            for column in columns
            if column not in of_video
        }
        digests = new.digests | {old["media"]["checksum"]: old["hash"]}

        def identity(blob: Locator) -> list[Any]:
            if blob["checksum"] not in digests:
                try:
                    digests[blob["checksum"]] = hashlib.sha256(read_blob(self._storage, blob)).hexdigest()
                except BadSample:
                    digests[blob["checksum"]] = ""
            link = [blob["pack"], blob["offset"]] if is_linked(blob["pack"]) else []
            return [blob["kind"], digests[blob["checksum"]], *link]

        for earlier in islice(_likeliest_first(choices), _MOST_TRIES):
            plain, blobs = {}, {}
            for column, value in earlier.items():
                if is_blob(value):
                    blobs[names.get(column, column)] = list(
                        map(identity, value if isinstance(value, list) else [value])
                    )
                else:
                    plain[names.get(column, column)] = value
            text = _to_json([*identity(old["media"]), plain, blobs])
            if hashlib.sha256(text.encode()).hexdigest()[:32] == old["_input"]:
                return earlier
        return None

    def _choices(self, column: str, given: Any, stored: Any) -> list[Any]:
        """Return what the earlier input may have had for a column, the likeliest first."""
        if stored is None:
            if given is None or given is _ABSENT:
                return [given]
            return [_ABSENT, given, None] if self._may_be_annotated(column) else [_ABSENT, None]
        if column in self._blob_columns:
            return [stored, _ABSENT]
        if not _is_plain(stored):
            return [given]
        as_given = [int(stored), stored] if isinstance(stored, float) and stored.is_integer() else [stored]
        if given is not None and given is not _ABSENT and digest_of(given) == digest_of(stored):
            return [given, _ABSENT] if self._may_be_annotated(column) else [given]
        if not self._may_be_annotated(column):
            return [*as_given, _ABSENT]
        return [given, *as_given] + [_ABSENT] * (given is not _ABSENT)


def _is_plain(value: Any) -> bool:
    """Return False for dates, structs and the like, which only annotate stores."""
    return all(isinstance(entry, str | int | float | None) for entry in (value if isinstance(value, list) else [value]))


def _likeliest_first(choices: Mapping[str, list[Any]]) -> Iterator[dict[str, Any]]:
    """Yield the first choice of every column, then with another choice in one column, in two, and so on."""
    usual = {column: options[0] for column, options in choices.items()}
    open_columns = [column for column, options in choices.items() if len(options) > 1]
    for size in range(len(open_columns) + 1):
        for columns in combinations(open_columns, size):
            for picks in product(*(choices[column][1:] for column in columns)):
                picked = usual | dict(zip(columns, picks, strict=True))
                yield {column: value for column, value in picked.items() if value is not _ABSENT}


def _annotated_columns(snapshot: Snapshot) -> set[str] | None:
    """Return the columns that anything but ingest has ever set, in lower case, or None if the log does not tell."""
    columns: set[str] = set()
    for commit in commits_back_from(snapshot.storage, snapshot.version):
        named = [name for key in ("columns", "dropped", "new_columns") for name in commit.summary.get(key, ())]
        if commit.command not in _SET_NO_VALUES:
            if not named and commit.command != "edit":  # edits that only reject name no column
                return None
            columns.update(map(str.lower, named))
    return columns
