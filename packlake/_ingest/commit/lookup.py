"""Finding rows of the index by a 64-bit key, without loading the rows themselves."""

from __future__ import annotations

import tempfile
from collections.abc import Callable, Collection, Iterator
from itertools import chain
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from packlake._errors import StorageFailure
from packlake._lake.local import cache_folder

Int64Array = NDArray[np.int64]

_LARGEST_TABLE_IN_MEMORY = 1 << 20
_FULL_SEGMENT_KEYS = 1 << 20
_ROW_BITS = 32


def text_keys(texts: pa.ChunkedArray) -> Int64Array:
    """Return Python's `hash` of each text, which holds within this process only."""
    batches = pa.table({"text": texts}).to_batches(65536)
    values = chain.from_iterable(batch["text"].to_numpy(zero_copy_only=False) for batch in batches)
    return np.fromiter(map(hash, values), np.int64, len(texts))


def digest_keys(digests: pa.ChunkedArray) -> Int64Array:
    """Return the first eight characters of each hexadecimal digest as a number, as `digest_key` does."""
    starts = pc.binary_slice(pc.fill_null(digests, "").cast(pa.binary()), 0, 8).combine_chunks()
    starts = pc.if_else(pc.equal(pc.binary_length(starts), 8), starts, bytes(8)).cast(pa.binary(8))
    return np.frombuffer(starts.buffers()[1] or b"", np.int64, len(starts))


def digest_key(digest: str) -> int:
    """Return the key of one hexadecimal digest."""
    return int(np.frombuffer(digest.encode(), np.int64, 1)[0])


def set_aside(table: pa.Table) -> pa.Table:
    """Return a large table mapped from a nameless scratch file, so that the system can take its memory back."""
    if table.nbytes <= _LARGEST_TABLE_IN_MEMORY:
        return table
    try:
        with tempfile.TemporaryDirectory(dir=cache_folder.scratch_folder(), ignore_cleanup_errors=True) as folder:
            with pa.ipc.new_file(f"{folder}/table", table.schema) as writer:
                writer.write_table(table)
            with pa.memory_map(f"{folder}/table") as file:
                return pa.ipc.open_file(file).read_all()
    except OSError as error:
        raise StorageFailure(
            f"The cache folder cannot be used: {error}. Set PACKLAKE_CACHE to a disk with room."
        ) from None


class _Segment(NamedTuple):
    """Sorted keys with their places."""

    keys: Int64Array
    """The keys, in ascending order."""
    places: Int64Array
    """For each key, the number of its file in the upper bits and its row in the lower."""


class RowLookup:
    """Maps keys to (index file, row). Keys may repeat, and a caller compares the row with what it was looking for.

    It costs 16 bytes a key. The keys lie in a few sorted segments, which are merged as files are added.
    """

    def __init__(self) -> None:
        self._segments: list[_Segment] = []
        self._numbers: dict[str, int] = {}
        self._names: dict[int, str] = {}
        self._files_added = 0

    def __bool__(self) -> bool:
        return bool(self._segments)

    def copy(self) -> RowLookup:
        """Return a lookup that keeps today's keys, and shares their memory."""
        copy = RowLookup()
        copy._segments, copy._names = list(self._segments), dict(self._names)
        return copy

    def follow(self, files: Collection[str], read: Callable[[str], tuple[Int64Array, Int64Array]]) -> None:
        """Forget the files that are not in `files`. `read` gives the keys of each new one, and their rows."""
        for name in [name for name in self._numbers if name not in files]:
            del self._names[self._numbers.pop(name)]
        for name in [name for name in files if name not in self._numbers]:
            keys, rows = read(name)
            self._files_added += 1
            self._numbers[name], self._names[self._files_added] = self._files_added, name
            if len(keys):
                order = np.argsort(keys)
                self._add(_Segment(keys[order], rows[order] | self._files_added << _ROW_BITS))

    def find(self, key: int) -> Iterator[tuple[str, int]]:
        """Yield the index file and the row of each place that has this key."""
        for keys, places in self._segments:
            at = int(keys.searchsorted(key))
            while at < len(keys) and keys[at] == key:
                number, row = divmod(int(places[at]), 1 << _ROW_BITS)
                if number in self._names:
                    yield self._names[number], row
                at += 1

    def has(self, wanted: Int64Array) -> NDArray[np.bool_]:
        """Return, for each wanted key, whether a file that is still followed has it."""
        found = np.zeros(len(wanted), dtype=bool)
        for segment in self._segments:
            keys = segment.keys[self._is_current(segment.places)]
            found |= are_among(wanted, keys)
        return found

    def rows_where(self, chosen: Callable[[Int64Array], NDArray[np.bool_]]) -> Iterator[tuple[str, Int64Array]]:
        """Yield each file that has rows whose keys `chosen` picks, with those rows in ascending order."""
        places = np.sort(np.concatenate([np.empty(0, np.int64), *(at[chosen(keys)] for keys, at in self._segments)]))
        for number, name in list(self._names.items()):
            start, end = places.searchsorted([number << _ROW_BITS, (number + 1) << _ROW_BITS])
            if start < end:
                yield name, places[start:end] - (number << _ROW_BITS)

    def _is_current(self, places: Int64Array) -> NDArray[np.bool_]:
        return np.isin(places >> _ROW_BITS, list(self._names))

    def _add(self, segment: _Segment) -> None:
        while self._segments and len(self._segments[-1].keys) < min(2 * len(segment.keys), _FULL_SEGMENT_KEYS):
            keys, places = map(np.concatenate, zip(self._segments.pop(), segment, strict=True))
            order = np.argsort(keys, kind="stable")  # which is quick on two sorted runs
            order = order[self._is_current(places)[order]]
            segment = _Segment(keys[order], places[order])
        if len(segment.keys) >= _FULL_SEGMENT_KEYS:
            segment = _Segment(*(column.to_numpy() for column in set_aside(pa.table(segment._asdict())).columns))
        self._segments.append(segment)


def are_among(wanted: Int64Array, ascending: Int64Array) -> NDArray[np.bool_]:
    """Return, for each wanted key, whether the sorted array has it."""
    if not len(ascending):
        return np.zeros(len(wanted), dtype=bool)
    return np.equal(ascending[ascending.searchsorted(wanted).clip(max=len(ascending) - 1)], wanted)
