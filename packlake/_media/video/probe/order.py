"""Working out which packet gives which frame, and where decoding has to start for it."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise

import av
import xxhash
from numpy.typing import ArrayLike

from packlake._errors import BadSample
from packlake._media.file_bytes import ReadBytes
from packlake._media.video.decode.decoder import PacketDecoder
from packlake._media.video.decode.planes import plane_rows
from packlake._media.video.index import FrameIndex, PacketFlag
from packlake._media.video.packets import read_packets
from packlake._media.video.probe.demux import DemuxedTrack, PacketInfo


def predicted_order(track: DemuxedTrack, container: str) -> list[int] | None:
    """Return the packets in the order in which a decoder shows them, or None if their timestamps cannot say."""
    packets = track.packets
    stamps = {
        packet.pts: number for number, packet in enumerate(packets) if packet.traits.shown and packet.pts is not None
    }
    if (
        not packets[0].traits.key
        or not all(packet.traits.regular for packet in packets)
        or len(stamps) != sum(packet.traits.shown for packet in packets)
        or clock_jumps_back(packets)
        or any(frame.interlaced_frame for frame in track.first_frames)  # a packet may hold one field
    ):
        return None
    order = [stamps[stamp] for stamp in sorted(stamps)]
    # AVI stores no presentation times, and a careless copy into another container stores decoding times as such.
    if track.header["reorder_depth"] and (container == "avi" or (order == sorted(order) and _has_b_frames(packets))):
        return None
    # Frames that lead the very first keyframe may or may not come out.
    return order if order and order[0] == 0 else None


def clock_jumps_back(packets: Sequence[PacketInfo]) -> bool:
    """Whether decoding times ever fall, as they do where two recordings were joined."""
    clock = [packet.dts for packet in packets if packet.dts is not None]
    return any(later < earlier for earlier, later in pairwise(clock))


def _has_b_frames(packets: Sequence[PacketInfo]) -> bool:
    return not all(packet.traits.referenced for packet in packets)


def decoded_order(read: ReadBytes, index: FrameIndex, *, strict: bool) -> dict[int, int]:
    """Decode the whole stream. The keys are the packets in the order shown; the values are their frames' digests."""
    digests: dict[int, int] = {}
    for frame in _all_frames(read, index):
        if strict and frame.is_corrupt:
            raise BadSample(f"frame {len(digests)} is damaged")
        if frame.pts is not None:
            digests.setdefault(frame.pts, frame_digest(frame))
    return digests


def _all_frames(read: ReadBytes, index: FrameIndex) -> Iterator[av.VideoFrame]:
    decoder = PacketDecoder(index.header, 0)
    count = 0
    numbers = range(index.header["packets"])
    flags = index.take("flags", numbers)
    for number, (payload, _) in enumerate(read_packets(read, index, numbers)):
        try:
            frames = decoder.send(number, payload, flags[number])
            if number == numbers[-1]:
                frames += decoder.drain()
        except av.FFmpegError as error:
            if count:
                raise BadSample(f"its video is damaged after frame {count - 1} ({error.strerror})") from error
            continue  # a recording may start between keyframes
        count += len(frames)
        yield from frames


def frame_digest(frame: av.VideoFrame) -> int:
    """Return a checksum of a frame's first plane, without the padding after each row, and of its palette."""
    plane = frame.planes[0]
    row_bytes = plane.width * -(-frame.format.components[0].bits // 8)
    palette = bytes(frame.planes[1]) if frame.format.has_palette else b""
    return xxhash.xxh3_64_intdigest(plane_rows(plane)[:, :row_bytes].tobytes() + palette)


def frame_columns(packets: Sequence[PacketInfo], order: Sequence[int], keys: Iterable[int]) -> dict[str, ArrayLike]:
    """Return the index's `packet`, `start` and `flags`, if decoding may start at the first packet and at `keys`."""
    rank = {number: place for place, number in enumerate(order)}
    key_set = {key for key in keys if key in rank}
    top_layer = max(packet.traits.layer for packet in packets)
    passed: list[int] = []
    starts, flags = [], []
    for number, packet in enumerate(packets):
        if number in key_set:
            passed.append(number)
        # In an open GOP the frames that are shown before a keyframe need the GOP before it.
        usable = (key for key in reversed(passed) if rank[key] <= rank.get(number, len(rank)))
        starts.append(next(usable, 0))
        flag = PacketFlag.KEY if packet.flagged_key else PacketFlag(0)
        if number not in rank:
            flag |= PacketFlag.HIDDEN
        elif not packet.traits.referenced and packet.traits.layer == top_layer:
            flag |= PacketFlag.DISPOSABLE
        if (passed and starts[-1] != passed[-1]) or (number not in rank and len(passed) <= 1):
            flag |= PacketFlag.LEADING
        flags.append(int(flag))
    for number in range(1, len(packets)):  # a second field goes wherever its first one goes
        if flags[number] & PacketFlag.HIDDEN:
            flags[number - 1] &= ~PacketFlag.DISPOSABLE.value
    shown = [number for number in order if not packets[number].discarded]
    return {"packet": shown, "start": [starts[number] for number in shown], "flags": flags}
