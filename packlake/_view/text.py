"""Turning values and errors into the text that the page shows."""

from __future__ import annotations

import json
import re
from typing import Any

import numpy as np
import pyarrow as pa

from packlake._errors import BadSample, PacklakeError
from packlake._lake.column_types import is_list

_MOST_CHARACTERS = 50_000


def as_text(value: Any, kind: pa.DataType | None = None, most: int = _MOST_CHARACTERS) -> str | None:
    """Return a value of the type `kind` as text. A number gets the fewest digits that tell it from every other.

    Numbers too are sent as text, because JavaScript would round a 64-bit integer and has no NaN in JSON.
    """
    if value is None:
        return None
    value = _shortened(value, kind) if kind else value
    if isinstance(value, bytes):
        text = value[:most].hex()
    elif isinstance(value, list | dict | bool):
        text = json.dumps(value, ensure_ascii=False, default=str)
    else:
        text = str(value)
    return text if len(text) <= most else text[: most - 1] + "…"


def _shortened(value: Any, kind: pa.DataType) -> Any:
    """Return the value with each 32-bit float as its decimal: Python widens 0.1 to 0.10000000149011612."""
    if isinstance(value, float) and pa.types.is_float32(kind):
        return float(str(np.float32(value)))
    if isinstance(value, list) and is_list(kind):
        return [_shortened(item, kind.value_type) for item in value]
    if isinstance(value, dict) and pa.types.is_struct(kind):
        return {field.name: _shortened(value[field.name], field.type) for field in kind}
    return value


def python_string(text: str) -> str:
    """Return a text as Python code, in the plainest quotes that hold it as it is."""
    if text.replace("\n", "").isprintable() and not re.search(r'\\|"""|"$', text):
        return f'"""{text}"""' if re.search(r'["\n]', text) else f'"{text}"'
    return repr(text)


def error_sentence(error: PacklakeError) -> str:
    """Return an error as a whole sentence. A `BadSample` holds only a reason."""
    return f"This cannot be shown: {error}." if isinstance(error, BadSample) else str(error)
