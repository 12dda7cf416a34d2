"""The command `packlake verify`."""

from __future__ import annotations

import click

import packlake
from packlake._cli.options import json_option, version_option
from packlake._cli.output import print_json, say
from packlake._errors import PacklakeError, counted


@click.command(short_help="Check every stored byte against its checksum.")
@click.argument("lake")
@version_option
@json_option
def verify(lake: str, version: str | None, as_json: bool) -> None:
    """Read all media, cached tensors, subsets and records of edits in LAKE; name what is damaged, and exit with 1.

    \b
    Example:
      packlake verify lake
    """
    from rich.filesize import decimal

    report = packlake.open(lake, version=version).verify()
    if as_json:
        print_json(vars(report) | {"damaged": [blob._asdict() for blob in report.damaged]})
    else:
        for blob in report.damaged:
            say(f"{blob.id}{'' if blob.column == 'media' else f' ({blob.column})'}: {blob.reason}")
        for file, fault in report.damaged_files.items():
            say(f"{file}: {fault}")
        for note in report.notes:
            say(note)
        cached = f" and {counted(report.cache_entries, 'cache entry', 'cache entries')}" if report.cache_entries else ""
        checked = f"{counted(report.samples, 'sample')}{cached} ({decimal(report.bytes)}) of version {report.version}"
        say(f"Checked {checked}{'.' if report.damaged or report.damaged_files else ': all are sound.'}")
    if report.damaged:
        count = len({blob.id for blob in report.damaged})
        cures = {
            "run derive" if blob.column.startswith("derived/") else "ingest the sources" for blob in report.damaged
        }
        raise PacklakeError(
            f"{counted(count, 'sample is', 'samples are')} damaged. To heal, {' and '.join(sorted(cures))} again."
        )
    if report.damaged_files:
        raise PacklakeError(f"{counted(len(report.damaged_files), 'file is', 'files are')} damaged, but no sample.")
