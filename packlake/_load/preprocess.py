"""`packlake.preprocess`: one file, treated as training treats it."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch

from packlake._errors import BadSample, PacklakeError
from packlake._lake.store.storage import PathLike, locate
from packlake._load.stages.batch import geometry_of
from packlake._load.stages.pixels import Normalize, PixelFormat
from packlake._media.colour import Colour, checked_colour
from packlake._media.image import decode_image, image_format, probe_image
from packlake._plan.buckets import Buckets, Size, assign
from packlake._plan.clips import RANDOM_START, Clips, available, clip_rate, plan_windows, source_frames
from packlake._plan.crop import Crop, cover
from packlake._plan.options import Options, checked_options


def preprocess(
    file: PathLike | bytes,
    *,
    size: Size | Buckets,
    clips: Clips | None = None,
    dtype: torch.dtype = torch.float32,
    normalize: Normalize = (0.5, 0.5),
    background: str | tuple[int, int, int] = "white",
) -> dict[str, Any]:
    """`pixels` and `geometry` of one image or video, exactly as a `Dataset` with these settings gives them.

    It is for inference, so nothing is random: the crop is central, and of a video's windows the first and longest is
    taken (the middle one for "random"). There is no batch axis. With `clips`, an animation counts as a video.
    """
    options = Options(
        **checked_options({"size": size, "crop": "center", "flip": False, "captions": None, "clips": clips})
    )
    form, colour = PixelFormat.checked(dtype, normalize), checked_colour(background)
    name = "The file" if isinstance(file, bytes) else str(file)
    try:
        if not isinstance(file, bytes):
            filesystem, path = locate(file)
            file = filesystem.cat_file(path)
        pixels, geometry = _load(file, options, form, colour)
    except (BadSample, OSError) as error:
        raise PacklakeError(f"{name} cannot be used: {getattr(error, 'strerror', None) or error}.") from None
    return {
        "pixels": torch.from_numpy(pixels if options.clips else pixels[:, 0]).view(dtype),
        "geometry": {key: values[0] for key, values in geometry.items()},
    }


def _load(
    data: bytes, options: Options, form: PixelFormat, background: Colour
) -> tuple[np.ndarray, dict[str, torch.Tensor]]:
    from packlake._media import video

    clips = options.clips
    if not (video.is_video(data[:1024]) or (clips and image_format(data) and video.is_animated(data))):
        original = probe_image(data)[1:]
        crop = _crop(options, original)
        pixels = np.empty((3, 1, crop.height, crop.width), form.storage)
        form.write(decode_image(data, crop, background=background).transpose(2, 0, 1), pixels[:, 0])
        return pixels, geometry_of([original], [crop], [(0, 0.0)] if clips else None)
    if clips is None:
        raise BadSample("it is a video, so say which frames to take, as in clips=packlake.Clips(33)")
    info = video.probe_video(data)
    original, index = (info.width, info.height), video.FrameIndex(info.frame_index)
    frames = available(clips, np.array([info.frames]), np.array([info.fps]), np.array([info.duration]))
    windows = plan_windows(clips, frames)
    if not len(windows.video):
        raise BadSample(f'it gives {frames[0]} frames, and a clip needs {clips.frames[0]}; short="trim" accepts fewer')
    chosen = int(np.argmax(windows.length))
    start, length = int(windows.start[chosen]), int(windows.length[chosen])
    if start == RANDOM_START:
        start = (int(frames[0]) - length) // 2
    numbers = source_frames(clips, start, length, info.fps, index.seconds).tolist()
    crop = _crop(options, original)
    pixels = np.empty((3, length, crop.height, crop.width), form.storage)
    video.decode_clip(
        lambda offset, size: data[offset : offset + size],
        index,
        numbers,
        crop,
        lambda t, frame: form.write(frame, pixels[:, t]),
        background=background,
    )
    return pixels, geometry_of([original], [crop], [(numbers[0], clip_rate(clips, info.fps))])


def _crop(options: Options, original: tuple[int, int]) -> Crop:
    if options.size is None:
        raise PacklakeError('preprocess needs a size, such as 512, "832x480" or packlake.Buckets(512).')
    width, height = (int(side[0]) for side in assign(options.size, np.array(original[:1]), np.array(original[1:])))
    if not width:
        raise BadSample("it is smaller than every size, with upscale=False")
    return cover(original, width, height)
