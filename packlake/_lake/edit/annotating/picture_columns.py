"""The columns of pictures and matrices in a table that is given to `annotate`."""

from __future__ import annotations

import json
import os
from collections.abc import Collection, Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa
from PIL import Image

from packlake._errors import BadSample, PacklakeError, listed
from packlake._lake.column_names import find_column, user_column
from packlake._lake.column_types import is_list
from packlake._lake.edit.computations.columns import receipt_column
from packlake._lake.edit.pictures import (
    ColumnPacks,
    Size,
    is_matrix,
    is_wide,
    locator_column,
    picture_blob,
    picture_size,
    tensor_blob,
)
from packlake._lake.edit.tables import UserTable
from packlake._lake.index.snapshot import Snapshot
from packlake._lake.schema import LOCATOR, seen_schema
from packlake._lake.sql.engine import connect
from packlake._lake.sql.quoting import literal, quote
from packlake._lake.store.blobs import Blob
from packlake._lake.store.pack_file import MAX_BLOB_BYTES
from packlake._lake.store.packs import SealedPack
from packlake._lake.store.storage import locate


def pack_columns(
    given: UserTable, pictures: Collection[str], lake: Snapshot, keys: pa.Table, folder: str, packer: ColumnPacks
) -> tuple[UserTable, list[SealedPack]]:
    """Write a table's pictures and wide matrices to packs. Return it with locators or lists for them, and the packs.

    Args:
        pictures: the columns whose arrays, bytes or paths are pictures, whatever their size.
        keys: the column that says which sample a row belongs to, under the lake's name.
        folder: where paths start.
    """
    table, notes = given.table, list(given.notes)
    named = {_spelled(name, table.schema.names) for name in pictures}
    columns: dict[str, Any] = {name: table[name].to_pylist() for name in named} | given.arrays
    placed = {}
    for name, values in columns.items():
        kind = "image" if name in named else _kind_of(name, values, lake, keys)
        if kind == "lists":
            table = table.set_column(table.schema.get_field_index(name), name, _as_lists(name, values))
            continue
        if kind == "tensor" and all(picture_size(value) for value in values if is_matrix(value)):
            notes.append(f'"{name}" holds tensors. For pictures, which follow the crop, use pictures=["{name}"].')
        placed[name] = [packer.add(blob, name) for blob in _blobs(name, values, kind, keys[0], folder)]
    sealed = packer.seal()
    for name, locators in placed.items():
        table = table.set_column(table.schema.get_field_index(name), name, locator_column(locators))
    return replace(given, table=table, notes=notes, arrays={}, packed=set(placed)), sealed


def stored_kind(lake: Snapshot, name: str, *, computed_as: tuple[str, str] | None = None) -> str | None:
    """Return what a column holds so far: "lists", the kind of one of its blobs, or None if that is still open.

    With `computed_as`, a computation's name and revision, only the blobs that are its results count.
    """
    if (column := find_column(name, lake.schema.names)) is None:
        return None
    if (kind := seen_schema(lake.schema).field(column).type) != LOCATOR:
        return "lists" if is_list(kind) else None
    receipts, condition = list[str](), f"{quote(column)} IS NOT NULL"
    if computed_as and (receipt := receipt_column(computed_as[0])) in lake.schema.names:
        receipts.append(receipt)
        condition += f" AND starts_with({quote(receipt)}, {literal('[' + json.dumps(computed_as[1]))})"
    with connect(lake, reveal=receipts, frugal=True) as db:
        found = db.sql(f"SELECT {quote(column)}.kind FROM samples WHERE {condition} LIMIT 1").fetchall()
    return next((kind for (kind,) in found), None)


def _spelled(name: object, names: list[str]) -> str:
    if not (column := find_column(str(name), names)):
        raise PacklakeError(f'pictures names "{name}", which the table does not have. Its columns: {listed(names)}.')
    return column


def _kind_of(name: str, values: list[Any], lake: Snapshot, keys: pa.Table) -> str:
    """Decide how a column of arrays is stored: as "image", as "tensor" or as "lists"."""
    if any(isinstance(value, Image.Image) for value in values):
        return "image"
    if (stored := stored_kind(lake, user_column(name))) in ("lists", "image", "tensor"):
        return stored
    sizes = _sizes_of_samples(lake, keys)
    pairs = [(value, sizes[key]) for key, value in zip(keys[0].to_pylist(), values, strict=True) if key in sizes]
    if (fitting := [picture_size(value) == size for value, size in pairs if is_matrix(value)]) and all(fitting):
        return "image"
    return "tensor" if any(is_wide(value) for value in values if is_matrix(value)) else "lists"


def _sizes_of_samples(lake: Snapshot, keys: pa.Table) -> dict[Any, Size]:
    on = quote(keys.schema.names[0])
    with connect(lake, {"_keys": keys}, frugal=True) as db:
        rows = db.sql(f"SELECT {on}, width, height FROM samples SEMI JOIN _keys USING ({on})").fetchall()
    return {key: (width, height) for key, width, height in rows}


def _blobs(name: str, values: list[Any], kind: str, keys: pa.ChunkedArray, folder: str) -> Iterator[Blob | None]:
    for key, value in zip(keys, values, strict=True):
        try:
            if value is None or (isinstance(value, str) and not value.strip()):
                yield None
            elif kind == "tensor":
                yield tensor_blob(value)
            else:
                yield picture_blob(_read(value, folder) if isinstance(value, str | os.PathLike) else value)
        except BadSample as error:
            raise PacklakeError(f'The "{name}" of "{key}" cannot be stored: {error}. Nothing was changed.') from None


def _read(written: str | os.PathLike[str], folder: str) -> bytes:
    text = os.path.expanduser(written).strip()
    filesystem, path = locate(text if "://" in text else os.path.join(folder, text))
    try:
        with filesystem.open(path, "rb") as file:
            data: bytes = file.read(min(filesystem.size(path) or MAX_BLOB_BYTES, MAX_BLOB_BYTES) + 1)
    except OSError as error:
        raise BadSample(f"{path} cannot be read ({error.strerror or error})") from None
    return data


def _as_lists(name: str, values: list[Any]) -> pa.Array:
    def nested(value: Any) -> Any:
        if hasattr(value, "detach"):
            value = (value.float() if value.is_floating_point() and value.element_size() < 4 else value).detach().cpu()
        return [nested(row) for row in np.asarray(value)] if is_matrix(value) else value

    try:
        return pa.array([nested(value) for value in values])
    except (pa.ArrowException, TypeError, ValueError) as error:
        raise PacklakeError(f'"{name}" must be a list of values of one type ({error}).') from None
