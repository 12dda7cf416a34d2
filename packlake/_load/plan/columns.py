"""Binding each `Column` to what the selected rows hold, so that a bad one fails before the first batch."""

from __future__ import annotations

from collections.abc import Sequence
from difflib import SequenceMatcher
from numbers import Integral, Real
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from packlake._errors import (
    PacklakeError,
    check_number,
    counted,
    did_you_mean,
    listed,
)
from packlake._lake.column_names import find_column
from packlake._lake.column_types import is_list, is_number
from packlake._lake.schema import BUILT_IN, is_locator, visible
from packlake._load.catalog.catalog import Catalog
from packlake._load.catalog.counts import count_kind
from packlake._load.column import Column


class BoundColumn(NamedTuple):
    """A Column, with what the selected rows turn out to hold."""

    column: Column
    name: str | None
    """The lake's spelling of its name, or None if every row gets the default."""
    holds: str
    """"whole" or "real" (numbers or lists of them), "tensor", "image", "video" (perhaps with images) or any "value"."""
    is_list: bool
    """Whether a row has a list of blobs."""
    collate: str | None
    default_length: int | None = None
    """How often a default that is one number is repeated, where it stands for a list."""

    @property
    def is_picture(self) -> bool:
        """Whether it holds images or videos."""
        return self.holds in ("image", "video")

    @property
    def holds_blobs(self) -> bool:
        """Whether its values have to be read from storage."""
        return self.holds in ("image", "video", "tensor")

    @property
    def is_ragged(self) -> bool:
        """Whether its values may have another shape in each bucket."""
        return self.holds in ("video", "tensor") or (self.is_picture and self.column.align)


def bind_column(key: str, column: Column, catalogs: Sequence[Catalog]) -> BoundColumn:
    """Find out what a column holds in these parts. What could fail at a later batch for lack of a value fails here.

    `key` is the column's name in the batch.
    """
    schemas = [catalog.selection._rows.schema for catalog in catalogs]
    spellings = [find_column(column.name, visible(schema)) if column.name else None for schema in schemas]
    having = [(catalog, name) for catalog, name in zip(catalogs, spellings, strict=True) if name]
    if not having:
        known = list(dict.fromkeys(name for schema in schemas for name in visible(schema)))
        if column.default is None:
            hint = did_you_mean(column.name or "", known)
            raise PacklakeError(f'Column "{column.name}" is not in this lake.{hint} Columns: {listed(known, 40)}.')
        if column.name and (hint := did_you_mean(column.name, _mistakable(column.name, known))):
            raise PacklakeError(
                f'Column "{column.name}" is not in this lake.{hint} To give every row the default, leave out the '
                f'name: columns={{"{key}": Column(default=…)}}.'
            )
        if column.mode == "RGB" and column.size is None:
            return BoundColumn(column, None, "value", False, column.collate)
        _check_picture_default(key, column)
        return BoundColumn(column, None, "image", False, column.collate)
    types = [catalog.selection._rows.schema.field(name).type for catalog, name in having]
    holds = _holds(key, types, having)
    listed_blobs = is_locator(types[0]) and is_list(types[0])
    bound = BoundColumn(column, having[0][1], holds, listed_blobs, column.collate)
    if bound.is_picture:
        if column.default is not None:
            _check_picture_default(key, column)
        if holds == "video" and column.mode in ("P", "F"):
            raise PacklakeError(
                f'Column "{key}" holds videos, and mode="{column.mode}" reads only images. Use mode="L", or attach '
                "the numbers as tensors."
            )
        if holds == "video" and not all(catalog.options.clips for catalog, _ in having):
            raise PacklakeError(f'Column "{key}" holds videos, so the dataset needs clips=.')
    elif column.size is not None or column.mode != "RGB":
        hint = " derive and annotate store arrays as pictures with pictures=." * (holds == "tensor")
        raise PacklakeError(f'Column "{key}" holds no pictures, so it cannot have a size or a mode.{hint}')
    if column.collate is None:
        uneven = listed_blobs or (bound.is_picture and not column.align and not isinstance(column.size, tuple))
        bound = bound._replace(collate="list" if uneven or (holds == "value" and column.default is None) else None)
    is_stacked = holds in ("real", "whole") and bound.collate != "list"
    if is_stacked and is_list(types[0]) and isinstance(column.default, Real):
        bound = bound._replace(default_length=1 if bound.collate == "pad" else _first_length(having))
    # A list can be empty or hold None, and a real number can be NaN.
    tolerant = bound.collate == "list" or listed_blobs or all(map(pa.types.is_floating, types))
    if column.default is None and not tolerant:
        lacking = sum(len(catalog.selection) for catalog, name in zip(catalogs, spellings, strict=True) if not name)
        if lacking := lacking + sum(catalog.count_null(name) for catalog, name in having):
            raise PacklakeError(
                f'Column "{column.name}" is NULL in {counted(lacking, "selected row")}. Give it a default, as in '
                f'Column("{column.name}", default=0), or select with "{column.name} IS NOT NULL".'
            )
    return bound


def _first_length(having: list[tuple[Catalog, str]]) -> int | None:
    """Return the length of some list in a column, or None if no selected row has one."""
    for catalog, name in having:
        for batch in catalog.selection._rows.scan([name]):
            if is_list(batch[name].type) and (length := pc.max(pc.list_value_length(batch[name])).as_py()):
                return int(length)
    return None


def _mistakable(name: str, known: list[str]) -> list[str]:
    """Return the columns that a name may be a slip for.

    Every lake has the built-in ones, so those must be closer: "weight" is no slip for "height".
    """
    return [other for other in known if other not in BUILT_IN or SequenceMatcher(None, name, other).ratio() > 0.85]


def _check_picture_default(key: str, column: Column) -> None:
    what, default = f'The default of the picture column "{key}"', column.default
    if column.mode not in ("P", "F"):
        check_number(what, default, most=1)
    elif not isinstance(default, Integral if column.mode == "P" else Real):
        raise PacklakeError(f"{what} must be a {'whole ' * (column.mode == 'P')}number, not {default!r}.")


def _holds(key: str, types: list[pa.DataType], having: list[tuple[Catalog, str]]) -> str:
    """Return `BoundColumn.holds` for a column that has these types in the parts that are `having` it."""
    if not any(map(is_locator, types)):
        scalars = [kind.value_type if is_list(kind) else kind for kind in types]
        if not all(is_number(kind) or pa.types.is_boolean(kind) for kind in scalars):
            return "value"
        return "real" if any(pa.types.is_floating(kind) or pa.types.is_decimal(kind) for kind in scalars) else "whole"
    if len({(is_locator(kind), is_list(kind)) for kind in types}) == 1:
        kinds = [
            kind
            for kind in ("tensor", "video", "image")
            if any(count_kind(catalog.selection, name, kind) for catalog, name in having)
        ]
        if "tensor" not in kinds or len(kinds) == 1:
            return next(iter(kinds), "image")
    raise PacklakeError(f'Column "{key}" holds different kinds of thing in different rows. Select rows of one kind.')
