"""The command `packlake undo`."""

from __future__ import annotations

from dataclasses import asdict

import click

import packlake
from packlake._cli.options import (
    confirm,
    json_option,
    yes_option,
)
from packlake._cli.output import (
    escape_controls,
    print_json,
    print_table,
    say,
    say_some,
)
from packlake._errors import counted


@click.command(short_help="Take back one edit of the viewer or of retag.")
@click.argument("lake")
@click.argument("edit", required=False)
@click.option("--list", "only_list", is_flag=True, help="List the edits, newest first, and change nothing.")
@click.option("--redo", is_flag=True, help="Make an edit again that has been undone.")
@yes_option
@json_option
def undo(lake: str, edit: str | None, only_list: bool, redo: bool, yes: bool, as_json: bool) -> None:
    """Take back the EDIT of that name in LAKE, or else the latest, after asking. What others did since stays.

    \b
    Example:
      packlake undo lake --list
      packlake undo lake
    """
    from packlake._lake.edit.undoable.calls import find_edit, list_edits
    from packlake._lake.edit.undoable.records import EditLog

    opened = packlake.open(lake)
    snapshot = opened._snapshot
    if only_list:
        rows = [row | {"time": f"{row['time']:%Y-%m-%d %H:%M:%S}"} for row in list_edits(snapshot, None).to_pylist()]
        if as_json:
            print_json(rows)
        elif rows:
            print_table(list(rows[0]), [list(row.values()) for row in rows])
        else:
            say("The lake has no edits.")
        return
    found = find_edit(EditLog(snapshot.storage), snapshot, edit, redo=redo).edit
    if not yes:
        confirm(
            escape_controls(
                f"{'Redo' if redo else 'Undo'} this edit of {counted(found.samples, 'sample')}: {found.title}?"
            )
        )
    report = opened.undo(found.name, redo=redo)
    if as_json:
        print_json(asdict(report))
        return
    say_some("Left as they are", [f"{clash.id}: {clash.reason}" for clash in report.clashes])
    left = f", {report.clashed:,} left" if report.clashed else ""
    say(f"{counted(report.changed, 'sample')} changed{left}. The lake is at version {report.version}.")
