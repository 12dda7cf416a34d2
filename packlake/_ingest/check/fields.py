"""Turning a sample's sidecars and its row of a manifest into flat values, each under its column."""

from __future__ import annotations

import datetime
import decimal
import json
import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from packlake._errors import BadSample
from packlake._ingest.find.field_names import (
    CAPTION_NAMES,
    NestedName,
    flatten,
    plain_name,
    renamed,
    whole_characters,
)
from packlake._ingest.find.items import Item, Settings
from packlake._ingest.find.lake_files import StoredVector
from packlake._ingest.find.sidecars import MAX_SIDECAR_BYTES, read_sidecar_fields, read_sidecar_text
from packlake._lake.column_names import clean_name, user_column
from packlake._lake.schema import BUILT_IN

MAX_FIELDS = 200

_Pairs = list[tuple[str, Any]]
_NO_CAPTION: _Pairs = [("caption", ""), ("captions", [])]


class ImpliedName(str):
    """The name of a field that comes from where a sample lies. Such a field never costs a sample its place."""


@dataclass
class SampleFields:
    """The values of a sample's columns, with what the report is to say about them."""

    values: dict[str, Any] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    """Sentences for the report that hold for many samples. Each is said once."""
    remarks: list[str] = field(default_factory=list)
    """What is odd about this sample, worded like a rejection's reason. The report puts the file's name in front."""


def read_fields(item: Item, settings: Settings, reserved: Collection[str]) -> SampleFields:
    """Read an item's sidecars, and give each of its fields a column.

    `reserved` names further columns that ingest itself fills for this sample.
    """
    fields = SampleFields()
    if item.declared is not None:
        fields.values = {name: v.read() if isinstance(v, StoredVector) else v for name, v in item.fields.items()}
        fields.values |= {column: read_sidecar_text(file, settings).strip() for column, file in item.texts.items()}
        return fields
    texts: _Pairs = []
    for column, file in item.texts.items():
        text = read_sidecar_text(file, settings).strip()
        if settings.caption_per_line:
            lines = [line.strip() for line in text.split("\n") if line.strip()]
            texts.append(("captions" if column == "caption" else column, lines))
        elif not (item.exported and text.split() == (item.fields.get(column) or "").split()):
            texts.append((column, text))
    beside = [pair for name, file in item.jsons.items() for pair in flatten(read_sidecar_fields(name, file, settings))]
    row = [pair for pair in flatten(item.fields) if not (item.exported and pair[0] in (*BUILT_IN, *reserved))]
    if not item.exported:
        empty = [pair for pair in texts if pair in _NO_CAPTION and not renamed(pair[0], settings.rename)]
        if empty:  # it stands only if nothing else has a caption
            texts.remove(empty[0])
            texts += [("caption", text) for name, text in texts if name == "caption_2" and text]
        _name_the_caption(texts, beside, row, settings.rename, fields)
        if empty and not any(plain_name(name) == "caption" and value for name, value in (*texts, *beside, *row)):
            texts.insert(0, empty[0])
    supplied_names = {name.lower() for name, _ in (*beside, *row)}
    implied = [(ImpliedName(name), value) for name, value in item.implied.items() if name not in supplied_names]
    supplied = [*texts, *beside, *row, *implied]
    if (count := sum(value is not None for _, value in supplied)) > MAX_FIELDS:
        raise BadSample(f"it has {count:,} fields, and the limit is {MAX_FIELDS}; nest the others in one field")
    taken: dict[str, Any] = {"key": item.key} | {name.lower(): None for name in (*item.attached, *reserved)}
    if settings.rename:  # a column that was asked for is not to be taken by another field
        supplied.sort(key=lambda pair: renamed(pair[0], settings.rename) is None)
    for name, value in supplied:
        _place(name, _storable(name, value, fields), settings.rename, taken, fields)
    return fields


def _name_the_caption(
    texts: _Pairs, beside: _Pairs, row: _Pairs, rename: Mapping[str, str], fields: SampleFields
) -> None:
    """Choose the caption of a sample without a caption file: its best field that is not empty, or its only text file.

    A row's field is renamed. A sidecar's is copied, since the next sample may have a caption file as well.
    """
    if "caption" in rename.values() or any(name in ("caption", "captions") for name, _ in texts):
        return
    found = {
        plain_name(name): (pairs, place)
        for pairs in (beside, row)
        for place, (name, value) in enumerate(pairs)
        if (plain_name(name) == "caption" or _could_be_caption(value)) and not renamed(name, rename)
    }
    named = [found[name] for name in CAPTION_NAMES if name in found]
    filled = [(pairs, place) for pairs, place in named if pairs[place][1] not in (None, "", [])]
    has_list = any(plain_name(name) == "captions" and value for name, value in (*beside, *row))
    own_texts = [pair for pair in texts if pair[0].startswith("caption_") and not renamed(pair[0], rename)]
    if not filled and not has_list and len(own_texts) == 1:
        name, value = own_texts[0]
    elif named:
        pairs, place = (filled or named)[0]
        if plain_name(pairs[place][0]) == "caption":
            return
        name, value = pairs.pop(place) if pairs is row else pairs[place]
    else:
        return
    for pairs in (beside, row):
        pairs[:] = [pair for pair in pairs if plain_name(pair[0]) != "caption" or renamed(pair[0], rename)]
    texts.append(("caption", value))
    fields.notes.append(f'The field "{name}" is the caption. --rename FIELD=caption picks another.')


def _could_be_caption(value: Any) -> bool:
    entries = value if isinstance(value, list) else [value]
    return all(entry is None or isinstance(entry, str | int | float) for entry in entries)


def _place(name: str, value: Any, rename: Mapping[str, str], taken: dict[str, Any], fields: SampleFields) -> None:
    """Give the value a column that no other value of this sample has, unless it only repeats that one."""
    chosen = renamed(name, rename)
    wanted = chosen or clean_name(whole_characters(name))
    if wanted.lower() == "key" and value == taken["key"]:
        return
    column = user_column(wanted)
    if column == "caption" and isinstance(value, list):
        wanted = column = "captions"
    while column.lower() in taken:
        if value is None or taken[column.lower()] == (value.strip() if isinstance(value, str) else value):
            return
        if taken[column.lower()] is None and column in fields.values:
            break
        column = f"meta_{column}"
    if column.lower() != wanted.lower():
        fields.notes.append(
            f'The field "{wanted}" is stored as "{column}", since its name is taken. --rename picks another.'
        )
    if isinstance(name, NestedName) and not chosen:
        column = NestedName.of(column, name.parent)
    elif isinstance(name, ImpliedName) and not chosen:
        column = ImpliedName(column)
    taken[column.lower()] = fields.values[column] = value


def _storable(name: str, value: Any, fields: SampleFields) -> Any:
    if isinstance(value, datetime.date | datetime.time | datetime.timedelta | bytes):
        form = "hexadecimal text" if isinstance(value, bytes) else "text"
        fields.notes.append(f'The field "{name}" holds {type(value).__name__} values, and is stored as {form}.')
    try:
        value = _plain(value)
    except (RecursionError, TypeError, ValueError) as error:
        raise BadSample(f'its field "{name}" cannot be stored ({error})') from None
    if isinstance(value, str | list) and len(value) > MAX_SIDECAR_BYTES:
        raise BadSample(f'its field "{name}" is longer than the limit of {MAX_SIDECAR_BYTES >> 20} MiB')
    return value


def _plain(value: Any) -> Any:
    """Return a value as a scalar, as a list of one kind of scalar, or else as JSON text."""
    if value is None or isinstance(value, bool):
        return value
    if isinstance(value, str):
        return whole_characters(str(value))
    if isinstance(value, float):  # NaN is how pandas writes a missing value; in SQL, it is greater than every number
        return None if math.isnan(value) else float(value)
    if isinstance(value, int):
        return int(value) if -(2**63) <= value < 2**63 else str(value)
    if not isinstance(value, list | tuple | dict):
        return _plain(_json_value(value))
    if not isinstance(value, dict) and not any(isinstance(entry, list | tuple | dict) for entry in value):
        entries = [_plain(entry) for entry in value]
        kinds = {type(entry) for entry in entries if entry is not None}
        if list not in kinds and (len(kinds) <= 1 or kinds == {int, float}):
            return entries
    return whole_characters(json.dumps(value, ensure_ascii=False, default=_json_value))


def _json_value(value: Any) -> Any:
    """Return a value that Parquet or Python can hold and JSON cannot as one that JSON can."""
    if isinstance(value, np.generic | np.ndarray):
        return value.tolist()
    if isinstance(value, decimal.Decimal):
        return float(value) if decimal.Decimal(repr(float(value))) == value else str(value)
    if isinstance(value, bytes):
        return value.hex()
    if isinstance(value, datetime.date | datetime.time):
        return value.isoformat()
    if str(value) == repr(value):  # it has no text of its own, as a path or a UUID has
        raise TypeError(f"it is a {type(value).__name__}")
    return str(value)
