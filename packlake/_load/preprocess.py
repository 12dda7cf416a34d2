"""`packlake.preprocess`: one file, treated as training treats it."""

from __future__ import annotations

import os
from functools import partial
from typing import Any

import numpy as np
import torch

from packlake._errors import BadSample, PacklakeError, check_flag
from packlake._lake.store.byte_ranges import read_local
from packlake._lake.store.locators import blank_locators
from packlake._lake.store.storage import PathLike, is_local, locate
from packlake._load.column import MASK_KEY
from packlake._load.decoders.audio import ClipSpan, collate_audio, decode_clip_audio
from packlake._load.decoders.cpu import CPU_DECODERS
from packlake._load.plan.number_format import Normalize, checked_number_format
from packlake._load.stages.bars import inside_bars, picture_masks
from packlake._load.stages.decode import PictureField, decode
from packlake._load.stages.finish import PixelFormat, first_row, geometry_of
from packlake._load.stages.read import BlobBuffer, VideoWindow
from packlake._media.borders import Borders
from packlake._media.colour import Colour, checked_colour
from packlake._media.file_bytes import HELD_BYTES, Bytes, FileBytes
from packlake._media.image import image_format, probe_image
from packlake._plan.borders import in_whole_pictures, inner_sizes
from packlake._plan.buckets import Buckets, Size, assign_buckets, refuse_min_rows
from packlake._plan.clips import RANDOM_START, Clips, available_frames, clip_rate, plan_windows, source_frames
from packlake._plan.crop import covering_crops, each_crop, fitting_crops
from packlake._plan.options import Options, checked_options
from packlake._plan.zoom import Zoom


def preprocess(
    file: PathLike | bytes,
    *,
    size: Size | Buckets,
    crop: str | Zoom = "center",
    trim_borders: bool = False,
    clips: Clips | None = None,
    dtype: torch.dtype = torch.float32,
    normalize: Normalize = (0.5, 0.5),
    background: str | tuple[int, int, int] = "white",
) -> dict[str, Any]:
    """Return `pixels` and `geometry` of one image or video, exactly as a `Dataset` with these settings gives them.

    It is for inference, so nothing is random: the crop is central, and of a video's windows the first and longest is
    taken (the middle one for "random"). There is no batch axis.

    Args:
        file: a path, or the file's bytes.
        size: 512, "832x480" or `Buckets`.
        crop: as for `Dataset`. "pad" keeps the whole picture, and adds `pixels_mask`.
        trim_borders: find the black borders as `measure` does, and leave them out.
        clips: which frames of a video to take. With it, an animation counts as a video.
        dtype: torch.float32, float16 or bfloat16; torch.uint8 gives raw levels.
        normalize: (mean, std), each one number or three; None gives values from 0 to 1.
        background: the colour of bars and under transparent pixels.
    """
    options = Options(**checked_options({"size": size, "crop": crop, "flip": False, "captions": None, "clips": clips}))
    refuse_min_rows(size, "preprocess")
    if options.size is None:
        raise PacklakeError('preprocess needs a size, such as 512, "832x480" or packlake.Buckets(512).')
    pixel_format, colour = PixelFormat.of(checked_number_format(dtype, normalize)), checked_colour(background)
    name = "The file" if isinstance(file, bytes) else str(file)
    try:
        data = file if isinstance(file, bytes) else _bytes_of(file)
        trims = check_flag("trim_borders", trim_borders)
        return first_row(
            _batch_of(data, options.size, options.clips, pixel_format, colour, pads=crop == "pad", trims=trims)
        )
    except (BadSample, OSError) as error:
        raise PacklakeError(f"{name} cannot be used: {getattr(error, 'strerror', None) or error}.") from None


def _bytes_of(file: PathLike) -> Bytes:
    """Return a file's bytes. Those of a long video are read as they are needed."""
    from packlake._media.video import is_video

    filesystem, path = locate(file)
    size = os.path.getsize(path) if is_local(filesystem) else 0
    if size > HELD_BYTES and is_video((long_file := FileBytes(partial(read_local, path), size))[:1024]):
        return long_file
    return filesystem.cat_file(path)


def _batch_of(
    data: Bytes,
    size: Buckets | tuple[int, int],
    clips: Clips | None,
    pixel_format: PixelFormat,
    background: Colour,
    *,
    pads: bool,
    trims: bool,
) -> dict[str, Any]:
    """Plan a batch of one from the file itself, in place of a lake's row, then decode and finish it as any other."""
    from packlake._media import video
    from packlake._media.measures import measure_image, measure_video

    locators, windows, rate = blank_locators(None, 1), {}, 0.0
    if video.is_video(data[:1024]) or (clips and image_format(data[:]) and video.is_animated(data[:])):
        if clips is None:
            raise BadSample("it is a video, so say which frames to take, as in clips=packlake.Clips(33)")
        info = video.probe_video(data)
        index, rate = video.FrameIndex(info.frame_index), clip_rate(clips, info.fps)
        span = ClipSpan(clips, *_first_window(clips, info.frames, info.fps, info.duration), info.fps, info.duration)
        numbers = source_frames(*span[:4], index.seconds)
        windows[0] = VideoWindow(lambda offset, count: data[offset : offset + count], index, numbers)
        locators[["kind", "width", "height"]] = "video", info.width, info.height
        measured = measure_video(windows[0].read, index, info.width, info.height).borders if trims else Borders()
    else:
        numbers = np.zeros(1, np.int64)
        locators[["kind", "width", "height"]] = "image", *probe_image(data[:])[1:]
        measured = measure_image(data[:], *locators[["width", "height"]].item()).borders if trims else Borders()
    sizes, borders = np.stack([locators["width"], locators["height"]], axis=1), np.array([measured])
    inner = inner_sizes(sizes, borders)
    (width,), (height,) = assign_buckets(size, *inner.T)
    if not width:
        raise BadSample("it is smaller than every size, with upscale=False")
    crops = in_whole_pictures((fitting_crops if pads else covering_crops)(inner, (width, height)), sizes, borders)
    bars, levels = (width, height) - crops[:, 4:6], np.empty((1, 3, len(numbers), height, width), np.uint8)
    canvases = inside_bars(levels, crops, bars, background)
    image_bytes = b"" if windows else data[:]
    blobs = BlobBuffer(np.frombuffer(image_bytes, np.uint8), [0, len(image_bytes)], windows, {})
    decode(PictureField(locators, blobs, each_crop(crops, locators), background, canvases.__getitem__), CPU_DECODERS)
    if blobs.faults:
        raise blobs.faults[0]
    pixels = pixel_format.convert(torch.from_numpy(levels if clips else levels[:, :, 0]), 1)
    batch = {"pixels": pixels, "geometry": geometry_of(locators, crops, bars, numbers[:1], [rate] if clips else [])}
    if clips and (audio := clips._audio_format):
        batch |= collate_audio(
            [decode_clip_audio(windows[0], span, audio) if windows else torch.zeros(audio.channels, 0)]
        )
    return batch | {MASK_KEY: picture_masks(crops, bars, has_clips=bool(clips))} if pads else batch


def _first_window(clips: Clips, frames: int, fps: float, duration: float) -> tuple[int, int]:
    """Return the start and length of the first of a video's longest windows."""
    usable = available_frames(clips, np.array([frames]), np.array([fps]), np.array([duration]))
    windows = plan_windows(clips, usable)
    if not len(windows.video):
        raise BadSample(f'it gives {usable[0]} frames, and a clip needs {clips.frames[0]}; short="trim" accepts fewer')
    chosen = int(np.argmax(windows.length))
    start, length = int(windows.start[chosen]), int(windows.length[chosen])
    return (int(usable[0]) - length) // 2 if start == RANDOM_START else start, length
