"""Reading a recipe into a selection or a mix, and the other arguments of a Dataset."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

from packlake._errors import PacklakeError, PacklakeWarning, check_choice, check_number, did_you_mean, listed
from packlake._lake.edit.tables import named_tables
from packlake._lake.lake import BaseLake, open_for_reading
from packlake._lake.selections.binding import bind_for_selection
from packlake._lake.selections.mix import MIX_PER, Mix, mix
from packlake._lake.selections.selection import Selection
from packlake._load.base_dataset import BaseDataset
from packlake._load.catalog.counts import count_kind
from packlake._load.recipes.toml import TomlTable, read_text
from packlake._load.recipes.values import dataset_settings, parameters_of, toml_keys_of
from packlake._plan.buckets import Bucket
from packlake._plan.options import Options
from packlake._plan.order.tokens import Tokens

_LAKE_KEYS = tuple(parameters_of(open_for_reading))
_ROW_KEYS = ("subset", "sql", "tables", "params", "repeat", "balance")
SELECTING = (*_LAKE_KEYS, *_ROW_KEYS)
"""The keys that choose a lake, its rows and their repeats."""
_PART_KEYS = (*SELECTING, "weight", *Options._fields, "buckets", "batch_size")


def read_recipe(recipe: TomlTable, settings: Mapping[str, Any]) -> tuple[Selection | Mix, dict[str, Any]]:
    """Return the selection or mix that a recipe describes, and the keyword arguments of its Dataset.

    `settings` are Python values. Each replaces the recipe's key of that name, in the parts of a mix too.
    """
    known = [*SELECTING, "epoch_size", "per", *parameters_of(BaseDataset)]
    for name in settings:
        if name not in known:
            raise PacklakeError(f'"{name}" is not a setting.{did_you_mean(name, known)} Settings: {listed(known, 40)}.')
    top = [*SELECTING, "mix", "epoch_size", "per", *toml_keys_of(BaseDataset)]
    if "datasets" in recipe.values:
        raise recipe.error("", "This is a trainer's dataset file, not a recipe. packlake convert makes one from it.")
    parts = recipe.tables("mix")
    for table in (recipe, *parts):
        if "where" in table.values:  # the flag's name
            raise table.error("where", "In a recipe this key is called sql.")
    recipe.only(top)
    for part in parts:
        part.only(_PART_KEYS, at_the_top=top)
    for name in ("subset", "sql", "params", "repeat", "balance"):
        if parts and (name in recipe.values or name in settings):
            raise recipe.error(name, f"In a mix each part has its own {name}: write it under that part's [[mix]].")
    recipe, *parts = (_without(table, settings) for table in (recipe, *parts))
    arguments = dataset_settings(recipe) | {
        name: settings[name] for name in parameters_of(BaseDataset) if name in settings
    }
    of_parts = [dataset_settings(part) for part in parts]
    selector = _RecipeSelector(recipe, settings)
    selections = [selector.select(part) for part in parts or [recipe]]
    unsized = not parts and arguments.get("size") is None and arguments.get("media", "media") is not None
    if unsized and len(selections[0]) and not count_kind(selections[0], "media", "tensor"):
        if recipe.file is None:
            raise PacklakeError("A bare lake needs a size: give --size or --buckets, or a recipe in its place.")
        raise recipe.error("size", "Pictures need a size, as in size = 512, or buckets = 512.")
    sizes = [options.pop("batch_size", None) for options in of_parts]
    for number, options in enumerate(of_parts):
        selections[number] = selections[number].options(**options)
    if any(sizes) and isinstance(arguments.get("batch_size"), Tokens):
        raise recipe.error("batch_size", "All parts share the batches of a budget of tokens. Remove their batch_size.")
    if any(sizes):
        arguments["batch_size"] = _batch_size_by_part(parts, selections, sizes, arguments)
    epoch_size = settings.get("epoch_size", recipe.values.get("epoch_size"))
    per = settings.get("per", recipe.values.get("per", "sample"))
    with recipe.at("per"):
        check_choice("per", per, MIX_PER)
    if not parts and epoch_size is None:
        return selections[0], arguments
    weighted = _weighted(parts, selections)
    with recipe.at("epoch_size"):
        return mix(weighted or selections, epoch_size=epoch_size, per=per), arguments


def _without(table: TomlTable, settings: Mapping[str, Any]) -> TomlTable:
    """Return a table without the keys that `settings` replace."""
    replaced = {*settings, *(["buckets"] if "size" in settings else [])}
    return replace(table, values={key: value for key, value in table.values.items() if key not in replaced})


class _RecipeSelector:
    """A selector makes the selections of one recipe, and opens each lake once.

    A part that names no lake has the recipe's, at the recipe's version.
    """

    def __init__(self, recipe: TomlTable, settings: Mapping[str, Any]) -> None:
        self._recipe, self._settings = recipe, settings
        self._lakes: dict[str, BaseLake] = {}

    def select(self, part: TomlTable) -> Selection:
        """Return the selection of one part, or of a recipe without parts, with its balance and repeat."""
        lake = self._lake(part)
        tables = self._shared_tables | (_tables(part) if part is not self._recipe else {})
        with part.at("subset"):
            subset = None if (name := self._given(part, "subset")) is None else lake.subset(name)
        with part.at("sql"):
            sql = self._given(part, "sql")
            if isinstance(sql, str) and sql.lower().endswith(".sql"):
                sql = read_text(Path(sql if "sql" in self._settings else part.path("sql")))
            params = self._given(part, "params")
            if subset is None:
                selection = lake.select(sql, tables=tables, params=params)
            else:
                selection = subset if sql is None else subset.select(sql, tables=tables, params=params)
        with part.at("balance"):
            if isinstance(balance := self._given(part, "balance"), dict):
                part.table("balance").only(["column", "power", "max_repeat"])
                options = dict(balance)
                selection = selection.balance(options.pop("column", ""), **options)
            elif balance is not None:
                selection = selection.balance(balance)
        with part.at("repeat"):
            repeat = self._given(part, "repeat")
            return selection if repeat is None else selection.repeat(repeat)

    def _given(self, part: TomlTable, key: str) -> Any:
        return self._settings.get(key, part.values.get(key))

    @cached_property
    def _shared_tables(self) -> dict[str, Any]:
        return _tables(self._recipe) | dict(bind_for_selection(None, self._settings.get("tables"), None)[1])

    def _lake(self, part: TomlTable) -> BaseLake:
        given: dict[str, Any] = {}
        for table in (self._recipe, part):
            if "lake" in table.values:
                given.pop("version", None)
                given["lake"], owner = table.path("lake"), table
            given |= {name: table.values[name] for name in _LAKE_KEYS[1:] if name in table.values}
            table.table("storage_options")
        given |= {name: self._settings[name] for name in _LAKE_KEYS if name in self._settings}
        if "lake" not in given:
            raise part.error("lake", 'This key is needed, as in lake = "path/of/the/lake".')
        if (key := repr(sorted(given.items()))) not in self._lakes:
            with (self._recipe if "lake" in self._settings else owner).at("lake"):
                self._lakes[key] = open_for_reading(
                    **{name: value for name, value in given.items() if name != "version"}
                )
            if given.get("version") is not None:
                with (part if "version" in part.values else self._recipe).at("version"):
                    self._lakes[key] = open_for_reading(**given)
        return self._lakes[key]


def _tables(table: TomlTable) -> dict[str, Any]:
    """Read the files under a table's `tables`, and return them by their names in SQL."""
    tables = table.table("tables")
    by_name: dict[str, Any] = {}
    for name, value in tables.values.items():
        with tables.at(name):
            by_name |= named_tables({name: tables.path(name) if isinstance(value, str) else value})
    return by_name


def _weighted(parts: list[TomlTable], selections: list[Selection]) -> list[tuple[Selection, float]]:
    """Return each selection with its part's weight, or nothing if no part has one."""
    if not any("weight" in part.values for part in parts):
        return []
    weights = []
    for part in parts:
        with part.at("weight"):
            if not part.values.get("weight"):
                raise PacklakeError("Give every part a weight above 0, or give none a weight.")
            weights.append(check_number("A weight", part.values["weight"]))
    return list(zip(selections, weights, strict=True))


def _batch_size_by_part(
    parts: list[TomlTable], selections: list[Selection], sizes: list[Any], settings: Mapping[str, Any]
) -> Callable[[Bucket], int]:
    """Return a `batch_size` function from the parts' own. A bucket that several parts fill gets the smallest."""
    wanted = [size or settings.get("batch_size") or 1 for size in sizes]
    sized = settings.get("size") or any(selection._options.get("size") for selection in selections)
    shaping = {
        name: settings[name] for name in (("size", "clips") if sized else ("media", "columns")) if name in settings
    }
    filled = []
    for part, selection in zip(parts, selections, strict=True):
        with part.at(), warnings.catch_warnings():
            warnings.simplefilter("ignore", PacklakeWarning)  # the whole dataset gives them again
            filled.append({slots.bucket for slots in BaseDataset(selection, **shaping)._plan.buckets})

    def batch_size(bucket: Bucket) -> int:
        # A run that resumes on an earlier version of a lake may meet a bucket that no part fills today.
        owners = [size for size, buckets in zip(wanted, filled, strict=True) if bucket in buckets] or wanted
        return int(min(size(bucket) if callable(size) else size for size in owners))

    return batch_size
