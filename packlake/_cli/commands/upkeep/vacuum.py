"""The command `packlake vacuum`."""

from __future__ import annotations

import click

import packlake
from packlake._cli.options import (
    confirm,
    json_option,
    yes_option,
)
from packlake._cli.output import print_json, say, say_some
from packlake._errors import counted


@click.command(short_help="Remove the files that only old versions need.")
@click.argument("lake")
@click.option(
    "--keep-days",
    type=click.FloatRange(0, 1e5),
    default=30,
    show_default=True,
    metavar="DAYS",
    help="Keep every version that was current in this time.",
)
@click.option("--dry-run", is_flag=True, help="Only show what would be removed.")
@yes_option
@json_option
def vacuum(lake: str, keep_days: float, dry_run: bool, yes: bool, as_json: bool) -> None:
    """Remove from LAKE, for good, the files that neither a recent nor a tagged version needs. It shows them first.

    \b
    Example:
      packlake vacuum lake --keep-days 7
    """
    from rich.filesize import decimal

    from packlake._lake.upkeep.vacuum import abort_leftover_uploads
    from packlake._lake.upkeep.vacuum import vacuum as remove

    opened = packlake.open(lake)
    report = opened.vacuum(keep_days=keep_days, dry_run=True)
    if not as_json:
        say_some("No kept version needs", report.files)
    if report.files:
        lost = report.oldest_version > opened._snapshot.oldest_version
        plan = f"{counted(len(report.files), 'file')} ({decimal(report.bytes)})" + (
            f" and the untagged versions before {report.oldest_version}, which jobs may still be reading"
            if lost
            else ""
        )
        if not (dry_run or yes):
            confirm(f"Remove {plan}?")
        if not dry_run:
            report = remove(opened._storage, keep_days, dry_run=False, only=set(report.files))
    elif not dry_run:
        abort_leftover_uploads(opened._storage, keep_days)
    if as_json:
        print_json(vars(report) | {"dry_run": dry_run})
    elif not report.files:
        say(f"There is nothing to remove: tagged versions and those of the last {keep_days:g} days are kept.")
    elif dry_run:
        say(f"This would remove {plan}.")
    else:
        say(f"Removed {counted(len(report.files), 'file')} ({decimal(report.bytes)}).")
