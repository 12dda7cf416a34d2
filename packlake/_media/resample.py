"""Antialiased bicubic resizing of just the part of a picture that a crop keeps."""

from __future__ import annotations

from functools import cache

import numpy as np
from numpy.typing import NDArray

from packlake._media.geometry import AxisCrop, AxisResize, resize_for_torch

Pixels = NDArray[np.uint8]


def resample(pixels: Pixels, across: AxisCrop, down: AxisCrop) -> Pixels:
    """Resize and crop (H, W, C) pixels to (down.length, across.length, C). The result may be a view."""
    columns, rows = resize_for_torch(across, pixels.shape[1]), resize_for_torch(down, pixels.shape[0])
    pixels = pixels[rows.source]
    if _rows_first_pays(pixels, columns, rows):
        # In this direction any four bytes of a row can pass for a pixel.
        quads = pixels.reshape(len(pixels), -1, 4)
        pixels = _resize(quads, AxisResize.unscaled(quads.shape[1]), rows).reshape(-1, *pixels.shape[1:])[rows.kept]
        rows = AxisResize.unscaled(down.length)
    pixels = pixels[:, columns.source]
    if columns.scale != 1 or rows.scale != 1:
        pixels = _resize(pixels, columns, rows)
    return pixels[rows.kept, columns.kept]


def _rows_first_pays(pixels: Pixels, across: AxisResize, down: AxisResize) -> bool:
    """Tell whether resizing down the picture first, and only then across it, is quicker.

    The x86 kernel widens each pixel to four bytes and works across first, which is the dearer direction. Going down
    first, over whole rows as they lie, needs no copy and leaves it fewer rows to widen.
    """
    _, width, channels = pixels.shape
    return (
        down.scale < 0.8
        and across.source.stop - across.source.start > 0.6 * width
        and width * channels % 4 == 0
        and pixels.flags.c_contiguous
        and _has_four_channel_kernel()
    )


def _resize(pixels: Pixels, across: AxisResize, down: AxisResize) -> Pixels:
    import torch  # here, so that probing works without it

    # The batch axis is added in torch: numpy's has a stride of 0, which hides that the channels come last.
    source = torch.from_numpy(np.require(pixels, requirements=["C", "W"]))[None].permute(0, 3, 1, 2)
    # This is interpolate(mode="bicubic", antialias=True), which takes an output size or scales but not both.
    resized = torch.ops.aten._upsample_bicubic2d_aa.default(
        source, [down.length, across.length], False, down.scale, across.scale
    )
    return resized.numpy()[0].transpose(1, 2, 0)


@cache
def _has_four_channel_kernel() -> bool:
    import torch

    return torch.backends.cpu.get_cpu_capability().startswith("AVX")
