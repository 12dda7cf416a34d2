"""The command `packlake shrink`."""

from __future__ import annotations

import click

import packlake
from packlake._cli.options import (
    json_option,
    ray_option,
    threads_option,
)
from packlake._cli.output import fail_if_unreadable, print_json, say, say_unreadable
from packlake._errors import counted


@click.command(short_help="Store training-size copies of large images and videos.")
@click.argument("lake")
@click.option("--size", metavar="SIZE", required=True, help="Each copy just covers this: 512, or 832x480.")
@click.option("--name", metavar="COLUMN", default="small", show_default=True, help="The column of the copies.")
@click.option(
    "--quality", type=int, metavar="1-100", default=90, show_default=True, help="The JPEG quality of the copies."
)
@click.option("--where", metavar="SQL", help="Copy only the samples that this condition keeps.")
@click.option("--trim-borders", is_flag=True, help="Make the part inside the black borders cover the size.")
@threads_option
@ray_option
@json_option
def shrink(
    lake: str,
    size: str,
    name: str,
    quality: int,
    where: str | None,
    trim_borders: bool,
    threads: int | None,
    ray: str | None,
    as_json: bool,
) -> None:
    """Store smaller copies beside LAKE's originals, for Dataset(media=NAME).

    A video's copy has the same frame numbers, and a keyframe every 12 frames.
    Run it again to continue after an interruption, or after a later ingest.

    \b
    Example:
      packlake shrink lake --size 512 --name small
    """
    from rich.filesize import decimal

    report = packlake.open(lake).shrink(
        size, name=name, quality=quality, where=where, trim_borders=trim_borders, threads=threads, ray=ray
    )
    if as_json:
        print_json(vars(report))
    else:
        say_unreadable(report.failed)
        others = ("done_before", "not_smaller", "transparent", "tensors")
        counts = "".join(
            f", {getattr(report, what):,} {what.replace('_', ' ')}" for what in others if getattr(report, what)
        )
        sizes = f" ({decimal(report.original_bytes)} → {decimal(report.copy_bytes)})" if report.made else ""
        say(f'{counted(report.made, "copy", "copies")} made{sizes}{counts}. Use them with Dataset(…, media="{name}").')
    fail_if_unreadable(report.failed)
