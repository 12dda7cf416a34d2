"""Videos, animations and folders of frames, decoded on the CPU."""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

from packlake._lake.store.locators import Locators
from packlake._load.stages.decode import Decoder, Pictures


def is_video(locators: Locators) -> NDArray[np.bool_]:
    return locators["kind"] == "video"


def _decode(pictures: Pictures, number: int) -> bool:
    from packlake._media.video import decode_clip_into  # image runs need not load FFmpeg

    read, index, numbers = pictures.blobs.windows[number]
    frames = pictures.canvas(number).swapaxes(0, 1)
    decode_clip_into(read, index, numbers.tolist(), pictures.crops[number], frames, background=pictures.background)
    return True


VIDEOS = Decoder(is_video, _decode)
