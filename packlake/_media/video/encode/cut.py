"""Writing a range of a video as a file of its own: exactly its frames, at their times, with its sound."""

from __future__ import annotations

from collections.abc import Iterator
from fractions import Fraction
from heapq import merge
from itertools import chain
from typing import IO, Any

import av
import numpy as np
from av.container import OutputContainer

from packlake._media.file_bytes import ReadBytes
from packlake._media.geometry import Orientation
from packlake._media.video.decode.audio import decode_audio_into
from packlake._media.video.decode.clip import clip_pictures, long_pieces
from packlake._media.video.decode.corrections import corrected_frames
from packlake._media.video.decode.planes import LIMITED_RANGE, YuvColours, colours_of, may_be_transparent
from packlake._media.video.encode.mp4 import TICK_SECONDS, rising_stamps, writing_mp4
from packlake._media.video.frame_format import BT709, BT2020, FrameFormat, stream_format
from packlake._media.video.index import FrameIndex
from packlake._plan.crop import Crop

_ENCODER = {"preset": "veryfast", "crf": "12"}
_KEPT_FORMATS = ("yuv420p", "yuvj420p", "yuv420p10le", "yuv422p", "yuvj422p", "yuv422p10le", "yuvj444p", "yuv444p10le")
_SCALER_MATRICES = {BT709: "ITU709", 4: "FCC", 7: "SMPTE240M", BT2020: "BT2020"}  # by their numbers in ITU-T H.273
_AAC_RATES = (8000, 11025, 12000, 16000, 22050, 24000, 32000, 44100, 48000, 88200, 96000)
_AAC_BITS_PER_SAMPLE = 2.5
_SOUND_PIECE_SECONDS = 30
# The counter-clockwise turn, and then the mirroring from left to right, that give each orientation.
_DISPLAY = {
    Orientation(False, True, False): (0, True),
    Orientation(False, True, True): (180, False),
    Orientation(False, False, True): (180, True),
    Orientation(True, False, True): (90, False),
    Orientation(True, True, True): (90, True),
    Orientation(True, True, False): (-90, False),
    Orientation(True, False, False): (-90, True),
}


def cut_video(read: ReadBytes, index: FrameIndex, size: tuple[int, int], duration: float, file: IO[bytes]) -> None:
    """Encode all frames of an index's range into `file`, as H.264 and AAC in mp4. Raises `BadSample` for damage.

    Args:
        size: the width and height at which the video is displayed.
        duration: when the range's last frame ends.
    """
    with writing_mp4(file, "its range cannot be encoded") as output:
        tracks = [_video_packets(output, read, index, size, duration)]
        if index.header.get("audio"):
            tracks.append(_sound_packets(output, read, index, duration))
        for packet in merge(*tracks, key=lambda packet: packet.dts * packet.time_base):
            output.mux(packet)


def _video_packets(
    output: OutputContainer, read: ReadBytes, index: FrameIndex, size: tuple[int, int], duration: float
) -> Iterator[Any]:
    """Add the video's track, and return its packets, which are encoded as they are asked for."""
    frames, orientation = _frames(read, index, size)
    first = next(frames)
    rate = Fraction(index.frames / duration).limit_denominator(1001) or Fraction(1)
    is_steady = np.allclose(index.seconds, np.arange(index.frames) / float(rate), rtol=0, atol=1e-6)
    tick = 1 / rate if is_steady else TICK_SECONDS
    stamps = rising_stamps(np.append(index.seconds, duration), tick)
    # Where frames are reordered, mp4 has no way to say how long the last one lasts.
    stream = output.add_stream("libx264", rate, options=_ENCODER | ({} if is_steady else {"bf": "0"}))
    stream.width, stream.height, stream.pix_fmt = first.width, first.height, _pixel_format(first)
    codec, tags = stream.codec_context, FrameFormat.of(first)
    codec.time_base, codec.thread_count = tick, 1
    is_yuv = not (first.format.is_rgb or first.format.has_palette)
    codec.colorspace, codec.color_range = (tags.matrix, tags.range) if is_yuv else (BT709, LIMITED_RANGE)
    codec.color_primaries, codec.color_trc = tags.primaries, tags.transfer
    width, height = orientation.turned_size(*size)
    codec.sample_aspect_ratio = Fraction(width * first.height, height * first.width)
    if orientation in _DISPLAY:
        stream.set_display_rotation(_DISPLAY[orientation][0], hflip=_DISPLAY[orientation][1])
    colours = YuvColours(codec.colorspace, codec.color_range)

    def packets() -> Iterator[Any]:
        for frame, stamp in zip(chain([first], frames), stamps[:-1].tolist(), strict=True):
            conversion = _conversion(frame, colours)
            frame = frame.reformat(stream.width, stream.height, stream.pix_fmt, threads=1, **conversion)
            frame.pts, frame.time_base, frame.pict_type = stamp, tick, av.video.frame.PictureType.NONE
            yield from stream.encode(frame)
        yield from stream.encode()

    def with_duration(packet: Any) -> Any:
        packet.duration = int(stamps[stamps.searchsorted(packet.pts) + 1]) - packet.pts
        return packet

    return map(with_duration, packets())


def _frames(read: ReadBytes, index: FrameIndex, size: tuple[int, int]) -> tuple[Iterator[av.VideoFrame], Orientation]:
    """Return the frames and how they are to be turned. Animations and whatever is transparent come as RGB on white."""
    if index.kind == "stream" and not index.header["alpha"]:
        pixel_format = av.VideoFormat(stream_format(read, index).frame.pixel_format)
        if not may_be_transparent(pixel_format):
            pieces = (corrected_frames(read, index, index.checked_numbers(piece)) for piece in long_pieces(index))
            return (frame for piece in pieces for frame, _ in piece), Orientation(*index.header["orientation"])
    pictures = (picture.transpose(1, 2, 0).copy() for picture in clip_pictures(read, index, Crop(*size, 0, 0, *size)))
    return (av.VideoFrame.from_ndarray(picture, "rgb24") for picture in pictures), Orientation()


def _conversion(frame: av.VideoFrame, colours: YuvColours) -> dict[str, Any]:
    """Return the options of `reformat` that give a frame the track's colours. Joined recordings may differ in them."""
    if colours_of(frame) == colours and not frame.format.is_rgb:
        return {}
    matrix = _SCALER_MATRICES.get(colours.matrix, "ITU601")
    return {"dst_colorspace": matrix, "dst_color_range": colours.range or LIMITED_RANGE}


def _pixel_format(frame: av.VideoFrame) -> str:
    """Return the frame's own format if H.264 has it. With halved colour, that allows only even sides."""
    if frame.format.name in _KEPT_FORMATS and frame.width % 2 == frame.height % 2 == 0:
        return frame.format.name
    return "yuv444p10le" if frame.format.components[0].bits > 8 else "yuv444p"


def _sound_packets(output: OutputContainer, read: ReadBytes, index: FrameIndex, duration: float) -> Iterator[Any]:
    """Add the sound's track, mono or stereo, and return its packets."""
    settings = index.header["audio"]
    rate = settings["rate"] if settings["rate"] in _AAC_RATES else 48000
    channels = min(2, av.AudioLayout(settings["layout"]).nb_channels)
    layout = "stereo" if channels > 1 else "mono"
    stream = output.add_stream("aac", rate, layout=layout)
    stream.bit_rate = round(_AAC_BITS_PER_SAMPLE * rate * channels)

    def packets() -> Iterator[Any]:
        total = max(1, round(duration * rate))
        for first in range(0, total, _SOUND_PIECE_SECONDS * rate):
            samples = np.zeros((channels, min(_SOUND_PIECE_SECONDS * rate, total - first)), np.float32)
            start = index.start_seconds + first / rate
            decode_audio_into(read, index, start, start + samples.shape[1] / rate, rate, samples)
            frame = av.AudioFrame.from_ndarray(samples, "fltp", layout)
            frame.sample_rate, frame.pts, frame.time_base = rate, first, Fraction(1, rate)
            yield from stream.encode(frame)
        yield from stream.encode()

    return packets()
