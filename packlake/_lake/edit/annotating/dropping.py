"""Dropping columns."""

from __future__ import annotations

from collections.abc import Sequence

import pyarrow as pa
import pyarrow.compute as pc

from packlake._errors import PacklakeError, did_you_mean, listed
from packlake._lake import schema
from packlake._lake.column_names import find_column
from packlake._lake.edit.annotating.writing import AnnotateReport
from packlake._lake.index.arrays import patch
from packlake._lake.index.commits import IndexWriter
from packlake._lake.index.edit import IndexEdit
from packlake._lake.store.storage import Storage


def drop_columns(storage: Storage, names: str | Sequence[str]) -> AnnotateReport:
    """Remove some of the user's columns from the schema, in one commit."""
    index, report = IndexWriter(storage), AnnotateReport()

    def prepare(edit: IndexEdit) -> None:
        allowed = [name for name in schema.visible(edit.schema) if name not in schema.SCHEMA.names]
        report.columns = list(
            dict.fromkeys(_droppable(name, allowed) for name in ([names] if isinstance(names, str) else names))
        )
        edit.schema = pa.schema([field for field in edit.schema if field.name not in report.columns])
        if any(schema.is_locator(edit.snapshot.schema.field(name).type) for name in report.columns):
            for name in edit.snapshot.files:
                edit.replace(name, _without_stray_frame_indexes(edit.read(name)))
        edit.summary = {"dropped": report.columns}

    index.transact("annotate", prepare)
    report.version = index.snapshot.version
    return report


def _droppable(name: object, allowed: list[str]) -> str:
    if column := find_column(str(name), allowed):
        return column
    if str(name).lower() in schema.CAPTION_COLUMNS:
        raise PacklakeError(f'Every lake has the column "{name}". To empty it, set it to NULL (--set {name}=NULL).')
    raise PacklakeError(
        f'"{name}" is not a column that can be dropped.{did_you_mean(str(name), allowed)} '
        f"Those are: {listed(allowed, 40)}."
    )


def _without_stray_frame_indexes(table: pa.Table) -> pa.Table:
    """Return the rows without the frame indexes of videos that went with a dropped column."""
    places = pc.indices_nonzero(table["_frame_index"].is_valid())
    if not len(places):
        return table
    rows = table.select([field.name for field in schema.blob_fields(table.schema)]).take(places).to_pylist()
    kept = [schema.needed_frame_indexes(row.pop("_frame_index"), row.values()) for row in rows]
    return patch(table, places.to_numpy(), pa.table({"_frame_index": pa.array(kept, table["_frame_index"].type)}))
