"""Collating one value for each sample into a stacked tensor, a padded one, or a list."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from packlake._errors import PacklakeError, listed
from packlake._load.decoders.audio import collate_audio
from packlake._load.plan.plan import Plan
from packlake._load.stages.finish import Batch, PictureFormats
from packlake._load.stages.ragged import length_mask, pad_to_longest


def collate_rows(rows: Sequence[dict[str, Any]], plan: Plan, formats: PictureFormats, *, is_packed: bool) -> Batch:
    """Return a batch's keys for the values of its rows: further columns, masks, sound and what a transform adds."""
    batch: Batch = {}
    for name in dict.fromkeys(name for row in rows for name in row):
        bound, values = plan.columns.get(name), [row.get(name) for row in rows]
        if name == "audio" and plan.audio:
            batch |= collate_audio(values)
        elif bound:
            values = formats.of_one_dtype(name, values) if bound.column.mode == "L" else values
            batch |= collate(name, values, bound.collate, is_ragged=is_packed and bound.is_ragged)
        else:
            batch |= collate(name, values, None, is_ragged=is_packed)
    return batch


def collate(name: str, values: Sequence[Any], how: str | None, *, is_ragged: bool = False) -> dict[str, Any]:
    """Return the batch's key `name` for these values, and for "pad" also `name_mask`.

    With `how=None`, whatever is numeric is stacked; but if it `is_ragged`, arrays of several axes are listed.
    """
    if how is None and is_ragged and any(getattr(value, "ndim", 0) > 1 for value in values):
        return {name: [as_tensor(value) if isinstance(value, np.ndarray) else value for value in values]}
    if how == "list":
        return {name: list(values)}
    if all(isinstance(value, dict) for value in values) and all(value.keys() == values[0].keys() for value in values):
        fields = [collate(key, [value[key] for value in values], how, is_ragged=is_ragged) for key in values[0]]
        return {name: {key: value for field in fields for key, value in field.items()}}
    if all(isinstance(value, int | float | np.number | np.bool_) for value in values) and how != "pad":
        return {name: as_tensor(values)}
    if how is None and not all(isinstance(value, torch.Tensor | np.ndarray) for value in values):
        return {name: list(values)}
    tensors = [_tensor(name, value) for value in values]
    if how == "pad":
        return _pad(name, tensors)
    if len({tensor.shape for tensor in tensors}) > 1:
        raise PacklakeError(
            f'"{name}" has the shapes {_shapes(tensors)} in one batch, so it cannot be stacked. '
            'Use Column(…, collate="pad") or collate="list".'
        )
    return {name: torch.stack(tensors)}


def as_tensor(value: Any) -> torch.Tensor:
    """Return a copy of a value as a tensor. Floats and float64 arrays become float32, which every device has."""
    if isinstance(value, torch.Tensor):
        return value.clone()
    array = np.array(value)
    return torch.from_numpy(array.astype(np.float32) if array.dtype == np.float64 else array)


def _tensor(name: str, value: Any) -> torch.Tensor:
    try:
        if isinstance(value, list) and value and isinstance(value[0], torch.Tensor):
            return torch.stack(value)
        return value if isinstance(value, torch.Tensor) else as_tensor(value)
    except (TypeError, ValueError, RuntimeError):
        raise PacklakeError(
            f'"{name}" holds values that do not form a tensor. Use Column(…, collate="list").'
        ) from None


def _pad(name: str, tensors: list[torch.Tensor]) -> dict[str, Any]:
    """Return the key `name` with these tensors padded along their first axis, and `name_mask`."""
    filled = [tensor for tensor in tensors if tensor.numel()] or tensors
    if any(tensor.ndim == 0 for tensor in tensors) or len({tensor.shape[1:] for tensor in filled}) > 1:
        raise PacklakeError(
            f'"{name}" has the shapes {_shapes(tensors)} in one batch, and padding needs them to differ only along a '
            'first axis. Use Column(…, collate="list").'
        )
    # An empty list has neither the further axes nor the dtype of the others.
    alike = [tensor if tensor.numel() else filled[0].new_zeros(len(tensor), *filled[0].shape[1:]) for tensor in tensors]
    return {name: pad_to_longest(alike), f"{name}_mask": length_mask(list(map(len, tensors)))}


def _shapes(tensors: list[torch.Tensor]) -> str:
    return listed(sorted({tuple(tensor.shape) for tensor in tensors}), 3)
