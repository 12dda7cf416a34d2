"""Parsing JSON as people write it, with errors that name the usual slips."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from packlake._errors import BadSample

MAX_NESTING = 100


def parse_json(text: str) -> Any:
    """Parse one JSON value. Raises `BadSample` if it is invalid, too deeply nested, or gives a name two values."""
    with _json_errors():
        return _checked_nesting(_DECODER.decode(text), text, 0, len(text))


def json_values(text: str) -> Iterator[Any]:
    """Yield the JSON values of a text that holds one, or several one after another. See `parse_json`."""
    at = 0
    while found := _NOT_BLANK.search(text, at):
        with _json_errors():
            value, at = _DECODER.raw_decode(text, found.start())
        yield _checked_nesting(value, text, found.start(), at)


def _object_without_conflicts(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Make a dict of a JSON object. Python's own reader keeps the last of two values for one name, and says nothing."""
    found = dict(pairs)
    if len(found) < len(pairs):
        for name, value in pairs:
            if value is not found[name] and value != found[name]:
                raise BadSample(f'it gives "{name}" twice, with different values; remove one')
    return found


_DECODER = json.JSONDecoder(object_pairs_hook=_object_without_conflicts, strict=False)
_NOT_BLANK = re.compile(r"[^\s\ufeff]")
# What may stand where JSON stops being valid, and the remedy.
_SLIPS = (
    ("```", "; remove the Markdown fence (```) around it"),
    (("//", "/*", "#"), "; remove the comment, which JSON does not allow"),
    (("}", "]", ","), "; look for a comma too many"),
    (("'", "“", "”", "‘"), "; put names and text in straight double quotes"),
)
_TOO_DEEP = f"it is nested too deeply: the limit is {MAX_NESTING} levels"


@contextmanager
def _json_errors() -> Iterator[None]:
    try:
        yield
    except RecursionError:
        raise BadSample(_TOO_DEEP) from None
    except json.JSONDecodeError as error:
        at_error = error.doc[error.pos : error.pos + 3]
        slip = next((advice for start, advice in _SLIPS if at_error.startswith(start)), "")
        place = f"line {error.lineno}, column {error.colno}" if "\n" in error.doc else f"column {error.colno}"
        raise BadSample(f"it is not valid JSON ({error.msg.removesuffix(' at')} at {place}){slip}") from None
    except ValueError as error:
        raise BadSample(f"it is not valid JSON ({error})") from None


def _checked_nesting(value: Any, text: str, start: int, stop: int) -> Any:
    """Return the value that was parsed from `text[start:stop]`, unless it is nested too deeply."""
    if text.count("[", start, stop) + text.count("{", start, stop) <= MAX_NESTING:
        return value
    level = [value]
    for _ in range(MAX_NESTING + 1):
        level = [member for member in level if isinstance(member, list | dict)]
        if not level:
            return value
        level = [child for member in level for child in (member.values() if isinstance(member, dict) else member)]
    raise BadSample(_TOO_DEEP)
