"""What other Delta engines may do to a table. What packlake would misread or break is refused by name."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING

import pyarrow as pa

from packlake._errors import listed
from packlake._lake.column_types import is_list
from packlake._lake.schema import BLOB, LOCATOR, ROW_NUMBER, SCHEMA, describe_type, is_locator

if TYPE_CHECKING:
    from deltalake import DeltaTable

# A table may list these features: either they ask nothing of us, or their use is looked for below.
_HARMLESS = {"timestampNtz", "v2Checkpoint", "vacuumProtocolCheck", "deletionVectors", "columnMapping"}
_HARMLESS_TO_READERS = _HARMLESS | {"variantType", "variantType-preview"}
_HARMLESS_TO_WRITERS = _HARMLESS_TO_READERS | {
    "appendOnly",
    "invariants",
    "checkConstraints",
    "changeDataFeed",
    "generatedColumns",
    "identityColumns",
    "domainMetadata",
}
_BINDING_PROPERTIES = ("delta.appendOnly", "delta.enableChangeDataFeed")
_BINDING_FIELD_MARKS = (b"delta.invariants", b"delta.generationExpression", b"delta.identity.start")
_PLAIN_PATH = re.compile(r"(\w[\w.=+-]*/)*\w[\w.=+-]*", re.ASCII)
# By these, SQL says where in the index a row lies. A stored column would take their place, and misdirect a write.
_PLACE_COLUMNS = {"_file", "_row", "_path", ROW_NUMBER}
_CACHE_COLUMNS = pa.schema([("revision", pa.string()), ("key", pa.string()), ("tensors", LOCATOR)])


def why_unreadable(table: DeltaTable, files: Iterable[str], schema: pa.Schema, is_cache: bool) -> str | None:
    """Return what packlake would misread in this version, to follow the table's name."""
    metadata, features = table.metadata(), set(table.protocol().reader_features or ())
    if unknown := features - _HARMLESS_TO_READERS:
        return f"uses Delta's feature {listed(sorted(unknown))}, which packlake does not implement"
    if metadata.configuration.get("delta.columnMapping.mode", "none").lower() != "none":
        return "uses column mapping, which packlake does not implement"
    if "deletionVectors" in features and _has_deletion_vectors(table):
        return "has deletion vectors, which packlake does not implement"
    if metadata.partition_columns:
        return f"is partitioned by {listed(metadata.partition_columns)}, which packlake does not implement"
    if odd := [path for path in files if not _PLAIN_PATH.fullmatch(path)]:
        return f"has the file {odd[0]}, which is not a plain path inside its folder"
    for field in _CACHE_COLUMNS if is_cache else SCHEMA:
        if field.name not in schema.names:
            return f'has lost its column "{field.name}"'
        if schema.field(field.name).type != field.type:
            return f'has its column "{field.name}" in another type than {describe_type(field.type)}'
    if taken := [name for name in schema.names if name.lower() in _PLACE_COLUMNS]:
        return f'has a column "{taken[0]}", a name that packlake reserves'
    return None


def why_not_locators(schema: pa.Schema) -> str | None:
    """Return which column still points into packs, but not as a locator. A vacuum would take its blobs for unused."""
    for field in schema:
        item = field.type.value_type if is_list(field.type) else field.type
        if pa.types.is_struct(item) and item != LOCATOR and {"pack", "offset"} <= {child.name for child in item}:
            return f'has altered the locators in its column "{field.name}"'
    return None


def why_unwritable(table: DeltaTable, schema: pa.Schema) -> str | None:
    """Return which of the table's rules for writers packlake would break, to follow the table's name."""
    properties = table.metadata().configuration
    if unknown := set(table.protocol().writer_features or ()) - _HARMLESS_TO_WRITERS:
        return f"uses Delta's feature {listed(sorted(unknown))}"
    if binding := [name for name in _BINDING_PROPERTIES if properties.get(name, "").lower() == "true"]:
        return f"has {listed(binding)} switched on"
    if constraints := [name for name in properties if name.startswith("delta.constraints.")]:
        return f"has the constraint {listed(name.removeprefix('delta.constraints.') for name in constraints)}"
    for field in schema:
        if marks := [mark.decode() for mark in _BINDING_FIELD_MARKS if mark in (field.metadata or {})]:
            return f'has {marks[0]} on its column "{field.name}"'
    return None


def why_not_samples(paths: Iterable[str]) -> str | None:
    """Return what is wrong with the rows of these index files as samples. Delta keeps no column unique."""
    import pyarrow.compute as pc
    import pyarrow.parquet as pq

    ids: list[pa.Array] = []
    for path in paths:
        with pa.OSFile(path) as file:
            rows = pq.ParquetFile(file).read(["id", "_deleted", "media.pack"]).flatten()
        if "id" not in rows.schema.names or rows["id"].null_count:
            return "has rows without an id"
        ids += rows["id"].cast(pa.large_string()).chunks
        deleted = rows["_deleted"] if "_deleted" in rows.schema.names else pa.repeat(False, len(rows))
        bare = rows["media.pack"].is_null() if "media.pack" in rows.schema.names else pa.repeat(True, len(rows))
        lacking = rows["id"].cast(pa.large_string()).filter(pc.and_not(bare, pc.fill_null(deleted, False)))
        if len(lacking):
            return f"has samples without media, such as {listed(lacking[:3].to_pylist())}"
    counts = pc.value_counts(pa.chunked_array(ids, pa.large_string()))
    if twice := counts.field("values").filter(pc.greater(counts.field("counts"), 1))[:3].to_pylist():
        return f"has several rows for one id, such as {listed(twice)}"
    return None


def lost_marks(before: pa.Schema, now: pa.Schema) -> dict[str, dict[str, str]]:
    """Return, by column, packlake's field metadata that an engine dropped when it wrote the schema anew."""
    lost = {}
    for field in before:
        marks = {key: value for key, value in (field.metadata or {}).items() if key.startswith(b"packlake.")}
        if field.name not in now.names or marks.keys() <= (now.field(field.name).metadata or {}).keys():
            continue
        if BLOB not in marks or is_locator(now.field(field.name).type):
            lost[field.name] = {key.decode(): value.decode() for key, value in marks.items()}
    return lost


def with_marks(schema: pa.Schema, marks: Mapping[str, Mapping[str, str]]) -> pa.Schema:
    """Return the schema with the field metadata that `lost_marks` has found."""
    return pa.schema(
        field.with_metadata((field.metadata or {}) | {key.encode(): text for key, text in marks[field.name].items()})
        if field.name in marks
        else field
        for field in schema
    )


def _has_deletion_vectors(table: DeltaTable) -> bool:
    added = pa.table(table.get_add_actions())
    vectors = added["deletion_vector"].to_pylist() if "deletion_vector" in added.schema.names else []
    return any(vector and any(vector.values()) for vector in vectors)
