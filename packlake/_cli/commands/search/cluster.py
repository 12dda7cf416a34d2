"""The command `packlake cluster`."""

from __future__ import annotations

import click

import packlake
from packlake._cli.options import by_option, json_option
from packlake._cli.output import print_json, say
from packlake._errors import counted, listed


@click.command(short_help="Sort the samples into clusters of like vectors.")
@click.argument("lake")
@by_option
@click.option("-k", "--k", type=int, metavar="N", help="How many clusters. [default: the square root of the samples]")
@click.option("--name", metavar="COLUMN", default="cluster", show_default=True, help="The column of clusters.")
@click.option("--seed", type=int, metavar="N", default=0, show_default=True, help="Another gives other clusters.")
@json_option
def cluster(lake: str, by: str, k: int | None, name: str, seed: int, as_json: bool) -> None:
    """Fill a column of LAKE with each sample's cluster. They are numbered from 0, the largest first.

    \b
    Example:
      packlake cluster lake -k 1000 --name concept
    """
    report = packlake.open(lake).cluster(by, k=k, name=name, seed=seed)
    if as_json:
        print_json(vars(report))
    else:
        lacking = f"; {report.without_vector:,} without a vector got NULL" if report.without_vector else ""
        say(
            f"{counted(report.samples, 'sample')} in {counted(len(report.sizes), 'cluster')} "
            f"of {report.sizes[-1]:,} to {report.sizes[0]:,}{lacking}. Columns: {listed(report.columns)}."
        )
