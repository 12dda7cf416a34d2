"""The command `packlake compact`."""

from __future__ import annotations

import click

import packlake
from packlake._cli.options import json_option
from packlake._cli.output import print_json, say
from packlake._errors import PacklakeError, counted, listed


@click.command(short_help="Merge small files and drop dead bytes.")
@click.argument("lake")
@click.option("--rewrite-all", is_flag=True, help="Rewrite every pack, with the captions and columns of today.")
@click.option("--adopt", is_flag=True, help="Copy linked media (ingest --link) into the lake.")
@json_option
def compact(lake: str, rewrite_all: bool, adopt: bool, as_json: bool) -> None:
    """Merge the small packs and index files of LAKE, and rewrite the packs that hold what it no longer has.

    That is a deleted sample, or a caption or field that has been changed or dropped.
    Caches lose the entries of media that is gone. The old files stay for earlier versions, until a vacuum.

    \b
    Example:
      packlake compact lake
    """

    report = packlake.open(lake).compact(rewrite_all=rewrite_all, adopt=adopt)
    if as_json:
        print_json(vars(report))
    elif report.packs_written or report.index_files_written or report.cache_entries_dropped:
        if report.cache_entries_dropped:
            say(
                f"Dropped {counted(report.cache_entries_dropped, 'cache entry', 'cache entries')} that no sample needs."
            )
        if report.packs_written:
            replaced = {"pack": report.packs_replaced, "linked file": report.files_adopted}
            old = " and ".join(counted(count, noun) for noun, count in replaced.items() if count) or "Some blobs"
            say(f"{old} became {counted(report.packs_written, 'pack')}.")
        if report.index_files_written:
            say(f"{counted(report.index_files_replaced, 'small index file')} became {report.index_files_written:,}.")
        say(f"The lake is at version {report.version}. A vacuum frees the space.")
    else:
        say("There is nothing to compact.")
    if report.damaged:
        raise PacklakeError(
            f"Damaged samples keep their old packs or linked files in use: {listed(report.damaged)}. "
            "Ingest their sources (or run derive) again or delete them, and then compact again."
        )
