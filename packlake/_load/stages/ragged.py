"""Putting tensors of different lengths into one, with a mask that tells their values from the zeros that follow."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch.nn.utils.rnn import pad_sequence


def pad_to_longest(tensors: Sequence[torch.Tensor]) -> torch.Tensor:
    """Stack (S, …) tensors that differ only in S into (B, longest, …), of the first one's dtype, with zeros."""
    return pad_sequence(list(tensors), batch_first=True)


def length_mask(lengths: Sequence[int], device: torch.device | str = "cpu") -> torch.Tensor:
    """Return a (B, longest) mask whose rows are True up to these lengths."""
    limits = torch.tensor(lengths, device="cpu").to(device, non_blocking=True)
    return torch.arange(max(lengths), device=device) < limits[:, None]
