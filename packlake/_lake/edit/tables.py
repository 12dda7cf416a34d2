"""Users' tables, from memory or from a file, as Arrow."""

from __future__ import annotations

import os
import re
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa

from packlake._errors import BadSample, PacklakeError, did_you_mean, listed
from packlake._lake.column_names import clean_name
from packlake._lake.index.arrays import without_nan
from packlake._lake.schema import MAX_COLUMNS
from packlake._lake.store.storage import locate
from packlake._media.json_text import json_values
from packlake._media.text import check_encoding, decode_text


@dataclass
class UserTable:
    """A user's table as Arrow, with what Arrow cannot say about it."""

    table: pa.Table
    untyped: bool = False
    """True for a delimited file, whose cells are all still text."""
    notes: list[str] = field(default_factory=list)
    mentioned: dict[str, pa.Array] = field(default_factory=dict)
    """For each field that some JSON objects or dicts lack: which rows have it. Lacking a field is not giving null."""
    arrays: dict[str, list[Any]] = field(default_factory=dict)
    """The columns of Pillow images or of matrices, which Arrow cannot hold. In `table` they are all null."""
    packed: set[str] = field(default_factory=set)
    """The columns of locators that `annotate` has made of those."""


def named_tables(tables: Mapping[str, Any] | None) -> dict[str, pa.Table]:
    """Read the `tables=` of a query. A plain list or set becomes a table with the one column `id`."""
    from packlake._lake.edit.numbers import typed_cells

    if tables is not None and not isinstance(tables, Mapping):
        raise PacklakeError('tables must be a dict of names and tables, such as {"ignored": ["photos/1.jpg"]}.')
    named = {}
    for name, given in (tables or {}).items():
        if not isinstance(name, str) or not re.fullmatch(r"[^\W\d_]\w*", name) or name.lower() == "samples":
            raise PacklakeError(f'{name!r} cannot name a table. Use letters, digits and "_", and not "samples".')
        if isinstance(given, list | tuple | set | frozenset) and not any(isinstance(row, Mapping) for row in given):
            values = sorted(given, key=str) if isinstance(given, set | frozenset) else list(given)
            given = {"id": values or pa.array([], pa.string())}
        read = read_table(given)
        if read.arrays:
            raise PacklakeError(f"The table {name} has pictures or matrices in {listed(read.arrays)}. Leave those out.")
        columns = {
            column: typed_cells(column, read.table[column], [])
            if read.untyped and column.lower() not in ("id", "key", "source", "hash")
            else without_nan(read.table[column])
            for column in read.table.schema.names
        }
        named[name] = pa.table(columns)
    return named


def read_table(given: Any, *, header_has: str | None = None, encoding: str | None = None) -> UserTable:
    """Read a table from memory or from a file. The column `header_has` tells a header from any title above it."""
    check_encoding(encoding)
    path = os.fspath(given) if isinstance(given, str | os.PathLike) else None
    try:
        read = _from_memory(given) if path is None else _read_file(path, header_has, encoding)
        names = check_names(read.table.schema.names)
    except (BadSample, pa.ArrowException, OverflowError) as error:
        raise PacklakeError(f"{path or 'The table'} cannot be read: {error}.") from None
    read.table = read.table.rename_columns(names)
    return read


def check_names(given: Iterable[str]) -> list[str]:
    """Return the names of columns cleaned. Raises `BadSample` if two are the same in any letter case."""
    names = [clean_name(column) for column in given]
    for column, count in Counter(column.lower() for column in names).items():
        if count > 1:
            raise BadSample(f'it has {count} columns named "{column}" (in any letter case); rename one')
    return names


def records_in(values: list[Any]) -> list[Any]:
    """Return the rows of a JSON file: objects in a row, an array (perhaps wrapped), or an object of arrays."""
    if len(values) != 1 or not isinstance(values[0], list | dict):
        return values
    if isinstance(document := values[0], list):
        return document
    arrays = [value for value in document.values() if isinstance(value, list)]
    if len(arrays) == 1 and arrays[0] and all(isinstance(row, dict) for row in arrays[0]):
        is_one_row = any(
            isinstance(value, str) and re.search(r"\.[a-zA-Z]\w{1,3}$", value) for value in document.values()
        )
        return values if is_one_row else arrays[0]
    if not arrays or len(arrays) < len(document):
        return values
    if len(set(map(len, arrays))) > 1:
        raise BadSample("its arrays differ in length, so they are not the columns of one table")
    return [dict(zip(document, row, strict=True)) for row in zip(*arrays, strict=True)]


def _from_memory(given: Any) -> UserTable:
    if isinstance(given, list) and all(isinstance(row, Mapping) for row in given):
        return _from_records(given)
    if isinstance(given, Mapping):
        return _from_mapping(given)
    if type(given).__module__.startswith("pandas"):
        objects = {name: given[name].tolist() for name in given if given[name].dtype == object}
        arrays = {name: values for name, values in objects.items() if _holds_arrays(values)}
        table = pa.Table.from_pandas(given.assign(**dict.fromkeys(arrays)), preserve_index=False)
        return UserTable(table, arrays={clean_name(name): values for name, values in arrays.items()})
    return UserTable(_from_stream(given))


def _from_mapping(columns: Mapping[Any, Any]) -> UserTable:
    arrays = {name: list(values) for name, values in columns.items() if _holds_arrays(values)}
    table = {str(name): pa.nulls(len(v)) if name in arrays else _column(str(name), v) for name, v in columns.items()}
    return UserTable(pa.table(table), arrays={clean_name(str(name)): values for name, values in arrays.items()})


def _holds_arrays(values: Any) -> bool:
    """Tell whether a column has a Pillow image or an array of two axes or more for each row, by its first value."""
    if isinstance(values, list | tuple) or (isinstance(values, np.ndarray) and values.dtype == object):
        first = next((value for value in values if value is not None), None)
        return hasattr(first, "getbands") or getattr(first, "ndim", 0) >= 2
    return getattr(values, "ndim", 0) >= 3


def _from_stream(given: Any) -> pa.Table:
    if hasattr(given, "to_arrow"):
        given = given.to_arrow()
    if not hasattr(given, "__arrow_c_stream__"):
        raise BadSample(
            f"it is a {type(given).__name__}; give a data frame, a dict of lists, a list of dicts or a path"
        )
    return pa.table(given)


def _from_records(records: list[Any]) -> UserTable:
    names = Counter(name for record in records for name in record)
    if len(names) > MAX_COLUMNS:
        raise BadSample(f"its rows have {len(names):,} different fields, and the limit is {MAX_COLUMNS:,}")
    read = _from_mapping({name: [record.get(name) for record in records] for name in names})
    read.mentioned = {
        clean_name(str(name)): pa.array([name in record for record in records])
        for name, count in names.items()
        if count < len(records)
    }
    return read


def _column(name: str, values: Iterable[Any]) -> pa.Array:
    if isinstance(values, list) and {str} < set(map(type, values)) - {type(None)} <= {str, int, float}:
        values = [_as_number(name, value, number) for number, value in enumerate(values, 1)]
    if isinstance(values, list) and {bool} < (kinds := set(map(type, values)) - {type(None)}) <= {bool, int, float}:
        raise BadSample(f'"{name}" must be a list of values of one type (it has {listed(k.__name__ for k in kinds)})')
    try:
        if getattr(values, "ndim", 1) == 2:  # as embeddings come from a model: a list for each row
            values = list(np.asarray(values))
        return values if isinstance(values, pa.Array | pa.ChunkedArray) else pa.array(values)
    except (pa.ArrowException, TypeError, UnicodeError, OverflowError, RuntimeError) as error:
        raise BadSample(f'"{name}" must be a list of values of one type ({error})') from None


def _as_number(name: str, value: Any, row_number: int) -> Any:
    """Return a value of a column of numbers, in which "5.5" is a number and "n/a" is null."""
    from packlake._lake.edit.numbers import number_in

    try:
        return number_in(name, value) if isinstance(value, str) else value
    except BadSample as error:
        raise BadSample(f"in its row {row_number:,}, {error}") from None


def _read_file(name: str, header_has: str | None, encoding: str | None) -> UserTable:
    import pyarrow.parquet as pq

    from packlake._lake.edit.delimited import NoSuchColumn, read_delimited

    filesystem, path = locate(name)
    try:
        with filesystem.open(path, "rb", compression="gzip" if path.lower().endswith(".gz") else None) as file:
            data = file.read()
    except (OSError, EOFError) as error:
        raise BadSample(getattr(error, "strerror", None) or str(error)) from None
    if data.startswith(b"PAR1"):
        return UserTable(pq.read_table(pa.BufferReader(data)))
    if data.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
        raise BadSample("it is a spreadsheet or an archive; save the sheet as CSV")
    text = decode_text(data, encoding)
    del data
    if re.search(r"(?i)\.(jsonl?|ndjson)(\.gz)?$", path) or re.match(r'\s*(\[\s*)?\{\s*"', text):
        return _from_json(text)
    try:
        return UserTable(read_delimited(text, [header_has] if header_has else None), untyped=True)
    except NoSuchColumn as error:
        raise BadSample(
            f'it has no column "{header_has}".{did_you_mean(str(header_has), error.names)} Its columns are '
            f"{listed(error.names)}; --on names the one that identifies the samples"
        ) from None


def _from_json(text: str) -> UserTable:
    values = records_in(list(json_values(text)))
    if not all(isinstance(value, dict) for value in values):
        raise BadSample('each row must be a JSON object, such as {"key": "1.jpg", "score": 5.5}')
    return _from_records(values)
