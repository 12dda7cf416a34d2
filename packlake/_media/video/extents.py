"""Reading many small byte ranges of a video file in few requests, and verifying each."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import xxhash
from numpy.typing import ArrayLike

from packlake._errors import BadSample
from packlake._media.file_bytes import Bytes, ReadBytes
from packlake._media.video.index import FrameIndex

# Reading through this much sound or unwanted video costs less than another request.
MAX_GAP_BYTES = 256 << 10
MAX_READ_BYTES = 16 << 20


class Extent(NamedTuple):
    """A byte range of a video file, with the XXH3-64 of its bytes."""

    offset: int
    size: int
    checksum: int


def extent_of(data: Bytes, offset: int, size: int) -> Extent:
    """Return a byte range of `data` with its checksum."""
    return Extent(offset, size, xxhash.xxh3_64_intdigest(data[offset : offset + size]) if size else 0)


def extent_columns(extents: Sequence[Extent], prefix: str = "") -> dict[str, ArrayLike]:
    """Turn extents into the columns of a frame index, whose names start with `prefix`."""
    return {prefix + name: [extent[at] for extent in extents] for at, name in enumerate(Extent._fields)}


def stored_extents(index: FrameIndex, rows: ArrayLike, prefix: str = "") -> list[Extent]:
    """Return some rows of the columns that `extent_columns` made."""
    return [Extent(*row) for row in zip(*(index.take(prefix + name, rows) for name in Extent._fields), strict=True)]


def read_extents(read: ReadBytes, extents: Sequence[Extent]) -> Iterator[memoryview]:
    """Yield the verified bytes of each extent, holding one merged read at a time."""
    held, block = (0, 0), memoryview(b"")
    for (offset, size, checksum), span in zip(extents, merged_reads(extents), strict=True):
        if span is None:
            yield memoryview(b"")
            continue
        if span != held:
            held, block = span, memoryview(read(*span))
        piece = block[offset - span[0] : offset - span[0] + size]
        if len(piece) != size or xxhash.xxh3_64_intdigest(piece) != checksum:
            raise BadSample(f"its bytes {offset:,} to {offset + size:,} do not match their checksum")
        yield piece


def merged_reads(extents: Sequence[Extent]) -> Iterator[tuple[int, int] | None]:
    """Yield for each extent the offset and size of the read that holds it, or None if it is empty."""
    start = end = 0
    for at, (offset, size, _) in enumerate(extents):
        if size and not start <= offset <= end - size:
            start, end = offset, _merged_end(extents, at)
        yield (start, end - start) if size else None


def _merged_end(extents: Sequence[Extent], first: int) -> int:
    """Return where a read should end that starts at extent `first` and takes in the near ones after it."""
    start = extents[first].offset
    end = start + extents[first].size
    for at in range(first + 1, len(extents)):
        offset, size, _ = extents[at]
        if size:
            if not start <= offset <= end + MAX_GAP_BYTES or offset + size - start > MAX_READ_BYTES:
                break
            end = max(end, offset + size)
    return end
