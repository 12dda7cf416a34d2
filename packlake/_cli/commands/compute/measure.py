"""The command `packlake measure`."""

from __future__ import annotations

import click

import packlake
from packlake._cli.options import (
    json_option,
    prefix_option,
    ray_option,
    threads_option,
)
from packlake._cli.output import fail_if_unreadable, print_json, say, say_unreadable
from packlake._errors import counted, listed


@click.command(short_help="Add sharpness, brightness, motion, borders and a perceptual hash.")
@click.argument("lake")
@prefix_option
@threads_option
@ray_option
@json_option
def measure(lake: str, prefix: str, threads: int | None, ray: str | None, as_json: bool) -> None:
    """Fill LAKE's columns sharpness, brightness, phash and border_left, _top, _right and _bottom.

    A video also gets motion, stills, longest_still and still_share. No model is needed.
    Run it again to continue after an interruption, or after a later ingest.

    \b
    Example:
      packlake measure lake
      packlake query lake "sharpness < 8 OR brightness < 0.1"
    """
    report = packlake.open(lake).measure(prefix=prefix, threads=threads, ray=ray)
    if as_json:
        print_json(vars(report))
    else:
        say_unreadable(report.failed)
        before = f", {report.done_before:,} done before" if report.done_before else ""
        tensors = f", {counted(report.tensors, 'tensor')} left alone" if report.tensors else ""
        columns = f" Columns: {listed(report.columns)}." if report.measured or report.done_before else ""
        say(f"{counted(report.measured, 'sample')} measured{before}{tensors}.{columns}")
    fail_if_unreadable(report.failed)
