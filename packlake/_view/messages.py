"""The viewer's requests and replies, apart from how HTTP carries them."""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from packlake._errors import PacklakeError

Answer = dict[str, Any]
"""Plain data for the page, which is sent as JSON."""
Unwanted = Callable[[], bool]
"""Tells whether the browser has stopped waiting for an answer."""

KEPT_BY_BROWSER = {"Cache-Control": "private, max-age=86400, immutable"}


class Request(NamedTuple):
    """A GET request: its path, and the fields of its address."""

    path: str
    fields: Mapping[str, str]
    unwanted: Unwanted

    def number(self, name: str, default: int | None = None) -> int:
        """Return a field that must be a whole number."""
        text = self.fields.get(name, str(default))
        if not re.fullmatch(r"[0-9]{1,12}", text):
            raise PacklakeError(f'"{name}" in the address must be a whole number.')
        return int(text)


class Reply(NamedTuple):
    """A reply whose body is read on demand, so that a byte range of a large file costs only that much."""

    type: str
    size: int
    read: Callable[[int, int], bytes]
    """Returns the bytes at an offset, of a size."""
    headers: Mapping[str, str]

    @classmethod
    def of(cls, kind: str, data: bytes, headers: Mapping[str, str] | None = None) -> Reply:
        """Return a reply of bytes that are in memory. `kind` is their media type."""
        return cls(kind, len(data), lambda offset, size: data[offset : offset + size], headers or {})

    @classmethod
    def of_json(cls, answer: Answer) -> Reply:
        """Return a reply of plain data."""
        return cls.of("application/json", json.dumps(answer, allow_nan=False).encode())
