"""A row's values as the writers need them: as a list, or as JSON."""

from __future__ import annotations

import json
import math
from typing import Any


def as_list(value: Any) -> list[Any]:
    """Return the blobs of a cell as a list, whether it holds none, one or a list."""
    return value if isinstance(value, list) else [] if value is None else [value]


def to_json(fields: dict[str, Any]) -> bytes:
    """Return a row's values as JSON. NaN, which JSON lacks, is written as null."""
    known = {name: None if isinstance(v, float) and math.isnan(v) else v for name, v in fields.items()}
    return json.dumps(known, ensure_ascii=False, default=_as_text).encode()


def _as_text(value: Any) -> Any:
    if hasattr(value, "as_integer_ratio"):
        return float(value)
    return value.hex() if isinstance(value, bytes) else value.isoformat() if hasattr(value, "isoformat") else str(value)
