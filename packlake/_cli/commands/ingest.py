from __future__ import annotations

from typing import TYPE_CHECKING, Any

import click

from packlake._cli.output import pairs, say, say_some, to_json
from packlake._errors import PacklakeError, counted, listed

if TYPE_CHECKING:
    from packlake._ingest.report import IngestReport


@click.command(short_help="Pack media and captions into a lake.")
@click.argument("lake")
@click.argument("sources", metavar="SOURCE...", nargs=-1, required=True)
@click.option("--source", metavar="NAME", help="The first part of the ids. [default: the folder's or file's name]")
@click.option("--attach", metavar="COLUMN=WHERE", multiple=True, help="Further files: a folder, or {stem}_mask.png.")
@click.option("--rename", metavar="FIELD=COLUMN", multiple=True, help="Store a field under another name.")
@click.option("--root", metavar="FOLDER", help="Where a COCO file's images are, if they are not found.")
@click.option("--encoding", metavar="NAME", help="Of text files that are not Unicode. [default: guessed]")
@click.option("--caption-per-line", is_flag=True, help="Each line of a caption file is a caption of its own.")
@click.option("--animations", is_flag=True, help="Take animated GIF, WebP and PNG files as videos.")
@click.option("--frame-folders-fps", type=float, metavar="FPS", help="Take each innermost folder of images as a video.")
@click.option("--decode-all", is_flag=True, help="Check videos by decoding every frame.")
@click.option("--prune", is_flag=True, help="Remove the samples whose files are gone from their source.")
@click.option("--undelete", is_flag=True, help="Take in samples again that were deleted from the lake.")
@click.option("--threads", type=int, metavar="N", help="[default: one per core]")
@click.option("--strict", is_flag=True, help="Exit with 1 if anything was rejected. The rest still goes in.")
@click.option("--json", "as_json", is_flag=True, help="Print the report as JSON.")
def ingest(
    lake: str,
    sources: tuple[str, ...],
    attach: tuple[str, ...],
    rename: tuple[str, ...],
    strict: bool,
    as_json: bool,
    **options: Any,
) -> None:
    """Pack folders, media files or COCO caption files into LAKE, which is created if need be.

    Run it again to continue after an interruption, or to take in what has changed.

    \b
    Example:
      packlake ingest lake photos/ annotations/captions_val2017.json
    """
    import packlake

    report = packlake.ingest(
        lake, sources, attach=pairs("--attach", attach), rename=pairs("--rename", rename), **options
    )
    if as_json:
        click.echo(to_json(vars(report) | {"rejected": [one._asdict() for one in report.rejected]}, indent=2))
    else:
        _print(report)
    if not (report.added or report.updated or report.unchanged or report.deleted):
        raise PacklakeError("Nothing could be read.")
    if strict and report.rejected:
        raise PacklakeError(f"{counted(len(report.rejected), 'input')} rejected, and --strict was given.")


def _print(report: IngestReport) -> None:
    if report.rejected:
        say(f"Rejected ({len(report.rejected):,}):")
        for name, reason in report.rejected:
            say(f"  {name}: {reason}")
    say_some("Captions without media", report.captions_without_media)
    say_some(
        "Not UTF-8, so the encoding was guessed; --encoding sets it",
        [f"{name}: {encoding}" for name, encoding in report.guessed_encodings.items()],
    )
    if report.ignored:
        kinds = (
            f"{count:,} {'.' + ending if ending else 'without extension'}" for ending, count in report.ignored.items()
        )
        say(f"Other files, not read: {listed(kinds)}.")
    for note in report.notes:
        say(note)
    counts = [f"{getattr(report, what):,} {what}" for what in ("added", "updated", "unchanged")]
    for count, what in (
        (len(report.rejected), "rejected"),
        (report.missing, "missing from their source (kept)"),
        (report.deleted, "deleted earlier (left out)"),
        (report.without_caption, "without caption"),
    ):
        if count:
            counts.append(f"{count:,} {what}")
    say(", ".join(counts) + "." + ("" if report.version is None else f" The lake is at version {report.version}."))
