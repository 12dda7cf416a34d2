"""Indexing a video's sound: where each packet lies in the file, and when it is heard, by the clock of the frames."""

from __future__ import annotations

import struct
from array import array
from typing import Any

import av
import numpy as np
from av.audio.stream import AudioStream
from av.container import InputContainer
from av.stream import Disposition
from numpy.typing import ArrayLike, NDArray

from packlake._errors import BadSample
from packlake._media.video.decode.audio import MICROSECONDS, new_audio_decoder
from packlake._media.video.index import AUDIO
from packlake._media.video.probe.locator import PacketLocator

# Stamps may jitter, and B-frames are sorted by now. A longer step back is where two recordings were joined.
_JUMP_SECONDS = 0.06
_TRIED_PACKETS = 50
_SKIPPED = struct.Struct("<II")  # samples at a packet's start and end


def main_audio_stream(opened: InputContainer) -> AudioStream | None:
    """Return the track that a player would choose: the first of those marked as default, else the first."""
    return min(opened.streams.audio, key=lambda stream: not stream.disposition & Disposition.default, default=None)


class AudioTrack:
    """Collects the packets of a file's sound. A track that cannot be read is noted, and never rejects its video."""

    def __init__(self, stream: AudioStream, locator: PacketLocator) -> None:
        self._locator, self._tick = locator, float(stream.time_base or 0)
        self._stamps = array("d")
        self._end = self._hidden_until = self._packet_seconds = 0.0
        self._has_delay = False
        self._problem: str | None = None
        context = stream.codec_context
        if context is None or not (context.sample_rate and self._tick):
            self._problem = "its codec is unknown"
            return
        self._settings: dict[str, Any] = {
            "codec": context.codec.canonical_name,
            "extradata": (context.extradata or b"").hex(),
            "rate": context.sample_rate,
            "layout": context.layout.name,
        }

    def add(self, packet: av.Packet[Any]) -> None:
        """Take the track's next packet."""
        if self._problem is None:
            try:
                self._add(packet)
            except BadSample as error:
                self._problem = str(error).replace("the video", "it")

    def _add(self, packet: av.Packet[Any]) -> None:
        if packet.has_sidedata("encryption_info"):
            raise BadSample("it is encrypted")
        if _side_data(packet, "new_extradata").hex() not in ("", self._settings["extradata"]):
            raise BadSample("its codec's settings change on the way")
        if packet.is_discard and self._end > self._hidden_until and self._stamps:
            return  # an edit list hides it. Those before the start are kept, since the decoder needs them
        stamp = self._end if packet.pts is None else packet.pts * self._tick
        leading, _ = _SKIPPED.unpack_from(_side_data(packet, "skip_samples") or bytes(8))
        self._end = stamp + (packet.duration or 0) * self._tick
        if not self._stamps:
            self._has_delay, self._hidden_until = leading > 0, stamp + leading / self._settings["rate"]
        if packet.is_discard:
            self._hidden_until = max(self._hidden_until, self._end)
        payload = bytes(packet)
        if not self._packet_seconds:
            self._try_decoding(payload)
        self._locator.add(payload, packet.pos, b"")
        self._stamps.append(stamp)

    def _try_decoding(self, payload: bytes) -> None:
        """Decode the first packets as the loader will. A recording may start with a few that are cut off."""
        try:
            if not self._stamps:
                self._decode = new_audio_decoder(self._settings)
            self._packet_seconds = sum(frame.samples / frame.sample_rate for frame in self._decode(payload))
        except av.FFmpegError:
            pass
        if not self._packet_seconds and len(self._stamps) >= _TRIED_PACKETS:
            raise BadSample(f"its {self._settings['codec']} packets cannot be decoded by themselves")

    def index(self, video_stamps: NDArray[Any], seconds: NDArray[Any]) -> tuple[dict[str, Any], dict[str, ArrayLike]]:
        """Return the header's items and the columns for the frame index.

        Args:
            video_stamps: the container's time of each frame, in seconds.
            seconds: the index's time of each frame.
        """
        if self._problem is None and self._stamps and not self._packet_seconds:
            self._problem = f"its {self._settings['codec']} packets cannot be decoded"
        if self._problem or not self._stamps:
            return {"audio": None} | ({"audio_problem": self._problem} if self._problem else {}), {}
        stamps = np.array(self._stamps)
        times = self._unrounded(stamps) + _clock_offsets(stamps, video_stamps, seconds)
        heard = [times[0] + self._hidden_until - stamps[0], times[-1] + self._end - stamps[-1]]
        # Where a later packet begins sooner, the earlier ones are not heard.
        rising = np.minimum.accumulate(times[::-1])[::-1]
        header = self._settings | {
            "packets": len(times),
            "start": float(rising[0]),
            "heard": [float(heard[0]), float(heard[1]) if self._end > stamps[-1] else None],
            "transport": self._locator.header()["transport"],
        }
        columns = {**self._locator.columns(), "time": np.round((rising - rising[0]) * MICROSECONDS)}
        return {"audio": header}, {AUDIO + name: values for name, values in columns.items()}

    def _unrounded(self, stamps: NDArray[np.float64]) -> NDArray[np.float64]:
        """Undo Matroska's rounding to milliseconds, for as long as packets of one length explain the stamps.

        It also rounds the encoder's delay, after which a track begins at 0.
        """
        if self._tick * self._settings["rate"] <= 1:
            return stamps
        begins_at_zero = self._has_delay and abs(self._hidden_until) < self._tick
        exact = stamps[0] - begins_at_zero * self._hidden_until + np.arange(len(stamps)) * self._packet_seconds
        return np.where(np.logical_and.accumulate(np.abs(exact - stamps) <= 1.5 * self._tick), exact, stamps)


def _side_data(packet: av.Packet[Any], name: Any) -> bytes:
    return bytes(packet.get_sidedata(name)) if packet.has_sidedata(name) else b""


def _clock_offsets(stamps: NDArray[Any], video_stamps: NDArray[Any], seconds: NDArray[Any]) -> NDArray[np.float64]:
    """Return what to add to each stamp of the sound, to get the time of the frames that have that stamp.

    It is one number, unless the video's clock stands still or starts again, where the index's goes on.
    """
    steps = np.diff(video_stamps)
    marks = np.flatnonzero(np.r_[True, (steps <= 0) & steps.any()])
    offsets = np.full(len(stamps), seconds[0] - video_stamps[0])
    video_recordings = np.r_[0, np.cumsum(steps < -_JUMP_SECONDS)][marks]
    recordings = np.r_[0, np.cumsum(np.diff(stamps) < -_JUMP_SECONDS)].clip(max=video_recordings[-1])
    for number in np.unique(recordings) if len(marks) > 1 else ():
        in_recording, its_marks = recordings == number, marks[video_recordings == number]
        nearest = its_marks[
            (np.maximum.accumulate(video_stamps[its_marks]).searchsorted(stamps[in_recording], "right") - 1).clip(0)
        ]
        offsets[in_recording] = seconds[nearest] - video_stamps[nearest]
    return offsets
