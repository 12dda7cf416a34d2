"""Finding the slip in SQL that does not parse. A parser stops where it cannot go on, which is often at a sound word."""

from __future__ import annotations

import difflib
import re
import unicodedata
from collections.abc import Callable, Iterator
from itertools import islice
from typing import NamedTuple

_KEYWORDS = (
    *("SELECT", "FROM", "WHERE", "AND", "OR", "NOT", "BETWEEN", "LIKE", "ILIKE", "NULL", "ORDER", "GROUP", "BY"),
    *("HAVING", "QUALIFY", "LIMIT", "OFFSET", "DESC", "ASC", "DISTINCT", "EXCLUDE", "REPLACE", "JOIN", "USING"),
    *("UNION", "WITH", "CASE", "WHEN", "THEN", "ELSE", "END", "OVER", "PARTITION"),
)
_TOKEN = re.compile(
    r"""--[^\n]*|/\*.*?\*/|'[^']*'|"[^"]*"|\$\$.*?\$\$|[\w.]+|[<>=!|&]+|\S""",
    re.DOTALL,
)
_CLOSERS = {"(": ")", "[": "]", "{": "}"}
_UNFINISHED = re.compile(rf"(?i)[-+*/%<>=!|&,]+|IN|IS|AS|ON|{'|'.join(_KEYWORDS)}")
_MOST_TRIES, _SHOWN_CHARACTERS = 40, 50


class Slip(NamedTuple):
    """A stretch of the SQL, counted in characters, and a sentence on what is wrong there."""

    start: int
    stop: int
    hint: str


def describe_slip(sql: str, stopped_at: int, parses: Callable[[str], bool]) -> str:
    """Return a sentence on what is wrong, and under it the line of `sql` with the place marked.

    Args:
        stopped_at: the character at which the parser gave up.
        parses: tells whether a corrected text would do.
    """
    tokens = [token for token in _TOKEN.finditer(sql) if not token[0].startswith(("--", "/*"))]
    slip = _unbalanced(tokens)
    if slip is None:
        tries = islice(_corrections(tokens, stopped_at), _MOST_TRIES)
        slip = next((slip for slip, text in tries if parses(sql[: slip.start] + text + sql[slip.stop :])), None)
    slip = slip or _where_it_stopped(tokens, stopped_at)
    return f"{slip.hint}\n{_marked(sql, slip)}"


def _unbalanced(tokens: list[re.Match[str]]) -> Slip | None:
    """Return the first quote or bracket that has no partner, or is missing."""
    opened: list[re.Match[str]] = []
    for before, token in zip([None, *tokens], tokens, strict=False):
        if token[0] == "%" and before and before[0].upper() in ("LIKE", "ILIKE"):
            return Slip(*token.span(), "A pattern goes in single quotes, as in '%cat%'.")
        if token[0] in ("“", "”", "‘", "’", "„", "`"):
            return Slip(*token.span(), "Use straight quotes: 'single' for text, and \"double\" for a column's name.")
        if token[0] in ("'", '"'):
            return Slip(*token.span(), f"This quote is never closed. Inside quotes, write one as {token[0] * 2}.")
        if token[0] in _CLOSERS:
            opened.append(token)
        elif token[0] in _CLOSERS.values():
            if not opened:
                return Slip(*token.span(), "This bracket was never opened.")
            if _CLOSERS[opened[-1][0]] != token[0]:
                break
            opened.pop()
    return Slip(*opened[-1].span(), "This bracket is never closed.") if opened else None


def _corrections(tokens: list[re.Match[str]], stopped_at: int) -> Iterator[tuple[Slip, str]]:
    """Yield possible slips with the text that would mend each, from where the parser stopped backwards."""
    for token in reversed([token for token in tokens if token.start() <= stopped_at]):
        word = token[0]
        if word.isalpha() and word.upper() not in _KEYWORDS:
            for keyword in difflib.get_close_matches(word.upper(), _KEYWORDS, n=2, cutoff=0.65):
                yield Slip(*token.span(), f'"{word}" is no keyword. Did you mean {keyword}?'), keyword
        elif word.upper() in ("ORDER", "GROUP", "END", "LIMIT", "OFFSET", "DESC"):
            quoted = f'"{word}"'
            if word.upper() in ("ORDER", "GROUP"):
                yield Slip(*token.span(), f"{word.upper()} needs BY after it."), f"{word} BY"
            yield Slip(*token.span(), f"{word} is a keyword. For a column of that name, write {quoted}."), quoted
        elif word == ",":
            yield Slip(*token.span(), "Conditions are joined by AND or OR."), " AND "
        if word.upper() in ("AND", "OR", "WHERE"):
            yield Slip(*token.span(), f"This {word.upper()} is one too many, or something is missing beside it."), ""


def _where_it_stopped(tokens: list[re.Match[str]], stopped_at: int) -> Slip:
    token = next((token for token in tokens if token.end() > stopped_at), tokens[-1] if tokens else None)
    if token is None or (token is tokens[-1] and _UNFINISHED.fullmatch(token[0])):
        end = token.end() if token else 0
        return Slip(end, end + 1, "It ends too early.")
    return Slip(
        *token.span(),
        "Something is missing or wrong at the mark, or just before it. Text goes in 'single quotes', and conditions "
        "are joined by AND or OR.",
    )


def _marked(sql: str, slip: Slip) -> str:
    """Return the slip's line, cut to fit a terminal, and a line of carets."""
    before, after = sql[: slip.start].rpartition("\n")[2], sql[slip.start :].partition("\n")[0]
    before = "…" + before[-_SHOWN_CHARACTERS:] if len(before) > _SHOWN_CHARACTERS else before
    after = after[:_SHOWN_CHARACTERS] + "…" if len(after) > _SHOWN_CHARACTERS else after
    if "\n" in sql.strip():
        before = f"line {len(sql[: slip.start].split(chr(10)))}: {before}"
    shown = "".join(letter if letter.isprintable() else " " for letter in before + after)
    carets = max(1, _columns(after[: slip.stop - slip.start]))
    return f"  {shown.rstrip()}\n  {' ' * _columns(before)}{'^' * carets}"


def _columns(text: str) -> int:
    """Return how wide a text is in a terminal."""
    return sum(
        1 + (unicodedata.east_asian_width(letter) in "WF") - bool(unicodedata.combining(letter)) for letter in text
    )
