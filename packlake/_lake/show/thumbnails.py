"""A stored image or video frame for people to look at, through the loader's own decoders."""

from __future__ import annotations

import io
from collections.abc import Iterable, Mapping
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
from PIL import Image

from packlake._errors import BadSample
from packlake._lake.store.blobs import Locator, read_blob, read_byte_range
from packlake._lake.store.storage import Storage
from packlake._lake.store.videos import open_video
from packlake._media.geometry import displayed_size
from packlake._media.image import crop_stored, decode_stored
from packlake._plan.crop import Crop

if TYPE_CHECKING:
    from packlake._media.video import FrameIndex

_POSTER_FRAMES = 12


def crop_to_fit(locator: Locator, box: tuple[int, int]) -> Crop:
    """Return the crop that shows all of a picture within this width and height. It never enlarges."""
    width, height = locator["width"] or 1, locator["height"] or 1
    scale = min(1, box[0] / width, box[1] / height)
    width, height = max(1, round(width * scale)), max(1, round(height * scale))
    return Crop(width, height, 0, 0, width, height)


def image_thumbnail(storage: Storage, locator: Locator, box: tuple[int, int]) -> Image.Image:
    """Return an image within `box`. Pillow resizes it, which spares the seconds that importing torch takes."""
    crop = crop_to_fit(locator, box)
    stored = decode_stored(read_blob(storage, locator), crop, preview=True)
    width, height = displayed_size(crop.width, crop.height, stored.orientation)
    # A JPEG that is decoded smaller may end in part of a pixel.
    area = (0, 0, stored.width / stored.shrink, stored.height / stored.shrink)
    small = Image.fromarray(stored.pixels).resize((width, height), Image.Resampling.BICUBIC, area, reducing_gap=3)
    stored = stored._replace(pixels=np.asarray(small), width=width, height=height, shrink=1)
    return Image.fromarray(crop_stored(stored, crop))


def video_frame(storage: Storage, locator: Locator, index: FrameIndex, number: int, crop: Crop) -> Image.Image:
    """Return one frame of a video, cropped."""
    from packlake._media.video import decode_clip

    found: list[Image.Image] = []

    def keep(_: int, planes: np.ndarray) -> None:
        found.append(Image.fromarray(planes.transpose(1, 2, 0).copy()))

    decode_clip(partial(read_byte_range, storage, locator), index, [number], crop, keep)
    return found[0]


def poster_frame(index: FrameIndex) -> int:
    """Return the number of the frame that stands for a video.

    Many videos fade in from black. A keyframe near the middle, or else an early frame, is quick to reach.
    """
    middle = index.frames // 2
    if index.kind != "stream":
        return min(middle, _POSTER_FRAMES)
    in_file = index.checked_numbers([middle])
    since_key = index.take("packet", in_file)[0] - index.take("start", in_file)[0]
    return middle if since_key <= _POSTER_FRAMES else max(middle - since_key + _POSTER_FRAMES // 2, 0)


def thumbnail(storage: Storage, row: Mapping[str, Any], locator: Locator, box: tuple[int, int]) -> Image.Image:
    """Return a small picture of one of a row's blobs. Raises `BadSample` if that is no image or video."""
    if locator["kind"] == "image":
        return image_thumbnail(storage, locator, box)
    if locator["kind"] != "video":
        raise BadSample(f"it is a {locator['kind']}, and no picture")
    index = open_video(storage, row, locator)
    return video_frame(storage, locator, index, poster_frame(index), crop_to_fit(locator, box))


def as_jpeg(picture: Image.Image, quality: int = 85) -> bytes:
    """Return a picture as a JPEG file with its colours at full resolution."""
    file = io.BytesIO()
    picture.save(file, "jpeg", quality=quality, subsampling="4:4:4")
    return file.getvalue()


def first_caption(row: Mapping[str, Any], columns: Iterable[str]) -> str:
    """Return a row's first text in these columns of text, or of lists of text."""
    texts = (text for name in columns for text in (row[name] if isinstance(row[name], list) else [row[name]]))
    return next((text for text in texts if text and text.strip()), "")
