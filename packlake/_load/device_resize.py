"""JPEG decoding, resizing, cropping and flipping as tensor code, for any device."""

from __future__ import annotations

import io
import warnings
from collections.abc import Callable, Sequence
from functools import cache

import numpy as np
import torch
from PIL import Image

from packlake._media.orientation import STEPS
from packlake._media.resample import resize_tensor
from packlake._media.unresized import Unresized

# A clip is resized a few frames at a time, since its float32 copy is four times its size.
_FRAMES_AT_ONCE = 8

Upload = Callable[[torch.Tensor], torch.Tensor]
DecodeJpegs = Callable[[list[torch.Tensor], torch.device], list[torch.Tensor]]


def resize_batch(
    pictures: Sequence[Unresized], shape: Sequence[int], device: torch.device, upload: Upload
) -> torch.Tensor:
    """uint8 of `shape`, which is (B, 3, T, H, W)."""
    out = torch.empty(tuple(shape), dtype=torch.uint8, device=device)
    files = [picture.content for picture in pictures if isinstance(picture.content, bytearray)]
    decoded = iter(_decode_jpegs(files, device, upload))
    for picture, target in zip(pictures, out, strict=True):
        if isinstance(picture.content, bytearray):
            frames = next(decoded)[None, :, picture.down.source, picture.across.source]
        else:
            frames = upload(torch.from_numpy(picture.content)).permute(0, 3, 1, 2)
        for first in range(0, len(frames), _FRAMES_AT_ONCE):
            some = slice(first, first + _FRAMES_AT_ONCE)
            target[:, some] = _resize(frames[some], picture).transpose(0, 1)
    return out


def _resize(frames: torch.Tensor, picture: Unresized) -> torch.Tensor:
    """(T, 3, H, W), rounded to whole levels as on the CPU."""
    _, across, down, orientation, flipped = picture
    if across.scale != 1 or down.scale != 1:
        frames = resize_tensor(frames.float(), across, down).round_().clamp_(0, 255)
    frames = frames[:, :, down.kept, across.kept]
    swap, mirror, upend = STEPS[orientation]
    if swap:
        frames = frames.transpose(2, 3)
    axes = [axis for axis, reverse in ((2, upend), (3, mirror != flipped)) if reverse]
    return frames.flip(axes) if axes else frames


def _decode_jpegs(files: Sequence[bytearray], device: torch.device, upload: Upload) -> list[torch.Tensor]:
    """(3, H, W) each. One member that the decoder refuses fails the call, so halve until it stands alone."""
    if not files:
        return []
    if device.type == "cuda":
        # nvJPEG writes its output from a stream of its own, into memory that the allocator hands out for this one.
        # Kernels queued here may still be reading that memory's last tenant, so they have to finish first.
        torch.cuda.current_stream(device).synchronize()
    try:
        return jpeg_decoder()([torch.frombuffer(file, dtype=torch.uint8) for file in files], device)
    except torch.OutOfMemoryError:
        raise
    except RuntimeError:
        if len(files) > 1:
            halves = files[: len(files) // 2], files[len(files) // 2 :]
            return [image for half in halves for image in _decode_jpegs(half, device, upload)]
    with Image.open(io.BytesIO(files[0])) as image:
        return [upload(torch.from_numpy(np.array(image.convert("RGB")))).permute(2, 0, 1)]


@cache
def jpeg_decoder() -> DecodeJpegs:
    try:
        from torchcodec.decoders import decode_jpeg

        return lambda files, device: decode_jpeg(files, mode="RGB", device=device)
    except (ImportError, OSError, RuntimeError):  # absent, older than its image decoders, or built for another torch
        from torchvision.io import ImageReadMode
        from torchvision.io import decode_jpeg as decode

        # It asks for torchcodec on every call.
        warnings.filterwarnings("ignore", category=DeprecationWarning, module="torchvision.io.image")
        return lambda files, device: decode(files, ImageReadMode.RGB, device)
