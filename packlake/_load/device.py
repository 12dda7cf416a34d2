"""Getting a raw batch onto the device. Pictures cross as uint8, a quarter of the bytes of float32."""

from __future__ import annotations

import torch

from packlake._errors import PacklakeError
from packlake._load.batch import Batch, map_tensors


def checked_device(device: str | int | torch.device | None) -> torch.device | None:
    """None for the CPU. A bare "cuda" stays bare: trainers often choose the GPU after the loader is built."""
    try:
        found = torch.device("cpu" if device is None else device)
    except (RuntimeError, TypeError):
        raise PacklakeError(
            f'{device!r} is not a device. Use a name such as "cpu", "cuda", "cuda:1" or "mps".'
        ) from None
    backend = getattr(torch, found.type, None)
    if found.type != "cpu" and backend is not None and hasattr(backend, "is_available"):
        present = backend.device_count() if backend.is_available() else 0
        if (found.index or 0) >= present:
            raise PacklakeError(
                f'There is no device "{found}": this PyTorch finds {present} of the kind {found.type}. '
                'Check the driver and the PyTorch build, or use device="cpu".'
            )
    return None if found.type == "cpu" else found


class Transfer:
    def __init__(self, device: torch.device) -> None:
        self._is_cuda = device.type == "cuda"
        self._device = (
            torch.device("cuda", torch.cuda.current_device()) if self._is_cuda and device.index is None else device
        )

    def move(self, batch: Batch) -> Batch:
        def move(tensor: torch.Tensor) -> torch.Tensor:
            # torch reuses pinned blocks, and holds each back until its copy has finished.
            return tensor.pin_memory().to(self._device, non_blocking=True) if self._is_cuda else tensor.to(self._device)

        return map_tensors(batch, move)
