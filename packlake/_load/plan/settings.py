"""The checked settings from which a dataset's plan is made."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

from packlake._lake.selections.mix import Mix
from packlake._load.catalog.counts import count_kind
from packlake._load.column import Column
from packlake._load.plan.layout import OrderSettings
from packlake._media.colour import Colour
from packlake._plan.options import Options


@dataclass(frozen=True)
class PlanSettings:
    """Those of a Dataset's arguments that decide which samples its epochs hold, and what is read of them."""

    mix: Mix
    options: Options
    """The dataset's options, which a part's own replace."""
    columns: Mapping[str, Column]
    media: str | None
    seed: int
    shuffle: bool | str
    background: Colour
    variants: int | None = None
    derived: Mapping[str, str] = field(default_factory=dict)
    """The name of each cache → its revision."""
    frozen: bool = False

    @property
    def ordering(self) -> OrderSettings:
        """The settings that put the candidates in order."""
        return OrderSettings(self.mix.weights, self.mix.epoch_size, self.mix.per, self.seed, self.shuffle, self.frozen)

    def drawn_as(self, epoch: int) -> int:
        """Return the epoch whose order, crops and captions an epoch has."""
        return 0 if self.frozen else epoch

    @property
    def by_shape(self) -> bool:
        """Whether rows are batched by the shapes of their tensors: without a size, if they are tensors or unread."""
        parts = self.mix.parts
        if any(options.size or options.clips for options in (self.options._replace(**part._options) for part in parts)):
            return False
        return self.media is None or all(count_kind(part, "media", "tensor") == len(part) for part in parts)
