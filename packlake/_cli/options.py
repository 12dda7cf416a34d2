"""The options that mean the same in every command, and parsing their values."""

from __future__ import annotations

import sys
from collections.abc import Iterable

import click

from packlake._errors import PacklakeError


def parse_pairs(option: str, given: Iterable[str]) -> dict[str, str]:
    """Return the values of a repeatable NAME=VALUE option."""
    found: dict[str, str] = {}
    for text in given:
        name, equals, value = text.partition("=")
        if not (name and equals and value) or name in found:
            raise click.UsageError(f'{option} takes NAME=VALUE, once for each name; "{text}" does not fit.')
        found[name] = value
    return found


def _pairs_or_none(_: click.Context, option: click.Parameter, given: Iterable[str]) -> dict[str, str] | None:
    return parse_pairs(option.opts[0], given) or None


def comma_separated(text: str) -> list[str]:
    """Return the names in the value of an option such as `--captions a,b`."""
    return [name.strip() for name in text.split(",") if name.strip()]


NamedValues = dict[str, str] | None
"""What a command gets for `--table` and `--param`."""

version_option = click.option(
    "--version", metavar="N|TAG", help="Read this version of the lake, by number or tag. [default: the latest]"
)
json_option = click.option("--json", "as_json", is_flag=True, help="Print the report as JSON.")
tables_option = click.option(
    "--table",
    "tables",
    metavar="NAME=FILE",
    multiple=True,
    callback=_pairs_or_none,
    help="A further table for the SQL.",
)
params_option = click.option(
    "--param",
    "params",
    metavar="NAME=TEXT",
    multiple=True,
    callback=_pairs_or_none,
    help="The value of $NAME in the SQL.",
)
ray_option = click.option("--ray", metavar="ADDRESS", help="Spread the work over this Ray cluster, such as auto.")
threads_option = click.option(
    "--threads", type=int, metavar="N", help="How many threads do the work. [default: one per core]"
)
by_option = click.option(
    "--by", metavar="COLUMN", default="embedding", show_default=True, help="The column of vectors."
)
prefix_option = click.option(
    "--prefix", default="", metavar="TEXT", help="Put this before the new columns' names, if yours have the same."
)
yes_option = click.option("--yes", "-y", is_flag=True, help="Do not ask.")


def confirm(question: str) -> None:
    """Ask before a change, and raise unless the answer is yes. It asks on standard error, to keep JSON clean."""
    try:
        agreed = click.confirm(question, err=True)
    except click.Abort:
        agreed = False
    if not agreed:
        raise PacklakeError("Nothing was changed." + ("" if sys.stdin.isatty() else " In a script, pass --yes."))
