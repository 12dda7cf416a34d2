from __future__ import annotations

import click

from packlake._cli.output import say, say_some, to_json
from packlake._errors import counted, listed


@click.command(short_help="Add or change scores and captions from a table.")
@click.argument("lake")
@click.argument("file")
@click.option("--on", default="id", show_default=True, metavar="COLUMN", help="Says which sample a row belongs to.")
@click.option("--encoding", metavar="NAME", help="Of a text file that is not Unicode. [default: guessed]")
@click.option("--json", "as_json", is_flag=True, help="Print the report as JSON.")
def annotate(lake: str, file: str, on: str, encoding: str | None, as_json: bool) -> None:
    """Set columns of LAKE from FILE (CSV, TSV, JSON, JSON Lines or Parquet), without touching media.

    \b
    Example:
      packlake annotate lake scores.csv --on key
    """
    import packlake

    report = packlake.open(lake).annotate(file, on=on, encoding=encoding)
    if as_json:
        click.echo(to_json(vars(report), indent=2))
        return
    say_some(f'Rows whose "{on}" matches no sample', ["(empty)" if key is None else key for key in report.unmatched])
    for note in report.notes:
        say(note)
    say(
        f"{counted(report.matched, 'sample')} matched, {report.changed:,} changed: {listed(report.columns)}. "
        f"The lake is at version {report.version}."
    )
