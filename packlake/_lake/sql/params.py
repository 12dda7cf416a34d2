"""Completing users' SQL before it is parsed: values for its placeholders, and ids for its bare selections.

The result is plain text, so it can be shown, recorded and run again without the values.
"""

from __future__ import annotations

import re
from collections.abc import Collection, KeysView, Mapping, Sequence, ValuesView
from itertools import count
from pathlib import PurePath
from typing import Any, NamedTuple

import duckdb

from packlake._errors import PacklakeError, listed

Params = Mapping[str, Any] | Sequence[Any]


class _Token(NamedTuple):
    """A word or sign of the SQL, as DuckDB splits it."""

    start: int
    """Counted in bytes of UTF-8."""
    text: str


def complete_sql(texts: Sequence[Any], params: Params | None, selections: Collection[str]) -> list[Any]:
    """Return pieces of SQL with DuckDB's own literal for each `$name`, `$1` and `?`. What is no text stays as it is.

    `selections` names the tables for which `IN (FROM name)` means their ids.
    """
    values, used, marks = _by_name({} if params is None else params), set[str](), count(1)

    def filled(sql: str) -> str:
        text, tokens = _tokens(sql)
        pieces, done = [], 0
        for token in tokens:
            if token.text in ("?", "$") and (found := re.match(r"\?|\$(\w+)", text[token.start :].decode())):
                name = (found[1] or str(next(marks))).lower()
                if name not in values:
                    raise PacklakeError(f"The SQL has the placeholder ${name}, and params (--param) lacks its value.")
                used.add(name)
                pieces += [text[done : token.start], _literal(name, values[name]).encode()]
                done = token.start + len(found[0].encode())
        return b"".join([*pieces, text[done:]]).decode()

    texts = [_with_ids_of(filled(sql), selections) if isinstance(sql, str) else sql for sql in texts]
    if unused := [f"${name}" for name in values if name not in used]:
        raise PacklakeError(f"The SQL does not use {listed(unused)} of params (--param). A placeholder has no quotes.")
    return texts


def _with_ids_of(sql: str, selections: Collection[str]) -> str:
    text, tokens = _tokens(sql)
    words = [token.text.lower().strip('"') for token in tokens]
    wanted = [["in", "(", "from", name.lower(), ")"] for name in selections]
    for place in reversed(range(len(tokens))):
        if words[place : place + 5] in wanted:
            start = tokens[place + 2].start
            text = text[:start] + b"SELECT id " + text[start:]
    return text.decode()


def _tokens(sql: str) -> tuple[bytes, list[_Token]]:
    if re.search(r"[\ud800-\udfff]", sql):  # how Python keeps the bytes that a locale has no letters for
        raise PacklakeError("The SQL is not text in this system's encoding. Use a UTF-8 locale, or a .sql file.")
    text, starts = sql.encode(), [start for start, _ in duckdb.tokenize(sql)]
    spans = zip(starts, [*starts[1:], len(text)], strict=False)
    return text, [_Token(start, text[start:stop].decode().strip()) for start, stop in spans]


def _by_name(params: object) -> dict[str, Any]:
    if isinstance(params, Mapping):
        return {str(name).removeprefix("$").lower(): value for name, value in params.items()}
    if isinstance(params, list | tuple):
        return {str(number): value for number, value in enumerate(params, 1)}
    raise PacklakeError(f'params is a dict for $name, as in {{"least": 5.5}}, or a list for ?; not {params!r}.')


def _literal(name: str, value: Any) -> str:
    if isinstance(value, set | frozenset):
        value = sorted(value, key=str)
    elif isinstance(value, range | KeysView | ValuesView):
        value = list(value)
    elif isinstance(value, PurePath):
        value = str(value)
    elif as_list := getattr(value, "to_list", None) or (hasattr(value, "detach") and value.tolist):
        value = as_list()  # a column of a data frame, or a tensor
    try:
        text = str(duckdb.ConstantExpression(value))
    except (TypeError, UnicodeError, duckdb.Error):
        raise PacklakeError(
            f"The value of ${name} is a {type(value).__name__} that SQL cannot hold. Give text, a number, a date or "
            "a list of those; a data frame goes in tables=."
        ) from None
    if "\0" in text:  # it would end the statement there
        raise PacklakeError(f"The value of ${name} holds a NUL character. In SQL, write that as chr(0).")
    # The spaces keep it from joining its neighbours, as a second minus or a second quote would.
    return f"({text})" if text.startswith("-") else f" {text} "
