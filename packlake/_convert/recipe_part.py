"""The part of a recipe's mix that a trainer's dataset or subset becomes."""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from packlake._convert.sources import TrainerSource
from packlake._lake.sql.quoting import literal
from packlake._plan.buckets import Buckets, assign_buckets, parse_size
from packlake._plan.clips import Clips

SampleFacts = dict[str, Any]
"""A row of the lake with id, width, height, frames, fps, duration and captions."""


@dataclass(kw_only=True)
class RecipePart(ABC):
    """One dataset or subset of a trainer, as a selection with the options of a `Dataset`."""

    place: str
    """Where it stands in the trainer's file."""
    dataset: int
    """The number of its dataset in that file."""
    source: TrainerSource
    options: dict[str, Any]
    """Its options, as a recipe spells them."""
    repeat: float
    conditions: list[str] = field(default_factory=list)
    projection: str = "*"
    control: dict[str, Any] = field(default_factory=dict)
    """The arguments of the control's `Column`."""
    is_reg: bool = False
    """Whether it holds regularisation images."""
    differences: list[str] = field(default_factory=list)
    """Sentences that say where its samples differ from the trainer's."""

    @property
    def where(self) -> str:
        """The SQL condition that chooses its rows."""
        return " AND ".join([f"source = {literal(self.source.name)}", *self.conditions])

    @property
    def sql(self) -> str:
        """Its `sql` in the recipe: the condition, or a whole query if it changes or adds columns."""
        projection = self.projection + (", true AS is_reg" if self.is_reg else "")
        return self.where if projection == "*" else f"SELECT {projection} FROM samples WHERE {self.where}"

    def buckets(self, rows: list[SampleFacts]) -> set[tuple[int, ...]]:
        """Return each (width, height, frames) that it may give these rows."""
        size = Buckets(**self.options["buckets"]) if "buckets" in self.options else parse_size(self.options["size"])
        sides = assign_buckets(size, *(np.array([row[name] for row in rows]) for name in ("width", "height")))
        clips = Clips(**self.options.get("clips", {"frames": 1}))
        lengths = range(1, clips.frames[-1] + 1, clips.multiple) if clips.window == "full" else clips.frames
        return {(*pair, length) for pair in set(zip(*sides, strict=True)) for length in lengths}

    @abstractmethod
    def fitted(self, rows: list[SampleFacts]) -> list[RecipePart]:
        """Return the parts that give these rows what the trainer gives them. What they cannot goes to `differences`."""


def size_text(size: tuple[int, int]) -> str:
    """Return a size as "WIDTHxHEIGHT"."""
    return f"{size[0]}x{size[1]}"
