"""The command `packlake sync`."""

from __future__ import annotations

import warnings
from typing import Any

import click

import packlake
from packlake._cli.ingest_report import as_plain, print_report
from packlake._cli.options import (
    json_option,
    ray_option,
    threads_option,
)
from packlake._cli.output import print_json, say
from packlake._errors import PacklakeError, listed


@click.command(short_help="Ingest every source again, with the options that it had.")
@click.argument("lake")
@click.option("--source", metavar="NAME", multiple=True, help="Sync only this source. [default: all]")
@click.option("--forget", metavar="NAME", multiple=True, help="Never sync this source again. Its samples stay.")
@click.option("--prune", is_flag=True, help="Remove the samples whose files are gone from their source.")
@click.option("--dry-run", is_flag=True, help="Count what would change, and write nothing.")
@threads_option
@ray_option
@json_option
def sync(lake: str, source: tuple[str, ...], as_json: bool, **options: Any) -> None:
    """Take what has changed in the sources of LAKE into it. Each is read from where it lay, with the flags it had.

    A source that cannot be read stops no other, and loses no sample.

    \b
    Example:
      packlake sync lake
    """

    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".* could not be synced")
        report = packlake.sync(lake, source=source or None, **options)
    if as_json:
        lists = {name: [finding._asdict() for finding in getattr(report, name)] for name in ("failed", "without_files")}
        lists["synced"] = [finding._asdict() | {"report": as_plain(finding.report)} for finding in report.synced]
        print_json(vars(report) | lists)
    else:
        for synced in report.synced:
            say(f"From {synced.location}:")
            print_report(synced.report, options["dry_run"])
        for name, reason in (*report.without_files, *report.failed):
            say(f"Not synced: {name}. {reason}")
        if report.missing > report.pruned and not (options["prune"] or report.failed):
            say("--prune removes the samples that are missing from their source.")
    if report.failed:
        names = listed(dict.fromkeys(name for name, _ in report.failed))
        raise PacklakeError(f"Not synced, and kept as before: {names}. For one that is gone for good: --forget NAME")
