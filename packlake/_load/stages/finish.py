"""The last stage of a batch: from uint8 to its number format, alike on the decoding threads and on a device."""

from __future__ import annotations

import copy
from collections.abc import Callable, MutableMapping, Sequence
from dataclasses import dataclass, fields, is_dataclass
from functools import partial
from itertools import product
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from packlake._lake.store.locators import Locators
from packlake._load.plan.number_format import NumberFormat
from packlake._plan.arrays import Ints
from packlake._plan.crop import Crops

Batch = dict[str, Any]

_PIECE_PIXELS = 1 << 16
_GEOMETRY = ("original_width", "original_height", "resized_width", "resized_height", "left", "top")
# numpy has no bfloat16, so a batch's memory holds both kinds of half as their 16 bits.
_STORAGE = {torch.uint8: np.uint8, torch.float32: np.float32, torch.float16: np.uint16, torch.bfloat16: np.uint16}


@dataclass(frozen=True)
class PixelFormat:
    """A `NumberFormat` that converts tensors: value = level · scale + shift per channel, computed in float32."""

    dtype: torch.dtype
    scale: tuple[float, ...] = (1 / 255,)
    shift: tuple[float, ...] = (0.0,)

    @classmethod
    def of(cls, numbers: NumberFormat) -> PixelFormat:
        """Return the format with torch's dtype in place of its name."""
        return cls(getattr(torch, numbers.dtype_name), numbers.scale, numbers.shift)

    @property
    def storage(self) -> np.dtype[Any]:
        """The NumPy dtype of a batch's memory."""
        return np.dtype(_STORAGE[self.dtype])

    def write(self, levels: NDArray[np.uint8], out: NDArray[Any]) -> None:
        """Convert (N, 3, T, H, W) into a `storage` array, in pieces that stay in the CPU's cache between the steps."""
        from_tensor, to_tensor = torch.from_numpy(levels), torch.from_numpy(out).view(self.dtype)
        count, _, frames, height, width = levels.shape
        step = max(1, _PIECE_PIXELS // (height * width))
        for first, frame in product(range(0, count, step), range(frames)):
            piece = slice(first, first + step), slice(None), frame
            self.convert(from_tensor[piece], 1, to_tensor[piece])

    def convert(self, levels: torch.Tensor, channel_axis: int, out: torch.Tensor | None = None) -> torch.Tensor:
        """Convert a uint8 tensor, on any device."""
        if self.dtype == torch.uint8:
            return levels
        values = out.copy_(levels) if out is not None and self.dtype == torch.float32 else levels.float()
        shape = (-1,) + (1,) * (levels.ndim - 1 - channel_axis % levels.ndim)
        for factors, apply in ((self.scale, values.mul_), (self.shift, values.add_)):
            if len(set(factors)) == 1:  # a number needs no copy to the device
                apply(factors[0])
            else:
                apply(
                    torch.tensor(factors, dtype=torch.float32, device="cpu")
                    .view(shape)
                    .to(levels.device, non_blocking=levels.is_cuda)
                )
        if out is None or out is values:
            return values.to(self.dtype)
        return out.copy_(values)


RAW = PixelFormat(torch.uint8)


class PictureFormats(NamedTuple):
    """The number formats of a batch's `pixels`, and of its columns of pictures."""

    pixels: PixelFormat
    columns: dict[str, PixelFormat]
    has_clips: bool

    def apply(self, batch: Batch) -> Batch:
        """Return a batch with those pictures converted that are still uint8, on whichever device they are."""

        def convert(pixel_format: PixelFormat, tensor: torch.Tensor) -> torch.Tensor:
            return pixel_format.convert(tensor, -4 if self.has_clips else -3) if tensor.dtype == torch.uint8 else tensor

        formats = self.columns | {"pixels": self.pixels}
        return {
            key: map_tensors(value, partial(convert, formats[key])) if key in formats else value
            for key, value in batch.items()
        }

    def of_one_dtype(self, name: str, values: list[Any]) -> list[Any]:
        """Return a column's values, converted now if some are uint8 and some are not, so that they can be stacked."""
        tensors = [tensor for value in values for tensor in (value if isinstance(value, list) else [value])]
        is_mixed = len({tensor.dtype for tensor in tensors if isinstance(tensor, torch.Tensor)}) > 1
        return self.apply({name: values})[name] if is_mixed else values


def map_tensors(value: Any, change: Callable[[torch.Tensor], torch.Tensor]) -> Any:
    """Return a value with each of its tensors changed, at any depth of lists, tuples, mappings and dataclasses."""
    if isinstance(value, torch.Tensor):
        return change(value)
    if isinstance(value, str | int):
        return value
    if isinstance(value, list | tuple):
        changed_items = [map_tensors(item, change) for item in value]
        return getattr(type(value), "_make", type(value))(changed_items)
    if isinstance(value, MutableMapping):  # a tokeniser's result is one
        changed = copy.copy(value)
        for key, item in value.items():
            changed[key] = map_tensors(item, change)
        return changed
    if is_dataclass(value) and not isinstance(value, type):
        value = copy.copy(value)
        for field in fields(value):
            object.__setattr__(value, field.name, map_tensors(getattr(value, field.name), change))  # it may be frozen
    return value


def geometry_of(
    originals: Locators, crops: Crops, bars: Ints, first_frames: Ints, rates: Sequence[float]
) -> dict[str, torch.Tensor]:
    """Return a batch's `geometry`. `rates` holds each clip's frames per second, and is empty without clips."""
    columns = originals["width"], originals["height"], *crops.T[:2], *(crops[:, 2:4] - bars // 2).T
    geometry = {name: np.array(column) for name, column in zip(_GEOMETRY, columns, strict=True)}
    geometry["flipped"] = crops[:, -1] != 0
    if rates:
        in_file = first_frames + originals["start_frame"].clip(min=0)
        geometry |= {"start_frame": in_file, "fps": np.array(rates, np.float32)}
    return {name: torch.from_numpy(column) for name, column in geometry.items()}


def first_row(batch: Batch) -> Batch:
    """Return a batch of one without its batch axis."""

    def first(value: Any) -> Any:
        return {key: first(inner) for key, inner in value.items()} if isinstance(value, dict) else value[0]

    return {key: value if key == "position" else first(value) for key, value in batch.items()}
