"""Generate small videos with PyAV, and decode them the plain way as a reference."""

from __future__ import annotations

import io
import math
from collections.abc import Iterable, Mapping, Sequence
from fractions import Fraction

import av
import numpy as np
from PIL import Image

from packlake._media.video import FrameIndex, decode_clip, probe_video
from packlake._media.video.index import build_index
from packlake._plan.crop import Crop

MUXERS = {"mp4": "mp4", "mov": "mov", "mkv": "matroska", "webm": "webm", "avi": "avi", "ts": "mpegts"}
ENCODERS = {"h264": "libx264", "hevc": "libx265", "vp8": "libvpx", "vp9": "libvpx-vp9", "av1": "libsvtav1"}
_OPTIONS = {
    "h264": {"preset": "veryfast", "crf": "18", "x264-params": "scenecut=0:b-adapt=0:bframes=3"},
    "hevc": {"preset": "ultrafast", "crf": "18", "x265-params": "log-level=none:pools=none:frame-threads=1"},
    "vp8": {"crf": "8", "b": "2M", "cpu-used": "8"},
    "vp9": {"crf": "16", "b": "0", "cpu-used": "5"},
    "av1": {"preset": "12", "crf": "20", "svtav1-params": "lp=1"},
    "mpeg4": {"b": "2M", "bf": "2"},
    "mpeg2video": {"b": "2M", "bf": "2"},
}


def grey_frames(count: int, width: int = 64, height: int = 48) -> list[np.ndarray]:
    """Frame i is flat grey 10 + 2i, starting over after 120 frames. `grey_number` reads i back."""
    return [np.full((height, width, 3), 10 + 2 * (i % 120), np.uint8) for i in range(count)]


def grey_number(picture: np.ndarray) -> int:
    """The number of a decoded `grey_frames` picture with values from 0 to 255."""
    return round((float(np.mean(picture)) - 9.5) / 2)


def moving_frames(count: int, width: int = 96, height: int = 64, *, seed: int = 0) -> list[np.ndarray]:
    """A pan over soft colours with sharp detail in brightness. No two frames, and no two corners, are alike."""
    random = np.random.default_rng(seed)
    size = (width + 2 * count, height + count)

    def noise(cell: int, channels: int, most: int) -> np.ndarray:
        coarse = random.integers(0, most, (size[1] // cell + 2, size[0] // cell + 2, 3), np.uint8)
        return np.asarray(Image.fromarray(coarse).resize(size, Image.Resampling.BILINEAR))[..., :channels]

    scene = 20 + noise(16, 3, 130) + noise(2, 1, 80)
    return [np.ascontiguousarray(scene[i : i + height, 2 * i : 2 * i + width]) for i in range(count)]


def encode_video(
    frames: Sequence[np.ndarray],
    *,
    container: str = "mp4",
    codec: str = "h264",
    fps: int | Fraction = 25,
    gop: int = 12,
    pixel_format: str = "yuv420p",
    stamps: Sequence[int] | None = None,
    rotation: int = 0,
    mirrored: bool = False,
    pixel_aspect: Fraction | None = None,
    colour: Mapping[str, int] | None = None,
    sound: bool = False,
    options: Mapping[str, str] | None = None,
    container_options: Mapping[str, str] | None = None,
) -> bytes:
    """Encode (H, W, 3) or (H, W, 4) frames, uint8 or uint16; with B-frames where the codec has them.

    `stamps` are the frames' times in units of 1 / `fps`. `rotation` is counter-clockwise and comes before
    `mirrored`. `colour` sets `colorspace`, `color_range`, `color_trc` and `color_primaries` by FFmpeg's numbers.
    """
    file = io.BytesIO()
    colour = colour or {}
    with av.open(file, "w", format=MUXERS[container], container_options=dict(container_options or {})) as output:
        settings = {"g": str(gop), **_OPTIONS.get(codec, {}), **(options or {})}
        stream = output.add_stream(ENCODERS.get(codec, codec), fps, options=settings)
        stream.height, stream.width = frames[0].shape[:2]
        stream.pix_fmt = pixel_format
        stream.codec_context.thread_count = 1
        for name, value in colour.items():
            setattr(stream.codec_context, name, value)
        if pixel_aspect:
            stream.codec_context.sample_aspect_ratio = pixel_aspect
        if rotation or mirrored:
            stream.set_display_rotation(rotation, hflip=mirrored)
        audio = output.add_stream("libopus" if container == "webm" else "aac", 48000) if sound else None
        for number, pixels in enumerate(frames):
            source = "rgb48le" if pixels.dtype == np.uint16 else "rgba" if pixels.shape[2] == 4 else "rgb24"
            frame = av.VideoFrame.from_ndarray(pixels, format=source).reformat(
                format=pixel_format,
                dst_colorspace={1: "ITU709", 9: "BT2020"}.get(colour.get("colorspace", 0), "ITU601"),
                dst_color_range=2 if pixel_format.startswith("yuvj") else colour.get("color_range", 1),
                threads=1,
            )
            frame.pts, frame.time_base = stamps[number] if stamps else number, 1 / Fraction(fps)
            output.mux(stream.encode(frame))
            if audio:
                output.mux(audio.encode(_silence(number, int(48000 / fps))))
        output.mux(stream.encode())
        if audio:
            output.mux(audio.encode())
    return file.getvalue()


def encode_sound() -> bytes:
    """An mp4 with sound and no video."""
    file = io.BytesIO()
    with av.open(file, "w", format="mp4") as output:
        audio = output.add_stream("aac", 48000)
        output.mux(audio.encode(_silence(0, 4800)) + audio.encode())
    return file.getvalue()


def _silence(number: int, samples: int) -> av.AudioFrame:
    frame = av.AudioFrame.from_ndarray(np.zeros((2, samples), np.float32), format="fltp", layout="stereo")
    frame.sample_rate, frame.pts, frame.time_base = 48000, number * samples, Fraction(1, 48000)
    return frame


def copy_stream(data: bytes, container: str, *, skip_packets: int = 0, hide_seconds: float = 0) -> bytes:
    """Copy the video into another container. In mp4, `hide_seconds` gives an edit list that hides the start."""
    file = io.BytesIO()
    with av.open(io.BytesIO(data)) as source, av.open(file, "w", format=MUXERS[container]) as output:
        stream = output.add_stream_from_template(source.streams.video[0])
        for packet in [packet for packet in source.demux(video=0) if packet.size][skip_packets:]:
            shift = round(hide_seconds / packet.time_base)
            packet.pts, packet.dts = packet.pts - shift, None if packet.dts is None else packet.dts - shift
            packet.stream = stream
            output.mux(packet)
    return file.getvalue()


def repeated(data: bytes, times: int) -> bytes:
    """An mp4 that plays this one's video so many times over. No frame is encoded again."""
    file = io.BytesIO()
    with av.open(io.BytesIO(data)) as source, av.open(file, "w", format="mp4") as output:
        video = source.streams.video[0]
        stream = output.add_stream_from_template(video)
        packets = [(bytes(p), p.pts, p.dts, p.duration, p.is_keyframe) for p in source.demux(video) if p.size]
        for shift in range(0, times * video.duration, video.duration):
            for payload, pts, dts, duration, is_keyframe in packets:
                packet = av.Packet(payload)
                packet.pts, packet.dts, packet.duration = pts + shift, dts + shift, duration
                packet.stream, packet.time_base, packet.is_keyframe = stream, video.time_base, is_keyframe
                output.mux(packet)
    return file.getvalue()


def encode_animation(frames: Sequence[np.ndarray], kind: str, delays_ms: int | Sequence[int] = 40) -> bytes:
    """An animated "gif", "webp" or "png"."""
    first, *rest = (Image.fromarray(frame) for frame in frames)
    file = io.BytesIO()
    first.save(file, kind, save_all=True, append_images=rest, duration=delays_ms, lossless=True, method=0)
    return file.getvalue()


def plain_decode(data: bytes) -> list[np.ndarray]:
    """Every frame as stored, (H, W, 3), from a sequential decode that knows nothing of packlake."""
    with av.open(io.BytesIO(data)) as source:
        source.streams.video[0].codec_context.thread_count = 1
        return [frame.to_ndarray(format="rgb24", threads=1) for frame in source.decode(video=0)]


def plain_crop(picture: np.ndarray, crop: Crop) -> np.ndarray:
    """Resize a whole displayed picture with Pillow's bicubic filter, then cut and flip it."""
    resized = Image.fromarray(picture).resize((crop.resized_width, crop.resized_height), Image.Resampling.BICUBIC)
    box = np.asarray(resized)[crop.top : crop.top + crop.height, crop.left : crop.left + crop.width]
    return box[:, ::-1] if crop.flipped else box


def psnr(ours: np.ndarray, reference: np.ndarray) -> float:
    assert ours.shape == reference.shape
    error = float(np.mean((ours.astype(np.float32) - reference) ** 2))
    return 10 * math.log10(255**2 / error) if error else math.inf


class Video:
    """A probed video in memory, which notes the reads made from it."""

    def __init__(self, data: bytes, *, decode_all: bool = False) -> None:
        self.data, self.size = data, len(data)
        self.info = probe_video(data, decode_all=decode_all)
        self.index = FrameIndex(self.info.frame_index)
        self.whole = Crop(self.info.width, self.info.height, 0, 0, self.info.width, self.info.height)
        self.reads: list[tuple[int, int]] = []

    def as_first_released(self, size: tuple[int, int] | None = None) -> Video:
        """Take from the index what the first release did not store. `size` is the one that it measured."""
        later = ("first_frame", "visible", "palettes", "converted")
        header = {name: value for name, value in self.index.header.items() if name not in later}
        columns = {name: self.index.column(name, 0) for name, _, _ in header.pop("columns") if name != "seconds"}
        self.index = FrameIndex(build_index(header, self.index.seconds, columns))
        self.whole = Crop(*size, 0, 0, *size) if size else self.whole
        return self

    def read(self, offset: int, size: int) -> bytes:
        assert offset + size <= self.size, "a read past the end of the file"
        self.reads.append((offset, size))
        return self.data[offset : offset + size]

    def clip(
        self, frames: Iterable[int], crop: Crop | None = None, background: tuple[int, int, int] = (255, 255, 255)
    ) -> np.ndarray:
        """These frames through packlake, as (T, H, W, 3)."""
        pictures = []

        def keep(position: int, picture: np.ndarray) -> None:
            assert position == len(pictures)
            assert picture.dtype == np.uint8
            pictures.append(picture.transpose(1, 2, 0).copy())

        decode_clip(self.read, self.index, list(frames), crop or self.whole, keep, background=background)
        return np.stack(pictures)
