"""Turning a recipe's values into Python's. The keys of each table are the arguments of the class that it stands for."""

from __future__ import annotations

import inspect
import re
from collections.abc import Callable, Mapping
from typing import Any

from packlake._errors import PacklakeError, check_choice, check_flag, check_whole
from packlake._load.base_dataset import BaseDataset
from packlake._load.column import Column, checked_columns
from packlake._load.plan.number_format import DTYPE_NAMES, checked_number_format
from packlake._load.recipes.toml import TomlTable
from packlake._media.colour import checked_colour
from packlake._plan.buckets import Bucket, Buckets
from packlake._plan.captions import Captions
from packlake._plan.clips import Clips
from packlake._plan.options import Options, checked_options, checked_shuffle
from packlake._plan.order.schedule import REMAINDERS
from packlake._plan.order.tokens import Tokens
from packlake._plan.zoom import Zoom

_CLASS_OF_TABLE = {"captions": Captions, "clips": Clips, "crop": Zoom}
_BUCKET = re.compile(r"(\d{1,9}|\*)x(\d{1,9}|\*)(?:x(\d{1,9}|\*))?")


def parameters_of(function: Callable[..., Any]) -> dict[str, inspect.Parameter]:
    """Return the parameters of a class or function by name, without `selection`."""
    return {
        name: parameter for name, parameter in inspect.signature(function).parameters.items() if name != "selection"
    }


def toml_keys_of(function: Callable[..., Any]) -> list[str]:
    """Return the keys of the table that stands for a class. Where a size may be `Buckets`, `buckets` is one too."""
    names = parameters_of(function)
    return [*names, "buckets"] if "size" in names and "Buckets" in names["size"].annotation else list(names)


def dataset_settings(table: TomlTable) -> dict[str, Any]:
    """Return those of a table's keys that are a Dataset's arguments, as Python values."""
    settings = _given_arguments(table, BaseDataset)
    for name, value in settings.items():
        with table.at(name):
            settings[name] = _checked_setting(table, name, value)
    return settings


def _checked_setting(table: TomlTable, name: str, value: Any) -> Any:
    """Return one argument as a Dataset takes it. It is checked here, so that an error can name its key."""
    if name in ("transform", "collate"):
        raise PacklakeError(f"A function cannot be written in TOML. Pass it: Dataset.from_config(path, {name}=fn).")
    if name == "batch_size" and isinstance(value, dict) and value.keys() & parameters_of(Tokens):
        if table.place:
            raise PacklakeError("All parts share the batches of a budget of tokens. Write it above the first [[mix]].")
        return _instance(Tokens, table.table(name))
    if name in _CLASS_OF_TABLE and isinstance(value, dict):
        return _instance(_CLASS_OF_TABLE[name], table.table(name))
    if name == "batch_size" and value is not None:
        return _batch_sizes(table.table(name)) if isinstance(value, dict) else check_whole(name, value)
    if name == "columns":
        return _columns(table, value)
    if name in Options._fields:
        checked_options({name: value})
    elif name == "dtype":
        check_choice(name, value, DTYPE_NAMES)
    elif name == "normalize":
        checked_number_format("float32", value)
    elif name == "background":
        checked_colour(value)
    elif name == "shuffle":
        checked_shuffle(value)
    elif name == "remainder":
        check_choice(name, value, REMAINDERS)
    return value


def _given_arguments(table: TomlTable, function: Callable[..., Any]) -> dict[str, Any]:
    """Return the arguments of `function` that a table gives. TOML has no None, so false stands for it."""
    arguments = {}
    for name, parameter in parameters_of(function).items():
        if name in table.values:
            value, kind = table.values[name], parameter.annotation
            if value is False and ("None" in kind or kind == "Normalize") and "bool" not in kind:
                value = None
            elif isinstance(value, dict) and "Mapping[str, int | None]" in kind:
                value = {key: None if inner is False else inner for key, inner in value.items()}
            elif kind in ("int", "bool"):
                with table.at(name):
                    value = check_whole(name, value, least=0) if kind == "int" else check_flag(name, value)
            arguments[name] = value
    if "buckets" in toml_keys_of(function) and isinstance(arguments.get("size"), dict):
        raise table.error("size", "Aspect buckets have a key of their own, as in buckets = {size = 512, step = 64}.")
    if table.values.get("buckets") is not None:
        if "size" in arguments:
            raise table.error("buckets", "This replaces size. Give the size inside it, as in buckets = {size = 512}.")
        given = table.values["buckets"]
        with table.at("buckets"):
            arguments["size"] = (
                _instance(Buckets, table.table("buckets")) if isinstance(given, dict) else Buckets(given)
            )
    return arguments


def _instance(kind: Callable[..., Any], table: TomlTable) -> Any:
    """Return the object of a class such as `Clips` that a table describes."""
    table.only(
        toml_keys_of(kind),
        at_the_top=["lake", "version", "sql", "repeat", "epoch_size", "per", *toml_keys_of(BaseDataset)],
    )
    for name, parameter in parameters_of(kind).items():
        if parameter.default is parameter.empty and name not in table.values:
            raise table.error(name, "This key is needed.")
    given = _given_arguments(table, kind)
    with table.at():
        try:
            return kind(**given)
        except TypeError as error:  # a number where a list belongs, or a table in a list of names
            raise PacklakeError(f"A value is of the wrong kind ({error}).") from None


def _columns(table: TomlTable, value: Any) -> dict[str, Column]:
    if isinstance(value, dict):
        columns = table.table("columns")
        value = {
            name: _instance(Column, columns.table(name)) if isinstance(column, dict) else column
            for name, column in value.items()
        }
    elif not isinstance(value, str | list | None):
        raise PacklakeError(f"Give a list of column names, or a table of them, not {value!r}.")
    return checked_columns(value)


def _batch_sizes(table: TomlTable) -> Callable[[Bucket], int]:
    """Return a `batch_size` function: the first bucket pattern that fits; else what holds `pixels`; else `default`."""
    sizes: dict[str, int] = {}
    for key, value in table.values.items():
        if not _BUCKET.fullmatch(key):
            TomlTable({key: value}, table.file, table.place).only(
                ["default", "pixels", "tokens", "WIDTHxHEIGHT", "WIDTHxHEIGHTxFRAMES"],
                at_the_top=toml_keys_of(BaseDataset),
            )
        with table.at(key):
            sizes[key] = check_whole("This", value)
    if "default" in sizes and "pixels" in sizes:
        raise table.error("default", "pixels already gives every other bucket its batch size. Keep one of the two.")

    def batch_size(bucket: Bucket) -> int:
        if (size := _matching(sizes, bucket)) is not None:
            return size
        if "pixels" in sizes:
            return max(1, sizes["pixels"] // (bucket.width * bucket.height * bucket.frames))
        if "default" not in sizes:
            raise table.error("", f"No key fits the bucket {bucket}. Add one, or a default.")
        return sizes["default"]

    return batch_size


def _matching(sizes: Mapping[str, int], bucket: Bucket) -> int | None:
    """Return the size of the first pattern, such as `*x*x33`, that fits a bucket."""
    shape = (bucket.width, bucket.height, bucket.frames)
    for key, size in sizes.items():
        match = _BUCKET.fullmatch(key)
        if match and all(want in (None, "*") or int(want) == n for want, n in zip(match.groups(), shape, strict=True)):
            return size
    return None
