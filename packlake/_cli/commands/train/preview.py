"""The command `packlake preview`."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import click

from packlake._cli.datasets import FIRST_LOOK, dataset_options, epoch_option, make_dataset
from packlake._cli.output import say
from packlake._common.replacing import replacing
from packlake._errors import PacklakeError

_MARK = ("Software", "packlake preview")


@click.command(short_help="Draw a contact sheet of real batches.")
@dataset_options
@click.option("--out", default="preview.png", show_default=True, metavar="FILE", help="The PNG file to write.")
@click.option(
    "--batches",
    type=click.IntRange(1, 100),
    metavar="N",
    help="How many batches to draw. [default: enough for 32 samples]",
)
@epoch_option
def preview(source: str, out: str, batches: int | None, epoch: int, **flags: Any) -> None:
    """Draw an epoch's first batches as the model gets them: cropped, flipped, and with their final captions.

    Flags replace the keys of a RECIPE. A bare LAKE starts from --buckets 512 --frames 1,33 --batch-size 4.
    An earlier preview is replaced, and no other file.

    \b
    Example:
      packlake preview recipe.toml
      packlake preview lake --size 832x480 --frames 81 --out clips.png
    """
    _check_free(Path(out))
    import torch
    from PIL.PngImagePlugin import PngInfo

    from packlake._view.contact_sheet import preview_sheet

    settings: dict[str, Any] = {"dtype": torch.uint8, "derived": None, "rank": 0, "world_size": 1}
    dataset = make_dataset(source, flags, defaults=FIRST_LOOK, **settings)
    if dataset._plan.settings.media is None:  # also a recipe that trains from a cache alone has pictures to show
        dataset = make_dataset(source, flags, quiet=True, media="media", **settings)
    if not dataset._plan.reads_pixels:
        raise PacklakeError(f"{source} holds tensors, and no pictures to show. packlake explain describes it.")
    sheet, info = preview_sheet(dataset, epoch, batches), PngInfo()
    info.add_text(*_MARK)
    with replacing(Path(out), _check_free) as draft:
        sheet.save(draft, "png", pnginfo=info, compress_level=3)
    say(f"The contact sheet is {out}.")


def _check_free(out: Path) -> None:
    """Refuse a path that is no PNG's, or at which lies anything but an earlier preview."""
    from PIL import Image

    if out.suffix.lower() != ".png":
        raise PacklakeError(f"--out takes the name of a .png file, not {out}.")
    try:
        with Image.open(out) as earlier:
            ours = earlier.info.get(_MARK[0]) == _MARK[1]
    except (OSError, Image.DecompressionBombError):
        ours = not out.exists()
    if not ours:
        raise PacklakeError(f"{out} exists and is no earlier preview. Give --out another name.")
