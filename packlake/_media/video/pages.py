"""The pages of a long frame index, by which a clip reads only its own rows. See docs/reference/frame-index.md."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import xxhash
from numpy.typing import ArrayLike, NDArray

from packlake._errors import BadSample
from packlake._media.file_bytes import ReadBytes

FRAMES_PER_PAGE = 256
_CHECKSUM_BYTES = 8

ColumnLayout = Sequence[tuple[str, str, int]]
"""The name, type and length of each column."""


def rows_per_page(rows: int, pages: int) -> int:
    """Return how many of a column's rows each page holds."""
    return max(1, -(-rows // pages))


def write_pages(columns: Mapping[str, NDArray[Any]], pages: int, head_checksum: int) -> bytes:
    """Return the pages of these columns: each has an equal share of every column, and then its checksum."""
    shares = []
    for values in columns.values():
        padded = np.zeros(pages * rows_per_page(len(values), pages), values.dtype)
        padded[: len(values)] = values
        shares.append(padded.view(np.uint8).reshape(pages, -1))
    table = np.concatenate([*shares, np.zeros((pages, _CHECKSUM_BYTES), np.uint8)], axis=1)  # (pages, bytes of a page)
    for number, page in enumerate(table):
        page[-_CHECKSUM_BYTES:] = np.frombuffer(_checksum(page, number, head_checksum), np.uint8)
    return table.tobytes()


class IndexPages:
    """The pages of one index. Each is read and checked when one of its rows is first asked for.

    Args:
        read: from an offset and a size to those bytes of the index.
        offset: where the first page lies in it.
    """

    def __init__(self, read: ReadBytes, offset: int, layout: ColumnLayout, count: int, head_checksum: int) -> None:
        self._read, self._offset, self._head_checksum = read, offset, head_checksum
        widths = [rows_per_page(rows, count) * np.dtype(dtype).itemsize for _, dtype, rows in layout]
        self._table = np.empty((count, sum(widths) + _CHECKSUM_BYTES), np.uint8)  # only what is read takes memory
        self._loaded: set[int] = set()
        self.shares: dict[str, NDArray[Any]] = {}
        """By column: (pages, rows of a page). Only the rows of loaded pages mean anything."""
        start = 0
        for (name, dtype, _), width in zip(layout, widths, strict=True):
            self.shares[name] = self._table[:, start : start + width].view(dtype)
            start += width

    def load(self, pages: NDArray[Any]) -> None:
        """Read those of these pages that are lacking. Their neighbours come along, as a clip often reaches them."""
        if not (lacking := set(pages.ravel().tolist()) - self._loaded):
            return
        count, page_bytes = self._table.shape
        near = {page + step for page in lacking for step in (-1, 0, 1) if 0 <= page + step < count}
        wanted = np.array(sorted(near - self._loaded))
        for run in np.split(wanted, np.flatnonzero(np.diff(wanted) > 1) + 1):
            first = int(run[0])
            data = self._read(self._offset + first * page_bytes, len(run) * page_bytes)
            self._table[first : first + len(run)] = np.frombuffer(data, np.uint8).reshape(len(run), page_bytes)
            for number in run.tolist():
                page = self._table[number]
                if page[-_CHECKSUM_BYTES:].tobytes() == _checksum(page, number, self._head_checksum):
                    self._loaded.add(number)
        if lacking - self._loaded:
            raise BadSample("its frame index is damaged")


class PagedColumn:
    """A column that is indexed and searched like an array, and reads the pages that it needs.

    `firsts` holds the first value of each page. Only a column that has them can be searched.
    """

    def __init__(self, pages: IndexPages, name: str, rows: int, firsts: NDArray[Any] | None) -> None:
        self._pages, self._shares, self._rows, self._firsts = pages, pages.shares[name], rows, firsts

    def __len__(self) -> int:
        return self._rows

    def __getitem__(self, rows: ArrayLike) -> Any:
        pages, places = np.divmod(rows, self._shares.shape[1])
        self._pages.load(pages)
        return self._shares[pages, places]

    def searchsorted(self, values: ArrayLike, side: Any = "left") -> Any:
        """Do what `ndarray.searchsorted` does."""
        assert self._firsts is not None
        pages, share = np.maximum(self._firsts.searchsorted(values, side) - 1, 0), self._shares.shape[1]
        start, stop = int(pages.min()) * share, min((int(pages.max()) + 1) * share, self._rows)
        return start + self[np.arange(start, stop)].searchsorted(values, side)


def _checksum(page: NDArray[np.uint8], number: int, head_checksum: int) -> bytes:
    return xxhash.xxh3_64_digest(page[:-_CHECKSUM_BYTES].data, seed=head_checksum ^ number)
