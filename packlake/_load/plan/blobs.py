"""Listing the blobs that some planned samples read."""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

from packlake._lake.store.locators import Locators, locators_from_rows
from packlake._load.plan.batch_plan import BatchPlan
from packlake._load.plan.columns import BoundColumn
from packlake._load.plan.plan import Plan


def is_video(locators: Locators) -> NDArray[np.bool_]:
    """Return which of these blobs are videos."""
    return locators["kind"] == "video"


def blobs_of(plan: BatchPlan, bound: BoundColumn) -> tuple[list[int], Locators]:
    """Return the locators of all blobs in a column, each with its row. A row may have none, one or several."""
    values = plan.values[bound.name].tolist() if bound.name and bound.holds_blobs else []
    lists = [(value or []) if bound.is_list or value is None else [value] for value in values]
    rows = [row for row, blobs in enumerate(lists) for _ in blobs]
    storages = plan.originals["storage"][rows].tolist()
    return rows, locators_from_rows(storages, [blob for blobs in lists for blob in blobs])


def media_of(plan: Plan, samples: BatchPlan) -> list[tuple[list[int], Locators]]:
    """Return `blobs_of` for each field that is read: the samples' own pictures, and then the columns of blobs."""
    pixels = [(list(range(len(samples))), samples.read_from)] if plan.reads_pixels else []
    return pixels + [blobs_of(samples, bound) for bound in plan.columns.values() if bound.holds_blobs]
