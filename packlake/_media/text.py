"""Text files as editors and spreadsheets save them."""

from __future__ import annotations

import codecs
import re
from typing import NamedTuple

from packlake._errors import BadSample, PacklakeError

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
