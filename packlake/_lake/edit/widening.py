"""Adding a column to a schema, or widening one, so that it holds new values."""

from __future__ import annotations

import pyarrow as pa

from packlake._errors import PacklakeError
from packlake._lake.column_types import common_type
from packlake._lake.schema import MAX_COLUMNS, as_seen, describe_type, with_column


def widened_type(column: str, old: pa.DataType, new: pa.DataType, refusal: str) -> pa.DataType:
    """Return the type that holds a column's old values and its new ones.

    Where there is none, `refusal` is raised, with {column}, {old} and {new} filled in.
    """
    if (kind := common_type(old, new)) is None:
        raise PacklakeError(refusal.format(column=column, old=describe_type(old), new=describe_type(new)))
    return kind


def with_room_for(schema: pa.Schema, column: str, kind: pa.DataType, refusal: str) -> pa.Schema:
    """Return the schema with a column that holds values of this type, new or widened. See `widened_type`."""
    if column in schema.names:
        old = as_seen(schema.field(column)).type
        kind = widened_type(column, old, kind, refusal)
        return schema if kind == old else with_column(schema, column, kind)
    if len(schema) >= MAX_COLUMNS:
        raise PacklakeError(f"A lake holds at most {MAX_COLUMNS} columns. Put many numbers in one list column.")
    return with_column(schema, column, kind)
