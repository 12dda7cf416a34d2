"""Decoding text files as editors and spreadsheets save them."""

from __future__ import annotations

import codecs
import io
import re
from collections.abc import Iterator
from functools import partial
from typing import IO

from packlake._errors import BadSample, PacklakeError

MAX_LINE_CHARACTERS = 64 << 20
LINE_TOO_LONG = f"is longer than the limit of {MAX_LINE_CHARACTERS >> 20} MiB"

_BYTE_ORDER_MARKS = (
    (codecs.BOM_UTF32_LE, "UTF-32"),
    (codecs.BOM_UTF32_BE, "UTF-32"),
    (codecs.BOM_UTF8, "UTF-8"),
    (codecs.BOM_UTF16_LE, "UTF-16"),
    (codecs.BOM_UTF16_BE, "UTF-16"),
)
_NAME_THE_ENCODING = "save it as UTF-8, or name its encoding with --encoding if all the text files have that one"
_UNDECODED = re.compile("[\udc80-\udcff]")


def check_encoding(encoding: str | None) -> None:
    """Raise unless a user's `encoding` is None or the name of a text encoding."""
    try:
        b"a".decode(encoding or "utf-8", "ignore")
    except LookupError:
        raise PacklakeError(f'"{encoding}" is not a text encoding. Use a name such as cp1252 or shift_jis.') from None


def decode_text(data: bytes, encoding: str | None = None) -> str:
    """Return a file's text, with one kind of line end. A byte-order mark overrules `encoding`; the default is UTF-8."""
    encoding = _encoding_of(data, encoding)
    try:
        text = data.decode(encoding)
    except UnicodeError:
        raise BadSample(f"it is not valid {encoding}; {_NAME_THE_ENCODING}") from None
    if "\0" in text:
        raise BadSample(f"it holds a NUL character; {_NAME_THE_ENCODING}")
    return text.replace("\r\n", "\n").replace("\r", "\n").lstrip("\ufeff").rstrip("\x1a")


def text_lines(stream: IO[bytes], encoding: str | None = None) -> Iterator[str | None]:
    """Yield the lines of what `decode_text` would return, without their ends. None stands for an overlong line."""
    encoding = _encoding_of(stream.read(4), encoding)
    stream.seek(0)
    # Bad bytes are let through to be found line by line, so that the message can name their line.
    with io.TextIOWrapper(stream, encoding, errors="surrogateescape") as text:
        try:
            for number, line in enumerate(iter(partial(text.readline, MAX_LINE_CHARACTERS), ""), 1):
                if "\0" in line:
                    raise BadSample(f"its line {number:,} holds a NUL character; {_NAME_THE_ENCODING}")
                if not line.isascii() and _UNDECODED.search(line):
                    raise BadSample(f"its line {number:,} is not valid {encoding}; {_NAME_THE_ENCODING}")
                is_whole = len(line) < MAX_LINE_CHARACTERS
                yield line.rstrip("\n\x1a").lstrip("\ufeff") if is_whole else None
                while not is_whole and line and not line.endswith("\n"):
                    line = text.readline(MAX_LINE_CHARACTERS)
        except UnicodeError:
            raise BadSample(f"it is not valid {encoding}; {_NAME_THE_ENCODING}") from None


def without_encoding_advice(message: str) -> str:
    """Return the message for a file that no --encoding applies to, such as a recipe."""
    return message.replace(_NAME_THE_ENCODING, "save it as UTF-8")


def _encoding_of(head: bytes, encoding: str | None) -> str:
    return next((name for mark, name in _BYTE_ORDER_MARKS if head.startswith(mark)), encoding or "UTF-8")
