"""Holding a computation's values between two commits."""

from __future__ import annotations

import tempfile
from collections.abc import Mapping
from contextlib import ExitStack

import pyarrow as pa

from packlake._errors import PacklakeError
from packlake._lake import schema
from packlake._lake.column_names import find_column
from packlake._lake.column_types import is_unknown, storable_type
from packlake._lake.edit.computations.columns import (
    checked_column,
    receipt_column,
    receipts,
)
from packlake._lake.edit.widening import widened_type
from packlake._lake.index.arrays import conform, without_nan
from packlake._lake.local import cache_folder

FRAME_INDEXES = "_frame_index"
OTHER_TYPE = (
    '"{column}" holds {old}, and the new values are {new}. '
    "Choose another name, or first drop the column: packlake annotate LAKE --drop {column}"
)
_PIECE_BYTES, _PIECE_TABLES = 32 << 20, 1024


class PendingValues:
    """The values of the computation `name` that wait for a commit. Most lie on disk, so memory stays flat.

    The arguments are those of `ComputedWriter`.
    """

    def __init__(self, name: str, revision: str | None, remedy: str) -> None:
        self._name, self._revision, self._remedy = name, revision, remedy
        self.types: dict[str, pa.DataType] = {}
        """The type of each column that has had a value, also before the last commit."""
        self.has_frame_indexes = False
        self._scratch = ExitStack()
        self.clear()

    def clear(self) -> None:
        """Forget the values, and remove their files."""
        self._pieces: list[pa.Table] = []
        self._loose: list[pa.Table] = []
        self._loose_bytes = 0
        self._scratch.close()

    def add(self, known: pa.Schema, samples: pa.Table, values: Mapping[str, pa.Array]) -> None:
        """Take values as `ComputedWriter.add` does, or raise and take none. `known` is the lake's schema."""
        cells = self._admit(schema.seen_schema(known), values, len(samples))
        if self._revision is not None:
            cells[receipt_column(self._name)] = receipts(self._revision, cells, len(samples))
        if FRAME_INDEXES in samples.schema.names:
            cells[FRAME_INDEXES], self.has_frame_indexes = samples[FRAME_INDEXES], True
        self._loose.append(pa.table({"id": samples["id"], "hash": samples["hash"], **cells}))
        self._loose_bytes += self._loose[-1].nbytes

    def pieces(self) -> list[pa.Table]:
        """Return all values in their order, as tables with `id` and `hash`."""
        return [*self._pieces, *self._joined()]

    def set_aside(self) -> None:
        """Move the values in memory to the cache folder, if there are many. Raises `OSError` if it has no room."""
        if self._loose_bytes < _PIECE_BYTES and len(self._loose) < _PIECE_TABLES:
            return
        (piece,) = self._joined()
        folder = self._scratch.enter_context(
            tempfile.TemporaryDirectory(dir=cache_folder.scratch_folder(), ignore_cleanup_errors=True)
        )
        with pa.ipc.new_file(f"{folder}/piece", piece.schema) as writer:
            writer.write_table(piece)
        with pa.memory_map(f"{folder}/piece") as file:
            self._pieces.append(pa.ipc.open_file(file).read_all())
        self._loose, self._loose_bytes = [], 0

    def _admit(self, known: pa.Schema, values: Mapping[str, pa.Array], rows: int) -> dict[str, pa.Array]:
        """Return the values under their names and types in the lake, and widen `types` for them."""
        types, admitted = dict(self.types), dict[str, pa.Array]()
        for given, cells in values.items():
            column = checked_column(known, given, self._name, self._remedy)
            column = find_column(column, types) or column
            if column in admitted:
                raise PacklakeError(f'Two results would both be stored as "{column}". Rename one.')
            if len(cells) != rows:
                raise PacklakeError(f'"{column}" has {len(cells):,} values for {rows:,} samples.')
            if pa.types.is_null(cells.type):
                continue
            kind = widened_type(column, types.get(column, pa.null()), storable_type(column, cells.type), OTHER_TYPE)
            old = known.field(column).type if column in known.names else pa.null()
            types[column] = widened_type(column, old, kind, OTHER_TYPE)
            if _has_gap(types[column]) and not is_unknown(types[column]):
                raise PacklakeError(f'"{column}" has a field without any value, whose type is unknown: {cells.type}.')
            try:
                admitted[column] = without_nan(cells.cast(types[column]))
                for earlier in (*self._pieces, *self._loose) if types[column] != self.types.get(column) else ():
                    if column in earlier.schema.names:
                        earlier[column].cast(types[column])
            except pa.ArrowException as error:
                raise PacklakeError(f'"{column}" cannot be stored without changing a value: {error}') from None
        if len({*known.names, *types}) >= schema.MAX_COLUMNS:
            raise PacklakeError(f"A lake holds at most {schema.MAX_COLUMNS} columns. Put many numbers in one list.")
        self.types = types
        return admitted

    def _joined(self) -> list[pa.Table]:
        """Return the values in memory as one table, or as none."""
        texts = ["id", "hash", *([] if self._revision is None else [receipt_column(self._name)])]
        layout = pa.schema(dict.fromkeys(texts, pa.string()) | self.types)
        layout = layout.append(schema.SCHEMA.field(FRAME_INDEXES)) if self.has_frame_indexes else layout
        tables = [table if table.schema == layout else conform(table, layout) for table in self._loose]
        return [pa.concat_tables(tables).combine_chunks()] if tables else []


def _has_gap(kind: pa.DataType) -> bool:
    """Tell whether a type is unknown in some part, for want of any value there."""
    return pa.types.is_null(kind) or any(_has_gap(kind.field(number).type) for number in range(kind.num_fields))
