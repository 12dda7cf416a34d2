"""A selection's rows: one Arrow file, memory-mapped."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import xxhash
from numpy.typing import NDArray

from packlake._errors import PacklakeError
from packlake._lake.schema import is_list

BATCH_ROWS = 65536
_WORTH_A_TAKE = 8


def write_rows(path: Path, reader: pa.RecordBatchReader) -> dict[str, Any]:
    """Returns where each record batch starts, and a digest of the ids that does not depend on those cuts."""
    starts, text, lengths = [0], xxhash.xxh3_128(), xxhash.xxh3_128()
    with pa.ipc.new_file(str(path), reader.schema) as writer:
        for batch in reader:
            if not batch.num_rows:
                continue
            if batch["id"].null_count or batch["media"].null_count:
                stray = batch.filter(batch["media"].is_null())["id"].to_pylist()[:1]
                raise PacklakeError(f"The selection has a row that is no sample of this lake (id {stray or None}).")
            writer.write_batch(batch)
            starts.append(starts[-1] + batch.num_rows)
            ids = batch["id"].cast(pa.large_string())
            offsets = np.frombuffer(ids.buffers()[1], np.int64)[ids.offset : ids.offset + len(ids) + 1]
            text.update(memoryview(ids.buffers()[2])[offsets[0] : offsets[-1]])
            lengths.update(np.diff(offsets).astype("<i8").tobytes())
    return {"starts": starts, "digest": xxhash.xxh3_128_hexdigest(text.digest() + lengths.digest())}


def has_text(rows: pa.Table | pa.RecordBatch, columns: Sequence[str]) -> NDArray[np.bool_]:
    """Per row: whether any of these columns of text, or of lists of text, holds more than white space."""
    found = np.zeros(len(rows), dtype=bool)
    for name in columns:
        listed = is_list(rows[name].type)
        texts = pc.list_flatten(rows[name]) if listed else rows[name]
        filled = pc.and_(pc.greater(pc.binary_length(texts), 0), pc.invert(pc.utf8_is_space(texts)))
        mask = pc.fill_null(filled, False).to_numpy(zero_copy_only=False)
        found[np.asarray(pc.list_parent_indices(rows[name]))[mask] if listed else mask] = True
    return found


class Rows:
    """Record batches are mapped when first used, so opening costs the same for any number of rows."""

    def __init__(self, file: pa.Buffer, starts: Sequence[int]) -> None:
        self._starts = np.array(starts, np.int64)
        self._buffer = file
        self._file = pa.ipc.open_file(self._buffer)
        self._batches: dict[int, pa.RecordBatch] = {}
        self.schema: pa.Schema = self._file.schema

    def __len__(self) -> int:
        return int(self._starts[-1])

    def batches(self) -> Iterator[pa.RecordBatch]:
        return map(self._batch, range(len(self._starts) - 1))

    def table(self) -> pa.Table:
        return pa.Table.from_batches(self.batches(), self.schema)

    def take(self, numbers: Sequence[int], columns: Sequence[str]) -> list[dict[str, Any]]:
        return self.take_batch(np.array(numbers, np.int64), columns).to_pylist()

    def take_batch(self, numbers: NDArray[Any], columns: Sequence[str]) -> pa.RecordBatch:
        """Return these rows, in this order. Table.take would first copy each whole column into one piece."""
        owners = np.searchsorted(self._starts, numbers, side="right") - 1
        order = owners.argsort(kind="stable")
        distinct, firsts = np.unique(owners[order], return_index=True)
        pieces = []
        for which, inside in zip(distinct.tolist(), np.split(numbers[order], firsts[1:]), strict=True):
            batch, rows = self._batch(which).select(columns), inside - self._starts[which]
            pieces += [batch.take(rows)] if len(rows) >= _WORTH_A_TAKE else [batch.slice(n, 1) for n in rows.tolist()]
        if len(pieces) == 1:
            return pieces[0]
        return pa.concat_batches(pieces).take(order.argsort())

    def _batch(self, number: int) -> pa.RecordBatch:
        if number not in self._batches:
            self._batches[number] = self._file.get_batch(number)
        return self._batches[number]
