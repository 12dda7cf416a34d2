"""Mixes: several selections that form one epoch."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from packlake._errors import (
    PacklakeError,
    check_choice,
    check_number,
    check_whole,
)
from packlake._lake.selections.selection import Selection

MIX_PER = ("sample", "batch")


@dataclass(frozen=True)
class Mix:
    """Several selections that form one epoch. `mix` makes it, and `Dataset` and `export` take it."""

    parts: tuple[Selection, ...]
    """The selections, in order."""
    weights: tuple[float, ...] | None = None
    """The weight of each part; None if the parts are concatenated."""
    epoch_size: int | None = None
    """The samples of an epoch; None for what the parts hold together."""
    per: str = "sample"
    """Whether each "sample" or each "batch" is of one part."""


def mix(
    parts: Iterable[Selection | tuple[Selection, float]], *, epoch_size: int | None = None, per: str = "sample"
) -> Mix:
    """Join selections, also of different lakes. Bare ones are concatenated; with weights, each is a share of an epoch.

    Args:
        parts: selections, or (selection, weight) pairs.
        epoch_size: samples per epoch; by default what the parts hold together. A part that has more rows than its
            share goes on in the next epoch, and one that has fewer repeats them.
        per: "sample" lets the parts share batches. With "batch" each batch is of one part, and with the dataset's
            `same_bucket` each step of all ranks. Weights are shares of the samples either way.
    """
    check_choice("per", per, MIX_PER)
    given: list[Any] = list(parts) if isinstance(parts, Iterable) else []
    size = None if epoch_size is None else check_whole("epoch_size", epoch_size)
    if given and all(isinstance(part, Selection) for part in given):
        return Mix(tuple(given), None, size, per)
    if not given or not all(isinstance(p, tuple | list) and len(p) == 2 and isinstance(p[0], Selection) for p in given):
        raise PacklakeError("mix takes a list of selections, or a list of (selection, weight) pairs, and not both.")
    weights = tuple(check_number("A weight in a mix", weight) for _, weight in given)
    if not all(weights):
        raise PacklakeError("A weight in a mix must be above 0. To use none of a part, leave it out.")
    return Mix(tuple(part for part, _ in given), weights, size, per)
