"""Filling the bars around a picture that is smaller than its output, for `crop="pad"`."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from packlake._plan.arrays import Ints
from packlake._plan.crop import Crops, corners_in_outputs


def inside_bars(outputs: Iterable[NDArray[Any]], crops: Crops, bars: Ints, fill: Sequence[int]) -> list[NDArray[Any]]:
    """Fill the (C, T, H, W) outputs that have bars with a value for each channel, and return the pictures' views."""
    views = []
    boxes = np.hstack([corners_in_outputs(crops, bars), crops[:, 4:6]]).tolist()
    for output, (left, top, width, height) in zip(outputs, boxes, strict=True):
        if output.shape[2:] != (height, width):
            for channel, value in zip(output, fill, strict=True):
                channel.fill(value)
        views.append(output[:, :, top : top + height, left : left + width])
    return views


def with_bars(picture: NDArray[Any], crops: Crops, bars: Ints, fill: Sequence[int]) -> NDArray[Any]:
    """Return a (C, T, H, W) picture within its bars. `crops` and `bars` have one row."""
    width, height = (crops[0, 4:6] + bars[0]).tolist()
    output = np.empty((*picture.shape[:2], height, width), picture.dtype)
    inside_bars([output], crops, bars, fill)[0][:] = picture
    return output


def picture_masks(crops: Crops, bars: Ints, *, has_clips: bool) -> list[torch.Tensor]:
    """Return for each sample a mask of one channel, and with clips of one frame, that is False on its bars."""
    masks = [np.empty((1, 1, height, width), bool) for width, height in (crops[:, 4:6] + bars).tolist()]
    for inside in inside_bars(masks, crops, bars, [False]):
        inside[:] = True
    return [torch.from_numpy(mask if has_clips else mask[0]) for mask in masks]
