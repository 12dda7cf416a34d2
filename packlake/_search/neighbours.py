"""Finding each of many vectors' nearest neighbour with faiss, and grouping near-duplicates by that."""

from __future__ import annotations

import math

import numpy as np

from packlake._common.progress import progress_bar
from packlake._search.extra import import_extra
from packlake._search.vectors import Matrix, VectorNumbers, Vectors

EXACT_TARGETS, EXACT_MEMBERS = 65_536, 20_000
"""Up to this many vectors to search in, or to group, every pair is compared."""

# Beyond that, vectors are reduced to their main components, coded in 64 bytes and sorted into cells. The nearest cells
# give a few candidates, which are then compared whole.
_COMPONENTS, _CELL_ROWS, _CELLS_SEARCHED, _CANDIDATES = 256, 2048, 16, 8
_TRAINING_ROWS_PER_CELL, _TRAINING_PASSES, _FEWEST_TRAINING_ROWS = 40, 10, 20_000
_BLOCK_ROWS = 1024
# The cosine of a vector with itself can be this far below 1.
_ROUNDING = 1e-5


class NeighbourIndex:
    """Holds some of `vectors`, and finds the nearest of those to any other vector.

    Args:
        order: the numbers of all vectors that may be added. The same vectors in the same order give the same index.
        is_exact: compare every pair.
    """

    def __init__(self, vectors: Vectors, order: VectorNumbers, *, is_exact: bool) -> None:
        faiss = import_extra("faiss")
        self._vectors, self._candidates = vectors, 1 if is_exact else _CANDIDATES
        if is_exact:
            self._index = faiss.IndexIDMap(faiss.IndexFlatIP(vectors.length))
            return
        random, count = np.random.default_rng(0), len(order)
        cells = max(1, min(count // _CELL_ROWS, 4 * math.isqrt(count)))
        components = min(vectors.length, _COMPONENTS)
        codes = components // 2 if components == _COMPONENTS else components  # of four bits each
        self._index = faiss.index_factory(vectors.length, f"PCAR{components},IVF{cells},PQ{codes}x4fs")
        lists = faiss.downcast_index(faiss.extract_index_ivf(self._index))
        lists.nprobe, lists.cp.niter = _CELLS_SEARCHED, _TRAINING_PASSES
        training = random.permutation(order)[: max(_FEWEST_TRAINING_ROWS, cells * _TRAINING_ROWS_PER_CELL)]
        self._index.train(vectors.take(training))

    def add(self, numbers: VectorNumbers) -> None:
        """Make these vectors ones that `nearest` can find."""
        for first in range(0, len(numbers), _BLOCK_ROWS):
            block = numbers[first : first + _BLOCK_ROWS]
            self._index.add_with_ids(self._vectors.take(block), block)

    def nearest(self, queries: Matrix) -> tuple[VectorNumbers, Matrix]:
        """Return the number of each query's nearest vector, and their exact cosine. With none added, that is -inf."""
        numbers = self._index.search(queries, self._candidates)[1]
        candidates = self._vectors.take(numbers.ravel()).reshape(*numbers.shape, -1)
        cosines = np.where(numbers < 0, -np.inf, np.einsum("ijk,ik->ij", candidates, queries).clip(-1, 1))
        best = np.arange(len(queries)), cosines.argmax(1)
        return numbers[best], cosines[best].astype(np.float32)


def vector_leaders(vectors: Vectors, order: VectorNumbers, threshold: float) -> VectorNumbers:
    """Return, for each place in `order`, the place of its group's leader. So give the vectors best first.

    A vector joins the nearest earlier leader whose cosine with it reaches `threshold`, and else becomes one. So
    similarity never chains. Only leaders are searched, so that any number of copies costs no more than other vectors.
    """
    index = NeighbourIndex(vectors, order, is_exact=len(order) <= EXACT_MEMBERS)
    leader, place_of, least_cosine = np.arange(len(order)), np.zeros(len(vectors), np.int64), threshold - _ROUNDING
    place_of[order] = leader
    with progress_bar("Grouping", lambda: len(order), False if len(order) <= EXACT_MEMBERS else None) as advance:
        for first in range(0, len(order), _BLOCK_ROWS):
            numbers = order[first : first + _BLOCK_ROWS]
            block = vectors.take(numbers)
            nearest, cosines = index.nearest(block)
            leads = cosines < least_cosine
            block_leaders = np.where(leads, place_of[numbers], place_of[nearest])
            free = np.flatnonzero(leads)
            # The leaders that this block may bring are not in the index yet.
            within = np.where(free < np.arange(len(block))[:, None], block @ block[free].T, -np.inf)
            for row in np.flatnonzero((within >= least_cosine).any(1)):
                offered = np.where(leads[free], within[row], -np.inf)
                if offered.max() >= least_cosine and offered.max() > cosines[row]:
                    block_leaders[row], leads[row] = first + free[offered.argmax()], False
            leader[first : first + len(block)] = block_leaders
            index.add(numbers[leads])
            advance(len(block))
    return leader
