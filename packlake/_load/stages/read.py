"""The second stage of a batch: reading a field's blobs into one buffer, and choosing the frames of its videos."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate, pairwise
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from packlake._errors import BadSample
from packlake._lake.store.blobs import Locator, read_byte_range
from packlake._lake.store.locators import Locators, locator_at, locators_from_rows, read_blobs, stored_bytes
from packlake._lake.store.storage import Storage
from packlake._lake.store.videos import frame_index_of, is_read_whole, open_index, read_index_part
from packlake._load.run.stats import WorkTally
from packlake._plan.arrays import Ints
from packlake._plan.clips import Times

if TYPE_CHECKING:
    from packlake._media.video import FrameIndex

ChooseFrames = Callable[[int, Times], Ints]
"""From a blob's number and the times of all its frames to the numbers of the frames that are wanted."""
PrefetchedBytes = dict[tuple[int, int, int], bytes]
"""Byte ranges of videos and frame indexes that were fetched ahead, by their blob's checksum, offset and size."""
STILL: tuple[Ints, Times] = np.zeros(1, dtype=np.int64), np.zeros(1)
"""An image's frame numbers and times."""


class VideoWindow(NamedTuple):
    """Some frames of a video. Their packets are read as they are decoded, with `read(offset, size)`.

    `numbers` count from the start of the sample, which may be a range of the file.
    """

    read: Callable[[int, int], bytes]
    frame_index: FrameIndex
    numbers: Ints


class BlobBuffer(NamedTuple):
    """A field's blobs, read and checked. Of a video, the buffer holds at most the frame index."""

    buffer: NDArray[np.uint8]
    offsets: list[int]
    """Where each blob starts, and where the last ends."""
    windows: dict[int, VideoWindow]
    """The wanted frames of each video, by the number of its blob."""
    faults: dict[int, BadSample]
    """The blobs that cannot be used. The decoders add to it."""

    def bytes_of(self, number: int) -> bytes:
        """Return a copy of one blob's bytes."""
        return self.buffer[self.offsets[number] : self.offsets[number + 1]].tobytes()


def whole_reads(
    locators: Locators, frame_indexes: Sequence[Any] | NDArray[Any]
) -> tuple[Locators, dict[int, BadSample]]:
    """Return what is read whole: the same locators, with its frame index in place of each video.

    The size is 0 where the index is lacking, or is read in parts.
    """
    videos, faults = np.flatnonzero(locators["kind"] == "video").tolist(), {}
    wanted = locators.copy() if videos else locators
    for number in videos:
        storage, video = locator_at(locators, number)
        try:
            index = frame_index_of({"_frame_index": frame_indexes[number]}, video)
            wanted[number] = locators_from_rows([storage], [index])[0]
            wanted["size"][number] *= is_read_whole(index)
        except BadSample as error:
            faults[number], wanted["size"][number] = error, 0
    return wanted, faults


def read(
    locators: Locators,
    frame_indexes: Sequence[Any] | NDArray[Any],
    choose: ChooseFrames,
    work: WorkTally,
    fetched: PrefetchedBytes,
) -> BlobBuffer:
    """Read and check some blobs, and open those that are videos. A damaged one joins the result's `faults`.

    Args:
        frame_indexes: the `_frame_index` of each blob's row.
        choose: says which frames of each video are wanted.
        work: gains the seconds and the bytes.
    """
    with work.timing("read"):
        wanted, faults = whole_reads(locators, frame_indexes)
        offsets = list(accumulate(wanted["size"].tolist(), initial=0))
        buffer = np.empty(offsets[-1], np.uint8)
        memory = buffer.data
        destinations = [memory[start:stop] for start, stop in pairwise(offsets)]
        if wanted is locators:
            faults = read_blobs(wanted, [[destination] for destination in destinations])
        else:
            faults = _fill(wanted, destinations, fetched) | faults
        work["bytes_read"] += stored_bytes(wanted)
    blobs = BlobBuffer(buffer, offsets, {}, faults)
    if wanted is not locators:
        for number in set(np.flatnonzero(locators["kind"] == "video").tolist()) - faults.keys():
            try:
                storage, video = locator_at(locators, number)
                stored = frame_index_of({"_frame_index": frame_indexes[number]}, video)
                whole = blobs.bytes_of(number)
                index = open_index(storage, stored, video, partial(_read_index, storage, stored, whole, work, fetched))
                read_packets = partial(_read_packets, storage, video, work, fetched)
                blobs.windows[number] = VideoWindow(read_packets, index, choose(number, index.times))
            except BadSample as error:
                faults[number] = error
    return blobs


def _fill(wanted: Locators, destinations: list[memoryview], fetched: PrefetchedBytes) -> dict[int, BadSample]:
    """Copy the blobs that have been fetched, and read the others. Return those that are damaged."""
    lacking = []
    for number, (checksum, size) in enumerate(wanted[["checksum", "size"]].tolist()):
        if (checksum, 0, size) in fetched:
            destinations[number][:] = fetched[checksum, 0, size]
        elif size:
            lacking.append(number)
    faults = read_blobs(wanted[lacking], [[destinations[number]] for number in lacking])
    return {lacking[place]: error for place, error in faults.items()}


def _read_index(
    storage: Storage, stored: Locator, whole: bytes, work: WorkTally, fetched: PrefetchedBytes, offset: int, size: int
) -> bytes:
    """Return a byte range of a frame index. `whole` is all of it if that has been read, and else empty."""
    if whole:
        return whole
    work["bytes_read"] += size
    with work.timing("read"):
        return fetched.get((stored["checksum"], offset, size)) or read_index_part(storage, stored, offset, size)


def _read_packets(
    storage: Storage, video: Locator, work: WorkTally, fetched: PrefetchedBytes, offset: int, size: int
) -> bytes:
    work["bytes_read"] += size
    with work.timing("read"):
        return fetched.get((video["checksum"], offset, size)) or read_byte_range(storage, video, offset, size)
