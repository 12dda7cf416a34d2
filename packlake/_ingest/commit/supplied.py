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

Record = dict[str, str]
"""Column → digest."""

_to_json = json.JSONEncoder(ensure_ascii=False, separators=(",", ":"), default=str).encode


class Merged(NamedTuple):
    values: dict[str, Any]
    """What to set in the row, with `_supplied`."""
    replaced: list[str]
    """The columns in which a value that ingest had not set gives way to a changed input."""


def digest_of(value: Any) -> str:
    """Return a digest that stays the same when the value's column is widened, or its blob is moved."""
    return xxhash.xxh3_64_hexdigest(_as_text(value).encode())


def record_of(values: Mapping[str, Any], attached: Collection[str]) -> Record:
    return {
        column: (OPTIONAL if column.lower() in attached else "") + digest_of(value)
        for column, value in values.items()
        if value is not None
    }


def record_text(record: Record) -> str:
    return _to_json(record)


def is_blob(value: Any) -> bool:
    """Return True for a locator or a list of them, among the values of an input."""
    first = value[0] if isinstance(value, list) and value else value
    return isinstance(first, dict) and {"pack", "checksum"} <= first.keys()


def is_unchanged(record: Record, column: str, value: Any) -> bool:
    return value is not None and record.get(column, "").lstrip(OPTIONAL + _WITHDRAWN) == digest_of(value)


def merge(
    row: Mapping[str, Any], before: Record, values: Mapping[str, Any], attached: Collection[str], *, is_complete: bool
) -> Merged:
    """Work out what a changed input does to its row.

    Args:
        row: the sample as the lake has it.
        before: what ingest supplied the last time.
        values: what it supplies now, by column.
        attached: the columns that this run was asked to attach, in lower case.
        is_complete: False if the input may leave out fields that it supplied before, without meaning to clear them.
    """
    record = record_of(values, attached)
    changes, replaced = {}, []
    for column in record:
        value, stored = values[column], row.get(column)
        if is_blob(value) and stored is not None:  # a linked file may have moved, and a damaged blob is healed
            changes[column] = value
        elif not is_unchanged(before, column, value):
            changes[column] = value
            if stored is not None and not (
                is_unchanged(before, column, stored) or is_unchanged(record, column, stored)
            ):
                replaced.append(column)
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
    return Merged(changes | {SUPPLIED: record_text(record)}, replaced)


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
