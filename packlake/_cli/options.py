"""Options that mean the same in every command."""

from __future__ import annotations

import sys

import click

from packlake._errors import PacklakeError

version_option = click.option(
    "--version", metavar="N|TAG", help="Read this version of the lake, by number or tag. [default: the latest]"
)
json_option = click.option("--json", "as_json", is_flag=True, help="Print the report as JSON.")
tables_option = click.option(
    "--table", "tables", metavar="NAME=FILE", multiple=True, help="A further table for the SQL."
)
params_option = click.option(
    "--param", "params", metavar="NAME=TEXT", multiple=True, help="The value of $NAME in the SQL."
)
ray_option = click.option("--ray", metavar="ADDRESS", help="Spread the work over this Ray cluster, such as auto.")
threads_option = click.option(
    "--threads", type=int, metavar="N", help="How many threads do the work. [default: one per core]"
)
by_option = click.option(
    "--by", metavar="COLUMN", default="embedding", show_default=True, help="The column of vectors."
)
yes_option = click.option("--yes", "-y", is_flag=True, help="Do not ask.")


def confirm(question: str) -> None:
    """Asked on standard error, so that it cannot end up in JSON."""
    try:
        agreed = click.confirm(question, err=True)
    except click.Abort:
        agreed = False
    if not agreed:
        raise PacklakeError("Nothing was changed." + ("" if sys.stdin.isatty() else " In a script, pass --yes."))
