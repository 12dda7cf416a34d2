"""JPEG decoding, resizing, cropping and flipping as tensor code, for any device."""

from __future__ import annotations

import io
import logging
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from typing import cast

import numpy as np
import torch
from PIL import Image

from packlake._errors import PacklakeError
from packlake._media.image import decode_image, probe_image
from packlake._media.orientation import STEPS
from packlake._media.resample import resize_tensor
from packlake._media.unresized import Unresized
from packlake._plan.crop import cover

# A clip is resized a few frames at a time, since its float32 copy is four times its size.
_FRAMES_AT_ONCE = 8
# JPEGs are decoded at full size, so a batch of large ones goes in several calls.
_PIXELS_AT_ONCE = 128_000_000
_log = logging.getLogger("packlake")

Upload = Callable[[torch.Tensor], torch.Tensor]
DecodeJpegs = Callable[[list[torch.Tensor], torch.device], list[torch.Tensor]]


def resize_batch(
    pictures: Sequence[Unresized], shape: Sequence[int], device: torch.device, upload: Upload
) -> torch.Tensor:
    """uint8 of `shape`, which is (B, 3, T, H, W)."""
    out = torch.empty(tuple(shape), dtype=torch.uint8, device=device)
    groups = _in_groups([picture for picture in pictures if isinstance(picture.content, bytearray)])
    decoded = (image for files in groups for image in _decode_jpegs(files, device, upload))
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


def _in_groups(pictures: Sequence[Unresized]) -> Iterator[list[bytearray]]:
    files, pixels = list[bytearray](), 0
    for picture in pictures:
        files.append(cast(bytearray, picture.content))
        pixels += picture.across.source.stop * picture.down.source.stop
        if pixels >= _PIXELS_AT_ONCE or picture is pictures[-1]:
            yield files
            files, pixels = [], 0


def _decode_jpegs(files: Sequence[bytearray], device: torch.device, upload: Upload) -> list[torch.Tensor]:
    """(3, H, W) each. One member that the decoder refuses fails the call, so halve until it stands alone."""
    decode = jpeg_decoder(device)
    try:
        return _run(decode, files, device)
    except torch.OutOfMemoryError:
        raise
    except RuntimeError as error:
        if len(files) > 1:
            halves = files[: len(files) // 2], files[len(files) // 2 :]
            return [image for half in halves for image in _decode_jpegs(half, device, upload)]
        _log.info("The device's decoder refused a JPEG, which is decoded on the CPU instead: %s", error)
    data = bytes(files[0])
    size = probe_image(data)[1:]
    pixels = decode_image(data, cover(size, *size))
    return [upload(torch.from_numpy(np.array(pixels))).permute(2, 0, 1)]


def _run(decode: DecodeJpegs, files: Sequence[bytearray], device: torch.device) -> list[torch.Tensor]:
    if device.type == "cuda":
        # nvJPEG writes its output from a stream of its own, into memory that the allocator hands out for this one.
        # Kernels queued here may still be reading that memory's last tenant, so they have to finish first.
        torch.cuda.current_stream(device).synchronize()
    return decode([torch.frombuffer(file, dtype=torch.uint8) for file in files], device)


@cache
def jpeg_decoder(device: torch.device) -> DecodeJpegs:
    """The first that decodes a sound file: one built without nvJPEG must not pass for one that refuses every file."""
    sound, complaints = io.BytesIO(), []
    Image.new("RGB", (64, 64)).save(sound, "jpeg")
    for decode in (torchcodec, torchvision):
        try:
            _run(decode, [bytearray(sound.getvalue())], device)
            return decode
        except (ImportError, OSError, RuntimeError) as error:
            complaints.append(f"{decode.__name__}: {error}")
    raise PacklakeError(f'JPEGs cannot be decoded on {device} ({"; ".join(complaints)}). Use decode="cpu".')


def torchcodec(files: list[torch.Tensor], device: torch.device) -> list[torch.Tensor]:
    from torchcodec.decoders import decode_jpeg

    return decode_jpeg(files, mode="RGB", device=device)


def torchvision(files: list[torch.Tensor], device: torch.device) -> list[torch.Tensor]:
    from torchvision.io import ImageReadMode, decode_jpeg

    return decode_jpeg(files, ImageReadMode.RGB, device)
