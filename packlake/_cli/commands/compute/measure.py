from __future__ import annotations

import click

import packlake
from packlake._cli.options import json_option, ray_option, threads_option
from packlake._cli.output import say, say_some, to_json
from packlake._errors import PacklakeError, counted, listed

prefix_option = click.option(
    "--prefix", default="", metavar="TEXT", help="Put this before the new columns' names, if yours have the same."
)


def refuse_failures(failed: dict[str, str]) -> None:
    if failed:
        raise PacklakeError(f"{counted(len(failed), 'sample')} could not be read. Run packlake verify.")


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
        click.echo(to_json(vars(report), indent=2))
    else:
        say_some("Could not be read", [f"{sample}: {reason}" for sample, reason in report.failed.items()])
        before = f", {report.done_before:,} done before" if report.done_before else ""
        tensors = f", {counted(report.tensors, 'tensor')} left alone" if report.tensors else ""
        columns = f" Columns: {listed(report.columns)}." if report.measured or report.done_before else ""
        say(f"{counted(report.measured, 'sample')} measured{before}{tensors}.{columns}")
    refuse_failures(report.failed)
