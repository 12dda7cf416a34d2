"""The record of which model made a vector: a text in the column `NAME_model`, beside the vector."""

from __future__ import annotations

import json
import re
from typing import NamedTuple

import pyarrow as pa

from packlake._errors import PacklakeError, did_you_mean, listed
from packlake._lake.column_names import find_column
from packlake._lake.column_types import is_list, is_number, is_string
from packlake._lake.edit.computations.columns import owner_of, receipt_column
from packlake._lake.index.snapshot import Snapshot
from packlake._lake.schema import seen_schema, visible
from packlake._lake.sql.engine import connect
from packlake._lake.sql.quoting import quote


class ModelLabel(NamedTuple):
    """A model as it is recorded, in the form `place@revision`."""

    place: str
    """The model's name on the Hugging Face Hub, or its folder."""
    revision: str | None
    """The Hub's commit, or a digest of the folder's files. A label that a user has set may lack it."""

    @classmethod
    def parse(cls, text: str) -> ModelLabel:
        """Return the label that a text of the column `NAME_model` stands for."""
        found = re.fullmatch(r"(.+)@([\w.-]+)", text)
        return cls(found[1], found[2]) if found else cls(text, None)

    def __str__(self) -> str:
        return f"{self.place}@{self.revision}" if self.revision else self.place

    def is_same(self, other: ModelLabel) -> bool:
        """Tell whether two labels name the same weights. A folder that has moved keeps its digest."""
        return self.revision == other.revision if self.revision and other.revision else self.place == other.place


def model_column(column: str) -> str:
    """Return the name of the column that says which model made the vectors in `column`."""
    return f"{column}_model"


def vector_column(schema: pa.Schema, name: object) -> str:
    """Return the lake's spelling of a column of lists of numbers."""
    seen = seen_schema(schema)
    columns = [
        column for column in visible(seen) if is_list(kind := seen.field(column).type) and is_number(kind.value_type)
    ]
    if column := find_column(str(name), columns):
        return column
    others = f"{did_you_mean(str(name), columns)} Those are: {listed(columns)}." if columns else ""
    raise PacklakeError(f'"{name}" is no column of vectors in this lake.{others} `packlake embed` makes one.')


def recorded_model(snapshot: Snapshot, column: str) -> ModelLabel | None:
    """Return the model of a column's vectors, or None if none is recorded. Vectors of two models raise an error."""
    schema = snapshot.schema
    labelled = find_column(model_column(column), [field.name for field in schema if is_string(field.type)])
    owner = owner_of(schema.field(column))
    receipt = find_column(receipt_column(owner), schema.names) if owner else None
    if not (source := labelled or receipt):
        return None
    with connect(snapshot, reveal=[receipt] if receipt else [], as_stored=True) as db:
        rows = db.sql(
            f"SELECT {quote(source)} FROM samples WHERE {quote(column)} IS NOT NULL "
            "GROUP BY 1 ORDER BY count(*) DESC, 1"
        ).fetchall()
    texts = [text for (text,) in rows]
    if not labelled:  # the column is one of `derive`, whose revision stands for the model
        if len(revisions := sorted({json.loads(text)[0] for text in texts if text})) > 1:
            raise PacklakeError(
                f'"{column}" holds vectors of the revisions {listed(revisions)}, which cannot be compared. '
                "Run derive on all samples with one of them."
            )
        return None
    if not any(texts):
        return None
    labels = [ModelLabel.parse(text) for text in texts if text]
    if not all(texts) or not all(label.is_same(other) for label in labels[:8] for other in labels):
        raise PacklakeError(
            f'"{column}" holds vectors of {listed((text or "an unknown model" for text in texts), 4)}, which cannot be '
            f'compared. Its column "{labelled}" says which are which: set the unwanted to NULL, and run packlake embed.'
        )
    return labels[0]
