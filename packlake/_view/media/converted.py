"""Converting video that a browser cannot play as the loader gives it, a segment of a few seconds at a time."""

from __future__ import annotations

import io
from fractions import Fraction
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from packlake._errors import PacklakeError
from packlake._view.media.drawables import SOUND_RATE, Drawable, fitted

SEGMENT_SECONDS = 10
_BOX, _MOST_FPS = (720, 540), 30
_TICK = Fraction(1, 1000)
# H.264 is several times quicker to make. VP8 is for the browsers and FFmpeg builds that lack it.
_ENCODERS = {
    "mp4": ("libx264", {"preset": "ultrafast", "crf": "19"}),
    "webm": ("libvpx", {"deadline": "realtime", "cpu-used": "-12", "b": "3M"}),
}
_SOUND_ENCODERS = {"mp4": "aac", "webm": "libopus"}
_BT601 = {"colorspace": "smpte170m", "color_primaries": "bt709", "color_trc": "iec61966-2-1", "color_range": "tv"}


@lru_cache(maxsize=8)  # a player asks for one file in several byte ranges
def converted_segment(drawable: Drawable, segment: int, plays_h264: bool) -> tuple[str, bytes]:
    """Return the media type and the file of one segment of a video. Segments count from 0."""
    import av

    if drawable.seconds[-1] < segment * SEGMENT_SECONDS - 0.002:  # the page has rounded times
        raise PacklakeError("The video ends before this segment.")
    numbers, stamps = _frames_on_show(drawable.seconds - segment * SEGMENT_SECONDS)
    width, height = (side + side % 2 for side in fitted(drawable.size, _BOX))
    file, container_name = io.BytesIO(), "mp4" if plays_h264 and "libx264" in av.codecs_available else "webm"
    codec, options = _ENCODERS[container_name]
    with av.open(file, "w", format=container_name) as container:
        stream: Any = container.add_stream(codec, _MOST_FPS, options | _BT601 | {"g": str(_MOST_FPS), "threads": "1"})
        stream.width, stream.height, stream.pix_fmt = width, height, "yuv420p"
        stream.time_base = stream.codec_context.time_base = _TICK
        if (sound := drawable.sound(segment * SEGMENT_SECONDS, (segment + 1) * SEGMENT_SECONDS)) is not None:
            track: Any = container.add_stream(_SOUND_ENCODERS[container_name], SOUND_RATE, layout="stereo")
            samples = av.AudioFrame.from_ndarray(sound, "fltp", "stereo")
            samples.sample_rate, samples.pts = SOUND_RATE, 0
            container.mux([*track.encode(samples), *track.encode()])

        def encode(picture: Image.Image) -> None:
            frame = av.VideoFrame.from_ndarray(np.asarray(picture), "rgb24")
            frame.pts, frame.time_base = stamps.pop(0), _TICK
            container.mux(stream.encode(frame))

        drawable.draw(numbers, (width, height), encode)
        container.mux(stream.encode())
    return f"video/{container_name}", file.getvalue()


def _frames_on_show(seconds: NDArray[np.float64]) -> tuple[list[int], list[int]]:
    """Return a segment's frames and their rising times in ticks. A fast video skips some, but never its last."""
    moments = np.arange(SEGMENT_SECONDS * _MOST_FPS) / _MOST_FPS
    shown = np.searchsorted(seconds, moments + 1e-4, side="right") - 1
    last = np.searchsorted(seconds, SEGMENT_SECONDS) - 1
    numbers = np.unique(np.append(shown, last).clip(min=0))
    stamps = np.round(seconds[numbers].clip(min=0) / float(_TICK)).astype(int)
    steps = np.arange(len(stamps))
    return numbers.tolist(), (np.maximum.accumulate(stamps - steps) + steps).tolist()
