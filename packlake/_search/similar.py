"""Finding the samples that are most like one sample, vector or text. The search is exact."""

from __future__ import annotations

import unicodedata
from functools import lru_cache
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from packlake._errors import PacklakeError, check_whole
from packlake._lake.column_names import find_column
from packlake._lake.index.snapshot import Snapshot
from packlake._lake.schema import has_shots
from packlake._lake.selections.selection import Selection
from packlake._lake.sql.selecting import with_cut_videos
from packlake._search.labels import ModelLabel, model_column
from packlake._search.vectors import Matrix, Vectors, unit_rows

if TYPE_CHECKING:
    from packlake._search.models import EmbeddingModel


def similar(snapshot: Snapshot, query: Any, by: str, k: int, where: str | None) -> Selection:
    """Select the `k` samples that are most like `query`, with their `similarity`. See `Lake.similar`."""
    k = check_whole("k", k)
    is_every_row = where is None and not has_shots(snapshot.schema)
    among = None if is_every_row else Selection(snapshot, where, {})._rows.ids()
    vectors = Vectors(snapshot, by)
    found = most_similar(vectors, _query_vector(vectors, query), k, among)
    name = "query_similarity" if find_column("similarity", snapshot.schema.names) else "similarity"
    sql = (
        f"SELECT samples.*, _similar.similarity AS {name} FROM samples JOIN _similar USING (id) "
        f"WHERE {with_cut_videos(snapshot.schema)} ORDER BY _similar.similarity DESC, id"
    )
    return Selection(snapshot, sql, {"_similar": found})


def most_similar(vectors: Vectors, query: Matrix, k: int, among: pa.Array | None = None) -> pa.Table:
    """Return the `id` and cosine `similarity` of the `k` samples closest to a unit vector, best first, then by id.

    Args:
        among: the ids that may be found; by default all.
    """
    scores = np.concatenate([np.einsum("ij,j->i", block, query) for block in vectors.blocks()]).clip(-1, 1)
    numbers = np.arange(len(vectors))
    if among is not None:
        numbers = numbers[pc.is_in(vectors.samples["id"], among.cast(pa.string())).to_numpy()[vectors.rows]]
    if k < len(numbers):
        numbers = numbers[scores[numbers] >= np.partition(scores[numbers], -k)[-k]]
    found = pa.table({"id": vectors.ids(numbers).cast(pa.string()), "similarity": scores[numbers]})
    return found.sort_by([("similarity", "descending"), ("id", "ascending")]).slice(0, k)


def sample_vector(vectors: Vectors, sample_id: str) -> Matrix | None:
    """Return a sample's vector, or None if the lake has no such sample."""
    row = pc.index(vectors.samples["id"], unicodedata.normalize("NFC", sample_id)).as_py()
    if row < 0:
        return None
    if not len(numbers := np.flatnonzero(vectors.rows == row)):
        raise PacklakeError(f'The sample "{sample_id}" has no vector in "{vectors.column}". Run packlake embed.')
    return vectors.take(numbers)[0]


def text_vector(vectors: Vectors, text: str) -> Matrix:
    """Return the vector of a text, by the model that made `vectors`. The latest such model stays loaded."""
    if not text.strip():
        raise PacklakeError("The text to search for is empty.")
    if vectors.model is None:
        raise PacklakeError(
            f'"{text}" is no sample\'s id, and a text needs the model that made "{vectors.column}". Run packlake '
            f"embed, or name it: packlake annotate LAKE --set \"{model_column(vectors.column)}='NAME'\""
        )
    model = _query_model(vectors.model)
    if not model.has_text_side:
        raise PacklakeError(
            f'"{text}" is no sample\'s id, and {vectors.model.place} takes no text. To search by text, run packlake '
            "embed with a CLIP-like model, such as --model google/siglip-base-patch16-224 --name siglip."
        )
    return _checked_vector(vectors, model.embed_texts([text])[0])


def _query_vector(vectors: Vectors, query: Any) -> Matrix:
    """Return the unit vector for a user's query: a vector, a sample's id, or else a text."""
    if not isinstance(query, str):
        return _checked_vector(vectors, query)
    if (vector := sample_vector(vectors, query)) is not None:
        return vector
    source, slash, _ = query.partition("/")
    if slash and pc.any(pc.starts_with(vectors.samples["id"], source + slash)).as_py():  # a mistyped id is no text
        raise PacklakeError(f'The lake has no sample "{query}".')
    return text_vector(vectors, query)


def _checked_vector(vectors: Vectors, given: Any) -> Matrix:
    """Return a user's or a model's vector at length 1, or raise if it cannot be compared with `vectors`."""
    try:
        vector = np.array(given.tolist() if hasattr(given, "tolist") else given, np.float32).squeeze()
    except (TypeError, ValueError):
        raise PacklakeError(f"similar takes a sample's id, a text or a vector, not {given!r:.80}.") from None
    if vector.shape != (vectors.length,) or not np.isfinite(vector).all() or not vector.any():
        raise PacklakeError(
            f'A vector for "{vectors.column}" has {vectors.length} finite numbers, not all zero. '
            f"This one has the shape {vector.shape}."
        )
    return unit_rows(vector[None])[0]


@lru_cache(maxsize=1)
def _query_model(label: ModelLabel) -> EmbeddingModel:
    from packlake._search.models import EmbeddingModel, pinned_label  # only a text needs torch

    return EmbeddingModel(pinned_label(label))
