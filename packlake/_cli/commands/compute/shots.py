"""The command `packlake shots`."""

from __future__ import annotations

import click

import packlake
from packlake._cli.options import (
    json_option,
    ray_option,
    threads_option,
)
from packlake._cli.output import fail_if_unreadable, print_json, say, say_some, say_unreadable
from packlake._errors import counted


@click.command(short_help="Find the cuts in videos, and add a sample for each shot.")
@click.argument("lake")
@click.option("--where", metavar="SQL", help="Cut only the videos that this condition keeps.")
@click.option("--min-seconds", type=float, default=1.0, show_default=True, help="Shorter shots are left out.")
@click.option("--max-seconds", type=float, help="Longer shots are split into equal pieces. By default none is.")
@click.option("--redo", is_flag=True, help="Also cut again the videos that were cut with other lengths.")
@threads_option
@ray_option
@json_option
def shots(
    lake: str,
    where: str | None,
    min_seconds: float,
    max_seconds: float | None,
    redo: bool,
    threads: int | None,
    ray: str | None,
    as_json: bool,
) -> None:
    """Add one sample to LAKE for each shot of its videos. No video is encoded or stored again.

    A shot has its video's captions and fields, and that video's id as parent. Selections then give the shots in the
    video's place. Run it again to continue after an interruption, or after a later ingest.

    \b
    Example:
      packlake shots lake --min-seconds 2 --max-seconds 20
      packlake query lake "parent IS NOT NULL"
    """
    report = packlake.open(lake).shots(
        where=where, min_seconds=min_seconds, max_seconds=max_seconds, redo=redo, threads=threads, ray=ray
    )
    if as_json:
        print_json(vars(report))
    else:
        say_unreadable(report.failed)
        say_some(f"Left out of selections, for want of a shot of {min_seconds:g} s", report.without_shots)
        others = {"kept": report.kept, "removed": report.removed, f"under {min_seconds:g} s left out": report.too_short}
        others["left out as deleted before"] = report.deleted
        counts = "".join(f", {count:,} {what}" for what, count in others.items() if count)
        before = f" {counted(report.done_before, 'video')} done before." if report.done_before else ""
        say(f"{counted(report.videos, 'video')} cut: {counted(report.added, 'shot')} added{counts}.{before}")
        if report.other_lengths:
            say(f"{report.other_lengths:,} of those had other lengths. To replace their shots, add --redo.")
    fail_if_unreadable(report.failed)
