"""The command `packlake draw`."""

from __future__ import annotations

from pathlib import Path

import click

from packlake._cli.output import say
from packlake._errors import PacklakeError, counted


@click.command(short_help="Draw a folder of pictures with captions, to practise on.")
@click.argument("folder", type=click.Path(file_okay=False, path_type=Path))
@click.option("--count", type=click.IntRange(1), default=96, show_default=True, metavar="N", help="How many to draw.")
def draw(folder: Path, count: int) -> None:
    """Draw landscapes into FOLDER, which must be new or empty. Each gets two captions and a made-up score.

    \b
    Example:
      packlake draw photos
    """
    from packlake._view.landscapes import draw_set

    if folder.exists() and any(folder.iterdir()):
        raise PacklakeError(f"{folder} has files in it already. Name a new folder.")
    draw_set(folder, count)
    say(f"Drew {counted(count, 'picture')} into {folder}.")
