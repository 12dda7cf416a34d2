"""Giving each sample the id of its nearest sample in a selection, such as a benchmark."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from packlake._common.progress import progress_bar
from packlake._errors import PacklakeError, counted
from packlake._lake.edit.computations.columns import checked_column, open_index
from packlake._lake.edit.computations.writer import ComputedWriter
from packlake._lake.selections.selection import Selection
from packlake._lake.store.storage import Storage
from packlake._search.extra import faiss_threads
from packlake._search.labels import model_column
from packlake._search.neighbours import EXACT_TARGETS, NeighbourIndex
from packlake._search.vectors import Vectors

NAME_REMEDY = "Choose another --name."


@dataclass
class NearestReport:
    """What `Lake.nearest` did."""

    samples: int
    """How many samples got a nearest sample."""
    targets: int
    """How many samples the nearest were chosen from."""
    without_vector: int
    """How many samples got NULL, since they have no vector."""
    columns: list[str]
    """The names of the columns that were filled."""


def nearest(storage: Storage, to: Selection, by: str, name: str) -> NearestReport:
    """Fill the columns `NAME_id` and `NAME_similarity`. See `Lake.nearest`."""
    if not isinstance(to, Selection):
        raise PacklakeError(f"to= takes a selection or an opened lake, not {to!r}.")
    if not len(to):
        raise PacklakeError(f"There is nothing to compare with. {to._why_empty()}")
    index = open_index(storage)
    checked_column(pa.schema([]), name, str(name), NAME_REMEDY)
    columns = [checked_column(index.snapshot.schema, name + end, name, NAME_REMEDY) for end in ("_id", "_similarity")]
    with faiss_threads(), ComputedWriter(index, "nearest", name, None, NAME_REMEDY) as results:
        vectors, targets = Vectors(index.snapshot, by), _targets(to, by)
        _check_comparable(vectors, targets)
        order = targets.in_order_of_ids()
        neighbours, found = NeighbourIndex(targets, order, is_exact=len(targets) <= EXACT_TARGETS), []
        neighbours.add(order)
        with progress_bar("Searching", lambda: len(vectors), None) as advance:
            for block in vectors.blocks():
                found.append(neighbours.nearest(block))
                advance(len(block))
        numbers, cosines = map(np.concatenate, zip(*found, strict=True))
        values = targets.ids(numbers), pa.array(cosines)
        results.add(vectors.samples, dict(zip(columns, map(vectors.for_samples, values), strict=True)))
    return NearestReport(len(vectors), len(targets), len(vectors.samples) - len(vectors), columns)


def _targets(to: Selection, by: str) -> Vectors:
    """Return the selection's vectors. A sample without one would let its copies pass unseen, so that is an error."""
    try:
        targets = Vectors(to._snapshot, by, to._rows.ids())
    except PacklakeError as error:
        raise PacklakeError(f"In the selection to compare with, of {to._snapshot.storage.root}: {error}") from None
    if len(lacking := np.setdiff1d(np.arange(len(targets.samples)), targets.rows)):
        raise PacklakeError(
            f'The selection to compare with has {counted(len(lacking), "sample")} without a vector in "{by}", such as '
            f'"{targets.samples["id"][lacking[0]]}". Run packlake embed and select again, or leave them out.'
        )
    return targets


def _check_comparable(ours: Vectors, theirs: Vectors) -> None:
    """Raise unless both sets of vectors are of the same model and length."""
    is_same = ours.model.is_same(theirs.model) if ours.model and theirs.model else ours.model == theirs.model
    if is_same and ours.length == theirs.length:
        return
    our_model, their_model = (
        f"{vectors.model or 'an unknown model'} ({vectors.length} numbers)" for vectors in (ours, theirs)
    )
    remedy = f"Run packlake embed on both lakes with the same --model, such as {ours.model or theirs.model or 'NAME'}."
    if not (ours.model and theirs.model) and ours.length == theirs.length:
        remedy += f' If it is the same, put its name in the column "{model_column(ours.column)}".'
    raise PacklakeError(
        f'"{ours.column}" is of {our_model} here and of {their_model} in {theirs.snapshot.storage.root}, and '
        f"those cannot be compared. {remedy}"
    )
