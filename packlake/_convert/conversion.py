"""Turning a trainer's dataset file into sources, and into a recipe once those are in the lake."""

from __future__ import annotations

import re
import unicodedata
from itertools import count
from pathlib import Path
from typing import Any

import tomlkit

from packlake._convert import musubi, sd_scripts
from packlake._convert.config import ConfigTable, PathResolver, not_carried
from packlake._convert.recipe_part import RecipePart
from packlake._convert.sources import TrainerSource, parse_json_object
from packlake._errors import PacklakeError, counted, listed
from packlake._lake.lake import BaseLake
from packlake._load.recipes.toml import TomlTable, read_text, read_toml
from packlake._media.text import check_encoding

_FACTS = "id, width, height, frames, fps, duration, captions"

MADE_BY = "Made by packlake convert"
"""How every recipe of convert's begins, which is what allows it to replace one."""


class Conversion:
    """One trainer's dataset file, read into the sources to ingest and the parts of a recipe.

    Whatever is wrong with the file is found when this is made, before anything is written.
    """

    def __init__(self, config: Path, root: Path | None, fps: float | None, encoding: str | None = None) -> None:
        check_encoding(encoding)
        is_json = config.suffix.lower() == ".json"
        top = TomlTable(parse_json_object(read_text(config), str(config)), config) if is_json else read_toml(config)
        general = ConfigTable([top.table("general")], PathResolver(config, root, encoding or "UTF-8"))
        general.asked.add(("", "datasets"))
        datasets = [general.below(table) for table in top.tables("datasets")]
        if not datasets:
            raise top.error("", "It has no [[datasets]]. Give the file that the trainer takes as --dataset_config.")
        is_sd = any(dataset.has("subsets") for dataset in datasets)
        self.config, self.trainer = config, "sd-scripts" if is_sd else "musubi-tuner"
        self._parts = list(sd_scripts.read_parts(datasets) if is_sd else musubi.read_parts(datasets, fps))
        self.not_carried = list(not_carried(top, general.asked, sd_scripts.ADVICE if is_sd else musubi.ADVICE))
        self.sources: list[TrainerSource] = []
        for part in self._parts:
            if part.repeat and part.source.rows:
                part.source = self._registered(part.source)
        if not self.sources:
            raise top.error("", " ".join(["It names no file that the trainer would use.", *self.skipped]))
        self._differences_of_all: list[str] = []

    @property
    def skipped(self) -> list[str]:
        """The sentences that name the files which the trainer would not use either."""
        return list(dict.fromkeys(line for part in self._parts for line in part.source.skipped_lines()))

    @property
    def differences(self) -> list[str]:
        """The sentences that say where the recipe's samples differ from the trainer's. `recipe` adds to them."""
        places: dict[str, list[str]] = {}
        for part in self._parts:
            for text in dict.fromkeys(part.differences):
                places.setdefault(text, []).append(part.place)
        return [*(f"{listed(names, 4)}: {text}" for text, names in places.items()), *self._differences_of_all]

    def recipe(self, lake: BaseLake, lake_path: str) -> str:
        """Return the text of the recipe. Call it once, when the sources are in the lake."""
        found = {id(part): self._rows(lake, part) for part in self._parts}
        for number in {part.dataset for part in self._parts}:
            sizes = [(part, len(found[id(part)])) for part in self._parts if part.dataset == number]
            sd_scripts.balance_regularisation([pair for pair in sizes if pair[1]])
        parts, fillers = [], dict[tuple[int, ...], list[RecipePart]]()  # bucket → the parts that fill it
        for whole in self._parts:
            for part in whole.fitted(found[id(whole)]) if whole.repeat and found[id(whole)] else ():
                parts.append(part)
                for bucket in part.buckets(found[id(whole)]):
                    fillers.setdefault(bucket, []).append(part)
        if not parts:
            raise PacklakeError(" ".join([f"{self.config} gives no samples.", *self.differences]))
        if any("clips" in part.options for part in parts):  # images then come as clips of one frame
            for part in parts:
                part.options.setdefault("clips", 1)
        shared = [sharing for sharing in fillers.values() if len({part.dataset for part in sharing}) > 1]
        if any(part.options["batch_size"] > 1 for sharing in shared for part in sharing):
            self._differences_of_all.append(
                "Some datasets share a bucket, and so its batches, at the smallest batch size."
            )
        return self._text({"lake": lake_path}, parts, self._columns(lake, parts))

    def _registered(self, source: TrainerSource) -> TrainerSource:
        """Give a source a free name and list it. Datasets that read the same files in the same way share one."""
        if source in self.sources:
            return self.sources[self.sources.index(source)]
        stem = source.origin.name if source.origin.is_dir() else source.origin.stem
        names = (f"{source.origin.parent.name}_{stem}" if n == 1 else f"{stem}_{n}" if n else stem for n in count())
        source.name = next(name for name in names if name and all(name != other.name for other in self.sources))
        self.sources.append(source)
        return source

    def _rows(self, lake: BaseLake, part: RecipePart) -> list[dict[str, Any]]:
        """Return the lake's rows for a part, and note any that its source does not list."""
        if not part.repeat:
            return []
        rows = lake.sql(f"SELECT {_FACTS} FROM samples WHERE {part.where} ORDER BY id").to_dicts()
        listed_ids = {
            unicodedata.normalize("NFC", f"{part.source.name}/{row['key'].strip()}") for row in part.source.rows
        }
        if others := [row["id"] for row in rows if row["id"] not in listed_ids]:
            part.differences.append(
                f"It also gets {counted(len(others), 'sample')} that the lake had in this source, such as {others[0]}."
            )
        if not rows:
            part.differences.append(f"It is left out: {part.source.origin} has no file that it can use.")
        return rows

    def _columns(self, lake: BaseLake, parts: list[RecipePart]) -> dict[str, Any]:
        """Return the recipe's `columns`: the controls, and the flag of regularisation images."""
        columns: dict[str, Any] = {}
        for name in ("control", "controls"):
            if not (having := [part for part in parts if part.source.control_column == name]):
                continue
            columns[name] = {"name": name} | having[0].control
            if any(part.control != having[0].control for part in having):
                self._differences_of_all.append(f"All controls are resized like those of {having[0].place}.")
            ratios = f"[abs(c.width / c.height / aspect - 1) FOR c IN {name if name == 'controls' else '[control]'}]"
            lacking, stretched = lake.sql(
                f"SELECT count(*) - count({name}), count(*) FILTER (list_max({ratios}) > 0.01) FROM samples "
                f"WHERE {' OR '.join(part.where for part in parts)}"
            ).row(0)
            if lacking:
                columns[name]["collate"] = "list"
            if stretched and not having[0].control:
                self._differences_of_all.append(
                    f"For {counted(stretched, 'sample')} a control of another shape is stretched, not cropped."
                )
        if any(part.is_reg for part in parts):
            columns["is_reg"] = {"name": "is_reg", "default": False}
        return columns

    def _text(self, top: dict[str, Any], parts: list[RecipePart], columns: dict[str, Any]) -> str:
        """Return the recipe as TOML. What all parts agree on goes to the top."""
        tables = [{"sql": part.sql} | _repeat(part) | part.options for part in parts]
        for name, value in tables[0].items():
            if len(tables) == 1 or (
                name not in ("sql", "repeat") and all(other.get(name) == value for other in tables)
            ):
                top[name] = value
        tables = [{name: value for name, value in options.items() if name not in top} for options in tables]
        document = tomlkit.document()
        remarks = [f"Not carried over: {line}" for line in self.not_carried]
        remarks += [f"Differs: {line}" for line in self.differences]
        for line in (f"{MADE_BY} from {self.config.name} ({self.trainer}).", *remarks):
            document.add(tomlkit.comment(re.sub(r"[\x00-\x1f\x7f]", " ", line)))
        document.add(tomlkit.nl())
        document.update(_inline(top))
        if columns:
            document["columns"] = _inline(columns)
        if len(tables) > 1:
            mix = tomlkit.aot()
            for part, options in zip(parts, tables, strict=True):
                table = tomlkit.table()
                table.comment(part.place)
                table.update(_inline(options))
                mix.append(table)
            document["mix"] = mix
        return tomlkit.dumps(document)


def _repeat(part: RecipePart) -> dict[str, Any]:
    return {} if part.repeat == 1 else {"repeat": part.repeat if part.repeat % 1 else int(part.repeat)}


def _inline(values: dict[str, Any]) -> dict[str, Any]:
    """Return the values with each dict as a TOML table of one line."""

    def inline(value: Any) -> Any:
        if not isinstance(value, dict):
            return value
        table = tomlkit.inline_table()
        table.update(_inline(value))
        return table

    return {name: inline(value) for name, value in values.items()}
