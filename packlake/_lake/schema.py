"""The columns of the stored format, and the marks by which a column holds blobs, vectors or computed values."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any

import pyarrow as pa

from packlake._lake.column_types import is_float_list, is_list

FORMAT_VERSION = 3
"""The highest stored format that this release knows. A lake has the lowest that its locators allow."""
MAX_COLUMNS = 1000

# Field metadata. A blob column holds a locator or a list of them; a computed one is emptied when the media changes.
BLOB, COMPUTED = b"packlake.blob", b"packlake.computed"
COMPUTED_BY = b"packlake.computedBy"
"""The name of the computation that owns a computed column; without it, the column's own name."""
COMPUTED_WITH = b"packlake.computedWith"
"""The command that runs that computation."""
FILLS = b"packlake.fills"
"""The column of text whose empty cells get this computed column's values. They are emptied together."""
VECTOR = b"packlake.vector"
"""A column of locators with this mark is one of lists of numbers, which lie in packs. It is "float" or "double"."""
TEXT_DIGEST_PREFIX = "_digest_of_"
"""Begins the name of a hidden column that tells which text a computed value was made from; see caption_fits.py."""
VECTOR_LENGTH = 64
"""A new column's lists of floats go to packs if they are this long on average."""

LOCATOR = pa.struct(
    [
        ("pack", pa.string()),
        ("offset", pa.int64()),
        ("size", pa.int64()),
        ("checksum", pa.int64()),
        ("kind", pa.string()),
        ("format", pa.string()),
        ("width", pa.int64()),
        ("height", pa.int64()),
        ("frames", pa.int64()),
        ("start_frame", pa.int64()),
    ]
)
"""With a `start_frame` it stands for a range: `frames` frames of the video that the other fields describe."""
# One per video blob of the row: `video` is that blob's checksum, and `blob` locates its frame index.
FRAME_INDEX = pa.struct([("video", pa.int64()), ("blob", LOCATOR)])

SCHEMA = pa.schema(
    [
        pa.field("id", pa.string(), nullable=False),
        ("source", pa.string()),
        ("key", pa.string()),
        ("kind", pa.string()),
        ("format", pa.string()),
        ("width", pa.int64()),
        ("height", pa.int64()),
        ("aspect", pa.float64()),
        ("frames", pa.int64()),
        ("fps", pa.float64()),
        ("duration", pa.float64()),
        ("bytes", pa.int64()),
        ("hash", pa.string()),
        pa.field("media", LOCATOR, metadata={BLOB: b"true"}),
        ("caption", pa.string()),
        ("captions", pa.list_(pa.string())),
        ("_origin", pa.string()),
        ("_input", pa.string()),
        ("_stamp", pa.string()),
        ("_deleted", pa.bool_()),
        ("_frame_index", pa.list_(FRAME_INDEX)),
    ]
)
CAPTION_COLUMNS = ("caption", "captions")
VIDEO_FLAGS = ("hdr", "has_audio")
"""The true/false columns that ingest fills for videos. SQL sees them as false for every other sample."""
VIDEO_COLUMNS = ("codec", *VIDEO_FLAGS)
"""The columns that a lake gets with its first video. Ingest reads them from the file."""
BUILT_IN = frozenset(SCHEMA.names) - set(CAPTION_COLUMNS)
"""The columns that only packlake may set."""
PARENT, SHOTS = "parent", "shots"
"""The columns that `shots` fills: in a shot, the id of its video; in that video, the number of its shots."""
SHOTS_RECORD = "_private_shots"
"""In a video that has been cut, and in its shots: the video's id, and the lengths that it was cut with."""
LAKE_ORIGIN = "lake:"
"""Stands in front of the location in `_origin`, in a sample that was ingested from another lake."""
ROW_NUMBER = "file_row_number"
"""DuckDB's name for a row's place in its file, which no column may take."""


def visible(schema: pa.Schema) -> list[str]:
    """Return the names of the columns that users see. Hidden ones begin with an underscore."""
    return [name for name in schema.names if not name.startswith("_")]


def is_locator(kind: pa.DataType) -> bool:
    """Tell whether a type is a locator or a list of them, in whichever equivalent type an engine has stored it."""
    item = kind.value_type if is_list(kind) else kind
    return pa.types.is_struct(item) and {"start_frame", *item.names} == set(LOCATOR.names)


def with_start_frames(schema: pa.Schema, present: bool = True) -> pa.Schema:
    """Return the schema in which every locator has its `start_frame`, or in which none has.

    A table stores that field only once it has a range. packlake's own code always sees it.
    """
    without = pa.struct(list(LOCATOR)[:-1])

    def changed(field: pa.Field) -> pa.Field:
        kind = field.type
        if kind in (LOCATOR, without):
            return field.with_type(LOCATOR if present else without)
        if pa.types.is_list(kind):
            return field.with_type(pa.list_(changed(kind.value_field)))
        is_frame_index = pa.types.is_struct(kind) and kind.names == FRAME_INDEX.names
        return field.with_type(pa.struct(map(changed, kind))) if is_frame_index else field

    return pa.schema(map(changed, schema), schema.metadata)


def locator_fields(column: str, *names: str) -> pa.Field:
    """Return the field that asks a selection for only some parts of a column's locators."""
    return pa.field(column, pa.struct(map(LOCATOR.field, names)))


def has_mark(field: pa.Field, mark: bytes) -> bool:
    """Tell whether a column's metadata has this key, such as `COMPUTED`."""
    return mark in (field.metadata or {})


def has_shots(schema: pa.Schema) -> bool:
    """Tell whether the column `shots` is that of the command, so that a row with a value in it has been cut."""
    return SHOTS in schema.names and (schema.field(SHOTS).metadata or {}).get(COMPUTED_WITH) == SHOTS.encode()


def is_vector(field: pa.Field) -> bool:
    """Tell whether a stored column's locators stand for lists of numbers."""
    return has_mark(field, VECTOR) and field.type == LOCATOR and field.metadata[VECTOR] in (b"float", b"double")


def as_seen(field: pa.Field) -> pa.Field:
    """Return a stored column as SQL and datasets see it: one of vectors holds lists, and not locators."""
    if not is_vector(field):
        return field
    marks = {mark: value for mark, value in field.metadata.items() if mark not in (BLOB, VECTOR)}
    return pa.field(field.name, pa.list_(pa.type_for_alias(field.metadata[VECTOR].decode())), metadata=marks or None)


def seen_schema(schema: pa.Schema) -> pa.Schema:
    """Return a stored schema with each column `as_seen`."""
    return pa.schema(map(as_seen, schema))


def with_vectors(schema: pa.Schema, name: str) -> pa.Schema:
    """Return the schema in which this column of lists of floats keeps them in packs."""
    field = schema.field(name)
    marks = (field.metadata or {}) | {BLOB: b"true", VECTOR: str(field.type.value_type).encode()}
    return schema.set(schema.get_field_index(name), pa.field(name, LOCATOR, metadata=marks))


def is_long_list(value: object) -> bool:
    """Tell whether a column of vectors may hold this Python value. Packs do not repeat it beside the media."""
    return isinstance(value, list) and len(value) >= VECTOR_LENGTH and any(isinstance(item, float) for item in value)


def has_same_columns(first: pa.Schema, second: pa.Schema) -> bool:
    """Tell whether two schemas have the same names and types, both as stored and as seen."""
    return bool(first == second and seen_schema(first) == seen_schema(second))


def with_column(schema: pa.Schema, name: str, kind: pa.DataType) -> pa.Schema:
    """Return the schema with this column added, or with another type for it to be seen in."""
    if name in schema.names:
        old = schema.field(name)
        schema = schema.set(schema.get_field_index(name), as_seen(old).with_type(kind))
        return with_vectors(schema, name) if is_vector(old) and is_float_list(kind) else schema
    return schema.append(pa.field(name, kind, metadata={BLOB: b"true"} if is_locator(kind) else None))


def describe_type(kind: pa.DataType) -> str:
    """Return a type in the words of a message."""
    if is_list(kind):
        return f"list of {describe_type(kind.value_type)}"
    if kind == LOCATOR:
        return "blob"
    plain = {"int64": "integer", "double": "number", "float": "number", "bool": "true/false", "string": "text"}
    return plain.get(str(kind), str(kind))


def blob_fields(schema: pa.Schema) -> list[pa.Field]:
    """Return the columns that hold locators."""
    return [field for field in schema if is_locator(field.type) or field.name == "_frame_index"]


def locators_in(table: pa.Table) -> Iterator[pa.StructArray]:
    """Yield all locators that a table holds, in pieces."""
    for field in blob_fields(table.schema):
        for chunk in table[field.name].chunks:
            values = chunk.flatten() if is_list(field.type) else chunk
            yield (values.drop_null().field("blob") if field.name == "_frame_index" else values).drop_null()


def needed_frame_indexes(indexes: Iterable[dict[str, Any]], held: Iterable[Any]) -> list[dict[str, Any]] | None:
    """Return those frame indexes of a row whose video is among `held`, the values of its locator columns.

    Of two for one video the later counts.
    """
    videos = {blob["checksum"] for value in held for blob in (value if isinstance(value, list) else [value]) if blob}
    return list({index["video"]: index for index in indexes if index["video"] in videos}.values()) or None
