"""The command `packlake retag`."""

from __future__ import annotations

from typing import Any

import click

import packlake
from packlake._cli.options import (
    confirm,
    json_option,
    params_option,
    tables_option,
    yes_option,
)
from packlake._cli.output import escape_controls, print_json, say, to_json
from packlake._errors import counted

_SHOWN_CHARACTERS = 300


@click.command(short_help="Add, remove and replace tags or text in captions.")
@click.argument("lake")
@click.option("--add", metavar="TAG", multiple=True, help="Add this tag where it is missing.")
@click.option("--remove", metavar="TAG", multiple=True, help="Remove this tag.")
@click.option("--replace", nargs=2, metavar="OLD NEW", multiple=True, help="Replace one tag by another.")
@click.option("--first", is_flag=True, help="Put what is added in front.")
@click.option("--text", is_flag=True, help="Work on any piece of text, exactly as given, and not on whole tags.")
@click.option(
    "--column", metavar="NAME", multiple=True, help="A column of text to change. [default: caption and captions]"
)
@click.option("--separator", default=",", show_default=True, metavar="TEXT", help="What separates tags.")
@click.option("--where", metavar="SQL", help="A condition, or a whole SELECT of ids. [default: all]")
@tables_option
@params_option
@click.option("--dry-run", is_flag=True, help="Only show the count and examples.")
@yes_option
@json_option
def retag(lake: str, where: str | None, dry_run: bool, yes: bool, as_json: bool, **options: Any) -> None:
    """Change the tags in the captions of LAKE, after showing how many and some examples. `undo` takes it back.

    \b
    Example:
      packlake retag lake --add ohwx --first --remove "watermark, signature"
      packlake retag lake --text --replace "The image shows a" "A" --where "source = 'web'"
    """
    from packlake._lake.edit.locating import matching_ids
    from packlake._lake.selections.binding import bind_sql

    opened = packlake.open(lake)
    tables, params = options.pop("tables"), options.pop("params")
    (condition,), named = bind_sql(["true" if where is None else where], tables, params)
    ids = matching_ids(opened._snapshot, condition, named)
    options |= {"replace": dict(options["replace"]), "column": options["column"] or None}
    options |= {"where": "SELECT id FROM shown", "tables": {"shown": ids}}  # not what matches after the question
    report = opened.retag(**options, dry_run=dry_run or not yes)
    if report.dry_run and not (dry_run and as_json):
        for example in report.examples:
            lines = [f"{example.id}, {example.column}:", _line("-", example.before), _line("+", example.after)]
            click.echo(escape_controls("\n".join(lines)), err=not dry_run)
    counts = f"{report.changed:,} of {counted(report.matched, 'sample')}"
    if report.changed and report.dry_run and not dry_run:
        confirm(f"Change {counts}?")
        report = opened.retag(**options)
    if as_json:
        print_json(vars(report) | {"examples": [example._asdict() for example in report.examples]})
    elif report.edit:
        say(f"{counted(report.changed, 'sample')} changed. The lake is at version {report.version}.")
        say(f"To take it back: packlake undo {lake} {report.edit}")
    else:
        hint = "" if report.changed or options["text"] or options["add"] else " For a part of a tag, add --text."
        say(f"{counts} would change.{hint}")


def _line(sign: str, value: object) -> str:
    text = to_json(value)
    return f"  {sign} {text if len(text) <= _SHOWN_CHARACTERS else f'{text[:150]} … {text[-150:]}'}"
