"""The second stage of a batch: reading a field's blobs into one buffer, and choosing the frames of its videos."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate, pairwise
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from packlake._errors import BadSample
from packlake._lake.store.blobs import Locator, frame_index_of, read_range
from packlake._lake.store.locators import Locators, locator_at, locators_from_rows, read_blobs, stored_bytes
from packlake._lake.store.storage import Storage
from packlake._load.run.stats import Work
from packlake._plan.buckets import Ints
from packlake._plan.clips import Floats

if TYPE_CHECKING:
    from packlake._media.video import FrameIndex

ChooseFrames = Callable[[int, Floats], Ints]
"""From a blob's number and the times of all its frames to the numbers of the frames that are wanted."""
Fetched = dict[tuple[int, int, int], bytes]
"""Parts of videos, and frame indexes, that have been fetched ahead: by their blob's checksum, their offset and size."""
STILL = np.zeros(1, dtype=np.int64), np.zeros(1)
"""An image's frame numbers and times."""


class Window(NamedTuple):
    """Some frames of a video. Their packets are read as they are decoded, with `read(offset, size)`."""

    read: Callable[[int, int], bytes]
    frame_index: FrameIndex
    numbers: Ints


class Blobs(NamedTuple):
    """A field's blobs, read and checked. Of a video, the buffer holds only the frame index."""

    buffer: NDArray[np.uint8]
    offsets: list[int]
    """Where each blob starts, and where the last ends."""
    windows: dict[int, Window]
    faults: dict[int, BadSample]
    """The blobs that cannot be used. The decoders add to it."""

    def bytes_of(self, number: int) -> bytes:
        return self.buffer[self.offsets[number] : self.offsets[number + 1]].tobytes()


def whole_reads(
    locators: Locators, frame_indexes: Sequence[Any] | NDArray[Any]
) -> tuple[Locators, dict[int, BadSample]]:
    """Return what is read whole: the same locators, with its frame index in place of each video."""
    videos, faults = np.flatnonzero(locators["kind"] == "video").tolist(), {}
    wanted = locators.copy() if videos else locators
    for number in videos:
        storage, video = locator_at(locators, number)
        try:
            index = frame_index_of({"_frame_index": frame_indexes[number]}, video)
            wanted[number] = locators_from_rows([storage], [index])[0]
        except BadSample as error:
            faults[number], wanted["size"][number] = error, 0
    return wanted, faults


def read(
    locators: Locators, frame_indexes: Sequence[Any] | NDArray[Any], choose: ChooseFrames, work: Work, fetched: Fetched
) -> Blobs:
    """`frame_indexes` holds the `_frame_index` of each blob's row."""
    with work.timing("read"):
        wanted, faults = whole_reads(locators, frame_indexes)
        offsets = list(accumulate(wanted["size"].tolist(), initial=0))
        buffer = np.empty(offsets[-1], np.uint8)
        memory = buffer.data
        faults = _fill(wanted, [memory[start:stop] for start, stop in pairwise(offsets)], fetched) | faults
        work["bytes_read"] += stored_bytes(wanted)
    blobs = Blobs(buffer, offsets, {}, faults)
    if wanted is not locators:
        from packlake._media.video import FrameIndex  # image runs need not load FFmpeg

        for number in set(np.flatnonzero(locators["kind"] == "video").tolist()) - faults.keys():
            try:
                index = FrameIndex(blobs.bytes_of(number))
                read_packets = partial(_read_packets, *locator_at(locators, number), work, fetched)
                blobs.windows[number] = Window(read_packets, index, choose(number, index.seconds))
            except BadSample as error:
                faults[number] = error
    return blobs


def _fill(wanted: Locators, destinations: list[memoryview], fetched: Fetched) -> dict[int, BadSample]:
    """Copy the blobs that have been fetched, and read the others. Return those that are damaged."""
    if not fetched:
        return read_blobs(wanted, [[destination] for destination in destinations])
    lacking = []
    for number, (checksum, size) in enumerate(wanted[["checksum", "size"]].tolist()):
        if (checksum, 0, size) in fetched:
            destinations[number][:] = fetched[checksum, 0, size]
        else:
            lacking.append(number)
    faults = _fill(wanted[lacking], [destinations[number] for number in lacking], {})
    return {lacking[place]: error for place, error in faults.items()}


def _read_packets(storage: Storage, video: Locator, work: Work, fetched: Fetched, offset: int, size: int) -> bytes:
    work["bytes_read"] += size
    with work.timing("read"):
        return fetched.get((video["checksum"], offset, size)) or read_range(storage, video, offset, size)
