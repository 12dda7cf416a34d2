"""The frame index, a stored format: a JSON header and columns of numbers. See docs/reference/frame-index.md."""

from __future__ import annotations

import copy
import json
import struct
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from enum import IntFlag
from functools import cached_property
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import xxhash
from numpy.typing import ArrayLike

from packlake._errors import BadSample, PacklakeError, counted
from packlake._media.file_bytes import ReadBytes
from packlake._media.video.pages import FRAMES_PER_PAGE, IndexPages, PagedColumn, rows_per_page, write_pages

MAGIC = b"PLFI"
VERSION = 2
AUDIO = "audio_"
"""How the names of the columns for sound begin."""
SEARCHED = ("seconds", AUDIO + "time")
"""The columns of rising values that `FrameIndex.rising` gives."""
WHOLE_BYTES = 32 << 10
"""An index whose columns take more than this also gets pages. One that is no larger is always read whole."""
_FIRST_READ_BYTES = 8 << 10
_PREAMBLE = struct.Struct("<4sII")  # magic, version, bytes of header
_KINDS = ("stream", "animation", "frames")
_DTYPES = ("|u1", "<u2", "<u4", "<u8", "<f8")
_PAGE_PREFIX, _HEAD_CHECKSUM = "page_", "page_seed"

IndexColumn = np.ndarray | PagedColumn


class PacketFlag(IntFlag):
    """The bits of the index's `flags` column, which has a row for each packet."""

    DISPOSABLE = 1  # no other frame is predicted from it
    HIDDEN = 2  # gives no frame of its own, as the second field of a frame does
    LEADING = 4  # follows a keyframe but is shown before it, so it may fail when decoding starts there
    KEY = 8  # the container calls it a keyframe, which some decoders must be told


class IndexHead(NamedTuple):
    """The checked start of an index that has pages: all that is needed to find any of its rows."""

    header: dict[str, Any]
    columns: dict[str, np.ndarray]
    """The columns that describe the pages."""
    pages_offset: int


class FrameIndex:
    """The stored frame index of a video, or the view of one that `of_range` gives. It opens in constant time.

    `frames`, `seconds` and `times` are those of the range, counted from its start. The columns are the whole file's.

    Args:
        blob: the whole index, or else its head.
        read: with a head, from an offset and a size to those bytes of the index.
    """

    def __init__(self, blob: bytes | memoryview | IndexHead, read: ReadBytes | None = None) -> None:
        with _damage_reported():
            self.header: dict[str, Any] = blob.header if isinstance(blob, IndexHead) else _parse_header(blob)
            self._columns: dict[str, IndexColumn] = {}
            if isinstance(blob, IndexHead):
                assert read is not None
                layout = [column for column in self.header["columns"] if column[0] not in blob.columns]
                seed = int(blob.columns[_HEAD_CHECKSUM][0])
                pages = IndexPages(read, blob.pages_offset, layout, self.header["pages"], seed)
                for name, _, rows in layout:
                    self._columns[name] = PagedColumn(pages, name, rows, blob.columns.get(_PAGE_PREFIX + name))
            else:
                for name, dtype, count, start, _ in _column_places(blob, self.header):
                    self._columns[name] = np.frombuffer(blob, dtype, count, start)
            self.kind: str = _KINDS[_KINDS.index(self.header["kind"])]
            self.file_frames = len(self._columns["seconds"])
        self.start_frame, self.frames = 0, self.file_frames

    def of_range(self, start_frame: int, frames: int) -> FrameIndex:
        """Return the index of the sample that is these frames of the file."""
        if not 0 <= start_frame < start_frame + frames <= self.file_frames:
            raise BadSample(f"its range lies outside its video, which has {counted(self.file_frames, 'frame')}")
        index = copy.copy(self)
        for cached in ("start_seconds", "seconds"):
            vars(index).pop(cached, None)
        index.start_frame, index.frames = start_frame, frames
        return index

    @cached_property
    def start_seconds(self) -> float:
        """When the first frame is shown, counted from the file's first."""
        return float(self._columns["seconds"][self.start_frame]) if self.start_frame else 0.0

    @cached_property
    def seconds(self) -> np.ndarray:
        """When each frame is shown. This reads all pages of the range, and `times` only those that it needs."""
        seconds: np.ndarray = self.times[np.arange(self.frames)]
        return seconds

    @property
    def times(self) -> FrameTimes:
        """The same values as `seconds`, to index and to search."""
        return FrameTimes(self)

    def checked_numbers(self, frames: Sequence[int]) -> list[int]:
        """Return the numbers that frames have in the file. They may repeat or skip, but not go back or lie outside."""
        numbers = [int(number) for number in frames]
        if any(later < earlier for earlier, later in pairwise([0, *numbers])):
            raise PacklakeError("Frame numbers must not be negative or go back.")
        if numbers and numbers[-1] >= self.frames:
            raise BadSample(f"frame {numbers[-1]} is wanted, but the video has {counted(self.frames, 'frame')}")
        return [self.start_frame + number for number in numbers]

    def column(self, name: str, rows: int) -> np.ndarray:
        """Return a whole integer column, or `rows` zeros if it is not stored."""
        column = self._columns.get(name, np.zeros(rows, np.uint8))
        return column if isinstance(column, np.ndarray) else column[np.arange(len(column))]

    def rising(self, name: str) -> IndexColumn:
        """Return one of the columns in `SEARCHED`, to index and to search."""
        return self._columns[name]

    def take(self, name: str, rows: ArrayLike) -> list[int]:
        """Return some rows of an integer column. A column that is not stored is all zeros."""
        chosen = np.asarray(rows, np.intp)
        return self._columns[name][chosen].tolist() if name in self._columns else [0] * len(chosen)

    def literal(self, start: int, size: int, prefix: str = "") -> bytes:
        """Return the bytes of a packet that the index holds itself, because the file does not hold them as they are."""
        return self._columns[prefix + "literals"][np.arange(start, start + size)].tobytes() if size else b""


class FrameTimes:
    """When each frame of a video or range is shown, in seconds from its first. Numbers must not be negative."""

    def __init__(self, index: FrameIndex) -> None:
        self._index, self._seconds = index, index.rising("seconds")

    def __len__(self) -> int:
        return self._index.frames

    def __getitem__(self, numbers: Any) -> Any:
        return self._seconds[self._index.start_frame + numbers] - self._index.start_seconds

    def searchsorted(self, seconds: Any, side: Any = "left") -> Any:
        """Do what `ndarray.searchsorted` does."""
        found = self._seconds.searchsorted(seconds + self._index.start_seconds, side) - self._index.start_frame
        return np.minimum(np.maximum(found, 0), self._index.frames)


def read_head(read: ReadBytes, size: int) -> IndexHead | None:
    """Return the head of an index of this size, or None if it has no pages or its head is damaged."""
    data = read(0, min(size, _FIRST_READ_BYTES))

    def read_up_to(end: int) -> None:
        nonlocal data
        if len(data) < end <= size:
            data += read(len(data), end - len(data))

    try:
        read_up_to(_PREAMBLE.size + _PREAMBLE.unpack_from(data)[2])
        header = json.loads(data[_PREAMBLE.size : _PREAMBLE.size + _PREAMBLE.unpack_from(data)[2]])
        places = list(_column_places(data, header))
        page_columns = [place for place in places if place[0].startswith(_PAGE_PREFIX)]
        *_, (_, _, _, checked_bytes, end) = page_columns
        read_up_to(end)
        columns = {name: np.frombuffer(data, dtype, count, start) for name, dtype, count, start, _ in page_columns}
        is_intact = int(columns[_HEAD_CHECKSUM][0]) == xxhash.xxh3_64_intdigest(data[:checked_bytes])
    except (struct.error, ValueError, KeyError, TypeError, IndexError, AttributeError):
        return None
    return IndexHead(_parse_header(data), columns, places[-1][-1]) if is_intact else None


def build_index(header: Mapping[str, Any], seconds: np.ndarray, columns: Mapping[str, ArrayLike]) -> bytes:
    """Write an index. Each integer column gets the narrowest type that holds it, and is left out if all zeros."""
    arrays = {"seconds": np.asarray(seconds, "<f8")}
    for name, values in columns.items():
        array = np.asarray(values, np.uint64)
        if array.any() or (array.size and name in ("literals", AUDIO + "literals", *SEARCHED)):
            arrays[name] = array.astype(np.min_scalar_type(int(array.max())).newbyteorder("<"))
    is_long = sum(array.nbytes for array in arrays.values()) > WHOLE_BYTES
    pages = -(-len(seconds) // FRAMES_PER_PAGE) if is_long else 0
    page_columns = {}
    if pages:
        searched = {name: arrays[name] for name in SEARCHED if name in arrays}
        page_columns = {
            _PAGE_PREFIX + name: rows[:: rows_per_page(len(rows), pages)] for name, rows in searched.items()
        }
        page_columns[_HEAD_CHECKSUM] = np.zeros(1, "<u8")
        header = {**header, "pages": pages}
    layout = [[name, array.dtype.str, len(array)] for name, array in (page_columns | arrays).items()]
    text = json.dumps({**header, "columns": layout}, separators=(",", ":"), sort_keys=True).encode()
    blob = bytearray(_PREAMBLE.pack(MAGIC, _version_needed(header), len(text)) + text)
    for name, array in (page_columns | arrays).items():
        blob += bytes(-len(blob) % 8)
        if name == _HEAD_CHECKSUM:
            array[0] = xxhash.xxh3_64_intdigest(blob)
        blob += array.tobytes()
    if pages:
        blob += write_pages(arrays, pages, int(page_columns[_HEAD_CHECKSUM][0]))
    return bytes(blob)


def with_audio_of(blob: bytes, other: bytes) -> bytes:
    """Return an index with the frames of one index of a video, and the sound of another."""
    frames, with_sound = FrameIndex(blob), FrameIndex(other)
    header = {name: value for name, value in frames.header.items() if name != "pages"}
    header |= {name: value for name, value in with_sound.header.items() if name.startswith("audio")}
    names = [
        (frames, name) for name, _, _ in frames.header["columns"] if not name.startswith((_PAGE_PREFIX, "seconds"))
    ]
    names += [(with_sound, name) for name, _, _ in with_sound.header["columns"] if name.startswith(AUDIO)]
    return build_index(header, frames.seconds, {name: index.column(name, 0) for index, name in names})


def revised_index(index: FrameIndex, changes: Mapping[str, Any], seconds: np.ndarray) -> bytes:
    """Write a whole file's index again, with these changes to its header and these times of its frames."""
    header = {name: value for name, value in index.header.items() if name not in ("columns", "pages")}
    stored = (column for column in index.header["columns"] if not column[0].startswith((_PAGE_PREFIX, "seconds")))
    return build_index({**header, **changes}, seconds, {name: index.column(name, rows) for name, _, rows in stored})


@contextmanager
def _damage_reported() -> Iterator[None]:
    try:
        yield
    except (struct.error, ValueError, KeyError, TypeError) as error:
        raise BadSample("its frame index is damaged") from error


def _parse_header(blob: bytes | memoryview) -> dict[str, Any]:
    """Return the JSON header at the start of an index. Raises `PacklakeError` if a later release wrote it."""
    magic, version, header_bytes = _PREAMBLE.unpack_from(blob)
    if magic != MAGIC:
        raise ValueError("wrong magic")
    if version > VERSION:
        raise PacklakeError(
            f"This video's frame index has version {version}; this packlake reads up to {VERSION}. Upgrade packlake."
        )
    header: dict[str, Any] = json.loads(bytes(blob[_PREAMBLE.size : _PREAMBLE.size + header_bytes]))
    return header


def _column_places(blob: bytes | memoryview, header: Mapping[str, Any]) -> Iterator[tuple[str, str, int, int, int]]:
    """Yield each column's name, type and length, and where in the index it starts and ends."""
    end = _PREAMBLE.size + _PREAMBLE.unpack_from(blob)[2]
    for name, dtype, count in header["columns"]:
        if dtype not in _DTYPES:
            raise ValueError("unknown type")
        start = end + -end % 8
        end = start + count * int(dtype[2])
        yield name, dtype, count, start, end


def _version_needed(header: Mapping[str, Any]) -> int:
    """Return the version to write: 2 for the few videos that a reader of 1 would show wrongly."""
    frame = header.get("first_frame")
    is_cropped = frame and header["visible"] != [0, 0, frame["width"], frame["height"]]
    return 2 if is_cropped or "palettes" in header or "exif_orientation" in header else 1
