"""From pictures of any size in a device's memory to a batch's `pixels`, in two launches."""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from packlake._load.device.parcel import Parcels, PictureForm
from packlake._load.stages.finish import PixelFormat
from packlake._plan.arrays import Floats, Ints
from packlake._plan.crop import corners_in_outputs

TILE = {"ROWS": 8, "COLUMNS": 128}
"""The pixels that one program of a kernel makes."""
_launching = threading.Lock()  # neither Triton's first compilation nor its interpreter may run twice at once


def resize_into(
    out: torch.Tensor,
    memory: torch.Tensor,
    records: NDArray[Any],
    parcels: Parcels,
    pixel_format: PixelFormat,
    upload: Callable[[torch.Tensor], torch.Tensor],
) -> None:
    """Fill these pictures' crops in `out`, which is a batch's flat memory, from the bytes in `memory`."""
    from packlake._load.device import kernels  # Triton comes only with the builds of torch that have a use for it

    crops, bars = parcels.crops[records["row"]], parcels.bars[records["row"]]
    row_starts, frames, out_heights, out_widths = parcels.layout.places()[records["row"]].T
    (lefts, tops), (widths, heights) = corners_in_outputs(crops, bars).T, crops[:, 4:6].T
    starts, frame_bytes, strides, sizes, extents = _planes(records, frames[:, None])
    swap, reverse = records["turn"][:, None, :1], records["turn"][:, None, 1:]
    strides, sizes, extents = (np.where(swap, pairs[..., ::-1], pairs) for pairs in (strides, sizes, extents))
    unchanged = crops[:, [4, 5, 2, 3, 4, 5, 6]] * (1, 1, 0, 0, 1, 1, 0)
    crops = np.where((records["kind"] == PictureForm.FINISHED)[:, None], unchanged, crops)

    # (N, 3, 2): where each plane's first output pixel begins, and how far apart they are, across and down
    steps = extents / crops[:, None, :2]
    origins = steps * crops[:, None, 2:4]
    flip = crops[:, None, 6:] * (1, 0) != 0
    origins, steps = np.where(flip, origins + steps * widths[:, None, None], origins), np.where(flip, -steps, steps)
    origins, steps = np.where(reverse, extents - origins, origins), np.where(reverse, -steps, steps)

    # (N, 3): the columns that the filter reaches
    ends, reach = origins[..., 0] + steps[..., 0] * widths[:, None], 2 * np.maximum(np.abs(steps[..., 0]), 1) + 1
    first = np.maximum(np.minimum(origins[..., 0], ends) - reach, 0).astype(np.int64)
    columns = np.minimum(np.maximum(origins[..., 0], ends) + reach + 1, sizes[..., 0]).astype(np.int64) - first
    origins[..., 0] -= first

    owners = np.arange(len(records)).repeat(frames)  # of each frame
    numbers = np.arange(len(owners)) - (frames.cumsum() - frames)[owners]
    # Per frame and plane: its first byte, its strides across and down, its columns and rows, its place in `middle`
    # and its rows there; and its origins and steps.
    layouts = np.empty((len(owners), 3, 7), np.int64)
    layouts[..., 0] = (starts + first * strides[..., 0])[owners] + (frame_bytes[owners] * numbers)[:, None]
    layouts[..., 1:5], layouts[..., 6] = np.dstack([strides, columns, sizes[..., 1]])[owners], heights[owners, None]
    middle_bytes = layouts[..., 3] * layouts[..., 6]
    layouts[..., 5] = middle_bytes.cumsum().reshape(middle_bytes.shape) - middle_bytes
    grids, colours = (
        table[owners].astype(np.float32) for table in (np.dstack([origins, steps]), _colours(records, pixel_format))
    )
    # Per frame: the place of its crop in `out`, the strides from row to row and from channel to channel, and its size.
    areas = out_heights * out_widths
    targets = np.column_stack([row_starts + tops * out_widths + lefts, out_widths, frames * areas, widths, heights])
    targets = targets[owners]
    targets[:, 0] += numbers * areas[owners]

    tables = [upload(torch.from_numpy(np.ascontiguousarray(table))) for table in (layouts, grids, targets, colours)]
    middle = torch.empty(int(middle_bytes.sum()), dtype=torch.uint8, device=out.device)
    tiles_down, across = -(-int(heights.max()) // TILE["ROWS"]), TILE["COLUMNS"]
    down_grid = len(owners) * 3, tiles_down, -(-int(columns.max()) // across)
    across_grid = len(owners), tiles_down, -(-int(widths.max()) // across)
    with _launching:
        kernels.resize_down[down_grid](memory, middle, *tables[:2], **TILE)
        kernels.resize_across[across_grid](middle, out, *tables, **TILE)


def _planes(records: NDArray[Any], frames: Ints) -> tuple[Ints, Ints, Ints, Ints, Floats]:
    """Return how the pictures lie in memory, in their stored axes.

    That is each plane's first byte (N, 3), the bytes from frame to frame (N,), and each plane's strides, size and
    extent (N, 3, 2).
    """
    is_planar, is_nv12 = (records["kind"][:, None] == kind for kind in (PictureForm.FINISHED, PictureForm.VIDEO))
    width, area, plane = records["size"][:, :1], records["size"].prod(axis=1, keepdims=True), np.arange(3)
    halving = np.where(is_nv12 & (plane > 0), 2, 1)
    starts = np.where(is_planar, plane * frames * area, np.where(is_nv12, (plane > 0) * (area + plane - 1), plane))
    across = np.where(is_planar | is_nv12, halving, 3)
    strides = np.dstack([across, across * width // halving])
    frame_bytes = np.where(is_nv12, area * 3 // 2, area)[:, 0]
    sizes, extents = records["size"][:, None] // halving[..., None], records["extent"][:, None] / halving[..., None]
    return records["at"][:, None] + starts, frame_bytes, strides, sizes, extents


def _colours(records: NDArray[Any], pixel_format: PixelFormat) -> Floats:
    """Return (N, 3, 6): for red, green and blue the shares of the three planes, an offset, the scale and the shift."""
    colours = np.zeros((len(records), 3, 6))
    colours[..., :3] = np.eye(3)
    colours[..., 4], colours[..., 5] = (
        (1, 0) if pixel_format.dtype == torch.uint8 else (pixel_format.scale, pixel_format.shift)
    )
    for number in np.flatnonzero(records["kind"] == PictureForm.VIDEO).tolist():
        red, blue, full_range = records["matrix"][number].tolist()
        luma = np.array([red, 1 - red - blue, blue])
        to_yuv = np.array([luma, ((0, 0, 1) - luma) / (2 - 2 * blue), ((1, 0, 0) - luma) / (2 - 2 * red)])
        to_rgb = np.linalg.inv(to_yuv) * (1 if full_range else (255 / 219, 255 / 224, 255 / 224))
        colours[number, :, :3], colours[number, :, 3] = to_rgb, -to_rgb @ (0 if full_range else 16, 128, 128)
    return colours
