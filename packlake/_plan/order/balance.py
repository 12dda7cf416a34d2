"""Evening out the values of a column, by repeating the samples of rare ones and thinning those of common ones."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray


class Balance(NamedTuple):
    """The arguments of `Selection.balance`."""

    column: str
    power: float
    max_repeat: float


def balanced_repeats(counts: NDArray[np.float64], balance: Balance) -> NDArray[np.float64]:
    """Return how often per epoch to use the samples of each value, given how many each has.

    The epoch keeps its length. What `max_repeat` denies to the rarest values goes to the others, in proportion.
    """
    order = np.argsort(counts, kind="stable")
    rising = counts[order]
    # Rounded, because pow() may differ in its last digit between machines, and all ranks must agree.
    weights = (rising**balance.power).astype(np.float32).astype(np.float64)
    # scales[k]: the samples per unit of weight, if the k rarest values are held at the limit.
    left = rising.sum() - balance.max_repeat * (np.cumsum(rising) - rising)
    scales = left / np.cumsum(weights[::-1])[::-1]
    is_free = scales * weights / rising <= balance.max_repeat * (1 + 1e-9)
    repeats = np.empty(len(counts))
    repeats[order] = np.minimum(scales[np.argmax(is_free)] * weights / rising, balance.max_repeat)
    return repeats
