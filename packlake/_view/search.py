"""Finding the samples that are like a sample or a text, by a lake's vectors, and telling which columns allow that."""

from __future__ import annotations

from functools import lru_cache
from typing import Any, NamedTuple

import pyarrow as pa

from packlake._errors import PacklakeError
from packlake._lake.browse.query import Query
from packlake._lake.schema import COMPUTED_WITH, is_vector, visible
from packlake._lake.sql.quoting import literal, quote
from packlake._search.labels import model_column
from packlake._search.similar import most_similar, sample_vector, text_vector
from packlake._search.vectors import Vectors
from packlake._view.text import python_string
from packlake._view.versions import Versions

MOST_SIMILAR = 1000


class SimilarRows(NamedTuple):
    """The `id` and `similarity` of the closest samples, and the first arguments of `lake.similar` for them."""

    rows: pa.Table
    arguments: str


def searchable_columns(schema: pa.Schema) -> dict[str, list[str]]:
    """Return the columns of `vectors`, those whose model is known and so may take `texts`, and those of `clusters`."""
    names = visible(schema)
    vectors = [name for name in names if is_vector(schema.field(name)) or model_column(name) in names]
    clustered = [name for name in names if (schema.field(name).metadata or {}).get(COMPUTED_WITH) == b"cluster"]
    return {
        "vectors": vectors,
        "texts": [name for name in vectors if model_column(name) in names],
        "clusters": [name for name in clustered if f"{name}_similarity" in clustered],
    }


class VectorSearch:
    """Searches by vectors, and keeps those of the columns that were last searched. Threads may share it."""

    def __init__(self, versions: Versions) -> None:
        self._versions = versions
        self._vectors = lru_cache(2)(lambda _, version, column: Vectors(versions.snapshot(version), column))
        self._examples: dict[tuple[int, str, str], tuple[int, Any]] = {}
        """The version and the vector of each sample that was searched by. Edits may go on to delete it."""

    def find(self, version: int, query: Query, among: pa.Array | None) -> SimilarRows:
        """Return what is most like the query's sample, or else its text. `among` are the ids that may be found."""
        generation, column = self._versions.generation, query.like_by if query.like else query.search_by
        vectors: Vectors = self._vectors(generation, version, column)
        wanted, key = python_string(query.like or query.search), (generation, column, query.like)
        if not query.like:
            vector = text_vector(vectors, query.search)
        elif (stored := sample_vector(vectors, query.like)) is not None:
            vector, self._examples[key] = stored, (version, stored)
        elif key in self._examples:
            earlier, vector = self._examples[key]
            sql = python_string(f"SELECT {quote(column)} FROM samples WHERE id = {literal(query.like)}")
            wanted = (
                f"packlake.open({python_string(vectors.snapshot.storage.root)}, version={earlier}).sql({sql}).item()"
            )
        else:
            raise PacklakeError(f'Version {version} has no sample "{query.like}" to compare with. Remove that filter.')
        return SimilarRows(most_similar(vectors, vector, MOST_SIMILAR, among), f"{wanted}, by={python_string(column)}")
