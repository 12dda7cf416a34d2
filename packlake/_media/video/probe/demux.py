"""One pass over a container: the place and timestamps of every packet of video and sound, and the first few frames."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from fractions import Fraction
from typing import Any, NamedTuple

import av
from av.container import InputContainer
from av.stream import Disposition
from av.video.stream import VideoStream

from packlake._errors import BadSample
from packlake._media.file_bytes import Bytes, open_bytes
from packlake._media.video.containers.damage import check_no_holes
from packlake._media.video.containers.formats import DEMUXERS
from packlake._media.video.decode.decoder import DECODER_SETTINGS
from packlake._media.video.info import MAX_PIXELS, check_frame_size
from packlake._media.video.probe.audio import AudioTrack, main_audio_stream
from packlake._media.video.probe.bitstream import PacketInspector, PacketTraits, starts_alpha
from packlake._media.video.probe.locator import PacketLocator

_FIRST_FRAMES = 2
_MIN_TRACK_SHARE = 0.1  # of the longest video track's packets
_ALPHA_ID = (1).to_bytes(8)


class PacketInfo(NamedTuple):
    """A packet's timestamps, in the track's ticks, and what its container and its headers say about it."""

    pts: int | None
    dts: int | None
    duration: int
    discarded: bool  # an edit list hides its frame
    flagged_key: bool
    traits: PacketTraits


@dataclass
class DemuxedTrack:
    """What one pass over a video track finds. `header` becomes the header of its frame index."""

    header: dict[str, Any]
    locator: PacketLocator
    tick_seconds: Fraction
    stated_rates: list[Fraction | None]
    pixel_aspect: Fraction
    audio: AudioTrack | None
    packets: list[PacketInfo] = field(default_factory=list)
    first_frames: list[av.VideoFrame] = field(default_factory=list)  # as a plain sequential decode gives them


def demux(data: Bytes, container: str) -> DemuxedTrack:
    """Read the main video track of a file, or raise `BadSample`."""
    try:
        with _open(data, container) as opened:
            stream = _main_track(data, container, opened)
            if stream.codec_context is None:
                raise BadSample("its video codec is unknown")
            check_frame_size(stream.codec_context.width, stream.codec_context.height)
            check_no_holes(data, container, stream.id)
            return _read_stream(data, container, opened, stream)
    except (av.FFmpegError, OverflowError) as error:
        raise BadSample(f"its {container} container is damaged ({getattr(error, 'strerror', error)})") from error


def _open(data: Bytes, container: str) -> InputContainer:
    # With no protocol allowed, nothing else can be opened.
    return av.open(
        open_bytes(data),
        "r",
        format=DEMUXERS[container],
        container_options={"protocol_whitelist": "none"},
        options={"max_pixels": str(MAX_PIXELS), "threads": "1"},
        metadata_errors="replace",
    )


def _main_track(data: Bytes, container: str, opened: InputContainer) -> VideoStream:
    """Return the first video track that is neither a cover nor a row of thumbnails. Those are not always marked."""
    tracks = [stream for stream in opened.streams.video if not stream.disposition & Disposition.attached_pic]
    if not tracks:
        raise BadSample("it has sound but no video" if opened.streams.audio else "it has no video stream")
    if len(tracks) == 1:
        return tracks[0]
    with _open(data, container) as again:  # Matroska and MPEG-TS do not state how many packets a track has
        counts = Counter(packet.stream_index for packet in _packets(again, [track.index for track in tracks]))
    most = max(counts.values(), default=0)
    return next(track for track in tracks if counts[track.index] >= min(most, max(2, most * _MIN_TRACK_SHARE)))


def _packets(opened: InputContainer, tracks: list[int]) -> Iterator[av.Packet[Any]]:
    for packet in opened.demux([opened.streams[track] for track in tracks]):
        if packet.size:
            yield packet
        elif packet.dts is None and packet.pos is None:
            return  # the end: past it PyAV raises IndexError if another stream began in mid-file


def _read_stream(data: Bytes, container: str, opened: InputContainer, stream: VideoStream) -> DemuxedTrack:
    """Go through the packets of a video track and of the file's sound, noting the place and the traits of each."""
    context = stream.codec_context
    context.thread_count = 1
    context.options = {"max_pixels": str(MAX_PIXELS)}
    codec, extradata = context.codec.canonical_name, context.extradata or b""
    sound = main_audio_stream(opened)
    track = DemuxedTrack(
        header={
            "kind": "stream",
            "codec": codec,
            "extradata": [[0, extradata.hex()]],
            **{name: getattr(context, name) for name in DECODER_SETTINGS},
        },
        locator=PacketLocator(data, container, stream.id),
        tick_seconds=_fraction(stream.time_base) or Fraction(1, 1000),
        stated_rates=[_fraction(rate) for rate in (stream.guessed_rate, stream.average_rate, stream.base_rate)],
        pixel_aspect=_fraction(stream.sample_aspect_ratio) or Fraction(1),
        audio=None if sound is None else AudioTrack(sound, PacketLocator(data, container, sound.id)),
    )
    inspector = PacketInspector(codec, extradata)
    has_alpha = codec in ("vp8", "vp9") and "1" in (stream.metadata.get(key) for key in ("alpha_mode", "ALPHA_MODE"))
    for packet in _packets(opened, [stream.index] if sound is None else [stream.index, sound.index]):
        if track.audio and packet.stream_index != stream.index:
            track.audio.add(packet)
            continue
        # In MPEG-TS the flag only means a jump in the cells' counter, which joining two whole files causes too.
        if packet.is_corrupt and container != "ts":
            raise BadSample(f"the file is truncated or damaged at packet {len(track.packets)} of its video")
        if packet.has_sidedata("encryption_info"):
            raise BadSample("its video is encrypted")
        if packet.has_sidedata("new_extradata"):
            extradata = bytes(packet.get_sidedata("new_extradata"))
            track.header["extradata"].append([len(track.packets), extradata.hex()])
            inspector.configure(extradata)
        if packet.has_sidedata("palette"):
            palette = bytes(packet.get_sidedata("palette"))
            track.header.setdefault("palettes", []).append([len(track.packets), palette.hex()])
        payload = bytes(packet)
        if inspector.has_zeroed_stretch(payload):
            raise BadSample(f"the file is damaged: packet {len(track.packets)} of its video has a stretch of zeros")
        traits = inspector.inspect(payload, packet.is_keyframe)
        addition = bytes(packet.get_sidedata("matroska_block_additional")) if has_alpha else b""
        alpha = addition[len(_ALPHA_ID) :] if addition.startswith(_ALPHA_ID) else b""
        if alpha and traits.key:
            traits = traits._replace(key=starts_alpha(codec, alpha))
        track.locator.add(payload, packet.pos, alpha)
        track.packets.append(
            PacketInfo(packet.pts, packet.dts, packet.duration or 0, packet.is_discard, packet.is_keyframe, traits)
        )
        if len(track.first_frames) < _FIRST_FRAMES:
            track.first_frames += _decode(stream, packet, traits.key)
    if len(track.first_frames) < _FIRST_FRAMES and track.packets:
        track.first_frames += _decode(stream, None, key=False)
    if not track.first_frames:
        raise BadSample(f"no frame of its {codec} video can be decoded")
    del track.first_frames[_FIRST_FRAMES:]
    track.header |= {"packets": len(track.packets), **track.locator.header()}
    return track


def _decode(stream: VideoStream, packet: av.Packet[VideoStream] | None, key: bool) -> list[av.VideoFrame]:
    """Give the container's own decoder a packet, or None at the end, and return the frames that are ready."""
    try:
        return stream.codec_context.decode(packet)
    except av.FFmpegError as error:
        if key:
            raise BadSample(
                f"its first frames are damaged, or larger than the limit of {MAX_PIXELS:,} pixels"
            ) from error
        return []  # a recording may start between keyframes; other damage shows when the index is checked


def _fraction(value: Any) -> Fraction | None:
    return Fraction(value.numerator, value.denominator) if value and value > 0 else None
