"""Tensors as files. They are stored as safetensors, and never as pickles."""

from __future__ import annotations

import io
import zipfile
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
import safetensors
import safetensors.numpy
from numpy.typing import NDArray

from packlake._errors import BadSample
from packlake._media.tensor_header import header_length

if TYPE_CHECKING:
    import torch

MAX_TENSOR_BYTES = 1 << 30

_NPY_SIGNATURE = b"\x93NUMPY"
_ZIP_SIGNATURE = b"PK\x03\x04"  # both .npz and .pth are zip files
_LONE_NAME = "value"


def is_tensor(data: bytes) -> bool:
    """Tell whether a file looks like a safetensors, .npy, .npz or .pth file."""
    is_safetensors = data[8:9] == b"{" and header_length(data) <= len(data)
    is_zipped = data.startswith(_ZIP_SIGNATURE) and (b".npy" in data[30:300] or b"data.pkl" in data[30:300])
    return is_safetensors or is_zipped or data.startswith(_NPY_SIGNATURE)


def to_safetensors(data: bytes) -> bytes:
    """Return a safetensors file as it is, or a .npy, .npz or .pth file converted. Raises `BadSample` for any other."""
    try:
        if data.startswith(_NPY_SIGNATURE):
            return encode_tensors(np.load(io.BytesIO(data), allow_pickle=False))
        if data.startswith(_ZIP_SIGNATURE):
            return _from_zip(data)
        if data[:1] == b"\x80" and not is_tensor(data):
            raise ValueError("it is a plain pickle, which is never opened; save it again with a current torch.save")
        if not safetensors.deserialize(data):
            raise ValueError("it holds no tensor")
        return data
    except Exception as error:
        raise BadSample(f"the tensor file cannot be read ({error})") from None


def encode_tensors(value: Any) -> bytes:
    """Return a safetensors file of a NumPy array or a torch tensor, or of dicts and lists of either."""
    by_name = dict(_leaves(value, ""))
    if not by_name:
        raise ValueError("it holds no tensor")
    if all(isinstance(tensor, np.ndarray) for tensor in by_name.values()):
        arrays = {name: array.astype(array.dtype.newbyteorder("<"), order="C") for name, array in by_name.items()}
        return safetensors.numpy.save(arrays)
    import torch
    from safetensors.torch import save

    tensors = {name: torch.as_tensor(tensor).detach().cpu() for name, tensor in by_name.items()}
    _check_size(sum(tensor.numel() * tensor.element_size() for tensor in tensors.values()))  # a view can be of any size
    return save({name: tensor.clone(memory_format=torch.contiguous_format) for name, tensor in tensors.items()})


def _leaves(value: Any, name: str) -> Iterator[tuple[str, Any]]:
    """Yield each tensor within dicts and lists, named by the keys that lead to it, joined with dots."""
    if isinstance(value, Mapping | list | tuple):
        for key, member in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _leaves(member, f"{name}.{key}" if name else str(key))
    elif hasattr(value, "shape") or isinstance(value, int | float):
        yield name or _LONE_NAME, value if hasattr(value, "shape") else np.asarray(value)
    elif value is not None:
        raise ValueError(f'its entry "{name or _LONE_NAME}" is a {type(value).__name__}, and not a tensor')


def _from_zip(data: bytes) -> bytes:
    """Convert a .npz or .pth file, without running any code that it may hold."""
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        members = archive.infolist()
    _check_size(sum(member.file_size for member in members))
    if all(member.filename.endswith(".npy") for member in members):
        with np.load(io.BytesIO(data), allow_pickle=False) as arrays:
            return encode_tensors(dict(arrays))
    import pickle

    import torch

    try:
        return encode_tensors(torch.load(io.BytesIO(data), map_location="cpu", weights_only=True))
    except pickle.UnpicklingError:
        raise ValueError("it holds Python objects, which are never unpickled; save the tensors alone") from None


def _check_size(size: int) -> None:
    if size > MAX_TENSOR_BYTES:
        raise ValueError(f"its tensors have {size >> 20:,} MiB, and the limit is {MAX_TENSOR_BYTES >> 20:,} MiB")


def decode_array(data: bytes) -> NDArray[Any]:
    """Return the only tensor of a file as a NumPy array, without importing torch."""
    try:
        (array,) = safetensors.numpy.load(data).values()
    except (safetensors.SafetensorError, ValueError, KeyError) as error:
        raise BadSample(f"the stored tensor cannot be read ({error})") from None
    return array


def decode_tensors(data: bytes) -> torch.Tensor | dict[str, torch.Tensor]:
    """Return the tensor of a safetensors file, or all of them by name if it holds several."""
    from safetensors.torch import load

    try:
        tensors = load(data)
    except safetensors.SafetensorError as error:
        raise BadSample(f"the stored tensor cannot be read ({error})") from None
    return next(iter(tensors.values())) if len(tensors) == 1 else dict(sorted(tensors.items()))
