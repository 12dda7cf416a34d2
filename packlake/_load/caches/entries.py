"""The entries of a cache, each a safetensors file: writing one, and putting many into a batch."""

from __future__ import annotations

import json
import math
from collections.abc import Collection, Mapping, Sequence
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
import torch

from packlake._errors import PacklakeError, listed
from packlake._lake.derived.table import LONE_FIELD
from packlake._load.stages.buffers import Allocate
from packlake._load.stages.ragged import length_mask
from packlake._media.tensor_header import TensorHeader, TensorInfo

DTYPES = {
    "BOOL": torch.bool,
    "U8": torch.uint8,
    "U16": torch.uint16,
    "U32": torch.uint32,
    "U64": torch.uint64,
    "I8": torch.int8,
    "I16": torch.int16,
    "I32": torch.int32,
    "I64": torch.int64,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F32": torch.float32,
    "F64": torch.float64,
    "C64": torch.complex64,
}
"""The dtypes that an entry can hold, by their names in safetensors."""
_LISTED = "listed"
_BYTE = np.dtype(np.uint8)


def encode_entry(tensors: Mapping[str, torch.Tensor], listed_fields: Collection[str]) -> bytes:
    """Return an entry's bytes, from tensors on the CPU.

    `listed_fields` came in a list, and so may differ in length from entry to entry.
    """
    from safetensors.torch import save

    copies = {name: tensor.clone(memory_format=torch.contiguous_format) for name, tensor in tensors.items()}
    return save(copies, {_LISTED: json.dumps(sorted(listed_fields))} if listed_fields else None)


def blank_entries(
    name: str, headers: Sequence[TensorHeader], allocate: Allocate, *, of_text: bool
) -> tuple[dict[str, Any], list[list[memoryview]]]:
    """Return a cache's keys of the batch, with only the padding filled in, and where each entry's bytes are to go.

    Whether a field has a mask does not depend on the batch, so a batch of equal lengths has the same keys.
    """
    distinct = list({header.header: header for header in headers}.values())
    ragged = {key for text in {header.metadata.get(_LISTED) for header in distinct} if text for key in json.loads(text)}
    stacked, rows = dict[str, torch.Tensor](), dict[str, list[memoryview]]()
    for key, field in headers[0].fields.items():
        shapes = {header.fields[key].shape for header in distinct}
        pads = all(shapes) and (of_text or key in ragged)
        if len({shape[pads:] for shape in shapes}) > 1:
            raise PacklakeError(
                f'{"The" if key == LONE_FIELD else f"The field {key!r} of the"} cache "{name}" has the shapes '
                f"{listed(sorted(shapes), 3)} in one batch. Only a first axis is padded, and only if the function "
                "returned a list of tensors. Derive a new revision that does."
            )
        stacked[key], rows[key] = _blank_field([header.fields[key] for header in headers], max(shapes), allocate)
        if pads and (key in ragged or len(field.shape) > 1) and f"{key}_mask" not in headers[0].fields:
            stacked[f"{key}_mask"] = length_mask([header.fields[key].shape[0] for header in headers])
    return _with_destinations(name, stacked, headers, rows)


def blank_lists(
    name: str, headers: Sequence[TensorHeader], allocate: Allocate
) -> tuple[dict[str, Any], list[list[memoryview]]]:
    """Do what `blank_entries` does, with a list of the entries' own tensors for each field. Nothing is padded."""
    lists, rows = dict[str, list[torch.Tensor]](), dict[str, list[memoryview]]()
    for key, first in headers[0].fields.items():
        fields, dtype = [header.fields[key] for header in headers], DTYPES[first.dtype]
        ends = list(accumulate((field.size for field in fields), initial=0))
        out = allocate((ends[-1],), _BYTE)
        rows[key] = [out.data[start:stop] for start, stop in pairwise(ends)]
        flat = torch.from_numpy(out).view(dtype) if len(out) else torch.empty(0, dtype=dtype)
        pieces = flat.split([field.size // dtype.itemsize for field in fields])
        lists[key] = [piece.view(field.shape) for piece, field in zip(pieces, fields, strict=True)]
    return _with_destinations(name, lists, headers, rows)


def _with_destinations(
    name: str, stacked: Mapping[str, Any], headers: Sequence[TensorHeader], rows: Mapping[str, list[memoryview]]
) -> tuple[dict[str, Any], list[list[memoryview]]]:
    """Return the fields under the cache's name, and for each entry the memory for its header and then its fields."""
    targets = [
        [memoryview(bytearray(len(header.header))), *(rows[key][place] for key in header.order)]
        for place, header in enumerate(headers)
    ]
    if LONE_FIELD in stacked:
        return {name + key.removeprefix(LONE_FIELD): tensor for key, tensor in stacked.items()}, targets
    return {name: stacked}, targets


def _blank_field(
    fields: list[TensorInfo], shape: tuple[int, ...], allocate: Allocate
) -> tuple[torch.Tensor, list[memoryview]]:
    """Return one field's tensor for all entries, with zeros as padding, and the memory that each entry fills."""
    dtype, count = DTYPES[fields[0].dtype], len(fields)
    each = math.prod(shape) * dtype.itemsize
    out = allocate((count, each), _BYTE)
    memory = out.reshape(-1).data
    rows = [memory[place * each : place * each + field.size] for place, field in enumerate(fields)]
    for place, field in enumerate(fields):
        if field.size < each:
            out[place, field.size :] = 0
    tensor = torch.from_numpy(out).view(dtype).view(count, *shape) if each else torch.empty(count, *shape, dtype=dtype)
    return tensor, rows
