"""Text files as editors and spreadsheets save them."""

from __future__ import annotations

import codecs
import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from packlake._errors import BadSample, PacklakeError

MAX_NESTING = 100

_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF8, "utf-8-sig"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_LEGACY = ["cp1252", "cp1250", "cp1251", "cp932", "gb18030", "cp949", "big5"]
_SNIFFED_BYTES = 1 << 20
_CONTROL = re.compile(r"[\x00-\x08\x0e-\x19]")


class Text(NamedTuple):
    text: str
    guessed: str | None
    """The encoding, if it had to be guessed."""


def check_encoding(encoding: str | None) -> None:
    try:
        b"a".decode(encoding or "utf-8", "ignore")
    except LookupError:
        raise PacklakeError(f'"{encoding}" is not a text encoding. Use a name such as cp1252 or shift_jis.') from None


def decode_text(data: bytes, encoding: str | None = None) -> Text:
    """A byte-order mark or valid UTF-8 speaks for itself. Other files are read as `encoding`, or by a guess."""
    certain = next((name for mark, name in _MARKS if data.startswith(mark)), None)
    if certain is None and b"\0" not in data[:_SNIFFED_BYTES]:
        try:
            return Text(_tidy(data.decode()), None)
        except UnicodeDecodeError:
            pass
    chosen = certain or encoding or _guess(data[:_SNIFFED_BYTES])
    try:
        text = data.decode(chosen)
    except UnicodeError:
        raise BadSample(f"it is not valid {chosen}; save it as UTF-8, or name its encoding with --encoding") from None
    if _CONTROL.search(text, 0, _SNIFFED_BYTES):
        raise BadSample("it is not a text file; save it as plain text in UTF-8")
    return Text(_tidy(text), None if certain or encoding else chosen)


def _tidy(text: str) -> str:
    """One kind of line end, no second byte-order mark, and no DOS end-of-file mark."""
    return text.replace("\r\n", "\n").replace("\r", "\n").lstrip("\ufeff").rstrip("\x1a")


def _guess(data: bytes) -> str:
    if b"\0" in data:
        return "utf-16-be" if data[::2].count(0) > data[1::2].count(0) else "utf-16-le"
    # Detectors guess wildly on a short caption. Western text has its few accents singly; other scripts come in runs.
    runs = re.findall(rb"[\x80-\xff]+", data)
    singles = sum(len(run) <= 2 for run in runs)
    if singles >= 0.9 * len(runs) and sum(map(len, runs)) * 3 <= len(data) + 3:
        return "cp1252"
    import charset_normalizer

    best = charset_normalizer.from_bytes(data, cp_isolation=_LEGACY).best()
    return best.encoding if best else "cp1252"


def parse_json(text: str) -> Any:
    with _json_errors():
        return _checked_nesting(_DECODER.decode(text), text, 0, len(text))


def json_values(text: str) -> Iterator[Any]:
    """One JSON value, or several one after another."""
    at = 0
    while found := _FILLED.search(text, at):
        with _json_errors():
            value, at = _DECODER.raw_decode(text, found.start())
        yield _checked_nesting(value, text, found.start(), at)


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Python's own reader keeps the last of two values for one name, and says nothing."""
    found = dict(pairs)
    if len(found) < len(pairs):
        for name, value in pairs:
            if value is not found[name] and value != found[name]:
                raise BadSample(f'it gives "{name}" twice, with different values; remove one')
    return found


_DECODER = json.JSONDecoder(object_pairs_hook=_object, strict=False)
_FILLED = re.compile(r"[^\s\ufeff]")
_TOO_DEEP = f"it is nested too deeply: the limit is {MAX_NESTING} levels"


@contextmanager
def _json_errors() -> Iterator[None]:
    try:
        yield
    except RecursionError:
        raise BadSample(_TOO_DEEP) from None
    except ValueError as error:
        raise BadSample(f"it is not valid JSON ({error})") from None


def _checked_nesting(value: Any, text: str, start: int, stop: int) -> Any:
    if text.count("[", start, stop) + text.count("{", start, stop) <= MAX_NESTING:
        return value
    level = [value]
    for _ in range(MAX_NESTING + 1):
        level = [one for one in level if isinstance(one, list | dict)]
        if not level:
            return value
        level = [entry for one in level for entry in (one.values() if isinstance(one, dict) else one)]
    raise BadSample(_TOO_DEEP)
