"""From a trainer's dataset file to sources, and once they are in the lake, to a recipe."""

from __future__ import annotations

import re
import unicodedata
from itertools import count
from pathlib import Path
from typing import Any

import tomlkit

from packlake._convert import musubi, sd_scripts
from packlake._convert.keys import Keys, Places, not_carried
from packlake._convert.parts import Part
from packlake._convert.sources import Source, json_in
from packlake._errors import PacklakeError, counted, listed
from packlake._lake.lake import BaseLake
from packlake._load.recipes.toml import Table, read_text, read_toml
from packlake._media.text import check_encoding

_FACTS = "id, width, height, frames, fps, duration, captions"

MADE_BY = "Made by packlake convert"
"""How every recipe of convert's begins, which is what allows it to replace one."""


class Conversion:
    """Whatever is wrong with the file is found when this is made, before anything is written."""

    def __init__(self, config: Path, root: Path | None, fps: float | None, encoding: str | None = None) -> None:
        check_encoding(encoding)
        is_json = config.suffix.lower() == ".json"
        top = Table(json_in(read_text(config), str(config)), config) if is_json else read_toml(config)
        general = Keys([top.table("general")], Places(config, root, encoding or "UTF-8"))
        general.asked.add(("", "datasets"))
        datasets = [general.below(table) for table in top.tables("datasets")]
        if not datasets:
            raise top.error("", "It has no [[datasets]]. Give the file that the trainer takes as --dataset_config.")
        is_sd = any(keys.has("subsets") for keys in datasets)
        self.config, self.trainer = config, "sd-scripts" if is_sd else "musubi-tuner"
        self._parts = list(sd_scripts.parts(datasets) if is_sd else musubi.parts(datasets, fps))
        self.not_carried = list(not_carried(top, general.asked, sd_scripts.ADVICE if is_sd else musubi.ADVICE))
        self.sources: list[Source] = []
        for part in self._parts:
            if part.repeat and part.source.rows:
                part.source = self._named(part.source)
        if not self.sources:
            raise top.error("", " ".join(["It names no file that the trainer would use.", *self.skipped]))
        self._shared: list[str] = []

    @property
    def skipped(self) -> list[str]:
        return list(dict.fromkeys(line for part in self._parts for line in part.source.skipped_lines()))

    @property
    def differences(self) -> list[str]:
        places: dict[str, list[str]] = {}
        for part in self._parts:
            for text in dict.fromkeys(part.differences):
                places.setdefault(text, []).append(part.place)
        return [*(f"{listed(names, 4)}: {text}" for text, names in places.items()), *self._shared]

    def recipe(self, lake: BaseLake, lake_path: str) -> str:
        """Once the sources are in the lake."""
        found = {id(part): self._rows(lake, part) for part in self._parts}
        for number in {part.dataset for part in self._parts}:
            sizes = [(part, len(found[id(part)])) for part in self._parts if part.dataset == number]
            sd_scripts.balance_regularisation([pair for pair in sizes if pair[1]])
        parts, fillers = [], dict[tuple[int, ...], list[Part]]()  # bucket → the parts that fill it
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
            self._shared.append("Some datasets share a bucket, and so its batches, at the smallest batch size.")
        return self._text({"lake": lake_path}, parts, self._columns(lake, parts))

    def _named(self, source: Source) -> Source:
        """Datasets that read the same files in the same way share a source."""
        if source in self.sources:
            return self.sources[self.sources.index(source)]
        own = source.origin.name if source.origin.is_dir() else source.origin.stem
        names = (f"{source.origin.parent.name}_{own}" if n == 1 else f"{own}_{n}" if n else own for n in count())
        source.name = next(name for name in names if name and all(name != other.name for other in self.sources))
        self.sources.append(source)
        return source

    def _rows(self, lake: BaseLake, part: Part) -> list[dict[str, Any]]:
        if not part.repeat:
            return []
        rows = lake.sql(f"SELECT {_FACTS} FROM samples WHERE {part.where} ORDER BY id").to_dicts()
        own = {unicodedata.normalize("NFC", f"{part.source.name}/{row['key'].strip()}") for row in part.source.rows}
        if others := [row["id"] for row in rows if row["id"] not in own]:
            part.differences.append(
                f"It also gets {counted(len(others), 'sample')} that the lake had in this source, such as {others[0]}."
            )
        if not rows:
            part.differences.append(f"It is left out: {part.source.origin} has no file that it can use.")
        return rows

    def _columns(self, lake: BaseLake, parts: list[Part]) -> dict[str, Any]:
        columns: dict[str, Any] = {}
        for name in ("control", "controls"):
            if not (having := [part for part in parts if part.source.control_column == name]):
                continue
            columns[name] = {"name": name} | having[0].control
            if any(part.control != having[0].control for part in having):
                self._shared.append(f"All controls are resized like those of {having[0].place}.")
            ratios = f"[abs(c.width / c.height / aspect - 1) FOR c IN {name if name == 'controls' else '[control]'}]"
            lacking, stretched = lake.sql(
                f"SELECT count(*) - count({name}), count(*) FILTER (list_max({ratios}) > 0.01) FROM samples "
                f"WHERE {' OR '.join(part.where for part in parts)}"
            ).row(0)
            if lacking:
                columns[name]["collate"] = "list"
            if stretched and not having[0].control:
                self._shared.append(
                    f"For {counted(stretched, 'sample')} a control of another shape is stretched, not cropped."
                )
        if any(part.is_reg for part in parts):
            columns["is_reg"] = {"name": "is_reg", "default": False}
        return columns

    def _text(self, top: dict[str, Any], parts: list[Part], columns: dict[str, Any]) -> str:
        """What all parts agree on goes to the top."""
        own = [{"sql": part.sql} | _repeat(part) | part.options for part in parts]
        for name, value in own[0].items():
            if len(own) == 1 or (name not in ("sql", "repeat") and all(other.get(name) == value for other in own)):
                top[name] = value
        own = [{name: value for name, value in options.items() if name not in top} for options in own]
        document = tomlkit.document()
        remarks = [f"Not carried over: {line}" for line in self.not_carried]
        remarks += [f"Differs: {line}" for line in self.differences]
        for line in (f"{MADE_BY} from {self.config.name} ({self.trainer}).", *remarks):
            document.add(tomlkit.comment(re.sub(r"[\x00-\x1f\x7f]", " ", line)))
        document.add(tomlkit.nl())
        document.update(_inline(top))
        if columns:
            document["columns"] = _inline(columns)
        if len(own) > 1:
            mix = tomlkit.aot()
            for part, options in zip(parts, own, strict=True):
                table = tomlkit.table()
                table.comment(part.place)
                table.update(_inline(options))
                mix.append(table)
            document["mix"] = mix
        return tomlkit.dumps(document)


def _repeat(part: Part) -> dict[str, Any]:
    return {} if part.repeat == 1 else {"repeat": part.repeat if part.repeat % 1 else int(part.repeat)}


def _inline(values: dict[str, Any]) -> dict[str, Any]:
    def inline(value: Any) -> Any:
        if not isinstance(value, dict):
            return value
        table = tomlkit.inline_table()
        table.update(_inline(value))
        return table

    return {name: inline(value) for name, value in values.items()}
