"""`packlake.Column`, which says how a further column of the lake enters the batch."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from packlake._errors import (
    PacklakeError,
    check_choice,
    check_flag,
)
from packlake._plan.buckets import Buckets, Size, refuse_min_rows
from packlake._plan.options import checked_options

BATCH_KEYS = ("pixels", "caption", "id", "geometry", "padding", "failed", "part", "position")
"""The keys that a batch has by itself, and that no column, cache or transform may take."""
MASK_KEY = "pixels_mask"
"""The key of the mask that a batch has with `crop="pad"`."""


@dataclass(frozen=True, init=False, eq=False)
class Column:
    """A Column says how a further column of the lake enters the batch.

    Args:
        name: the lake's column. Without one, every row gets `default`.
        default: for rows where the column is NULL: text, a number or an array. Among lists of numbers, a number fills
            a list of their length. For a picture it is a grey level from 0 (black) to 1 (white), or with the modes "P"
            and "F" the number itself.
        align: whether a picture shares the sample's crop and flip. It does unless `size` is given.
        size: a picture's own output size, to which it is scaled and centre-cropped. With `align=False` and no size it
            stays as it is.
        mode: "RGB" gives three channels, normalised like `pixels`. The others give one: "L" the brightness from 0 to 1,
            where transparent is 0; "A" the opacity from 0 to 1; "P" class numbers as int64, resized by the nearest
            pixel; and "F" a grey picture's own numbers, such as depths, as float32.
        collate: "stack" makes one tensor; "pad" does so for tensors of different lengths, and adds `NAME_mask`; "list"
            gives a list. By default numbers, tensors and pictures of a common size are stacked, and the rest is listed.
    """

    name: str | None
    default: Any
    align: bool
    size: Buckets | tuple[int, int] | None
    mode: str
    collate: str | None

    def __init__(
        self,
        name: str | None = None,
        *,
        default: Any = None,
        align: bool | None = None,
        size: Size | Buckets | None = None,
        mode: str = "RGB",
        collate: str | None = None,
    ) -> None:
        if not isinstance(name, str) and (name is not None or default is None):
            raise PacklakeError("A Column needs the name of a column of the lake, or a default to use as a constant.")
        refuse_min_rows(size, "a Column")
        if align and size is not None:
            raise PacklakeError(f'Column "{name}" cannot both share the sample\'s crop (align) and have its own size.')
        check_choice("mode", mode, ("RGB", "L", "A", "P", "F"))
        check_choice("collate", collate, (None, "stack", "pad", "list"))
        vars(self).update(
            name=name,
            default=default,
            align=size is None if align is None else check_flag("align", align),
            size=checked_options({"size": size})["size"],
            mode=mode,
            collate=collate,
        )


def checked_columns(columns: Iterable[str | Column] | Mapping[str, str | Column] | None) -> dict[str, Column]:
    """Return a Dataset's `columns`, in any of its forms, as a `Column` for each key of the batch."""
    if isinstance(columns, str | Column):
        columns = [columns]
    pairs = (
        columns.items() if isinstance(columns, Mapping) else ((None, listed_column) for listed_column in columns or ())
    )
    checked = {}
    for key, given in pairs:
        column = given if isinstance(given, Column) else Column(given)
        name = key or column.name
        if not isinstance(name, str):
            raise PacklakeError('A constant needs a name in the batch: columns={"negative": Column(default="…")}.')
        if name in BATCH_KEYS:
            raise PacklakeError(
                f'The batch already has "{name}". Give it another name: columns={{"my_{name}": "{name}"}}.'
            )
        checked[name] = column
    for name, column in checked.items():
        if column.collate == "pad" and f"{name}_mask" in checked:
            raise PacklakeError(
                f'"{name}_mask" is the name of the mask that padding "{name}" adds. Rename one of them.'
            )
    return checked
