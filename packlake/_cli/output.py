"""Printing. Users' text stays text: it is never read as markup, a terminal code or a spreadsheet formula."""

from __future__ import annotations

import json
import math
import re
from collections.abc import Iterable, Sequence
from typing import Any

import click

_SHOWN = 20
_CELL_CHARACTERS = 300
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def escape_controls(text: str) -> str:
    return _CONTROL.sub(lambda found: ascii(found[0])[1:-1], text)


def say(text: str) -> None:
    click.echo(escape_controls(text))


def say_some(title: str, lines: Sequence[object]) -> None:
    """A heading and the first of its lines; nothing if there are none."""
    if lines:
        say(f"{title} ({len(lines):,}):")
        for line in lines[:_SHOWN]:
            say(f"  {line}")
        if len(lines) > _SHOWN:
            say(f"  and {len(lines) - _SHOWN:,} more; --json lists them all")


def to_json(value: Any, indent: int | None = None) -> str:
    return json.dumps(_finite(value), ensure_ascii=False, indent=indent, default=_unusual)


def _finite(value: Any) -> Any:
    """JSON has no NaN, which becomes null, and no infinity, which becomes text that reads back as a number."""
    if isinstance(value, dict):
        return {key: _finite(entry) for key, entry in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(entry) for entry in value]
    if isinstance(value, float) and not math.isfinite(value):
        return None if math.isnan(value) else str(value)
    return value


def _unusual(value: Any) -> Any:
    if hasattr(value, "as_integer_ratio"):  # a decimal, which is also how DuckDB's 128-bit sums arrive
        return int(value) if value == int(value) else float(value)
    return value.hex() if isinstance(value, bytes) else str(value)


def print_table(names: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    from rich import box
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    rows = list(rows)
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for place, name in enumerate(names):
        numeric = any(hasattr(row[place], "as_integer_ratio") for row in rows)
        table.add_column(Text(escape_controls(name)), justify="right" if numeric else "left", overflow="fold")
    for row in rows:
        table.add_row(*(Text("NULL", "dim") if value is None else Text(_cell(value)) for value in row))
    console = Console()
    if not console.is_terminal:
        console.width = 100_000
    elif console.width < 12 * len(names):  # columns this narrow cannot be read: one line per value instead
        table = Table("", "", box=None, show_header=False, pad_edge=False)
        for row in rows:
            for name, value in zip(names, row, strict=True):
                table.add_row(
                    Text(escape_controls(name), "bold"), Text("NULL", "dim") if value is None else Text(_cell(value))
                )
            table.add_row()
    console.print(table)


def _cell(value: Any) -> str:
    text = (
        f"{value:.6g}" if isinstance(value, float) else to_json(value) if isinstance(value, list | dict) else str(value)
    )
    return escape_controls(text if len(text) <= _CELL_CHARACTERS else text[: _CELL_CHARACTERS - 1] + "…")


def pairs(option: str, given: Iterable[str]) -> dict[str, str]:
    """The values of a repeatable NAME=VALUE option."""
    found: dict[str, str] = {}
    for text in given:
        name, equals, value = text.partition("=")
        if not (name and equals and value) or name in found:
            raise click.UsageError(f'{option} takes NAME=VALUE, once for each name; "{text}" does not fit.')
        found[name] = value
    return found
