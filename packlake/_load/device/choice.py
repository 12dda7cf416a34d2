"""Checking a device, and choosing how much of a batch's work it gets."""

from __future__ import annotations

import os
from dataclasses import dataclass

import torch

from packlake._errors import PacklakeError, check_choice
from packlake._load.catalog.counts import count_kind
from packlake._load.decoders import nvdec, nvjpeg
from packlake._load.decoders.image import IMAGES_FOR_DEVICE
from packlake._load.plan.plan import Plan
from packlake._load.stages.decode import Decoder
from packlake._load.stages.pipeline import OutputSettings, Pipeline


def checked_device(device: str | int | torch.device) -> torch.device:
    """Return a device that exists. A bare "cuda" stays bare: trainers often choose the GPU later."""
    try:
        torch_device = torch.device("cuda", device) if isinstance(device, int) else torch.device(device)
    except (RuntimeError, TypeError):
        raise PacklakeError(f'{device!r} is not a device. Use a name such as "cpu", "cuda:1" or "mps".') from None
    backend = getattr(torch, torch_device.type, None)
    if torch_device.type != "cpu" and backend is not None and hasattr(backend, "is_available"):
        present = backend.device_count() if backend.is_available() else 0
        if (torch_device.index or 0) >= present:
            raise PacklakeError(
                f'There is no device "{torch_device}": this PyTorch finds {present} of the kind {torch_device.type}. '
                'Check the driver and the PyTorch build, or use device="cpu".'
            )
    return torch_device


@dataclass(frozen=True)
class DeviceChoice:
    """A Loader's `device`, and whether that `resizes` and `decodes` the pictures."""

    device: torch.device
    resizes: bool = False
    decodes: bool = False

    @classmethod
    def checked(
        cls,
        device: str | int | torch.device | None,
        resize: str | None,
        decode: str,
        plan: Plan,
        output: OutputSettings,
    ) -> DeviceChoice:
        """Return what a Loader's arguments ask for, as far as the device and the dataset allow it."""
        check_choice("decode", decode, ("cpu", "gpu"))
        check_choice("resize", resize := resize or decode, ("cpu", "gpu"))
        torch_device = checked_device("cpu" if device is None else device)
        if resize == "cpu" and decode == "gpu":
            raise PacklakeError('decode="gpu" leaves the pictures on the device, so it cannot go with resize="cpu".')
        if resize == "gpu" and device is None:
            raise PacklakeError('resize="gpu" and decode="gpu" need a device, such as device="cuda".')
        if resize == "gpu" and plan.reads_pixels and output.transform:
            raise PacklakeError(
                'A transform gets cropped pixels on the CPU, so it needs resize="cpu" and decode="cpu".'
            )
        is_interpreted = torch_device.type == "cpu" and os.environ.get("TRITON_INTERPRET") == "1"
        resizes = resize == "gpu" and plan.reads_pixels and (torch_device.type == "cuda" or is_interpreted)
        return cls(torch_device, resizes, resizes and decode == "gpu")

    def current_device(self) -> torch.device:
        """Return the device, with the GPU that is current in place of a bare "cuda"."""
        if self.device.type == "cuda" and self.device.index is None:
            return torch.device("cuda", torch.cuda.current_device())
        return self.device

    def pipeline(self, plan: Plan, output: OutputSettings) -> Pipeline:
        """Return the pipeline for this device, with the decoders that the plan's media need on it."""
        decoders: list[Decoder] = []
        if self.decodes and _holds(plan, "image"):
            nvjpeg.library()  # a missing extra shows now, and not at the first JPEG
            decoders.append(nvjpeg.NVJPEG)
        if self.decodes and plan.has_clips and _holds(plan, "video"):
            decoders.append(nvdec.nvdec_decoder(self.current_device().index or 0))
        if self.resizes:
            decoders.append(IMAGES_FOR_DEVICE)
        return Pipeline(plan, output, self.resizes or self.device.type != "cpu", tuple(decoders))


def _holds(plan: Plan, kind: str) -> bool:
    return any(count_kind(part.catalog.selection, "media", kind) for part in plan.parts)
