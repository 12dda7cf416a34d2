"""Columns on disk that are each one Arrow array, however large: written piece by piece, and then mapped.

Arrow's own files would hold a chunk for each piece, and taking scattered rows from chunks costs a call for each row.
Whole numbers take the fewest bytes that fit them all, and text that comes as a dictionary stays one.
"""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

Layout = dict[str, Any]
"""What it takes, besides its files, to map a column. It is JSON."""

_BLOCK = 1 << 20


def is_flat(kind: pa.DataType) -> bool:
    """Tell whether values of this type are written as they come. A column of any other is gathered in memory."""
    if pa.types.is_list(kind) or pa.types.is_struct(kind):
        return all(is_flat(kind.field(number).type) for number in range(kind.num_fields))
    return _is_bytes(kind) or pa.types.is_primitive(kind) or pa.types.is_decimal(kind)


class ColumnWriter:
    """Writes one column into files whose names start with `stem`."""

    def __init__(self, stem: Path, kind: pa.DataType) -> None:
        self._stem, self._kind, self._length, self._nulls = stem, kind, 0, 0
        self._valid: list[pa.Array] = []
        self._held: list[pa.Array] = []
        """The pieces of a column of bits, or of a type that is not flat."""
        self._numbers = _NumberFile(self._file("numbers"))
        """The values of a column of whole numbers, or the codes of a dictionary."""
        self._offsets = _NumberFile(self._file("offsets"), np.int32)
        self._end = 0
        self._inner = [
            ColumnWriter(self._file(str(number)), kind.field(number).type)
            for number in range(kind.num_fields if is_flat(kind) else 0)
        ]

    def append(self, values: pa.Array) -> None:
        """Add values of the column's type. Text in them, at any depth, may be a dictionary."""
        kind = self._kind
        if not is_flat(kind) or pa.types.is_boolean(kind):
            self._held.append(values)
        elif pa.types.is_struct(kind):
            for writer, field in zip(self._inner, values.flatten(), strict=True):
                writer.append(field)
        elif pa.types.is_list(kind):
            self._add_offsets(pc.list_value_length(values).fill_null(0).to_numpy().cumsum(dtype=np.int64))
            self._inner[0].append(values.flatten())
        elif _is_bytes(kind):
            self._add_text(values)
        elif pa.types.is_signed_integer(kind):
            self._numbers.append((values.fill_null(0) if values.null_count else values).to_numpy())
        elif len(values) and not pa.types.is_null(kind):
            width = kind.byte_width
            _append(self._file("data"), values.buffers()[1].slice(values.offset * width, len(values) * width))
        self._valid.append(values.is_valid())
        self._length, self._nulls = self._length + len(values), self._nulls + values.null_count

    def finish(self) -> Layout:
        """Write what is left, and return the layout that `map_column` needs."""
        layout = {"stem": self._stem.name, "length": self._length, "nulls": self._nulls}
        if self._held:
            with pa.ipc.new_file(str(self._file("whole")), pa.schema([("", self._kind)])) as file:
                file.write_batch(pa.record_batch([pa.concat_arrays(self._held)], names=[""]))
            return layout
        if self._nulls:
            _append(self._file("valid"), pa.concat_arrays(self._valid).buffers()[1].slice(0, -(-self._length // 8)))
        return layout | {
            "numbers": self._numbers.layout(),
            "offsets": self._offsets.layout(),
            "inner": [writer.finish() for writer in self._inner],
        }

    def _add_text(self, values: pa.Array) -> None:
        """Add text or bytes. Once a piece has come as a dictionary worth keeping, every row gets a code."""
        texts, stored = values, max(0, self._offsets.count - 1)
        if pa.types.is_dictionary(values.type):
            is_worthwhile = 0 < 2 * len(values.dictionary) <= len(values)
            texts = values.dictionary if is_worthwhile else values.dictionary_decode()
        if len(texts) != len(values):
            for first in range(self._numbers.count, self._length, _BLOCK):  # all before this piece were plain
                self._numbers.append(np.arange(first, min(first + _BLOCK, self._length)))
            self._numbers.append(values.indices.fill_null(0).to_numpy() + np.int64(stored))
        elif self._numbers.count:
            self._numbers.append(np.arange(stored, stored + len(texts)))
        if len(texts):
            offsets = np.frombuffer(texts.buffers()[1], np.int32, len(texts) + 1, 4 * texts.offset)
            self._add_offsets(offsets[1:] - np.int64(offsets[0]))
            _append(self._file("data"), memoryview(texts.buffers()[2] or b"")[offsets[0] : offsets[-1]])

    def _add_offsets(self, ends: NDArray[np.int64]) -> None:
        if not self._offsets.count:
            self._offsets.append(np.zeros(1, np.int64))
        self._offsets.append(ends + self._end)
        self._end += int(ends[-1]) if len(ends) else 0

    def _file(self, ending: str) -> Path:
        return self._stem.with_name(f"{self._stem.name}.{ending}")


class _NumberFile:
    """A file of whole numbers, which is written again in a wider type when one does not fit."""

    def __init__(self, path: Path, narrowest: type[np.signedinteger[Any]] = np.int8) -> None:
        self._path, self._type, self.count = path, np.dtype(narrowest), 0

    def append(self, numbers: NDArray[Any]) -> None:
        if not len(numbers):
            return
        needed = np.promote_types(self._type, np.min_scalar_type(min(int(numbers.min()), ~int(numbers.max()), -1)))
        if needed != self._type and self.count:
            self._path.write_bytes(np.fromfile(self._path, self._type).astype(needed).data)
        self._type, self.count = needed, self.count + len(numbers)
        _append(self._path, numbers.astype(needed).data)

    def layout(self) -> tuple[str, int]:
        """Return the name of the numbers' type, and their count."""
        return self._type.name, self.count


def map_column(files: Mapping[str, pa.Buffer], layout: Layout, kind: pa.DataType) -> pa.Array:
    """Return a column without reading it, in a type that casts to `kind`, the type that it was written with."""

    def file(ending: str) -> pa.Buffer:
        return files.get(f"{layout['stem']}.{ending}") or pa.py_buffer(bytes(8))  # nothing was there to write

    def array(stored: pa.DataType, *endings: str, inner: list[pa.Array] | None = None) -> pa.Array:
        buffers = [file("valid") if layout["nulls"] else None, *map(file, endings)]
        return pa.Array.from_buffers(stored, layout["length"], buffers, layout["nulls"], children=inner)

    if not layout["length"] or pa.types.is_null(kind):
        return pa.nulls(layout["length"], kind)
    if "inner" not in layout:
        return pa.ipc.open_file(file("whole")).get_batch(0).column(0)
    (number_type, numbers), (offset_type, offsets) = layout["numbers"], layout["offsets"]
    inner = [map_column(files, child, kind.field(number).type) for number, child in enumerate(layout["inner"])]
    if pa.types.is_struct(kind):
        return array(
            pa.struct([(field.name, child.type) for field, child in zip(kind, inner, strict=True)]), inner=inner
        )
    if pa.types.is_list(kind):
        return array((pa.large_list if offset_type == "int64" else pa.list_)(inner[0].type), "offsets", inner=inner)
    if _is_bytes(kind):
        stored = pa.type_for_alias(f"large_{kind}") if offset_type == "int64" else kind
        if not numbers:
            return array(stored, "offsets", "data")
        texts = pa.Array.from_buffers(stored, offsets - 1, [None, file("offsets"), file("data")], 0)
        return pa.DictionaryArray.from_arrays(array(pa.type_for_alias(number_type), "numbers"), texts, safe=False)
    return array(pa.type_for_alias(number_type), "numbers") if numbers else array(kind, "data")


def _is_bytes(kind: pa.DataType) -> bool:
    return pa.types.is_string(kind) or pa.types.is_binary(kind)


def _append(path: Path, content: pa.Buffer | memoryview) -> None:
    if len(content):
        with path.open("ab") as file:
            file.write(content)
