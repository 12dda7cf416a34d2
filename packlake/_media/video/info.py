"""What probing says about a video, and the limit on its size."""

from __future__ import annotations

from dataclasses import dataclass, field

from packlake._errors import BadSample

MAX_PIXELS = 8192 * 8192


@dataclass(frozen=True, slots=True)
class VideoInfo:
    """A probed video as it is displayed: `width` and `height` have rotation and pixel aspect applied."""

    format: str
    width: int
    height: int
    frames: int
    fps: float
    duration: float
    codec: str
    hdr: bool
    frame_index: bytes = field(repr=False)
    has_audio: bool = False


def check_frame_size(width: int, height: int) -> None:
    """Raise `BadSample` if frames of this size are larger than the limit."""
    if width * height > MAX_PIXELS:
        raise BadSample(f"its frames are {width}x{height}, more than the limit of {MAX_PIXELS:,} pixels")
