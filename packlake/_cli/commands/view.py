from __future__ import annotations

import signal
from contextlib import suppress

import click

from packlake._cli.output import say


@click.command(short_help="Look at the samples in a browser.")
@click.argument("lake")
@click.option("--recipe", metavar="FILE", help="Draw this recipe's crop on each sample.")
@click.option("--port", type=click.IntRange(0, 65535), metavar="N", help="[default: 8642, or any that is free]")
@click.option("--linked", is_flag=True, help="Also read the files outside the lake that it links to (ingest --link).")
def view(lake: str, recipe: str | None, port: int | None, linked: bool) -> None:
    """Serve a read-only page, to this machine only, with the samples of LAKE: thumbnails, SQL and histograms.

    \b
    Example:
      packlake view lake --recipe recipe.toml
    """
    from packlake._view.server import serving

    with suppress(KeyboardInterrupt), serving(lake, port=port, recipe=recipe, linked=linked) as server:
        signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that temporary files are removed then too
        say(f"Open {server.url} to see {lake}. Ctrl-C stops this.")
        server.serve_forever()
