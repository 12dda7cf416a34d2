"""The command `packlake nearest`."""

from __future__ import annotations

import click

import packlake
from packlake._cli.files import sql_text
from packlake._cli.options import by_option, json_option
from packlake._cli.output import print_json, say
from packlake._errors import counted, listed


@click.command(short_help="Give each sample its nearest in a selection, such as a benchmark.")
@click.argument("lake")
@click.option("--to", metavar="SQL", help="The samples to compare with. [default with --to-lake: all]")
@click.option("--to-lake", metavar="LAKE", help="The lake that has them. [default: LAKE]")
@by_option
@click.option(
    "--name", metavar="NAME", default="nearest", show_default=True, help="What the new columns' names begin with."
)
@json_option
def nearest(lake: str, to: str | None, to_lake: str | None, by: str, name: str, as_json: bool) -> None:
    """Fill LAKE's columns NAME_id and NAME_similarity with the most similar of some samples, and its cosine.

    \b
    Example:
      packlake nearest lake --to "split = 'test'" --name eval
      packlake nearest lake --to-lake benchmark --name eval
    """
    if to is None and to_lake is None:
        raise click.UsageError("Say what to compare with: --to SQL, --to-lake LAKE, or both.")
    report = packlake.open(lake).nearest(packlake.open(to_lake or lake).select(to and sql_text(to)), by=by, name=name)
    if as_json:
        print_json(vars(report))
    else:
        lacking = f"; {report.without_vector:,} without a vector got NULL" if report.without_vector else ""
        say(
            f"{counted(report.samples, 'sample')} compared with {report.targets:,}{lacking}. "
            f"Columns: {listed(report.columns)}."
        )
