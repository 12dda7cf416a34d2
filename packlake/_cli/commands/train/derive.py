"""The command `packlake derive`."""

from __future__ import annotations

import warnings
from typing import Any

import click

import packlake
from packlake._cli.datasets import dataset_options, make_dataset
from packlake._cli.models import import_function, print_users_traceback, take_own_gpu
from packlake._cli.options import comma_separated, json_option, ray_option
from packlake._cli.output import fail_if_unreadable, print_json, say, say_unreadable, to_json
from packlake._errors import PacklakeError, counted, listed


@click.command(short_help="Compute columns, or cache latents and embeddings, with your function.")
@dataset_options
@click.argument("function", metavar="MODULE:FUNCTION")
@click.option(
    "--name", metavar="NAME", required=True, help="The name of the cache, or of the computation that owns the columns."
)
@click.option("--revision", required=True, help="Stands for the function and its weights: change it with them.")
@click.option(
    "--on",
    metavar="NAMES",
    default="sample",
    show_default=True,
    help="sample stores columns. pixels, caption, a column or several, as in caption,control, fill a cache.",
)
@click.option("--inputs", metavar="NAMES", help="What the function is given and its results depend on: pixels,mask.")
@click.option("--picture", "pictures", metavar="FIELD", multiple=True, help="A field whose arrays are pictures.")
@click.option("--fill", metavar="COLUMN", help="Caption only the samples in which this column is empty.")
@click.option("--variants", type=int, metavar="K", help="Fixed draws of each row's random crops and captions.")
@click.option(
    "--device", metavar="DEVICE", help="Where the batches go, such as cuda. Under torchrun each rank takes its own GPU."
)
@ray_option
@click.option("--gpus", type=float, default=0, metavar="N", help="With --ray: the GPUs of each worker.")
@json_option
def derive(
    source: str,
    function: str,
    name: str,
    revision: str,
    on: str,
    inputs: str | None,
    pictures: tuple[str, ...],
    fill: str | None,
    variants: int | None,
    device: str | None,
    ray: str | None,
    gpus: float,
    as_json: bool,
    **flags: Any,
) -> None:
    """Run a function over the batches of a RECIPE or a LAKE, and store what it returns. What is done is skipped.

    The function takes a batch and returns a dict of fields, each with one value per sample. A class is instantiated
    once in each worker. Of a recipe, derived and media = false are passed over, so that the one for training serves.

    \b
    Example:
      packlake derive lake models:score --name aesthetic --revision v1 --size 224 --batch-size 64
      packlake derive train.toml models:Vae --name vae --revision wan2.1 --on pixels --device cuda
    """
    module, _, attribute = function.rpartition(":")
    if not module or not attribute:
        raise click.UsageError(f'The function is MODULE:FUNCTION, as in models:score; "{function}" does not fit.')
    settings: dict[str, Any] = {"derived": None} | ({} if variants is None else {"variants": variants})
    keyed, given = comma_separated(on), None if inputs is None else comma_separated(inputs)
    takes_pixels = "pixels" in [*keyed, *(given or ())] or (on == "sample" and given is None)
    defaults = None if takes_pixels or flags["size"] or flags["buckets"] else {"media": False}
    dataset = make_dataset(source, flags, defaults=defaults, **settings)
    if takes_pixels and not (dataset._plan.reads_pixels or dataset._plan.by_shape):
        dataset = make_dataset(source, flags, quiet=True, media="media", **settings)

    take_own_gpu(device)
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".* could not be read and got no result")
            found = import_function(module, attribute)
            report = packlake.derive(
                dataset,
                found,
                name=name,
                revision=revision,
                on=keyed if "," in on else on,
                inputs=given,
                pictures=pictures,
                fill=fill,
                device=device,
                ray=ray,
                gpus=gpus,
            )
    except PacklakeError as error:
        print_users_traceback(error)
        raise
    if as_json:
        print_json(vars(report))
    else:
        say_unreadable(report.failed)
        noun = ("sample",) if on == "sample" else ("entry", "entries")
        use = f"Use them with Dataset(…, derived={to_json({name: revision})})."
        use = f"Columns: {listed(report.columns)}." if on == "sample" else use
        if report.changed:
            say(f"Changed since the last run: {'; '.join(f'{what} ({n:,})' for what, n in report.changed.items())}.")
        say(f"{counted(report.computed, *noun)} computed, {report.done_before:,} done before. {use}")
    fail_if_unreadable(report.failed)
