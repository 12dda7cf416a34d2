"""Decoding a stretch of a video's sound from its own packets, to one rate and number of channels."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from itertools import groupby, pairwise
from typing import Any, cast

import av
import numpy as np
from av.audio.codeccontext import AudioCodecContext
from numpy.typing import NDArray

from packlake._errors import BadSample
from packlake._media.file_bytes import ReadBytes
from packlake._media.video.extents import merged_reads
from packlake._media.video.index import AUDIO, FrameIndex
from packlake._media.video.packets import packet_extents, read_packets

MICROSECONDS = 1_000_000

Waveform = NDArray[np.float32]
"""Sound as (channels, samples)."""

# A decoder that starts in mid-stream needs this long to settle: MP3 reaches back for bits, and Opus for its state.
_SETTLING_SECONDS, _SETTLING_PACKETS = 0.3, 2
# The resampler's filter gets this much on each side. It is a whole number of samples at all usual rates.
_MARGIN_SECONDS = 0.04
_LEAST_GAP_SECONDS = 0.002


def new_audio_decoder(settings: Mapping[str, Any]) -> Callable[[bytes | memoryview], list[av.AudioFrame]]:
    """Return a function from one packet to its frames. It drops no samples, so each frame has its packet's time."""
    try:
        context = cast(AudioCodecContext, av.CodecContext.create(settings["codec"], "r"))
        context.sample_rate, context.layout = settings["rate"], settings["layout"]
    except ValueError as error:
        raise BadSample(f"this build of PyAV cannot decode {settings['codec']} as {settings['layout']}") from error
    context.extradata, context.thread_count = bytes.fromhex(settings["extradata"]) or None, 1
    context.options = {"flags2": "+skip_manual"}

    def decode(payload: bytes | memoryview) -> list[av.AudioFrame]:
        packet = av.Packet(len(payload))  # only FFmpeg's own buffers have the padding that decoders read
        packet.update(cast(bytes, payload))
        return context.decode(packet)

    return decode


def planned_audio_reads(index: FrameIndex, start: float, stop: float) -> list[tuple[int, int]]:
    """Return the offset and size of each read that `decode_audio_into` makes for this time."""
    extents = packet_extents(index, _packets_for(index, start, stop), AUDIO) if index.header.get("audio") else []
    return [span for span in dict.fromkeys(merged_reads(extents)) if span]


def decode_audio_into(read: ReadBytes, index: FrameIndex, start: float, stop: float, rate: int, out: Waveform) -> None:
    """Add to `out` the sound from `start` to `stop`, in seconds from the file's first frame."""
    settings = index.header["audio"]
    first, last = max(start, settings["heard"][0]), min(stop, settings["heard"][1] or stop)
    if first >= last:
        return
    kept = slice(round((first - start) * rate), min(round((last - start) * rate), out.shape[1]))
    margin = round(_MARGIN_SECONDS * rate)
    try:
        for _, run in groupby(_timed_frames(read, index, start, stop), lambda pair: _format_of(pair[1])):
            times, frames = zip(*run, strict=True)
            waveform = _laid_out(np.array(times), frames, start - margin / rate, stop + 2 * margin / rate, len(out))
            out[:, kept] += _resampled(waveform, frames[0].sample_rate, rate)[:, margin:][:, kept]
    except (av.FFmpegError, ValueError) as error:
        raise BadSample(f"its sound cannot be decoded ({getattr(error, 'strerror', error)})") from error


def _packets_for(index: FrameIndex, start: float, stop: float) -> range:
    """Return the packets to decode for the sound of this time, with those before it that settle the decoder."""
    bounds = np.array([start - _SETTLING_SECONDS, stop + _MARGIN_SECONDS]) - index.header["audio"]["start"]
    times = index.rising(AUDIO + "time")
    first, end = times.searchsorted(np.round(bounds * MICROSECONDS).clip(0).astype(np.uint64), "right").tolist()
    return range(max(0, first - _SETTLING_PACKETS), end)


def _timed_frames(
    read: ReadBytes, index: FrameIndex, start: float, stop: float
) -> Iterator[tuple[float, av.AudioFrame]]:
    """Yield the frames from somewhat before `start` until `stop`, each with the time that its stamp gives."""
    settings, packets = index.header["audio"], _packets_for(index, start, stop)
    times = np.array(index.take(AUDIO + "time", packets)) / MICROSECONDS + settings["start"]
    decode, has_begun = new_audio_decoder(settings), False
    for time, (payload, _) in zip(times.tolist(), read_packets(read, index, packets, AUDIO), strict=True):
        try:
            frames = decode(payload)
        except av.FFmpegError:
            if has_begun and time >= start - _MARGIN_SECONDS:
                raise
            continue  # it needs a packet from before the first that was read, or that was recorded
        for frame in frames:
            yield time, frame
            time, has_begun = time + frame.samples / frame.sample_rate, True


def _format_of(frame: av.AudioFrame) -> tuple[str, str, int]:
    return frame.format.name, frame.layout.name, frame.sample_rate


def _laid_out(
    times: NDArray[Any], frames: tuple[av.AudioFrame, ...], start: float, stop: float, channels: int
) -> Waveform:
    """Return the sound from `start` to `stop` at the frames' own rate, mixed to at most this many channels.

    Stamps are rounded and may jitter, so frames are joined end to end, and only a true gap or overlap moves them.
    """
    rate, layout = frames[0].sample_rate, "stereo" if min(channels, frames[0].layout.nb_channels) > 1 else "mono"
    # The mix cannot clip. A resampler's own threads would hang a forked process that collects it as garbage.
    mixer = av.AudioResampler("fltp", layout, rate, options={"rematrix_maxval": "1"}, threads=1)
    joined = np.concatenate([piece.to_ndarray() for frame in frames for piece in mixer.resample(frame)], axis=1)
    bounds = np.cumsum([0, *(frame.samples for frame in frames)])
    shifts = times - bounds[:-1] / rate - start  # where the first sample would lie, going by each frame's stamp
    steps = np.abs(np.diff(shifts))
    usual = np.sort(steps[np.diff(times) > 0])  # the packets that a later recording cuts off all have its first time
    jitter = usual[len(usual) * 3 // 4] if len(usual) > 3 else 0
    breaks = [0, *(np.flatnonzero(steps > _LEAST_GAP_SECONDS + 4 * jitter) + 1).tolist(), len(frames)]
    waveform = np.zeros((len(joined), round((stop - start) * rate) + 1), np.float32)
    for first, end in pairwise(breaks):
        shift = round(float(shifts[first:end].mean()) * rate)
        low, high = max(bounds[first] + shift, 0), min(bounds[end] + shift, waveform.shape[1])
        if low < high:
            waveform[:, low:high] = joined[:, low - shift : high - shift]
    return waveform


def _resampled(waveform: Waveform, source_rate: int, rate: int) -> Waveform:
    if source_rate == rate:
        return waveform
    frame = av.AudioFrame.from_ndarray(waveform, "fltp", "stereo" if len(waveform) > 1 else "mono")
    frame.sample_rate = source_rate
    resampler = av.AudioResampler(rate=rate, threads=1)
    return np.concatenate(
        [piece.to_ndarray() for piece in (*resampler.resample(frame), *resampler.resample(None))], axis=1
    )
