"""From a sample's sidecars and manifest entry to flat, named values."""

from __future__ import annotations

import json
import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from packlake._errors import BadSample
from packlake._ingest.items import File, Item, Settings
from packlake._lake.schema import clean_name, user_column
from packlake._media.text import decode_text

MAX_SIDECAR_BYTES = 4 << 20
MAX_FIELDS = 200
# An object is spread over columns only while it looks like a record. Deeper or wider ones are kept as JSON text.
_FLATTENED_LEVELS = 2
_FLATTENED_KEYS = 32


@dataclass
class Fields:
    values: dict[str, Any] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    guessed_encodings: dict[str, str] = field(default_factory=dict)


def read_fields(item: Item, settings: Settings, reserved: Iterable[str]) -> Fields:
    """`reserved` names further columns that ingest itself fills for this sample."""
    fields = Fields()
    supplied: list[tuple[str, Any]] = []
    for column, file in item.texts.items():
        text = _read_text(file, settings, fields).strip()
        if settings.caption_per_line:
            lines = [line.strip() for line in text.split("\n") if line.strip()]
            supplied.append(("captions" if column == "caption" else column, lines))
        else:
            supplied.append((column, text))
    if item.json and (text := _read_text(item.json, settings, fields).strip()):
        try:
            document = parse_json(text)
        except BadSample as error:
            raise BadSample(f"its sidecar {item.json.name} cannot be used: {error}") from None
        supplied += _flatten(document if isinstance(document, dict) else {"json": document})
    supplied += _flatten(item.fields)
    if len(supplied) > MAX_FIELDS:
        raise BadSample(f"it has {len(supplied):,} fields, and the limit is {MAX_FIELDS}; nest the others in one field")
    taken: dict[str, Any] = {name.lower(): None for name in (*item.attached, *reserved)}
    for name, value in supplied:
        _place(name, value, settings.rename, taken, fields)
    return fields


def parse_json(text: str) -> Any:
    try:
        return json.loads(text, strict=False)
    except RecursionError:
        raise BadSample("it is nested too deeply") from None
    except ValueError as error:
        raise BadSample(f"it is not valid JSON ({error})") from None


def _read_text(file: File, settings: Settings, fields: Fields) -> str:
    try:
        text, guessed = decode_text(file.read(MAX_SIDECAR_BYTES), settings.encoding)
    except BadSample as error:
        raise BadSample(f"its sidecar {file.name} cannot be used: {error}") from None
    if guessed:
        fields.guessed_encodings[file.path] = guessed
    return text


def _place(name: str, value: Any, rename: Mapping[str, str], taken: dict[str, Any], fields: Fields) -> None:
    """Give the value a column that no other value of this sample has, unless it only repeats that one."""
    wanted = rename.get(name) or clean_name(_whole_characters(name))
    column = user_column(wanted)
    if column == "caption" and isinstance(value, list):
        wanted = column = "captions"
    while column.lower() in taken:
        if taken[column.lower()] == (value.strip() if isinstance(value, str) else value):
            return
        column = f"meta_{column}"
    if column.lower() != wanted.lower():
        fields.notes.append(
            f'The field "{wanted}" is stored as "{column}", since its name is taken. --rename picks another.'
        )
    taken[column.lower()] = fields.values[column] = value


def _flatten(record: Mapping[str, Any], prefix: str = "", level: int = 0) -> Iterator[tuple[str, Any]]:
    for key, value in record.items():
        is_record = isinstance(value, dict) and len(value) <= _FLATTENED_KEYS and not any(map(str.isdecimal, value))
        if is_record and level < _FLATTENED_LEVELS:
            yield from _flatten(value, f"{prefix}{key}_", level + 1)
        else:
            yield prefix + key, _plain(value)


def _plain(value: Any) -> Any:
    """A scalar, a list of one kind of scalar, or else JSON text."""
    if isinstance(value, str):
        return _whole_characters(value)
    if isinstance(value, float) and math.isnan(value):
        return None  # how pandas writes a missing value; in SQL, NaN is greater than every number
    if isinstance(value, int) and not -(2**63) <= value < 2**63:
        return str(value)
    if isinstance(value, list) and not any(isinstance(entry, list | dict) for entry in value):
        entries = [_plain(entry) for entry in value]
        kinds = {type(entry) for entry in entries if entry is not None}
        if len(kinds) <= 1 or kinds == {int, float}:
            return entries
    try:
        return _whole_characters(json.dumps(value, ensure_ascii=False)) if isinstance(value, list | dict) else value
    except RecursionError:
        raise BadSample("its fields are nested too deeply") from None


def _whole_characters(text: str) -> str:
    """JSON can spell half of a surrogate pair, as in a caption cut in the middle of an emoji. UTF-8 cannot."""
    return text if text.isascii() else text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
