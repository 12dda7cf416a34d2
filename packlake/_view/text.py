"""Values and queries as the text that the page shows."""

from __future__ import annotations

import json
import re
from typing import Any

_MOST_CHARACTERS = 50_000


def as_text(value: Any, most: int = _MOST_CHARACTERS) -> str | None:
    """Numbers too are sent as text, because JavaScript would round a 64-bit integer and has no NaN in JSON."""
    if value is None:
        return None
    if isinstance(value, bytes):
        text = value[:most].hex()
    elif isinstance(value, list | dict | bool):
        text = json.dumps(value, ensure_ascii=False, default=str)
    else:
        text = f"{value:.7g}" if isinstance(value, float) and abs(value) < 10_000 else str(value)
    return text if len(text) <= most else text[: most - 1] + "…"


def as_python(root: str, version: int, sql: str, *, table: bool) -> str:
    """A script that gives the same rows in the same order."""
    call = "frame = lake.sql" if table else "selection = lake.select"
    return (
        f"import packlake\n\nlake = packlake.open({_string(root)}, version={version})\n"
        f"{call}({_string(sql) if sql else ''})\n"
    )


def _string(text: str) -> str:
    """In the plainest quotes that hold this text as it is."""
    if text.replace("\n", "").isprintable() and not re.search(r'\\|"""|"$', text):
        return f'"""{text}"""' if re.search(r'["\n]', text) else f'"{text}"'
    return repr(text)
