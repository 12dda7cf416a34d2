"""The command `packlake delete`."""

from __future__ import annotations

import click

import packlake
from packlake._cli.options import (
    NamedValues,
    confirm,
    json_option,
    params_option,
    tables_option,
    yes_option,
)
from packlake._cli.output import escape_controls, print_json, say
from packlake._errors import counted, listed


@click.command(short_help="Delete the samples that match a condition.")
@click.argument("lake")
@click.option("--where", required=True, metavar="SQL", help="A condition, or a whole SELECT of ids.")
@tables_option
@params_option
@yes_option
@json_option
def delete(lake: str, where: str, tables: NamedValues, params: NamedValues, yes: bool, as_json: bool) -> None:
    """Delete samples from LAKE, after showing how many. Earlier versions keep them, and ingest leaves them out.

    \b
    Example:
      packlake delete lake --where "width < 256"
    """
    from packlake._lake.edit.locating import matching_ids
    from packlake._lake.selections.binding import bind_sql

    opened = packlake.open(lake)
    (where,), named = bind_sql([where], tables, params)
    ids = matching_ids(opened._snapshot, where, named)
    if len(ids) and not yes:
        total = opened._query("SELECT count(*) AS n FROM samples")["n"][0].as_py()
        examples = escape_controls(listed(ids["id"][:3].to_pylist()))
        confirm(f"Delete {len(ids):,} of {counted(total, 'sample')}, such as {examples}?")
    report = opened.delete("SELECT id FROM shown", tables={"shown": ids})  # not what matches by now
    if as_json:
        print_json(vars(report))
    else:
        say(f"{counted(report.deleted, 'sample')} deleted. The lake is at version {report.version}.")
