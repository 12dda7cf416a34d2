"""A clip as the packets that a hardware decoder takes, with what is needed to colour and turn them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from itertools import islice
from typing import NamedTuple

import numpy as np

from packlake._media.file_bytes import ReadBytes
from packlake._media.geometry import Orientation
from packlake._media.tonemap import HDR_TRANSFERS, WIDE_PRIMARIES
from packlake._media.video.decode.decoder import PacketRun, plan_runs
from packlake._media.video.decode.planes import FULL_RANGE
from packlake._media.video.frame_format import StreamFormat, stream_format
from packlake._media.video.index import FrameIndex, PacketFlag
from packlake._media.video.nal import length_bytes, nal_units, stored_parameter_sets
from packlake._media.video.packets import read_packets

_CODECS = ("h264", "hevc", "vp8", "vp9", "av1")
# The shares of red and blue in luma, by a matrix's number in ITU-T H.273.
_LUMA_SHARES = {1: (0.2126, 0.0722), 5: (0.299, 0.114), 6: (0.299, 0.114), 9: (0.2627, 0.0593)}
_MOST_REORDERED = 32  # frames between where a frame is decoded and where it is shown
_START_CODE = b"\0\0\0\1"


class CodedRun(NamedTuple):
    """Packets for a new or flushed decoder, in decoding order. Each gives exactly one frame."""

    packets: list[bytes]
    wanted: list[int]
    """For each frame of the clip that this run gives, its place among the run's frames in display order."""


class CodedClip(NamedTuple):
    """A clip of progressive 8-bit 4:2:0 SDR video. The runs' wanted frames, joined, are the clip's frames."""

    codec: str
    width: int
    height: int
    """The size of the frames as decoded, before they are turned. Their pixels need not be square."""
    red_share: float
    blue_share: float
    """Kr and Kb of the YUV matrix."""
    full_range: bool
    orientation: Orientation
    runs: list[CodedRun]


def coded_clip(read: ReadBytes, index: FrameIndex, frames: Sequence[int]) -> CodedClip | None:
    """Read the packets for these frames, or return None if only `decode_clip` can give their right pixels.

    `frames` are as `decode_clip` takes them. H.264 and HEVC come as Annex B with the parameter sets in each run's
    first packet, and AV1 as OBUs. Raises `BadSample` if a packet does not match its checksum.
    """
    header = index.header
    if index.kind != "stream" or header["codec"] not in _CODECS or header["alpha"] or len(header["extradata"]) > 1:
        return None
    numbers = index.checked_numbers(frames)
    runs = plan_runs(index, list(dict.fromkeys(numbers)))
    frame_of_packet = _frames_near(index, runs)
    if header["codec"] == "hevc":
        runs = [_without_leading_frames(run, frame_of_packet) for run in runs]
    if not all(_gives_known_frames(run, frame_of_packet) for run in runs):
        return None
    if not _suits_hardware(stream := stream_format(read, index)):
        return None

    codec, extradata = header["codec"], bytes.fromhex(header["extradata"][0][1])
    payloads = read_packets(read, index, [packet for run in runs for packet in run.packets])
    coded_runs = []
    for run in runs:
        packets = [bytes(payload) for payload, _ in islice(payloads, len(run.packets))]
        if codec == "av1":
            packets[0] = _with_sequence_header(packets[0], extradata)
        elif codec in ("h264", "hevc") and not (packets := _annex_b(codec, packets, extradata)):
            return None
        frames_of_run = set(run.wanted.values())
        shown = np.sort([frame_of_packet[packet] for packet in run.packets])
        coded_runs.append(CodedRun(packets, shown.searchsorted([n for n in numbers if n in frames_of_run]).tolist()))
    frame = stream.frame
    colours = (*_LUMA_SHARES[frame.matrix], frame.range == FULL_RANGE)
    return CodedClip(codec, frame.width, frame.height, *colours, Orientation(*header["orientation"]), coded_runs)


def _frames_near(index: FrameIndex, runs: Sequence[PacketRun]) -> dict[int, int]:
    """Return the number of the frame that each packet of these runs gives, or -1 if it gives none."""
    frame_of_packet = {packet: -1 for run in runs for packet in run.packets}
    for run in runs:
        reach = run.packets[-1] - run.packets[0] + _MOST_REORDERED
        numbers = range(
            max(0, min(run.wanted.values()) - reach), min(max(run.wanted.values()) + reach, index.file_frames)
        )
        frame_of_packet.update(zip(index.take("packet", numbers), numbers, strict=True))
    return frame_of_packet


def _suits_hardware(stream: StreamFormat) -> bool:
    """Tell whether a stream needs nothing but a matrix to become the pixels that the CPU gives."""
    frame = stream.frame
    return (
        frame.pixel_format in ("yuv420p", "yuvj420p")
        and frame.width % 2 == frame.height % 2 == 0
        and frame.matrix in _LUMA_SHARES
        and frame.transfer not in HDR_TRANSFERS
        and frame.primaries not in WIDE_PRIMARIES
        and not frame.interlaced
        and not stream.is_cropped
    )


def _without_leading_frames(run: PacketRun, frame_of_packet: Mapping[int, int]) -> PacketRun:
    """Leave out the frames that are shown before the run's keyframe. In HEVC no later frame needs them."""
    first = frame_of_packet[run.packets[0]]
    kept = [
        (packet, flags)
        for packet, flags in zip(run.packets, run.flags, strict=True)
        if not (flags & PacketFlag.LEADING and 0 <= frame_of_packet[packet] < first and packet not in run.wanted)
    ]
    return PacketRun([packet for packet, _ in kept], [flags for _, flags in kept], run.wanted)


def _gives_known_frames(run: PacketRun, frame_of_packet: Mapping[int, int]) -> bool:
    """Whether the run starts at a keyframe, and every decoder gives one frame for each packet, in a known order.

    Frames that an edit list hides have no number, and decoders differ on those that are shown before the keyframe.
    """
    numbers = np.array([frame_of_packet[packet] for packet in run.packets])
    return bool(run.flags[0] & PacketFlag.KEY and numbers[0] >= 0 and (numbers >= numbers[0]).all())


def _annex_b(codec: str, packets: list[bytes], extradata: bytes) -> list[bytes]:
    """Put start codes before the NAL units. Returns nothing if a sequence's parameters change, as its format may."""
    stored = stored_parameter_sets(codec, extradata)
    prefix_bytes = length_bytes(codec, extradata)
    converted = []
    try:
        for packet in packets:
            units = list(nal_units(packet, prefix_bytes))
            for unit in units:
                is_sequence_set = unit[0] & 0x1F == 7 if codec == "h264" else unit[0] >> 1 & 0x3F == 33
                if is_sequence_set and bytes(unit).rstrip(b"\0") not in stored:
                    return []
            converted.append(_START_CODE.join([b"", *units]))
    except (IndexError, ValueError):
        return []
    converted[0] = _START_CODE.join([b"", *stored]) + converted[0]
    return converted


def _with_sequence_header(packet: bytes, extradata: bytes) -> bytes:
    """Put the OBUs of AV1's configuration record, which follow its four bytes of fields, before a packet."""
    return (extradata[4:] if extradata[:1] == b"\x81" else extradata) + packet
