"""What a trainer's dataset or subset becomes."""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from packlake._convert.sources import Source
from packlake._lake.sql.engine import literal
from packlake._plan.buckets import Buckets, assign, parse_size
from packlake._plan.clips import Clips

Row = dict[str, Any]
"""Of the lake: id, width, height, frames, fps, duration and captions."""


@dataclass(kw_only=True)
class Part(ABC):
    place: str
    """In the trainer's file."""
    dataset: int
    source: Source
    options: dict[str, Any]
    """As a recipe's part has them."""
    repeat: float
    conditions: list[str] = field(default_factory=list)
    projection: str = "*"
    control: dict[str, Any] = field(default_factory=dict)
    """The arguments of the control's `Column`."""
    is_reg: bool = False
    differences: list[str] = field(default_factory=list)

    @property
    def where(self) -> str:
        return " AND ".join([f"source = {literal(self.source.name)}", *self.conditions])

    @property
    def sql(self) -> str:
        projection = self.projection + (", true AS is_reg" if self.is_reg else "")
        return self.where if projection == "*" else f"SELECT {projection} FROM samples WHERE {self.where}"

    def buckets(self, rows: list[Row]) -> set[tuple[int, ...]]:
        """The (width, height, frames) that it may give these rows."""
        size = Buckets(**self.options["buckets"]) if "buckets" in self.options else parse_size(self.options["size"])
        sides = assign(size, *(np.array([row[name] for row in rows]) for name in ("width", "height")))
        clips = Clips(**self.options.get("clips", {"frames": 1}))
        lengths = range(1, clips.frames[-1] + 1, clips.multiple) if clips.window == "full" else clips.frames
        return {(*pair, length) for pair in set(zip(*sides, strict=True)) for length in lengths}

    @abstractmethod
    def fitted(self, rows: list[Row]) -> list[Part]:
        """The recipe's parts that give these rows what the trainer gives them; the rest goes to `differences`."""


def spelled(size: tuple[int, int]) -> str:
    return f"{size[0]}x{size[1]}"
