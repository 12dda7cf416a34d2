"""Comparing and counting batches."""

import torch


def _bytes(tensor):
    return tensor.flatten().clone(memory_format=torch.contiguous_format).view(torch.uint8).numpy().tobytes()


def plain(value):
    """Something that `==` compares to the last bit."""
    if isinstance(value, dict):
        return {key: plain(entry) for key, entry in value.items()}
    if isinstance(value, list | tuple):
        return [plain(entry) for entry in value]
    if isinstance(value, torch.Tensor):
        return value.dtype, tuple(value.shape), _bytes(value)
    return value


def ids(batches):
    """Without padding."""
    return [
        name for batch in batches for name, padding in zip(batch["id"], batch["padding"], strict=True) if not padding
    ]


def all_ids(selection):
    return selection.to_polars()["id"].to_list()


def rows(batches):
    """(batch, place) of every row."""
    return [(batch, place) for batch in batches for place in range(len(batch["id"]))]
