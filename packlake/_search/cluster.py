"""Sorting samples into clusters of like vectors, by spherical k-means."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from packlake._common.progress import progress_bar
from packlake._errors import PacklakeError, check_whole, counted
from packlake._lake.edit.computations.columns import checked_column, open_index
from packlake._lake.edit.computations.writer import ComputedWriter
from packlake._lake.store.storage import Storage
from packlake._search.extra import faiss_threads, import_extra
from packlake._search.nearest import NAME_REMEDY
from packlake._search.vectors import Matrix, Vectors

_PASSES = 20
# The centres are found on a random subset of the vectors, which has to fit in memory.
_ROWS_PER_CENTRE, _FEWEST_PER_CENTRE, _FEWEST_ROWS, _SUBSET_BYTES = 100, 10, 20_000, 1 << 30


@dataclass
class ClusterReport:
    """What `Lake.cluster` did."""

    samples: int
    """How many samples got a cluster."""
    sizes: list[int]
    """How many samples each cluster has, by its number. Identical vectors can leave fewer than `k` clusters."""
    without_vector: int
    """How many samples got NULL, since they have no vector."""
    columns: list[str]
    """The names of the columns that were filled."""


def cluster(storage: Storage, by: str, k: int | None, name: str, seed: int) -> ClusterReport:
    """Fill the columns `NAME` and `NAME_similarity`. See `Lake.cluster`."""
    k, seed = None if k is None else check_whole("k", k), check_whole("seed", seed, least=0)
    index = open_index(storage)
    columns = [
        checked_column(index.snapshot.schema, column, str(name), NAME_REMEDY) for column in (name, f"{name}_similarity")
    ]
    with faiss_threads(), ComputedWriter(index, "cluster", name, None, NAME_REMEDY) as results:
        vectors = Vectors(index.snapshot, by)
        k = k or math.isqrt(len(vectors))
        if k > len(vectors):
            raise PacklakeError(f"{counted(len(vectors), 'vector')} cannot form {k:,} clusters. Choose a smaller k.")
        with progress_bar("Clustering", lambda: len(vectors), None) as advance:
            centres, assigned = _centres(vectors, k, seed), []
            for block in vectors.blocks():
                to_centres = block @ centres.T
                assigned.append((to_centres.argmax(1), to_centres.max(1).clip(-1, 1)))
                advance(len(block))
        nearest, cosines = map(np.concatenate, zip(*assigned, strict=True))
        sizes = np.bincount(nearest)
        by_size = np.argsort(-sizes, kind="stable")
        values = pa.array(np.argsort(by_size)[nearest]), pa.array(cosines)
        results.add(vectors.samples, dict(zip(columns, map(vectors.for_samples, values), strict=True)))
    filled = sizes[by_size][: np.count_nonzero(sizes)].tolist()
    return ClusterReport(len(vectors), filled, len(vectors.samples) - len(vectors), columns)


def _centres(vectors: Vectors, k: int, seed: int) -> Matrix:
    """Return `k` unit vectors that are the clusters' centres. They depend on the ids and the seed, not on storage."""
    faiss, random = import_extra("faiss"), np.random.default_rng(seed)
    rows = min(max(_ROWS_PER_CENTRE * k, _FEWEST_ROWS), _SUBSET_BYTES // (4 * vectors.length))
    subset = vectors.take(random.permutation(vectors.in_order_of_ids())[: max(rows, _FEWEST_PER_CENTRE * k)])
    means = faiss.Kmeans(
        vectors.length,
        k,
        niter=_PASSES,
        spherical=True,
        seed=int(random.integers(1 << 30)),
        init_method=faiss.ClusteringInitMethod_KMEANS_PLUS_PLUS,
        min_points_per_centroid=1,
        max_points_per_centroid=len(subset),
    )
    means.train(subset)
    centres: Matrix = means.centroids
    return centres
