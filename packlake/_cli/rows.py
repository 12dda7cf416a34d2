"""Printing the rows of a query as a table, CSV or JSON."""

from __future__ import annotations

import csv
import sys
from collections.abc import Iterator
from itertools import islice
from typing import Any

import click

from packlake._cli.output import print_table, to_json

_TABLE_ROWS = 200

format_option = click.option(
    "--format",
    "form",
    type=click.Choice(["table", "csv", "json"]),
    default="table",
    show_default=True,
    help=f"How to print the rows. A table shows the first {_TABLE_ROWS}.",
)


def print_rows(form: str, names: list[str], rows: Iterator[tuple[Any, ...]]) -> None:
    """Print rows in one of the forms of `format_option`."""
    {"table": _print_as_table, "csv": _print_as_csv, "json": _print_as_json}[form](names, rows)


def _print_as_table(names: list[str], rows: Iterator[tuple[Any, ...]]) -> None:
    print_table(names, islice(rows, _TABLE_ROWS))
    if next(rows, None) is not None:
        click.echo(f"These are the first {_TABLE_ROWS} rows. --format csv or json prints them all.", err=True)


def _print_as_csv(names: list[str], rows: Iterator[tuple[Any, ...]]) -> None:
    from packlake._lake.edit.delimited import guard_formula

    def cell(value: Any) -> Any:
        if isinstance(value, str):
            return guard_formula(value)
        return to_json(value) if isinstance(value, list | dict | bool) else value

    writer = csv.writer(sys.stdout, lineterminator="\n")
    writer.writerow(map(cell, names))
    writer.writerows(map(cell, row) for row in rows)


def _print_as_json(names: list[str], rows: Iterator[tuple[Any, ...]]) -> None:
    sys.stdout.write("[")
    for place, row in enumerate(rows):
        sys.stdout.write((",\n" if place else "\n") + to_json(dict(zip(names, row, strict=True))))
    sys.stdout.write("\n]\n")
