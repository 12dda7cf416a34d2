"""A column's vectors as one matrix of unit rows, which is mapped from this machine's cache folder."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import xxhash
from numpy.typing import NDArray

from packlake._common.progress import progress_bar
from packlake._errors import PacklakeError
from packlake._lake.edit.computations.columns import unfinished
from packlake._lake.index.later import refuse_if_added_later
from packlake._lake.index.snapshot import Snapshot
from packlake._lake.index.vectors import read_vectors
from packlake._lake.local import cache_folder
from packlake._lake.schema import as_seen, is_vector
from packlake._search.labels import recorded_model, vector_column

Matrix = NDArray[np.float32]
VectorNumbers = NDArray[np.int64]
"""Places among the vectors of a `Vectors`. Samples without a vector are not counted."""

BLOCK_ROWS = 4096
_BAR_FROM_ROWS = 100_000


class Vectors:
    """The vectors of one column in one version of a lake. Threads may share it.

    A list that is NULL, empty or all zeros, or that holds a NULL or an infinity, counts as no vector.

    Args:
        among: the ids of the samples to read; by default all.
        columns: further columns for `samples`.
        trim: makes those columns smaller, for each index file as it is read.

    Attributes:
        samples: `id`, `hash` and `_file` of each sample, with or without a vector, as `Results.add` takes them.
        rows: for each vector, its row in `samples`.
        model: the model that made the vectors, if that is recorded.
    """

    def __init__(
        self,
        snapshot: Snapshot,
        column: str,
        among: pa.Array | None = None,
        columns: Sequence[str | pa.Field] = (),
        trim: Callable[[pa.Table], pa.Table] = lambda table: table,
    ) -> None:
        refuse_if_added_later(snapshot, column)
        self.snapshot, self.column = snapshot, vector_column(snapshot.schema, column)
        self.model = recorded_model(snapshot, self.column)
        files = [trim(table) for table, _ in unfinished(snapshot, self.column, None, [*columns, self.column])]
        # Each commit renames the files that it touches. In this order they keep their places, and the result its name.
        files = sorted(filter(len, files), key=lambda table: table["id"][0].as_py())
        if not files:
            raise PacklakeError(f"The lake {snapshot.storage.root} has no samples.")
        table = pa.concat_tables(files)
        if among is not None:
            table = table.filter(pc.is_in(table["id"], among.cast(pa.string())))
        self.samples, stored = table.drop_columns(self.column), table[self.column]
        series = "vectors", snapshot.table_id, self.column, among is None
        result = cache_folder.result_path(*series, self._digest(stored), series=series)
        facts, mapped = cache_folder.fill_and_map(result, lambda folder: self._write(folder, stored))
        self.length: int = facts["length"]
        self.rows: VectorNumbers = np.frombuffer(mapped["rows"], np.int64)
        self._halves = np.frombuffer(mapped["halves"], np.float16).reshape(len(self.rows), self.length)

    def __len__(self) -> int:
        return len(self.rows)

    def take(self, numbers: NDArray[Any] | slice) -> Matrix:
        """Return some vectors, each of length 1."""
        return unit_rows(self._halves[numbers].astype(np.float32))

    def blocks(self) -> Iterator[Matrix]:
        """Yield all vectors in order."""
        return (self.take(slice(first, first + BLOCK_ROWS)) for first in range(0, len(self), BLOCK_ROWS))

    def ids(self, numbers: VectorNumbers) -> pa.Array:
        """Return the ids of the samples that have these vectors."""
        return self.samples["id"].cast(pa.large_string()).take(self.rows[numbers]).combine_chunks()

    def in_order_of_ids(self) -> VectorNumbers:
        """Return the numbers of all vectors in an order that does not depend on how the lake is stored."""
        return np.asarray(pc.sort_indices(self.ids(np.arange(len(self)))), np.int64)

    def for_samples(self, values: pa.Array) -> pa.Array:
        """Turn one value for each vector into one for each of `samples`, with NULL where there is no vector."""
        numbers = np.full(len(self.samples), -1)
        numbers[self.rows] = np.arange(len(self))
        return values.take(pa.array(numbers, mask=numbers < 0))

    def _digest(self, stored: pa.ChunkedArray) -> str:
        """Return a digest of the column's values, which stays the same when their packs are compacted."""
        digest = xxhash.xxh3_128()
        if is_vector(self.snapshot.schema.field(self.column)):
            parts = [pc.struct_field(stored, "checksum")]
        else:
            parts = [pc.list_value_length(stored), pc.list_flatten(stored)]
        for part in parts:
            digest.update(pc.fill_null(part, 0).to_numpy().tobytes() + part.is_valid().to_numpy().tobytes())
        return digest.hexdigest()

    def _write(self, folder: Path, stored: pa.ChunkedArray) -> cache_folder.Facts:
        """Write the unit vectors as 16-bit floats, which moves a cosine by about 0.0001, and their rows."""
        field, length = self.snapshot.schema.field(self.column), 0
        shown = None if len(stored) >= _BAR_FROM_ROWS else False
        with (
            (folder / "halves").open("wb") as halves,
            (folder / "rows").open("wb") as rows,
            progress_bar("Reading vectors", lambda: len(stored), shown) as advance,
        ):
            for first in range(0, len(stored), BLOCK_ROWS):
                lists = stored.slice(first, BLOCK_ROWS)
                lists = read_vectors(self.snapshot.storage, as_seen(field), lists) if is_vector(field) else lists
                lengths = pc.fill_null(pc.list_value_length(lists), 0).to_numpy()
                advance(len(lists))
                if not len(filled := np.flatnonzero(lengths)):
                    continue
                length = length or int(lengths[filled[0]])
                if len(odd := filled[lengths[filled] != length]):
                    raise PacklakeError(
                        f'"{self.column}" holds vectors of {length} numbers, and one of {lengths[odd[0]]} for '
                        f'"{self.samples["id"][first + odd[0]]}". Give each model a column of its own.'
                    )
                matrix = pc.list_flatten(lists).cast(pa.float32(), safe=False).to_numpy().reshape(-1, length)
                squares = np.einsum("ij,ij->i", matrix, matrix)
                usable = np.isfinite(squares) & (squares > 0)
                halves.write(unit_rows(matrix[usable]).astype(np.float16).tobytes())
                rows.write((first + filled[usable]).astype(np.int64).tobytes())
            if not rows.tell():
                raise PacklakeError(f'None of these samples has a vector in "{self.column}". Run packlake embed.')
        return {"length": length}


def unit_rows(matrix: Matrix) -> Matrix:
    """Scale each row to length 1, in place."""
    matrix /= np.sqrt(np.einsum("ij,ij->i", matrix, matrix))[:, None]
    return matrix
