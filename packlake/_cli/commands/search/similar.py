"""The command `packlake similar`."""

from __future__ import annotations

import json
import re

import click

import packlake
from packlake._cli.files import sql_text
from packlake._cli.options import by_option, version_option
from packlake._cli.rows import format_option, print_rows


@click.command(short_help="List the samples that are most like one sample, vector or text.")
@click.argument("lake")
@click.argument("query")
@by_option
@click.option("-k", "--k", type=int, metavar="N", default=50, show_default=True, help="How many samples to list.")
@click.option("--where", metavar="SQL", help="Search only these samples.")
@format_option
@version_option
def similar(lake: str, query: str, by: str, k: int, where: str | None, form: str, version: str | None) -> None:
    """Search LAKE for QUERY: a sample's id, a vector as a JSON list, or a text if a CLIP-like model made the vectors.

    \b
    Example:
      packlake similar lake photos/001.jpg -k 10
      packlake similar lake "a dog on a beach" --by siglip --format csv
    """
    try:
        asked = json.loads(query) if re.fullmatch(r"\[[-+\d.eE,\s]+\]", query.strip()) else query
    except ValueError as error:
        raise click.UsageError(f"The vector is no JSON list of numbers: {error}.") from None
    found = packlake.open(lake, version=version).similar(asked, by=by, k=k, where=where and sql_text(where))
    names = ["id", found._facts["columns"][-1], "caption"]
    print_rows(form, names, (tuple(row.values()) for row in found._rows.read(names).to_pylist()))
