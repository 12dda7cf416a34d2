"""The command `packlake dedupe`."""

from __future__ import annotations

import click

import packlake
from packlake._cli.options import json_option, prefix_option, threads_option
from packlake._cli.output import fail_if_unreadable, print_json, say, say_unreadable
from packlake._errors import counted


@click.command(short_help="Mark groups of near-duplicates, and the best of each.")
@click.argument("lake")
@click.option("--by", metavar="COLUMN", help="Compare these vectors, such as embedding. [default: perceptual hashes]")
@click.option("--threshold", type=float, metavar="0-1", help="With --by: the least cosine. [default: 0.9]")
@prefix_option
@threads_option
@json_option
def dedupe(lake: str, by: str | None, threshold: float | None, prefix: str, threads: int | None, as_json: bool) -> None:
    """Fill LAKE's columns duplicate_group and duplicate_best. Nothing is deleted.

    Resized and recompressed copies form a group, whose best has the most pixels. Samples that have not been measured
    are measured first. After `packlake embed`, --by embedding also finds cropped, mirrored and watermarked copies.
    Run it again after an ingest.

    \b
    Example:
      packlake dedupe lake
      packlake dedupe lake --by embedding --threshold 0.9
      packlake query lake "SELECT id, duplicate_group FROM samples WHERE NOT duplicate_best"
    """
    report = packlake.open(lake).dedupe(by=by, threshold=threshold, prefix=prefix, threads=threads)
    if as_json:
        print_json(vars(report))
    else:
        say_unreadable(report.failed)
        first = f"{counted(report.measured, 'sample')} measured. " if report.measured else ""
        found = f"{counted(report.duplicates, 'duplicate')} in {counted(report.groups, 'group')}"
        hint = f' To leave them out, select "{report.columns[1]}".' if report.duplicates else ""
        say(f"{first}{found}, among {counted(report.samples, 'sample')}.{hint}")
    fail_if_unreadable(report.failed)
