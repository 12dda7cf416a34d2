"""Probe a video in a container: build its frame index, and prove it against a plain decode."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import av
import numpy as np

from packlake._errors import BadSample
from packlake._media.video.decode.corrections import set_matrix
from packlake._media.video.decode.decoder import decode_frames
from packlake._media.video.decode.geometry import Orientation, orientation_of
from packlake._media.video.decode.pixels import Painter
from packlake._media.video.decode.tonemap import is_hdr
from packlake._media.video.frame_format import measure_format
from packlake._media.video.index import FrameIndex, build_index
from packlake._media.video.info import VideoInfo, check_size
from packlake._media.video.probe.containers import check_whole
from packlake._media.video.probe.demux import Demuxed, demux
from packlake._media.video.probe.order import clock_jumps_back, decoded_order, digest, frame_columns, predicted_order
from packlake._media.video.probe.timing import Timing, measure_timing
from packlake._plan.crop import Crop

_FRAMES_CHECKED_PER_KEYFRAME = 3


class _Built(NamedTuple):
    blob: bytes
    timing: Timing


def probe_stream(data: bytes, container: str, *, decode_all: bool) -> VideoInfo:
    check_whole(data, container)
    found = demux(data, container)
    first = found.first_frames[0]
    orientation = orientation_of(first)
    stream = measure_format(lambda offset, size: data[offset : offset + size], len(data), found.header, first)
    found.header |= {"orientation": list(orientation), **stream.header()}
    width, height = max(1, round(stream.visible.width * found.pixel_aspect)), stream.visible.height
    if orientation.transposed:
        width, height = height, width
    check_size(width, height)
    set_matrix(first)
    trial = np.empty((3, 16, 16), np.uint8)  # painting refuses colours that cannot be converted
    Painter(Crop(16, 16, 0, 0, 16, 16), Orientation(), (0, 0, 0)).paint(first, None, trial)

    indexer = _Indexer(data, container, found)
    blob, timing = (None if decode_all else indexer.from_timestamps()) or indexer.from_decoding(strict=decode_all)
    return VideoInfo(
        format=container,
        width=width,
        height=height,
        frames=len(timing.seconds),
        fps=timing.fps,
        duration=timing.duration,
        codec=found.header["codec"],
        hdr=is_hdr(first),
        frame_index=blob,
    )


class _Indexer:
    def __init__(self, data: bytes, container: str, found: Demuxed) -> None:
        self._data, self._container, self._found = data, container, found
        self._places = {name: np.asarray(values, np.uint64) for name, values in found.locator.columns().items()}
        self._keys = [number for number, packet in enumerate(found.packets) if packet.traits.key]

    def from_timestamps(self) -> _Built | None:
        """The index of a regular stream, checked on the first frames and the last keyframe."""
        order = predicted_order(self._found, self._container)
        if order is None:
            return None
        built = self._build(order, self._keys)
        index = FrameIndex(built.blob)
        (last_key,) = index.take("start", [index.frames - 1])
        late = [number for number, packet in enumerate(index.take("packet", range(index.frames))) if packet == last_key]
        if not self._starts_right(index) or (last_key and self._digests(index, late) is None):
            return None
        return built

    def from_decoding(self, *, strict: bool) -> _Built:
        """The index of any stream: decode it all, then keep the keyframes from which the same frames come."""
        columns = frame_columns(self._found.packets, [], [])
        unordered = FrameIndex(build_index(self._found.header, np.empty(0), {**columns, **self._places}))
        digests = decoded_order(self._read, unordered, strict=strict)
        index = FrameIndex(self._build(list(digests), self._keys).blob)
        built = self._build(list(digests), self._exact_keys(index, digests))
        if not self._starts_right(FrameIndex(built.blob)):
            raise BadSample(f"its {self._found.header['codec']} video cannot be decoded in parts")
        return built

    def _exact_keys(self, index: FrameIndex, digests: Mapping[int, int]) -> Iterable[int]:
        followers = defaultdict(list)
        for number, start in enumerate(index.take("start", range(index.frames))):
            followers[start].append(number)
        for key, numbers in followers.items():
            checked = numbers[:_FRAMES_CHECKED_PER_KEYFRAME]
            if self._digests(index, checked) == [digests[packet] for packet in index.take("packet", checked)]:
                yield key

    def _starts_right(self, index: FrameIndex) -> bool:
        expected = [digest(frame) for frame in self._found.first_frames]
        return index.frames >= len(expected) and self._digests(index, range(len(expected))) == expected

    def _digests(self, index: FrameIndex, numbers: Sequence[int]) -> list[int] | None:
        try:
            return [digest(frame) for frame, _ in decode_frames(self._read, index, numbers)]
        except (BadSample, av.FFmpegError):
            return None

    def _build(self, order: Sequence[int], keys: Iterable[int]) -> _Built:
        timing = self._timing([number for number in order if not self._found.packets[number].discarded])
        columns = frame_columns(self._found.packets, order, keys)
        return _Built(build_index(self._found.header, timing.seconds, {**columns, **self._places}), timing)

    def _timing(self, shown: Sequence[int]) -> Timing:
        found = self._found
        if not shown:
            raise BadSample(f"no frame of its {found.header['codec']} video can be decoded")
        packets = [found.packets[number] for number in shown]
        stamps = [packet.pts for packet in packets if packet.pts is not None]
        if self._container == "avi" or len(stamps) < len(packets):
            stamps = sorted(packet.dts for packet in packets if packet.dts is not None)
        elif not clock_jumps_back(found.packets):
            stamps.sort()
        if len(stamps) < len(packets):
            stamps = [0] * len(packets)  # the stated rate is all there is
        # Where frames are reordered, a packet's duration is the step in decoding time, not its frame's.
        last_ticks = packets[-1].duration if list(shown) == sorted(shown) else 0
        return measure_timing(stamps, found.tick_seconds, last_ticks, found.stated_rates)

    def _read(self, offset: int, size: int) -> bytes:
        return self._data[offset : offset + size]
