"""Describing what `derive` gives a function: which keys of a batch, and the settings that shape them.

A cache stores it as JSON with each revision, because a dataset that trains from the cache need not have those settings.
"""

from __future__ import annotations

import math
from collections.abc import Collection
from typing import Any

import numpy as np
import torch
import xxhash

from packlake._load.caches.keys import Inputs
from packlake._load.column import Column
from packlake._load.plan.sample_planner import SamplePlanner
from packlake._load.stages.finish import PixelFormat
from packlake._plan.buckets import Buckets


def describe_inputs(
    plan: SamplePlanner, pixel_format: PixelFormat, given: Collection[str], *, is_cache: bool
) -> Inputs:
    """Describe these keys of a plan's batches. `given` names pixels, geometry, caption, id, columns and caches."""
    columns = {key: bound for key, bound in plan.columns.items() if key in given}
    on = "pixels" if set(given) - columns.keys() == {"pixels"} else ", ".join(sorted(given))
    inputs: Inputs = {"on": on if is_cache else "sample", "given": sorted(given)}
    if "pixels" in given or any(bound.is_picture for bound in columns.values()):
        inputs |= {"dtype": str(pixel_format.dtype).removeprefix("torch."), "normalize": _mean_and_std(pixel_format)}
    if "pixels" in given:
        inputs["media"] = (plan.settings.media or "").lower()
    if plan.audio and "audio" in given:
        inputs["audio"] = list(plan.audio)
    if "pixels" in given or columns:
        inputs["columns"] = {key: _describe_column(bound.column) for key, bound in columns.items()}
    return inputs


def _mean_and_std(pixel_format: PixelFormat) -> list[list[float]] | None:
    """Return the `normalize` that gives a format, or None for raw levels."""
    if pixel_format.dtype == torch.uint8:
        return None
    std = 1 / (255 * np.broadcast_to(pixel_format.scale, 3))
    both: list[list[float]] = (np.array([-std * pixel_format.shift, std]).round(6) + 0.0).tolist()
    return both


def _describe_column(column: Column) -> dict[str, Any]:
    """Return a column's settings as JSON values, in the form that caches have stored."""
    size = column.size
    return {
        "name": column.name and column.name.lower(),
        "default": _describe_default(column.default),
        "align": column.align,
        "size": {name: value for name, value in vars(size).items() if name != "min_rows"}
        if isinstance(size, Buckets)
        else size and list(size),
        "mode": column.mode,
        "collate": column.collate,
    }


def _describe_default(value: Any) -> Any:
    """Return a column's default as JSON, or a digest of it. An array's repr would leave most of it out."""
    if not hasattr(value, "shape"):
        is_json = math.isfinite(value) if isinstance(value, float) else isinstance(value, str | int | None)
        return value if is_json else repr(value)
    array = np.asarray(value.detach().cpu().double() if hasattr(value, "detach") else value)
    return xxhash.xxh3_64_hexdigest(repr(array.shape).encode() + array.tobytes())
