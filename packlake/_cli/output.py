"""Printing. Users' text stays text: it is never read as markup, a terminal code or a spreadsheet formula."""

from __future__ import annotations

import json
import math
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import click

from packlake._errors import PacklakeError, counted

_SHOWN = 20
_CELL_CHARACTERS = 300
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def escape_controls(text: str) -> str:
    """Return text with its control characters written out, so that a terminal does not obey them."""
    return _CONTROL.sub(lambda found: ascii(found[0])[1:-1], text)


def say(text: str) -> None:
    """Print a line that may hold users' text."""
    click.echo(escape_controls(text))


def say_some(title: str, lines: Sequence[object]) -> None:
    """Print a heading and the first few of its lines, or nothing if there are none."""
    if lines:
        say(f"{title} ({len(lines):,}):")
        for line in lines[:_SHOWN]:
            say(f"  {line}")
        if len(lines) > _SHOWN:
            say(f"  and {len(lines) - _SHOWN:,} more; --json lists them all")


def say_unreadable(reasons: Mapping[str, str]) -> None:
    """List the samples that a computation could not read, each with its reason."""
    say_some("Could not be read", [f"{sample}: {reason}" for sample, reason in reasons.items()])


def fail_if_unreadable(reasons: Mapping[str, str]) -> None:
    """End a command with an error if it could not read some samples."""
    if reasons:
        raise PacklakeError(f"{counted(len(reasons), 'sample')} could not be read. Run packlake verify.")


def print_json(report: Any) -> None:
    """Print a report as `--json` gives it."""
    click.echo(to_json(report, indent=2))


def to_json(value: Any, indent: int | None = None) -> str:
    """Return any value that a report or a query holds as JSON text."""
    return json.dumps(_with_finite_numbers(value), ensure_ascii=False, indent=indent, default=_as_json_value)


def _with_finite_numbers(value: Any) -> Any:
    """Replace what JSON lacks: NaN by null, and infinity by text that reads back as a number."""
    if isinstance(value, dict):
        return {key: _with_finite_numbers(entry) for key, entry in value.items()}
    if isinstance(value, list | tuple):
        return [_with_finite_numbers(entry) for entry in value]
    if isinstance(value, float) and not math.isfinite(value):
        return None if math.isnan(value) else str(value)
    return value


def _as_json_value(value: Any) -> Any:
    if hasattr(value, "as_integer_ratio"):  # a decimal, which is also how DuckDB's 128-bit sums arrive
        return int(value) if value == int(value) else float(value)
    return value.hex() if isinstance(value, bytes) else str(value)


def print_table(names: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    """Print rows under their columns' names. A narrow terminal gets one line for each value."""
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
        table.add_row(*(Text("NULL", "dim") if value is None else Text(_cell_text(value)) for value in row))
    console = Console()
    if not console.is_terminal:
        console.width = 100_000
    elif console.width < 12 * len(names):  # columns this narrow cannot be read: one line per value instead
        table = Table("", "", box=None, show_header=False, pad_edge=False)
        for row in rows:
            for name, value in zip(names, row, strict=True):
                table.add_row(
                    Text(escape_controls(name), "bold"),
                    Text("NULL", "dim") if value is None else Text(_cell_text(value)),
                )
            table.add_row()
    console.print(table)


def _cell_text(value: Any) -> str:
    text = (
        f"{value:.6g}" if isinstance(value, float) else to_json(value) if isinstance(value, list | dict) else str(value)
    )
    return escape_controls(text if len(text) <= _CELL_CHARACTERS else text[: _CELL_CHARACTERS - 1] + "…")
