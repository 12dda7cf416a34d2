"""The dataset that a command works on: a recipe, or a bare lake, with a few flags."""

from __future__ import annotations

import os
import warnings
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, TypeVar

import click

from packlake._cli.options import (
    params_option,
    tables_option,
    version_option,
)

if TYPE_CHECKING:
    from packlake._lake.selections.mix import Mix
    from packlake._lake.selections.selection import Selection
    from packlake._load.base_dataset import BaseDataset
    from packlake._load.dataset import Dataset

# What a first look at a bare lake assumes.
FIRST_LOOK = {"buckets": 512, "clips": [1, 33], "batch_size": 4}
epoch_option = click.option(
    "--epoch", type=click.IntRange(0), default=0, metavar="N", help="The epoch to show. [default: 0]"
)

_Command = TypeVar("_Command", bound=Callable[..., Any])
_Dataset = TypeVar("_Dataset", bound="BaseDataset")
_OPTIONS = (
    click.argument("source", metavar="RECIPE|LAKE"),
    click.option("--where", metavar="SQL", help="A condition or a whole SELECT. [default: every sample]"),
    click.option("--subset", metavar="NAME", help="Start from this named subset."),
    tables_option,
    params_option,
    version_option,
    click.option("--size", metavar="SIZE", help="One size for all: 512, or 832x480."),
    click.option("--buckets", metavar="SIZE", help="Aspect buckets of about this size's area."),
    click.option("--frames", metavar="N,...", help="Clip lengths, as in 1,33,81. Images join when 1 is among them."),
    click.option("--fps", type=float, metavar="FPS", help="With --frames: pick frames at this rate."),
    click.option("--captions", metavar="COLUMN[=WEIGHT],...", help="As in long=0.7,caption=0.3."),
    click.option("--batch-size", type=click.IntRange(1), metavar="N", help="The samples in a batch of each rank."),
)


def dataset_options(command: _Command) -> _Command:
    """Give a command the argument `source` and the flags of a dataset, which it hands to `make_dataset`."""
    for option in reversed(_OPTIONS):
        command = option(command)
    return command


def make_dataset(source: str, flags: Mapping[str, Any], **options: Any) -> Dataset:
    """Return the dataset of a recipe or a bare lake, ready to give batches. `options` are those of `_build`."""
    _settings(flags)  # before torch is imported, so that a slip in a flag is told at once
    from packlake._load.dataset import Dataset

    return _build(Dataset, source, flags, **options)


def plan_dataset(source: str, flags: Mapping[str, Any], **options: Any) -> BaseDataset:
    """Return the same dataset as `make_dataset` without its batches, and so without importing torch."""
    from packlake._load.base_dataset import BaseDataset

    return _build(BaseDataset, source, flags, **options)


def _build(
    dataset_class: type[_Dataset],
    source: str,
    flags: Mapping[str, Any],
    *,
    defaults: Mapping[str, Any] | None = None,
    quiet: bool = False,
    **settings: Any,
) -> _Dataset:
    """Build a command's dataset. Flags replace a recipe's keys, and `settings` replace both.

    Args:
        defaults: the recipe of a bare lake.
        quiet: hold back the warnings about rows that are left out or have no caption.
    """
    from packlake._load.recipes.read import read_recipe
    from packlake._load.recipes.toml import TomlTable, read_toml

    given = _settings(flags) | settings
    if source.lower().endswith(".toml") or os.path.isfile(source):
        recipe = read_toml(source)
    else:
        recipe = TomlTable({"lake": source, **(defaults or {})})
    selection, arguments = read_recipe(recipe, given)
    if defaults and recipe.file is None and _only_tensors(selection):  # they take no size and no clips
        arguments = {name: value for name, value in arguments.items() if name in given or name not in ("size", "clips")}
    with recipe.at(), warnings.catch_warnings():
        if quiet:
            warnings.filterwarnings("ignore", "Each epoch leaves out|There is no caption")
        return dataset_class(selection, **arguments)


def _only_tensors(selection: Selection | Mix) -> bool:
    from packlake._lake.selections.selection import Selection
    from packlake._load.catalog.counts import count_kind

    return isinstance(selection, Selection) and count_kind(selection, "media", "tensor") == len(selection) > 0


def _settings(flags: Mapping[str, Any]) -> dict[str, Any]:
    """Return the keys of a recipe that the flags replace."""
    from packlake._plan.buckets import Buckets
    from packlake._plan.captions import Captions
    from packlake._plan.clips import Clips

    given = {name: value for name, value in flags.items() if value is not None}
    if "size" in given and "buckets" in given:
        raise click.UsageError("--size and --buckets both set the size: give one of them.")
    if "fps" in given and "frames" not in given:
        raise click.UsageError("--fps goes with --frames.")
    settings: dict[str, Any] = {
        name: given[name] for name in ("version", "subset", "tables", "params", "size", "batch_size") if name in given
    }
    if "where" in given:
        settings["sql"] = given["where"]
    if "buckets" in given:
        settings["size"] = Buckets(given["buckets"])
    if "frames" in given:
        settings["clips"] = Clips(_lengths(given["frames"]), fps=given.get("fps"))
    if "captions" in given:
        settings["captions"] = Captions(_weights(given["captions"]))
    return settings


def _lengths(text: str) -> list[int]:
    try:
        return [int(length) for length in text.split(",")]
    except ValueError:
        raise click.UsageError(f'--frames takes whole numbers, as in 1,33,81; "{text}" does not fit.') from None


def _weights(text: str) -> dict[str, float]:
    try:
        named = (piece.partition("=") for piece in text.split(","))
        return {name.strip(): float(weight) if equals else 1.0 for name, equals, weight in named}
    except ValueError:
        raise click.UsageError(
            f'--captions takes columns, as in long=0.7,caption=0.3; "{text}" does not fit.'
        ) from None
