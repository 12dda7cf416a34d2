"""The command `packlake queries`."""

from __future__ import annotations

import click

from packlake._cli.output import say


@click.command(short_help="List the ready-made queries, or print one.")
@click.argument("name", required=False)
def queries(name: str | None) -> None:
    """List the ready-made queries, or print the SQL of NAME, to copy and edit. Wherever SQL is taken, @NAME runs one.

    \b
    Example:
      packlake queries
      packlake queries by_score
      packlake query lake @duplicates
    """
    from packlake._lake.sql.ready_made import purpose_of, ready_made_queries, ready_made_query

    if name is not None:
        click.echo(ready_made_query(name.removeprefix("@")), nl=False)
        return
    for listed_name, query in ready_made_queries().items():
        say(f"@{listed_name}")
        say(f"  {purpose_of(query)}")
