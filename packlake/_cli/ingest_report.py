"""Printing the report of an ingest, for `ingest` and `sync`."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from packlake._cli.output import print_table, say, say_some
from packlake._errors import counted, listed

if TYPE_CHECKING:
    from packlake._ingest.report import IngestReport

_FINDINGS = ("rejected", "remarks", "skipped")


def as_plain(report: IngestReport) -> dict[str, Any]:
    """Return a report as --json gives it."""
    return vars(report) | {name: [found._asdict() for found in getattr(report, name)] for name in _FINDINGS}


def print_report(report: IngestReport, dry_run: bool) -> None:
    """Print what an ingest has found, rejected and skipped, and then its counts."""
    for source, layouts in report.layouts.items():
        say(f"Found in {source}: {listed(layouts)}.")
    if report.rows:
        print_table(list(report.columns), ([row.get(name) for name in report.columns] for row in report.rows))
        say(f"Columns: {', '.join(f'{name} ({kind})' for name, kind in report.columns.items())}.")
    say_some("Rejected", [f"{name}: {reason}" for name, reason in report.rejected])
    if report.rejected:
        say("  Once they are mended or replaced, another run takes them in.")
    say_some("Captions without media", report.captions_without_media)
    if report.captions_without_media:
        say("  Name each after its media file, or give their folder as --attach caption=FOLDER.")
        say("  If one lists paths, give it as the source instead of the folder, for a lake that lacks that folder.")
    say_some("Taken in, with a remark", [f"{name}: {remark}" for name, remark in report.remarks])
    skipped: dict[str, list[str]] = {}
    for name, reason in report.skipped:
        skipped.setdefault(reason, []).append(name)
    for reason, names in skipped.items():
        say(f"Skipped {counted(len(names), 'file')} ({reason}): {listed(names, 3)}")
    for note in report.notes:
        say(note)
    counts = [f"{getattr(report, what):,} {what}" for what in ("added", "updated", "unchanged")]
    for count, what in (
        (len(report.rejected), "rejected"),
        (report.missing - report.pruned, "missing from their source (kept)"),
        (report.pruned, "missing from their source (pruned)"),
        (report.deleted, "deleted earlier (left out)"),
        (report.without_caption, "without caption"),
    ):
        if count:
            counts.append(f"{count:,} {what}")
    if dry_run:
        say(f"Dry run, nothing was written. It would be: {', '.join(counts)}.")
    else:
        say(", ".join(counts) + "." + ("" if report.version is None else f" The lake is at version {report.version}."))
