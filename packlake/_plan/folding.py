"""Folding the buckets that have few rows into their neighbours, as `Buckets(min_rows=)` asks."""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

from packlake._plan.arrays import Ints

Folds = tuple[tuple[int, int, int, int, int], ...]
"""The buckets that are given up: each one's width, height and frames, and the width and height that its rows get."""


def choose_folds(shapes: Ints, rows: Ints, room: Ints, min_rows: int) -> Folds:
    """Fold the emptiest bucket into the most similar one with as many frames, until all have `min_rows` or none can go.

    Args:
        shapes: (buckets, 3): the width, height and frames of each.
        rows: (buckets,): how many selected rows each has.
        room: (buckets, 2): the greatest width and height that all of a bucket's rows may be given.
        min_rows: the fewest rows with which a bucket stays.
    """
    rows, room, homes = rows.copy(), room.copy(), np.arange(len(shapes))
    aspects, areas = shapes[:, 0] / shapes[:, 1], (shapes[:, 0] * shapes[:, 1]).astype(np.float64)
    is_open = np.ones(len(shapes), bool)
    while len(rare := np.flatnonzero(is_open & (rows < min_rows))):
        emptiest = rare[np.argmin(rows[rare])]
        is_open[emptiest] = False
        fits = (rows > 0) & (shapes[:, 2] == shapes[emptiest, 2]) & (shapes[:, :2] <= room[emptiest]).all(axis=1)
        fits[emptiest] = False
        if fits.any():
            # Quotients and square roots, unlike logarithms, round alike on every machine.
            distance = _apart(aspects, aspects[emptiest]) * np.sqrt(_apart(areas, areas[emptiest]))
            home = np.argmin(np.where(fits, distance, np.inf))
            homes[homes == emptiest] = home
            rows[home], rows[emptiest] = rows[home] + rows[emptiest], 0
            room[home] = np.minimum(room[home], room[emptiest])
    moved = np.flatnonzero(homes != np.arange(len(shapes)))
    return tuple(map(tuple, np.column_stack([shapes[moved], shapes[homes[moved], :2]]).tolist()))


def folded_sizes(folds: Folds, widths: Ints, heights: Ints, frames: Ints) -> tuple[Ints, Ints]:
    """Return the widths and heights that samples of these buckets have after folding."""
    if not folds:
        return widths, heights
    table = np.array(sorted(folds))
    known, asked = table[:, :3] @ [1 << 40, 1 << 20, 1], widths << 40 | heights << 20 | frames
    place = np.searchsorted(known, asked).clip(max=len(known) - 1)
    is_folded = known[place] == asked
    return np.where(is_folded, table[place, 3], widths), np.where(is_folded, table[place, 4], heights)


def _apart(values: NDArray[np.float64], reference: float) -> NDArray[np.float64]:
    """Return the factor, of 1 or more, by which each value differs from the reference."""
    return np.maximum(values / reference, reference / values)
