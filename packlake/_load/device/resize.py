"""From pictures of any size in a device's memory to a batch's `pixels`, in two launches."""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from packlake._load.device.parcel import Kind
from packlake._load.stages.finish import PixelFormat
from packlake._plan.buckets import Ints
from packlake._plan.clips import Floats
from packlake._plan.crop import Crops

TILE = {"ROWS": 8, "COLUMNS": 128}
"""The pixels that one program of a kernel makes."""
_launching = threading.Lock()  # neither Triton's first compilation nor its interpreter may run twice at once


def resize_into(
    out: torch.Tensor,
    memory: torch.Tensor,
    sources: NDArray[Any],
    crops: Crops,
    form: PixelFormat,
    upload: Callable[[torch.Tensor], torch.Tensor],
) -> None:
    """Fill the sources' rows of `out`, which is (B, 3, T, H, W), from the bytes in `memory`."""
    from packlake._load.device import kernels  # Triton comes only with the builds of torch that have a use for it

    (_, _, frames, height, width), count = out.shape, len(sources)
    starts, frame_bytes, strides, sizes, extents = _planes(sources, frames)
    swap, reverse = sources["turn"][:, None, :1], sources["turn"][:, None, 1:]
    strides, sizes, extents = (np.where(swap, pairs[..., ::-1], pairs) for pairs in (strides, sizes, extents))
    crops = np.where((sources["kind"] == Kind.FINISHED)[:, None], (width, height, 0, 0, width, height, 0), crops)

    # (N, 3, 2): where each plane's first output pixel begins, and how far apart they are, across and down
    steps = extents / crops[:, None, :2]
    origins = steps * crops[:, None, 2:4]
    flip = crops[:, None, 6:] * (1, 0) != 0
    origins, steps = np.where(flip, origins + steps * width, origins), np.where(flip, -steps, steps)
    origins, steps = np.where(reverse, extents - origins, origins), np.where(reverse, -steps, steps)

    # (N, 3): the columns that the filter reaches
    ends, reach = origins[..., 0] + steps[..., 0] * width, 2 * np.maximum(np.abs(steps[..., 0]), 1) + 1
    first = np.maximum(np.minimum(origins[..., 0], ends) - reach, 0).astype(np.int64)
    columns = np.minimum(np.maximum(origins[..., 0], ends) + reach + 1, sizes[..., 0]).astype(np.int64) - first
    origins[..., 0] -= first

    # Per source, frame and plane: its first byte, its strides across and down, its columns and rows, and its place
    # in `middle`; and its origins and steps.
    layouts = np.empty((count, frames, 3, 6), np.int64)
    layouts[..., 0] = (starts + first * strides[..., 0])[:, None] + frame_bytes[:, None, None] * np.arange(frames)[
        :, None
    ]
    layouts[..., 1:5] = np.dstack([strides, columns, sizes[..., 1]])[:, None]
    middle_bytes = layouts[..., 3] * height
    layouts[..., 5] = middle_bytes.cumsum().reshape(middle_bytes.shape) - middle_bytes
    grids = np.dstack([origins, steps])[:, None].repeat(frames, 1).astype(np.float32)
    colours = _colours(sources, form)[:, None].repeat(frames, 1).astype(np.float32)
    targets = (sources["row"][:, None] * 3 * frames + np.arange(frames)) * height * width

    tables = [upload(torch.from_numpy(table)) for table in (layouts, grids, targets, colours)]
    middle = torch.empty(int(middle_bytes.sum()), dtype=torch.uint8, device=out.device)
    tiles_down, across = -(-height // TILE["ROWS"]), TILE["COLUMNS"]
    down_grid = count * frames * 3, tiles_down, -(-int(columns.max()) // across)
    across_grid = count * frames, tiles_down, -(-width // across)
    with _launching:
        kernels.resize_down[down_grid](memory, middle, *tables[:2], height, **TILE)
        kernels.resize_across[across_grid](middle, out, *tables, height, width, frames * height * width, **TILE)


def _planes(sources: NDArray[Any], frames: int) -> tuple[Ints, Ints, Ints, Ints, Floats]:
    """Return how the sources lie in memory, in their stored axes.

    That is each plane's first byte (N, 3), the bytes from frame to frame (N,), and each plane's strides, size and
    extent (N, 3, 2).
    """
    is_planar, is_nv12 = (sources["kind"][:, None] == kind for kind in (Kind.FINISHED, Kind.VIDEO))
    width, area, plane = sources["size"][:, :1], sources["size"].prod(axis=1, keepdims=True), np.arange(3)
    halving = np.where(is_nv12 & (plane > 0), 2, 1)
    starts = np.where(is_planar, plane * frames * area, np.where(is_nv12, (plane > 0) * (area + plane - 1), plane))
    across = np.where(is_planar | is_nv12, halving, 3)
    strides = np.dstack([across, across * width // halving])
    frame_bytes = np.where(is_nv12, area * 3 // 2, area)[:, 0]
    sizes, extents = sources["size"][:, None] // halving[..., None], sources["extent"][:, None] / halving[..., None]
    return sources["at"][:, None] + starts, frame_bytes, strides, sizes, extents


def _colours(sources: NDArray[Any], form: PixelFormat) -> Floats:
    """Return (N, 3, 6): for red, green and blue the shares of the three planes, an offset, and `form`'s two factors."""
    colours = np.zeros((len(sources), 3, 6))
    colours[..., :3] = np.eye(3)
    colours[..., 4], colours[..., 5] = (1, 0) if form.dtype == torch.uint8 else (form.scale, form.shift)
    for number in np.flatnonzero(sources["kind"] == Kind.VIDEO).tolist():
        red, blue, full_range = sources["matrix"][number].tolist()
        luma = np.array([red, 1 - red - blue, blue])
        to_yuv = np.array([luma, ((0, 0, 1) - luma) / (2 - 2 * blue), ((1, 0, 0) - luma) / (2 - 2 * red)])
        to_rgb = np.linalg.inv(to_yuv) * (1 if full_range else (255 / 219, 255 / 224, 255 / 224))
        colours[number, :, :3], colours[number, :, 3] = to_rgb, -to_rgb @ (0 if full_range else 16, 128, 128)
    return colours
