"""Changing only those fields of a sample whose own input has changed.

The column `_supplied` holds a digest of each value that ingest last supplied. A field whose input has that digest
is left alone, whatever a person has set since, and a value with another digest is known to be a person's.
"""

from __future__ import annotations

import json
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import xxhash

SUPPLIED = "_supplied"
OPTIONAL = "+"
"""In front of a digest: the field came with --attach or from another list, so a run without it does not clear it."""
_WITHDRAWN = "-"
"""In front of a digest: the input dropped the field while it held a person's value, so no run clears it."""

FOLDER, LIST = "folder", "list"
"""The kinds of input that may share a sample. After a digest, " folder:DIGEST" names a folder's value that a list's has
replaced, and " list:DIGEST" the reverse. The replaced value is not written again while it stays the same."""

SuppliedRecord = dict[str, str]
"""Column → digest."""

_to_json = json.JSONEncoder(ensure_ascii=False, separators=(",", ":"), default=str).encode


class MergedValues(NamedTuple):
    """What a changed input does to its row."""

    values: dict[str, Any]
    """What to set in the row, with `_supplied`."""
    replaced: list[str]
    """The columns in which a value that ingest had not set gives way to a changed input."""


def digest_of(value: Any) -> str:
    """Return a digest that stays the same when the value's column is widened, or its blob is moved."""
    return xxhash.xxh3_64_hexdigest(_as_text(value).encode())


def record_of(values: Mapping[str, Any], attached: Collection[str]) -> SuppliedRecord:
    """Return the digests of an input's values. `attached` has the columns that came with --attach, in lower case."""
    return {
        column: (OPTIONAL if column.lower() in attached else "") + digest_of(value)
        for column, value in values.items()
        if value is not None
    }


def record_text(record: SuppliedRecord) -> str:
    """Return a record as the column `_supplied` holds it."""
    return _to_json(record)


def is_blob(value: Any) -> bool:
    """Return True for a locator or a list of them, among the values of an input."""
    first = value[0] if isinstance(value, list) and value else value
    return isinstance(first, dict) and {"pack", "checksum"} <= first.keys()


def is_unchanged(record: SuppliedRecord, column: str, value: Any) -> bool:
    """Tell whether a value is the one that the record has for its column."""
    return value is not None and _bare(record.get(column, "")) == digest_of(value)


def has_same_digests(first: SuppliedRecord, second: SuppliedRecord) -> bool:
    """Return True if two records differ at most in which runs may clear their fields."""
    return first.keys() == second.keys() and all(
        first[name].lstrip(OPTIONAL) == second[name].lstrip(OPTIONAL) for name in first
    )


def merge_input(
    row: Mapping[str, Any],
    before: SuppliedRecord,
    values: Mapping[str, Any],
    attached: Collection[str],
    *,
    is_complete: bool,
    kinds: tuple[str, str],
) -> MergedValues:
    """Work out what a changed input does to its row.

    Args:
        row: the sample as the lake has it.
        before: what ingest supplied the last time.
        values: what it supplies now, by column.
        attached: the columns that this run was asked to attach, in lower case.
        is_complete: False if the input may leave out fields that it supplied before, without meaning to clear them.
        kinds: `FOLDER` or `LIST`, for the input that wrote the row last and for this one.
    """
    record = record_of(values, attached)
    changes, replaced = {}, []
    for column in record:
        value, stored = values[column], row.get(column)
        last, _, overruled = before.get(column, "").partition(" ")
        if overruled == f"{kinds[1]}:{_bare(record[column])}":
            record[column] = OPTIONAL + before[column].lstrip(OPTIONAL + _WITHDRAWN)
            continue
        is_new = not is_unchanged(before, column, value)
        if is_new or (is_blob(value) and stored is not None):  # a linked file may have moved, or a blob is healed
            changes[column] = value
        is_annotated = not (is_unchanged(before, column, stored) or is_unchanged(record, column, stored))
        if is_new and stored is not None and not is_blob(value) and is_annotated:
            replaced.append(column)
        if overruled.startswith(kinds[1]):  # this input has changed, so the other may overrule it anew
            continue
        if is_new and not overruled and kinds[0] != kinds[1] and last and last == _bare(last):
            overruled = f"{kinds[0]}:{last}"
        record[column] += f" {overruled}" if overruled else ""
    for column in before.keys() - record.keys():
        digest = before[column].removeprefix(OPTIONAL)
        was_looked_for = column in values or column.lower() in attached or (is_complete and before[column] == digest)
        if digest.startswith(_WITHDRAWN):
            record[column] = digest
        elif not was_looked_for:
            record[column] = OPTIONAL + digest
        elif is_unchanged(before, column, row.get(column)):
            changes[column] = None
        elif row.get(column) is not None:  # a person's value stays, also when the same input comes back
            record[column] = _WITHDRAWN + digest
    return MergedValues(changes | {SUPPLIED: record_text(record)}, replaced)


def _bare(entry: str) -> str:
    """Return an entry's digest, without the marks around it."""
    return entry.partition(" ")[0].lstrip(OPTIONAL + _WITHDRAWN)


def _as_text(value: Any) -> str:
    if isinstance(value, str):
        return value
    if isinstance(value, list):
        entries = [_as_text(entry) for entry in value]
        return entries[0] if len(entries) == 1 else _to_json(entries)
    if isinstance(value, dict):
        return f"{value['size']} {value['checksum']}" if is_blob(value) else _to_json(value)
    if isinstance(value, float) and value.is_integer():
        return str(int(value))
    return _to_json(value) if value is None or isinstance(value, bool) else str(value)
