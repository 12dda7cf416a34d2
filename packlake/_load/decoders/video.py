"""Videos, animations and folders of frames, decoded on the CPU."""

from __future__ import annotations

from packlake._load.plan.blobs import is_video
from packlake._load.stages.decode import Decoder, PictureField


def _decode(pictures: PictureField, number: int) -> bool:
    from packlake._media.video import decode_clip_into  # image runs need not load FFmpeg

    read, index, numbers = pictures.blobs.windows[number]
    frames = pictures.canvas(number).swapaxes(0, 1)
    decode_clip_into(read, index, numbers.tolist(), pictures.crops[number], frames, background=pictures.background)
    return True


VIDEOS = Decoder(is_video, _decode)
"""The decoder that finishes a clip on the CPU."""
