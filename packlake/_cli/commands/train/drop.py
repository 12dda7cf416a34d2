"""The command `packlake drop`."""

from __future__ import annotations

import click

import packlake
from packlake._cli.options import confirm, yes_option
from packlake._cli.output import say
from packlake._errors import PacklakeError, counted, listed


@click.command(short_help="Drop a cache of tensors, or one revision of it.")
@click.argument("lake")
@click.argument("cache")
@click.option("--revision", help="The revision to drop. [default: all of them]")
@yes_option
def drop(lake: str, cache: str, revision: str | None, yes: bool) -> None:
    """Drop from LAKE a CACHE that derive has filled. It shows the size and asks. A vacuum then frees the space.

    \b
    Example:
      packlake drop lake vae --revision wan2.1
    """
    from rich.filesize import decimal

    from packlake._lake.derived.table import drop_cache, list_caches, revisions_named

    opened = packlake.open(lake)
    storage = opened._storage
    if cache in opened._snapshot.schema.names and not any(row["name"] == cache for row in list_caches(storage)):
        raise PacklakeError(f'"{cache}" is a column, not a cache. To remove it: packlake annotate LAKE --drop {cache}')
    chosen = revisions_named(storage, cache, revision)
    if not yes:
        entries, size = (sum(row[key] for row in chosen) for key in ("entries", "bytes"))
        revisions = listed(row["revision"] for row in chosen)
        confirm(f'Drop {counted(entries, "entry", "entries")} ({decimal(size)}) of "{cache}", revision {revisions}?')
    say(f"Dropped {counted(drop_cache(storage, cache, revision), 'entry', 'entries')}. A vacuum frees the space.")
