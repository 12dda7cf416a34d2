"""The command `packlake embed`."""

from __future__ import annotations

import warnings
from typing import Any

import click

import packlake
from packlake._cli.files import sql_text
from packlake._cli.models import take_own_gpu
from packlake._cli.options import comma_separated, json_option, ray_option
from packlake._cli.output import fail_if_unreadable, print_json, say, say_unreadable
from packlake._errors import counted, listed


@click.command(short_help="Store a model's vector for each image and video, and how well captions fit.")
@click.argument("lake")
@click.option(
    "--model",
    metavar="NAME",
    help="A Hugging Face vision or CLIP-like model, or its folder. [default: the column's, or facebook/dinov2-small]",
)
@click.option("--name", metavar="COLUMN", default="embedding", show_default=True, help="The column of vectors.")
@click.option("--where", metavar="SQL", help="Embed only these samples.")
@click.option("--captions", metavar="NAMES", help="The columns of text to compare. [default: caption,captions]")
@click.option("--media", metavar="COLUMN", default="media", help="Read these smaller copies, made by shrink.")
@click.option("--batch-size", type=int, metavar="N", default=32, show_default=True, help="Pictures in each batch.")
@click.option("--device", metavar="DEVICE", help="Such as cpu or cuda. [default: a GPU if there is one]")
@ray_option
@click.option("--gpus", type=float, default=0, metavar="N", help="With --ray: the GPUs of each worker.")
@json_option
def embed(
    lake: str,
    model: str | None,
    where: str | None,
    captions: str | None,
    device: str | None,
    as_json: bool,
    **flags: Any,
) -> None:
    """Fill a column of LAKE with vectors, for dedupe --by, similar, nearest and cluster.

    A model with a text side also fills embedding_caption_fit, and lets `similar` search by text. Run it again to
    continue after an interruption, or after an ingest or a change of captions.

    \b
    Example:
      packlake embed lake --model facebook/dinov2-small
      packlake embed lake --model google/siglip-base-patch16-224 --name siglip
    """
    opened, columns = packlake.open(lake), None if captions is None else comma_separated(captions)
    take_own_gpu(device or "cuda")
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".* could not be read and got no result")
        report = opened.embed(model, captions=columns, device=device, where=where and sql_text(where), **flags)
    if as_json:
        print_json(vars(report))
    else:
        say_unreadable(report.failed)
        fits = f", {counted(report.fits_computed, 'caption fit')} computed" if report.fits_computed else ""
        say(f"{counted(report.computed, 'sample')} embedded, {report.done_before:,} done before{fits}.")
        say(f"Model: {report.model}. Columns: {listed(report.columns)}.")
    fail_if_unreadable(report.failed)
