"""Describing a dataset's order in a state, making its catalogs again, and matching their candidates with today's."""

from __future__ import annotations

import copy
import inspect
import json
from collections.abc import Iterable, Iterator
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import xxhash

from packlake._errors import PacklakeError, StorageFailure
from packlake._lake.selections.selection import Selection
from packlake._load.catalog.blocks import Blocks
from packlake._load.catalog.catalog import Catalog
from packlake._load.catalog.shapes import ShapeCatalog
from packlake._load.changes.selections import Description, SelectionFinder, describe_selection
from packlake._load.plan.plan import Plan
from packlake._plan.arrays import Ints
from packlake._plan.buckets import Buckets
from packlake._plan.clips import Clips
from packlake._plan.options import Options
from packlake._plan.order.balance import Balance
from packlake._plan.order.continued.progress import match_windows

_described: WeakKeyDictionary[Plan, str] = WeakKeyDictionary()


class LostRows(PacklakeError):
    """Rows that a run has gone through cannot be listed again, so it is unknown which of them it has seen."""


def describe_plan(plan: Plan) -> Description:
    """Return all that decides a plan's order, as JSON values whose size does not depend on the rows."""
    if plan not in _described:
        parts = [_describe_part(plan, number) for number in range(len(plan.parts))]
        _described[plan] = json.dumps({"ordering": plan.settings.ordering._asdict(), "parts": parts})
    return json.loads(_described[plan])


def _describe_part(plan: Plan, number: int) -> Description:
    catalog = plan.parts[number].catalog
    selection, options = catalog.selection, catalog.options
    settings = {
        "size": _arguments(options.size) if isinstance(options.size, Buckets) else options.size,
        "clips": options.clips and _arguments(options.clips),
        "pad": options.crop == "pad",
        "borders": catalog.borders,
        "repeat": selection._repeat != 1 and selection._repeat,
        "repeat_column": selection._repeat_column,
        "balance": selection._balance,
        "followers": catalog.video_columns,
        "folds": catalog.folds,
        "tensors": isinstance(catalog, ShapeCatalog) and {"columns": catalog.tensor_columns},
    }
    pairs = (pair for slots in plan.buckets for pair in zip(slots.pools, slots.quotas, strict=True))
    return {
        "selection": describe_selection(selection),
        "ids": selection._facts["digest"],
        "settings": {name: value for name, value in settings.items() if value},
        "entries": _digest(catalog),
        "samples": sum(quota for pool, quota in pairs if pool.part == number),
        **({"left_out": sum(catalog.left_out.values())} if catalog.left_out else {}),
        **({"blocks": [plan.stored_in(plan.parts[number]), plan.blocks[number].digest]} if plan.blocks else {}),
    }


def _arguments(value: Buckets | Clips) -> dict[str, Any]:
    """Return the arguments that make a value again, without those that are defaults."""
    parameters = inspect.signature(type(value)).parameters
    return {name: given for name, given in vars(value).items() if given != parameters[name].default}


def _digest(catalog: Catalog) -> str:
    """Return a name for a catalog's candidates and pools. The repeat of the whole part is left out."""
    times = catalog.selection._repeat
    pools = [(str(pool.bucket), pool.size, f"{pool.demand / times:.6g}", pool.group) for pool in catalog.pools(0)]
    return xxhash.xxh3_64_hexdigest(json.dumps([catalog.digest, pools]).encode())


def find_catalog(part: Description, seed: int, finder: SelectionFinder) -> Catalog:
    """Return the catalog of a described part, exactly as it was, or raise `LostRows`."""
    described, reason = part["selection"], "They no longer have the same buckets, windows, repeats or blocks."
    try:
        for catalog in _catalogs(finder.with_ids(described, part["ids"]), part["settings"]):
            if _is_described(catalog, part, seed):
                return catalog
    except StorageFailure:
        raise
    except PacklakeError as error:
        reason = str(error).split(" Use a tag")[0]
    raise LostRows(
        f"To know what this run has seen, it needs the rows that it selected from version {described['version']} of "
        f'{described["root"]}. {reason} Without them, on_change="next_epoch" gives up the rest of the epoch.'
    )


def is_at_hand(part: Description, seed: int, selections: Iterable[Selection]) -> bool:
    """Return whether one of these selections gives a described part's catalog, which then needs no earlier version."""
    same = (selection for selection in selections if selection._facts["digest"] == part["ids"])
    return any(_is_described(catalog, part, seed) for catalog in _catalogs(same, part["settings"]))


def _is_described(catalog: Catalog, part: Description, seed: int) -> bool:
    column, blocks = part.get("blocks", (None, None))
    return _digest(catalog) == part["entries"] and not (blocks and Blocks(catalog, column, seed).digest != blocks)


def _catalogs(selections: Iterator[Selection], settings: Description) -> Iterator[Catalog]:
    """Yield the catalog that each selection gives with a described part's settings, if it has their columns."""
    size, clips, column, balance = map(settings.get, ("size", "clips", "repeat_column", "balance"))
    options = Options(
        size=Buckets(**size) if isinstance(size, dict) else size and (size[0], size[1]),
        crop="pad" if settings.get("pad") else "center",
        flip=False,
        captions=None,
        clips=Clips(**clips) if clips else None,
        trim_borders="borders" in settings,
    )
    video_columns, tensors = settings.get("followers", ()), settings.get("tensors")
    shaped = [(key, name, padded) for key, name, padded in tensors["columns"]] if tensors else []
    needed = {column, balance and balance[0], *video_columns, *(name for _, name, _ in shaped)} - {None}
    needed |= set(settings.get("borders", ()))
    for same_rows in selections:
        if needed <= set(same_rows._rows.schema.names):
            selection = copy.copy(same_rows)
            selection._rows  # noqa: B018 (a copy finds its result in the cache folder by itself)
            selection._repeat, selection._repeat_column = settings.get("repeat", 1.0), column
            selection._balance = Balance(*balance) if balance else None
            folds = tuple(map(tuple, settings.get("folds", ())))
            yield (
                ShapeCatalog(selection, options, shaped)
                if tensors
                else Catalog(selection, options, video_columns, folds)
            )


def match_rows(selection: Selection, other: Selection, rows: Ints | None = None) -> Ints:
    """Return where in `other` each row of a selection lies, or -1. Only these `rows` are sought, if any are named."""
    if selection._facts["digest"] == other._facts["digest"]:
        return np.arange(len(selection))
    ids, others = (side._rows.ids().cast(pa.large_string()) for side in (selection, other))
    indexes = pc.index_in(others, ids if rows is None else ids.take(rows)).fill_null(-1).to_numpy()
    places, matched = np.full(len(selection), -1), np.flatnonzero(indexes >= 0)
    places[indexes[matched] if rows is None else rows[indexes[matched]]] = matched
    pa.default_memory_pool().release_unused()
    return places


def match_candidates(catalog: Catalog, other: Catalog, rows: Ints) -> Ints:
    """Return the candidate of `other` that each candidate stands for, or -1. `rows` is what `match_rows` gave."""
    rows_in_other, others = rows[catalog.candidates["row"]], other.candidates["row"].astype(np.int64)
    if other.options.clips:
        return match_windows(rows_in_other, _windows(catalog), others, _windows(other))
    candidates = np.full(len(other.selection) + 1, -1)
    candidates[others] = np.arange(len(others))
    return candidates[rows_in_other]


def _windows(catalog: Catalog) -> Ints:
    """Return one number for each candidate's window: its start, and in the low 16 bits its length."""
    pools = catalog.pools(0)
    frames = np.repeat([pool.bucket.frames for pool in pools], [pool.size for pool in pools])
    return catalog.candidates["start"].astype(np.int64).clip(min=0) << 16 | frames
