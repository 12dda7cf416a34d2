"""Finishing a raw batch on the device. Pictures cross as uint8, a quarter of the bytes of float32.

Nothing here needs the lake's libraries, so `tools/gpu_check.py` can run it on a bare GPU machine.
"""

from __future__ import annotations

from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from packlake._errors import PacklakeError
from packlake._load.decoders.device_resize import resize_batch
from packlake._load.stages.pixels import Batch, Conversion, map_tensors
from packlake._media.unresized import Unresized


class UnresizedBatch(NamedTuple):
    """Stands in for `pixels` until the device has made them."""

    pictures: list[Unresized]
    shape: tuple[int, ...]
    """(B, 3, T, H, W)."""


def checked_device(device: str | int | torch.device) -> torch.device:
    """A bare "cuda" stays bare: trainers often choose the GPU after the loader is built."""
    try:
        found = torch.device("cuda", device) if isinstance(device, int) else torch.device(device)
    except (RuntimeError, TypeError):
        raise PacklakeError(f'{device!r} is not a device. Use a name such as "cpu", "cuda:1" or "mps".') from None
    backend = getattr(torch, found.type, None)
    if found.type != "cpu" and backend is not None and hasattr(backend, "is_available"):
        present = backend.device_count() if backend.is_available() else 0
        if (found.index or 0) >= present:
            raise PacklakeError(
                f'There is no device "{found}": this PyTorch finds {present} of the kind {found.type}. '
                'Check the driver and the PyTorch build, or use device="cpu".'
            )
    return found


class DeviceStage:
    """`run` works on a stream and a thread of its own; `hand_over` gives its result to the training thread."""

    def __init__(self, device: torch.device, conversion: Conversion) -> None:
        self._conversion, self._stream = conversion, None
        if device.type == "cuda":
            device = torch.device("cuda", torch.cuda.current_device() if device.index is None else device.index)
            self._stream = torch.cuda.Stream(device)
        self._device = device

    def new_block(self, size: int) -> NDArray[np.uint8]:
        """Host memory for pixels, pinned where that lets the copy run beside the training's kernels."""
        if self._stream is None:
            return np.empty(size, dtype=np.uint8)
        with torch.cuda.device(self._device):  # or this thread would open a context on GPU 0
            return torch.empty(size, dtype=torch.uint8, pin_memory=True).numpy()

    def run(self, batch: Batch) -> tuple[Batch, torch.cuda.Event | None]:
        with self._on_device(), torch.cuda.stream(self._stream) if self._stream else nullcontext():
            moved = map_tensors(batch, self._upload)
            if isinstance(pending := batch.get("pixels"), UnresizedBatch):
                pixels = resize_batch(pending.pictures, pending.shape, self._device, self._upload)
                moved["pixels"] = pixels if self._conversion.has_clips else pixels[:, :, 0]
            moved = self._conversion.apply(moved)
            if self._stream is None:
                return moved, None
            done = torch.cuda.Event(blocking=True)  # waiting for it sleeps, and leaves the core to the decoders
            done.record(self._stream)
            done.synchronize()  # only now may the caller let go of `batch`, whose host memory is then reused
        return moved, done

    def hand_over(self, batch: Batch, done: torch.cuda.Event | None) -> Batch:
        if done is None:
            return batch
        stream = torch.cuda.current_stream(self._device)
        stream.wait_event(done)

        def claim(tensor: torch.Tensor) -> torch.Tensor:
            tensor.record_stream(stream)  # once freed, it is not reused before the kernels queued on it have run
            return tensor

        return map_tensors(batch, claim)

    def _on_device(self) -> AbstractContextManager[Any]:
        return torch.cuda.device(self._device) if self._stream else nullcontext()

    def _upload(self, tensor: torch.Tensor) -> torch.Tensor:
        if self._stream is None:
            return tensor.to(self._device)
        return tensor.pin_memory().to(self._device, non_blocking=True)  # pin_memory returns a pinned tensor as it is
