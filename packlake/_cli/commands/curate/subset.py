"""The command `packlake subset`."""

from __future__ import annotations

import click

import packlake
from packlake._cli.files import sql_text
from packlake._cli.options import (
    NamedValues,
    params_option,
    tables_option,
    version_option,
)
from packlake._cli.output import print_table, say
from packlake._errors import counted


@click.command(short_help="Save a selection under a name, or list the subsets.")
@click.argument("lake")
@click.argument("name", required=False)
@click.option("--where", metavar="SQL", help='Save these samples: a condition, a SELECT, a .sql file, or "true".')
@tables_option
@params_option
@version_option
@click.option("--replace", is_flag=True, help="Allow NAME to have meant other rows until now.")
@click.option("--remove", is_flag=True, help="Forget the subset, so that a vacuum may remove its version.")
def subset(
    lake: str,
    name: str | None,
    where: str | None,
    tables: NamedValues,
    params: NamedValues,
    version: str | None,
    replace: bool,
    remove: bool,
) -> None:
    """Record some samples of LAKE as the subset NAME, which no vacuum removes. Without --where, show what is saved.

    \b
    Example:
      packlake subset lake train-v3 --where "aesthetic >= 5 AND NOT holdout(id, 0.1)"
      packlake query lake "id IN (FROM subset('train-v3'))"
    """
    from packlake._lake.index.subsets import list_subsets

    if name is None and (where is not None or remove):
        raise click.UsageError("--where and --remove need the subset's NAME.")
    if (where is None and (tables or params or replace)) or (where is not None and remove):
        raise click.UsageError("--table, --param and --replace go with --where, and --remove without it.")
    opened = packlake.open(lake, version=version)
    if name is not None and where is not None:
        chosen = opened.select(sql_text(where), tables=tables, params=params)
        saved = chosen.save(name, replace=replace)
        say(f'The subset "{name}" has {counted(len(saved), "sample")} of version {saved._snapshot.version}.')
    elif name is not None and remove:
        opened.remove_subset(name)
        say(f'The subset "{name}" is removed. Its samples are still in the lake.')
    else:
        if name is not None:
            opened._snapshot.find_subset(name)
        table = list_subsets(opened._snapshot)
        print_table(
            table.schema.names, (list(row.values()) for row in table.to_pylist() if name in (None, row["name"]))
        )
