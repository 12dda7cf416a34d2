"""Finding the shots of a stored video, without decoding the frames in which its encoder saw nothing happen."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from itertools import chain, islice

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from packlake._media.file_bytes import ReadBytes
from packlake._media.footage.cuts import find_shots
from packlake._media.footage.thumbnails import Thumbnails, thumbnails
from packlake._media.video.decode.clip import long_pieces
from packlake._media.video.decode.decoder import DecoderEffort
from packlake._media.video.index import FrameIndex, PacketFlag
from packlake._plan.arrays import Ints

_GROUP_FRAMES = 4
_EVENTFUL = 2
"""A group of frames whose largest packet is this many times that of a neighbouring group is decoded whole."""


def video_shots(
    read: ReadBytes, index: FrameIndex, fps: float, threads: int, advance: Callable[[int], None]
) -> list[range]:
    """Return the frames of each shot. `advance` is told how many more frames have been dealt with."""
    effort, watched = DecoderEffort(threads, is_rough=True), _frames_to_watch(index)
    places = np.append(watched, index.frames)

    def reported() -> Iterator[Thumbnails]:
        done = 0
        for made in thumbnails(read, index, effort, watched):
            yield made
            advance(int(places[done + len(made)] - places[done]))
            done += len(made)

    found = list(find_shots(reported(), fps * len(watched) / index.frames))
    # Where a shot starts or ends beside frames that were skipped, it does so at the largest change among those.
    bounds = {place: int(places[place]) for shot in found for place in (shot.start, shot.stop)}
    gaps = {at: range(places[at - 1], frame + 1) for at, frame in bounds.items() if at and frame - places[at - 1] > 1}
    wanted = sorted({frame for gap in gaps.values() for frame in gap})
    numbered = zip(wanted, chain.from_iterable(thumbnails(read, index, effort, np.array(wanted))), strict=True)
    held: dict[int, Thumbnails] = {}
    for at, gap in gaps.items():
        held = {frame: held[frame] for frame in gap if frame in held}  # two gaps may share a frame
        held |= islice(numbered, len(gap) - len(held))
        changes = np.abs(np.diff(np.array(list(held.values()), np.int16), axis=0)).sum(axis=(1, 2, 3))
        bounds[at] = gap[1 + int(changes.argmax())]
    return [range(bounds[shot.start], bounds[shot.stop]) for shot in found]


def _frames_to_watch(index: FrameIndex) -> Ints:
    """Return the frames that others are predicted from, which must be decoded anyway, and those near large packets."""
    if index.kind != "stream":
        return np.arange(index.frames)
    chosen = []
    for piece in long_pieces(index):
        packets = index.take("packet", index.checked_numbers(piece))
        is_watched = np.array(index.take("flags", packets)) & PacketFlag.DISPOSABLE == 0
        sizes = np.pad(index.take("size", packets), (_GROUP_FRAMES, 2 * _GROUP_FRAMES - 1), "edge")
        largest = sliding_window_view(sizes, _GROUP_FRAMES).max(axis=1)
        before, middle, after = (largest[group * _GROUP_FRAMES :][: len(piece)] for group in range(3))
        is_watched |= middle > _EVENTFUL * np.minimum(before, after)
        is_watched[[0, -1]] = True
        numbers = np.arange(len(piece))
        since_watched = numbers - np.maximum.accumulate(numbers * is_watched)
        chosen.append(piece.start + np.flatnonzero(since_watched % _GROUP_FRAMES == 0))
    return np.concatenate(chosen)
