"""Tensors, stored as safetensors and never as pickles."""

from __future__ import annotations

import io
from typing import TYPE_CHECKING

import numpy as np
import safetensors
import safetensors.numpy

from packlake._errors import BadSample

if TYPE_CHECKING:
    import torch

_NPY_SIGNATURE = b"\x93NUMPY"
_LONE_NAME = "value"


def is_tensor(data: bytes) -> bool:
    return data.startswith(_NPY_SIGNATURE) or (data[8:9] == b"{" and int.from_bytes(data[:8], "little") <= len(data))


def to_safetensors(data: bytes) -> bytes:
    """A safetensors file as it is, or a .npy file converted."""
    try:
        if not data.startswith(_NPY_SIGNATURE):
            if not safetensors.deserialize(data):
                raise ValueError("it holds no tensor")
            return data
        array = np.load(io.BytesIO(data), allow_pickle=False)
        return safetensors.numpy.save({_LONE_NAME: array.astype(array.dtype.newbyteorder("<"), order="C")})
    except Exception as error:
        raise BadSample(f"the tensor file cannot be read ({error})") from None


def decode_tensors(data: bytes) -> torch.Tensor | dict[str, torch.Tensor]:
    """The file's tensor, or all of them by name if it holds several."""
    from safetensors.torch import load

    try:
        tensors = load(data)
    except safetensors.SafetensorError as error:
        raise BadSample(f"the stored tensor cannot be read ({error})") from None
    return next(iter(tensors.values())) if len(tensors) == 1 else dict(sorted(tensors.items()))
