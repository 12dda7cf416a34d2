"""The command `packlake view`."""

from __future__ import annotations

import os
import signal
import sys
import threading
from contextlib import suppress

import click

from packlake._cli.output import say
from packlake._errors import counted


@click.command(short_help="Look at the samples in a browser, or edit them.")
@click.argument("lake")
@click.option("--edit", is_flag=True, help="Let the page edit captions and columns, and reject samples.")
@click.option("--recipe", metavar="FILE", help="Draw this recipe's crop on each sample.")
@click.option(
    "--port",
    type=click.IntRange(0, 65535),
    metavar="N",
    help="The port to serve on. [default: 8642, or any that is free]",
)
@click.option("--linked", is_flag=True, help="Also read the files outside the lake that it links to (ingest --link).")
@click.option("--no-browser", is_flag=True, help="Only print the address.")
def view(lake: str, edit: bool, recipe: str | None, port: int | None, linked: bool, no_browser: bool) -> None:
    """Serve a page, to you only, with the samples of LAKE: thumbnails, SQL and histograms. Only --edit can write.

    \b
    Example:
      packlake view lake --recipe recipe.toml
      packlake view lake --edit
    """
    if lake.lower().endswith(".toml") and not os.path.isdir(lake):  # explain and preview take one here
        raise click.UsageError(f"Give the lake, and the recipe as an option: packlake view LAKE --recipe {lake}")
    from packlake._view.server import serving

    with suppress(KeyboardInterrupt), serving(lake, port=port, recipe=recipe, linked=linked, edit=edit) as server:
        signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that temporary files are removed then too
        say(f"Open {server.url} to {'edit' if edit else 'see'} {lake}. Ctrl-C stops this.")
        if not no_browser and _has_desktop():
            threading.Thread(target=click.launch, args=[server.url_for_one_visit()], daemon=True).start()
        try:
            server.serve_forever()
        finally:
            if server.editing and (count := server.editing.count_unsaved()):
                say(f"Saving {counted(count, 'edit')}…")


def _has_desktop() -> bool:
    """Tell whether to open a browser. Over SSH it would open on the wrong screen, or take over the terminal."""
    screen = sys.platform in ("darwin", "win32") or os.environ.get("DISPLAY") or os.environ.get("WAYLAND_DISPLAY")
    return bool(screen) and sys.stdout.isatty() and "SSH_CONNECTION" not in os.environ
