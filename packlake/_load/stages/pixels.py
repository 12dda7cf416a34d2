"""From uint8 to the batch's number format, with the same result on the decoding threads and on a device."""

from __future__ import annotations

import numbers
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from packlake._errors import PacklakeError, check_choice

Batch = dict[str, Any]
Normalize = tuple[float | Sequence[float], float | Sequence[float]] | None

# numpy has no bfloat16 and is slow at float16: those are written as their 16 bits.
_STORAGE = {torch.uint8: np.uint8, torch.float32: np.float32, torch.float16: np.uint16, torch.bfloat16: np.uint16}


@dataclass(frozen=True)
class PixelFormat:
    """value = level · scale + shift per channel, computed in float32."""

    dtype: torch.dtype
    scale: tuple[float, ...] = (1 / 255,)
    shift: tuple[float, ...] = (0.0,)

    @classmethod
    def checked(cls, dtype: torch.dtype, normalize: Normalize) -> PixelFormat:
        check_choice("dtype", dtype, list(_STORAGE))
        if normalize is None:
            return cls(dtype)
        given = normalize if isinstance(normalize, tuple | list) and len(normalize) == 2 else ((), ())
        mean, std = ([value] * 3 if isinstance(value, numbers.Real) else value for value in given)
        try:
            both = np.array([mean, std], dtype=np.float64)
        except (TypeError, ValueError):
            both = np.empty(0)
        if both.shape != (2, 3) or not np.isfinite(both).all() or not (both[1] > 0).all():
            raise PacklakeError(
                f"normalize must be (mean, std), each one number or three, or None for 0 to 1; not {normalize!r}."
            )
        return cls(dtype, tuple((1 / (255 * both[1])).tolist()), tuple((-both[0] / both[1]).tolist()))

    @property
    def storage(self) -> np.dtype[Any]:
        return np.dtype(_STORAGE[self.dtype])

    def write(self, levels: NDArray[np.uint8], out: NDArray[Any]) -> None:
        """(C, H, W) into a `storage` array. In numpy, because torch would start a thread team per calling thread."""
        if self.dtype == torch.uint8:
            np.copyto(out, levels)
            return
        if levels.strides[-1] != 1:  # the loops below are several times faster over contiguous rows
            levels = np.ascontiguousarray(levels)
        if self.dtype == torch.float32:
            scale, shift = self._factors
            np.multiply(levels, scale, out=out)
            np.add(out, shift, out=out)
        else:
            for table, plane, target in zip(self._tables, levels, out, strict=False):
                np.take(table, plane, out=target, mode="wrap")

    def convert(self, levels: torch.Tensor, channel_axis: int) -> torch.Tensor:
        """A uint8 tensor, on any device."""
        if self.dtype == torch.uint8:
            return levels
        shape = (-1,) + (1,) * (-channel_axis - 1)
        values = levels.float()
        for factors, apply in ((self.scale, values.mul_), (self.shift, values.add_)):
            if len(set(factors)) == 1:  # a number needs no copy to the device
                apply(factors[0])
            else:
                apply(
                    torch.tensor(factors, dtype=torch.float32)
                    .view(shape)
                    .to(levels.device, non_blocking=levels.is_cuda)
                )
        return values.to(self.dtype)

    @cached_property
    def _factors(self) -> NDArray[np.float32]:
        return np.array([self.scale, self.shift], dtype=np.float32)[:, :, None, None]

    @cached_property
    def _tables(self) -> NDArray[np.uint16]:
        levels = torch.arange(256, dtype=torch.uint8).expand(3, 256)
        return self.convert(levels, -2).contiguous().view(torch.uint16).numpy()


RAW = PixelFormat(torch.uint8)


class Conversion(NamedTuple):
    """The formats of a batch's pictures."""

    pixels: PixelFormat
    columns: dict[str, PixelFormat]
    has_clips: bool

    def apply(self, batch: Batch) -> Batch:
        """Convert those that are still uint8, on whichever device they are."""

        def convert(form: PixelFormat, tensor: torch.Tensor) -> torch.Tensor:
            return form.convert(tensor, -4 if self.has_clips else -3) if tensor.dtype == torch.uint8 else tensor

        forms = self.columns | {"pixels": self.pixels}
        return {key: map_tensors(v, partial(convert, forms[key])) if key in forms else v for key, v in batch.items()}


def map_tensors(value: Any, change: Callable[[torch.Tensor], torch.Tensor]) -> Any:
    if isinstance(value, dict):
        return {key: map_tensors(entry, change) for key, entry in value.items()}
    if isinstance(value, list):
        return [map_tensors(entry, change) for entry in value]
    return change(value) if isinstance(value, torch.Tensor) else value
