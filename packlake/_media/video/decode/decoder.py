"""Decoding frames straight from the packets that the frame index points to. No container is opened."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Iterator, Mapping, Sequence
from itertools import islice
from typing import Any, Literal, NamedTuple, cast

import av
from av.packet import PacketSideData, packet_sidedata_type_from_literal
from av.video.codeccontext import VideoCodecContext

from packlake._errors import BadSample
from packlake._media.file_bytes import ReadBytes
from packlake._media.video.index import FrameIndex, PacketFlag
from packlake._media.video.info import MAX_PIXELS
from packlake._media.video.packets import read_packets

# Settings of the decoder that the container supplies, stored under their FFmpeg names.
DECODER_SETTINGS = (
    "width",
    "height",
    "codec_tag",
    "bits_per_coded_sample",
    "reorder_depth",
    "colorspace",
    "color_range",
    "color_trc",
    "color_primaries",
)
_PALETTE_BYTES = 1024
_DECODERS = {"av1": "libdav1d"}  # the decoder that is called "av1" works with hardware only


class DecoderEffort(NamedTuple):
    """How a decoder works. The default gives exact pixels, on the calling thread."""

    threads: int = 1
    is_rough: bool = False
    """Leave out the deblocking filter, which is quicker, and does not show in a thumbnail."""


EXACT = DecoderEffort()


class PacketDecoder:
    """An FFmpeg decoder, set up from an index's header. Each frame carries the number of its packet as its `pts`."""

    def __init__(self, header: Mapping[str, Any], first_packet: int, effort: DecoderEffort = EXACT) -> None:
        self._extradata = _changes_from(header["extradata"], first_packet)
        decoder_name = _DECODERS.get(header["codec"], header["codec"])
        try:
            self._context = cast(VideoCodecContext, av.CodecContext.create(decoder_name, "r"))
        except ValueError as error:
            raise BadSample(f"this build of PyAV has no decoder for its codec, {header['codec']}") from error
        for name in DECODER_SETTINGS:
            setattr(self._context, name, header[name])
        self._context.extradata = self._extradata.pop(first_packet) or None
        self._palettes = _changes_from(header.get("palettes") or _palette_in_extradata(header), first_packet)
        self._context.thread_count, self._context.thread_type = effort.threads, "AUTO"
        rough = {"skip_loop_filter": "all"} if effort.is_rough else {}
        self._context.options = {"max_pixels": str(MAX_PIXELS), **rough}

    def send(self, number: int, payload: bytes | memoryview, flags: int) -> list[av.VideoFrame]:
        """Decode a packet on the calling thread, and return the frames that are now ready to be shown."""
        # Decoders read past a packet's end, so it needs the zeroed padding that only FFmpeg's own buffers have.
        packet = av.Packet(len(payload))
        packet.update(cast(bytes, payload))
        packet.pts, packet.is_keyframe = number, bool(flags & PacketFlag.KEY)
        if extradata := self._extradata.get(number):
            _attach(packet, "new_extradata", extradata)
        if palette := self._palettes.get(number):
            _attach(packet, "palette", palette)
        return self._context.decode(packet)

    def drain(self) -> list[av.VideoFrame]:
        """End the stream, and return the frames that the decoder still held."""
        return self._context.decode(None)


def _changes_from(changes: Sequence[tuple[int, str]], first_packet: int) -> dict[int, bytes]:
    """Turn a header's list of [packet, hex] into a dict. What is in force at `first_packet` is moved to that packet."""
    in_force = max(0, bisect_right([packet for packet, _ in changes], first_packet) - 1)
    return {max(packet, first_packet): bytes.fromhex(text) for packet, text in changes[in_force:]}


def _palette_in_extradata(header: Mapping[str, Any]) -> list[tuple[int, str]]:
    """Recover the first palette of an AVI file, which ends its codec's configuration, for an index that lists none."""
    bits = header["bits_per_coded_sample"]
    if "first_frame" in header or not 0 < bits <= 8:
        return []
    entries = bytes.fromhex(header["extradata"][0][1]).removesuffix(b"BottomUp\0")[-(4 << bits) :]
    if not entries or len(entries) % 4:
        return []
    palette = bytearray(entries.ljust(_PALETTE_BYTES, b"\0"))
    palette[3::4] = b"\xff" * (_PALETTE_BYTES // 4)  # the file leaves each entry's opacity at 0
    return [(0, palette.hex())]


def _attach(packet: av.Packet[Any], kind: Literal["new_extradata", "palette"], content: bytes) -> None:
    side_data = cast(Any, PacketSideData)(packet_sidedata_type_from_literal(kind), len(content))
    side_data.update(content)
    packet.set_sidedata(side_data)


class PacketRun(NamedTuple):
    """The packets that one decoder is given, from a keyframe on, with their flags."""

    packets: list[int]
    flags: list[int]
    wanted: dict[int, int]  # packet → frame number, in presentation order


def decode_frames(
    read: ReadBytes,
    index: FrameIndex,
    wanted: Sequence[int],
    *,
    allow_concealed: bool = False,
    effort: DecoderEffort = EXACT,
) -> Iterator[tuple[av.VideoFrame, av.VideoFrame | None]]:
    """Yield the frames with these rising numbers, each with the frame that holds its transparency, if any.

    FFmpeg conceals a damaged part of a picture with a guess, which spreads to the frames predicted from it. Unless
    that is allowed it raises `BadSample`, perhaps only after the last frame.
    """
    runs = plan_runs(index, wanted)
    payloads = read_packets(read, index, [packet for run in runs for packet in run.packets])
    for run in runs:
        waiting = iter(run.wanted)
        due = next(waiting, None)
        leading = {packet for packet, flags in zip(run.packets, run.flags, strict=True) if flags & PacketFlag.LEADING}
        for frame, alpha in _decode_run(index, run, islice(payloads, len(run.packets)), effort):
            if frame.is_corrupt and not allow_concealed and (frame.pts == due or frame.pts not in leading):
                raise BadSample(f"its video is damaged inside the picture of packet {frame.pts}")
            if due is not None and frame.pts == due:
                yield frame, alpha
                due = next(waiting, None)
        if due is not None:
            raise BadSample(f"frame {run.wanted[due]} cannot be decoded")


def _decode_run(
    index: FrameIndex, run: PacketRun, payloads: Iterator[tuple[bytes | memoryview, memoryview]], effort: DecoderEffort
) -> Iterator[tuple[av.VideoFrame, av.VideoFrame | None]]:
    """Yield all frames that a new decoder gives for a run, wanted or not, each with its transparency."""
    decoder = PacketDecoder(index.header, run.packets[0], effort)
    alpha_decoder = PacketDecoder(index.header, run.packets[0]) if index.header["alpha"] else None
    for number, flags, (payload, alpha_payload) in zip(run.packets, run.flags, payloads, strict=True):
        try:
            frames = decoder.send(number, payload, flags)
            # Only VP8 and VP9 have a stream of transparency, and they give each frame without delay.
            alphas = alpha_decoder.send(number, alpha_payload, flags) if alpha_decoder and alpha_payload else []
        except av.FFmpegError as error:
            if flags & PacketFlag.LEADING:
                continue
            raise BadSample(f"its video is damaged at packet {number} ({error.strerror})") from error
        while frames:
            yield frames.pop(0), alphas[0] if alphas else None
    try:
        frames = decoder.drain()
    except av.FFmpegError as error:
        raise BadSample(f"its video is damaged at packet {run.packets[-1]} ({error.strerror})") from error
    while frames:
        yield frames.pop(0), None


def plan_runs(index: FrameIndex, wanted: Sequence[int]) -> list[PacketRun]:
    """Choose the packets to decode for the frames with these rising numbers."""
    spans: list[tuple[int, dict[int, int]]] = []
    last = -1
    for number, packet, start in zip(wanted, index.take("packet", wanted), index.take("start", wanted), strict=True):
        if not spans or not spans[-1][0] <= start <= last + 1:
            spans.append((start, {}))
            last = packet
        spans[-1][1][packet] = number
        last = max(last, packet)
    return [_plan_run(index, start, frames) for start, frames in spans]


def _plan_run(index: FrameIndex, start: int, wanted: dict[int, int]) -> PacketRun:
    """Return the packets from `start` on that these frames need. A last frame's second field comes after it."""
    last = max(wanted)
    numbers = range(start, min(last + 2, index.header["packets"]))
    run = PacketRun([], [], wanted)
    for number, flags in zip(numbers, index.take("flags", numbers), strict=True):
        needed = flags & PacketFlag.HIDDEN if number > last else not flags & PacketFlag.DISPOSABLE
        if needed or number in wanted or number == start:
            run.packets.append(number)
            run.flags.append(flags)
    return run
