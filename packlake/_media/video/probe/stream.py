"""Probing a video in a container: building its frame index, and proving it against a plain decode."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import av
import numpy as np

from packlake._errors import BadSample
from packlake._media.file_bytes import Bytes, ReadBytes, reader_of
from packlake._media.geometry import Orientation
from packlake._media.tonemap import is_hdr
from packlake._media.video.containers.damage import check_not_truncated
from packlake._media.video.decode.corrections import set_matrix
from packlake._media.video.decode.decoder import decode_frames
from packlake._media.video.decode.painter import FramePainter
from packlake._media.video.dolby_vision import refuse_dolby_only_colours
from packlake._media.video.frame_format import measure_format
from packlake._media.video.index import FrameIndex, build_index
from packlake._media.video.info import VideoInfo, check_frame_size
from packlake._media.video.probe.demux import DemuxedTrack, demux
from packlake._media.video.probe.order import (
    clock_jumps_back,
    decoded_order,
    frame_columns,
    frame_digest,
    predicted_order,
)
from packlake._media.video.probe.timing import Timing, measure_timing
from packlake._plan.crop import Crop

_FRAMES_CHECKED_PER_KEYFRAME = 3


class _BuiltIndex(NamedTuple):
    """The bytes of a frame index, and the timing of its frames."""

    blob: bytes
    timing: Timing


def probe_stream(data: Bytes, container: str, *, decode_all: bool) -> VideoInfo:
    """Measure a video in a container and build its frame index, or raise `BadSample`."""
    read = reader_of(data)
    check_not_truncated(data, container)
    track = demux(data, container)
    first = track.first_frames[0]
    orientation = _orientation_of(first)
    stream = measure_format(read, len(data), track.header, first)
    track.header |= {"orientation": list(orientation), **stream.header()}
    square_pixel_width = max(1, round(stream.visible.width * track.pixel_aspect))
    width, height = orientation.turned_size(square_pixel_width, stream.visible.height)
    check_frame_size(width, height)

    indexer = _Indexer(read, container, track)
    blob, timing = (None if decode_all else indexer.from_timestamps()) or indexer.from_decoding(strict=decode_all)
    refuse_dolby_only_colours(read, FrameIndex(blob), first)
    set_matrix(first)
    trial = np.empty((3, 16, 16), np.uint8)  # painting refuses colours that cannot be converted
    FramePainter(Crop(16, 16, 0, 0, 16, 16), Orientation(), (0, 0, 0)).paint(first, None, trial)
    return VideoInfo(
        format=container,
        width=width,
        height=height,
        frames=len(timing.seconds),
        fps=timing.fps,
        duration=timing.duration,
        codec=track.header["codec"],
        hdr=is_hdr(first),
        frame_index=blob,
        has_audio=bool(FrameIndex(blob).header.get("audio")),
    )


def _orientation_of(frame: av.VideoFrame) -> Orientation:
    """Return the quarter turn and mirroring nearest to a frame's display matrix."""
    matrix = frame.side_data.get("DISPLAYMATRIX")
    if matrix is None:
        return Orientation()
    a, b, _, c, d = np.frombuffer(bytes(matrix), np.int32)[:5].tolist()  # x' = a·x + c·y, y' = b·x + d·y
    return Orientation(True, c < 0, b < 0) if abs(b) > abs(a) else Orientation(False, a < 0, d < 0)


class _Indexer:
    """Builds a track's frame index: quickly from its timestamps, or else by decoding all of it."""

    def __init__(self, read: ReadBytes, container: str, track: DemuxedTrack) -> None:
        self._read, self._container, self._track = read, container, track
        self._places = {name: np.asarray(values, np.uint64) for name, values in track.locator.columns().items()}
        self._keys = [number for number, packet in enumerate(track.packets) if packet.traits.key]

    def from_timestamps(self) -> _BuiltIndex | None:
        """Build the index of a regular stream, and check it on the first frames and the last keyframe; or give None."""
        order = predicted_order(self._track, self._container)
        if order is None:
            return None
        built = self._build(order, self._keys)
        index = FrameIndex(built.blob)
        (last_key,) = index.take("start", [index.frames - 1])
        late = [number for number, packet in enumerate(index.take("packet", range(index.frames))) if packet == last_key]
        if not self._gives_first_frames(index) or (last_key and self._digests(index, late) is None):
            return None
        return built

    def from_decoding(self, *, strict: bool) -> _BuiltIndex:
        """Build the index of any stream by decoding it all. With `strict`, a frame marked as damaged is an error."""
        columns = frame_columns(self._track.packets, [], [])
        unordered = FrameIndex(build_index(self._track.header, np.empty(0), {**columns, **self._places}))
        digests = decoded_order(self._read, unordered, strict=strict)
        index = FrameIndex(self._build(list(digests), self._keys).blob)
        built = self._build(list(digests), self._verified_keyframes(index, digests))
        if not self._gives_first_frames(FrameIndex(built.blob)):
            raise BadSample(f"its {self._track.header['codec']} video cannot be decoded in parts")
        return built

    def _verified_keyframes(self, index: FrameIndex, digests: Mapping[int, int]) -> Iterable[int]:
        """Yield the keyframes from which decoding gives the same frames as it does from the start."""
        followers = defaultdict(list)
        for number, start in enumerate(index.take("start", range(index.frames))):
            followers[start].append(number)
        for key, numbers in followers.items():
            checked = numbers[:_FRAMES_CHECKED_PER_KEYFRAME]
            if self._digests(index, checked) == [digests[packet] for packet in index.take("packet", checked)]:
                yield key

    def _gives_first_frames(self, index: FrameIndex) -> bool:
        """Whether decoding through this index starts with the same frames as a plain decode."""
        expected = [frame_digest(frame) for frame in self._track.first_frames]
        return index.frames >= len(expected) and self._digests(index, range(len(expected))) == expected

    def _digests(self, index: FrameIndex, numbers: Sequence[int]) -> list[int] | None:
        """Return the digests of these frames as decoded through `index`, or None if they cannot be decoded."""
        try:
            return [frame_digest(frame) for frame, _ in decode_frames(self._read, index, numbers, allow_concealed=True)]
        except (BadSample, av.FFmpegError):
            return None

    def _build(self, order: Sequence[int], keys: Iterable[int]) -> _BuiltIndex:
        """Build the index for packets that are shown in this `order`, if decoding may start at `keys`."""
        track = self._track
        timing, stamps = self._timing([number for number in order if not track.packets[number].discarded])
        header, sound = track.audio.index(stamps, timing.seconds) if track.audio else ({"audio": None}, {})
        columns = {**frame_columns(track.packets, order, keys), **self._places, **sound}
        return _BuiltIndex(build_index(track.header | header, timing.seconds, columns), timing)

    def _timing(self, shown: Sequence[int]) -> tuple[Timing, np.ndarray]:
        """Return the timing of these packets' frames, and each frame's stamp in seconds."""
        track = self._track
        if not shown:
            raise BadSample(f"no frame of its {track.header['codec']} video can be decoded")
        packets = [track.packets[number] for number in shown]
        stamps = [packet.pts for packet in packets if packet.pts is not None]
        if self._container == "avi" or len(stamps) < len(packets):
            stamps = sorted(packet.dts for packet in packets if packet.dts is not None)
        elif not clock_jumps_back(track.packets):
            stamps.sort()
        if len(stamps) < len(packets):
            stamps = [0] * len(packets)  # the stated rate is all there is
        # Where frames are reordered, a packet's duration is the step in decoding time, not its frame's.
        last_ticks = packets[-1].duration if list(shown) == sorted(shown) else 0
        timing = measure_timing(stamps, track.tick_seconds, last_ticks, track.stated_rates)
        return timing, np.array(stamps) * float(track.tick_seconds)
