"""A sample's key: from a field, from a pattern of fields, or as an export has recorded it."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

from packlake._errors import BadSample, listed
from packlake._ingest.find.field_names import flatten, plain_name
from packlake._ingest.find.names import nfc


def key_text(value: Any) -> str | None:
    """Return a value as a key, or None if it cannot be one. Text stays, so 007 keeps its zeros; 7 and 7.0 are "7"."""
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    if isinstance(value, bool | list | dict | bytes) or value is None or value != value:
        return None
    return nfc(str(value).strip().replace("\\", "/")) or None


def fill_pattern(option: str, pattern: str, record: Mapping[str, Any], /, **known: Any) -> str:
    """Return the text that the `pattern` of an option gives for a record.

    `pattern` is a field's name, or text with names in braces. `known` stands in for fields that the record lacks.
    """
    values = known | {plain_name(name): value for name, value in flatten(record)}

    def fill(name: str) -> str:
        if (text := key_text(values.get(plain_name(name)))) is None:
            raise BadSample(f'it has no "{name}", which {option} names; it has {listed(values)}')
        return text

    return re.sub(r"\{([^{}]*)\}", lambda found: fill(found[1]), pattern) if "{" in pattern else fill(pattern)


def is_exported(record: Mapping[str, Any]) -> bool:
    """Tell whether `export` wrote this row."""
    return "hash" in record and "kind" in record and record.get("id") == f"{record.get('source')}/{record.get('key')}"


def fields_in(pattern: str) -> list[str]:
    """Return the fields that a value of --media or --key names: itself, or those in its braces."""
    return re.findall(r"\{([^{}]*)\}", pattern) or ([pattern] if pattern else [])
