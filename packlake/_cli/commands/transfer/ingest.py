"""The command `packlake ingest`."""

from __future__ import annotations

from typing import Any

import click

import packlake
from packlake._cli.files import CsvListing
from packlake._cli.ingest_report import as_plain, print_report
from packlake._cli.options import parse_pairs, ray_option, threads_option
from packlake._cli.output import print_json
from packlake._errors import PacklakeError, counted


@click.command(short_help="Pack media and captions into a lake.")
@click.argument("lake")
@click.argument("sources", metavar="SOURCE...", nargs=-1, required=True)
@click.option("--source", metavar="NAME", help="The first part of the ids. [default: the folder's or file's name]")
@click.option("--attach", metavar="COLUMN=WHERE", multiple=True, help="Further files: a folder, or {stem}_mask.png.")
@click.option("--rename", metavar="FIELD=COLUMN", multiple=True, help="Store a field under another name.")
@click.option("--media", metavar="FIELD", help="The field or member with the media or its path. [default: found]")
@click.option("--blob", metavar="FIELD", multiple=True, help="A further field whose paths are files to store.")
@click.option("--key", metavar="FIELD", help="The field that names each sample, or a pattern: {shard}/{key}.")
@click.option("--start", metavar="FIELD", help="When a row's sample starts in its video: seconds or HH:MM:SS.mmm.")
@click.option("--end", metavar="FIELD", help="When it ends; exclusive.")
@click.option("--ranges", metavar="FIELD", help="A list of [start, end], each a sample. [default: timestamp, clips]")
@click.option("--root", metavar="FOLDER", help="Where a manifest's paths start. [default: its own folder]")
@click.option("--kohya/--no-kohya", default=True, help="Read a folder name such as 10_dog as repeats and class.")
@click.option("--link", is_flag=True, help="Index files, Parquet, zips and plain tars where they lie; copy nothing.")
@click.option("--encoding", metavar="NAME", help="How to read text files without a byte-order mark. [default: UTF-8]")
@click.option("--caption-per-line", is_flag=True, help="Each line of a caption file is a caption of its own.")
@click.option("--animations", is_flag=True, help="Take animated GIF, WebP, PNG and AVIF files as videos.")
@click.option("--frame-folders-fps", type=float, metavar="FPS", help="Take each innermost folder of images as a video.")
@click.option("--decode-all", is_flag=True, help="Check videos by decoding every frame.")
@click.option("--prune", is_flag=True, help="Remove the samples whose files are gone from their source.")
@click.option("--undelete", is_flag=True, help="Take in samples again that were deleted from the lake.")
@click.option("--dry-run", is_flag=True, help="Show the rows and columns that would be made, and write nothing.")
@click.option("--rejected", type=click.Path(dir_okay=False), help="Write the rejected inputs to this CSV file.")
@threads_option
@ray_option
@click.option("--strict", is_flag=True, help="Exit with 1 if anything was rejected. The rest still goes in.")
@click.option("--json", "as_json", is_flag=True, help="Print the report as JSON.")
def ingest(
    lake: str,
    sources: tuple[str, ...],
    attach: tuple[str, ...],
    rename: tuple[str, ...],
    rejected: str | None,
    strict: bool,
    as_json: bool,
    **options: Any,
) -> None:
    """Pack folders, media files, shards, manifests or other lakes into LAKE, which is created if need be.

    A SOURCE may be a URL or a glob, and its layout is recognised.
    Run it again to continue after an interruption, or to take in what has changed.

    \b
    Example:
      packlake ingest lake photos/ shards/*.tar clips.csv
    """

    listing = CsvListing("--rejected", rejected, ("name", "reason"))
    report = packlake.ingest(
        lake, sources, attach=parse_pairs("--attach", attach), rename=parse_pairs("--rename", rename), **options
    )
    if as_json:
        print_json(as_plain(report))
    else:
        print_report(report, options["dry_run"])
    with listing.writer() as write:
        write(report.rejected)
    if not (report.added or report.updated or report.unchanged or report.deleted):
        raise PacklakeError("Nothing could be read.")
    if strict and report.rejected:
        raise PacklakeError(f"{counted(len(report.rejected), 'input')} rejected, and --strict was given.")
