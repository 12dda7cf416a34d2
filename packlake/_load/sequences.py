"""Sequence batches: pictures and latents cut into patches, and sequences padded to one length."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any, Literal, overload

import numpy as np
import torch

from packlake._errors import PacklakeError, check_flag, check_whole, listed
from packlake._load.stages.ragged import length_mask, pad_to_longest

_LAYOUTS = ("CTHW", "TCHW", "CHW", "BCTHW", "BTCHW", "BCHW")
Tensors = torch.Tensor | Sequence[torch.Tensor]


@overload
def patchify(
    tensor: Tensors, patch_size: int, *, layout: str | None = None, positions: Literal[False] = False
) -> torch.Tensor: ...
@overload
def patchify(
    tensor: Tensors, patch_size: int, *, layout: str | None = None, positions: Literal[True]
) -> tuple[torch.Tensor, torch.Tensor]: ...
def patchify(
    tensor: Tensors, patch_size: int, *, layout: str | None = None, positions: bool = False
) -> torch.Tensor | tuple[torch.Tensor, torch.Tensor]:
    """Cut a video, picture or latent into (S, C, P, P) patches, frame by frame and row by row. A batch keeps its B.

    Rows at the bottom and columns at the right that do not fill a patch are dropped.

    Args:
        tensor: one tensor, or a list of samples of any sizes, whose patches then form one sequence.
        patch_size: P.
        layout: required, since a shape does not tell: "CTHW" (packlake's clips), "TCHW" (Open-Sora's) or "CHW",
            with a B in front for a batch.
        positions: return a pair: the patches, and (S, 3) int64 with each one's frame, row and column in its sample.
    """
    tensors = _checked_list(tensor, layout) if isinstance(tensor, list | tuple) else [_checked_tensor(tensor)]
    pieces = [_patches(one, patch_size, layout) for one in tensors]
    if len(kinds := {f"{piece.shape[1]} channels of {piece.dtype} on {piece.device}" for piece in pieces}) > 1:
        raise PacklakeError(f"One sequence cannot hold {listed(sorted(kinds))}. Check layout, and cut each kind alone.")
    patches = pieces[0] if len(pieces) == 1 else torch.cat(pieces)
    if not check_flag("positions", positions):
        return patches
    grids = (_grid(one.shape, layout or "", patch_size) for one in tensors)
    places = np.concatenate(
        [np.indices((frames, rows, columns)).reshape(3, -1).T for _, frames, _, rows, columns in grids]
    )
    return patches, torch.from_numpy(places.astype(np.int64, order="C")).to(
        patches.device, non_blocking=patches.is_cuda
    )


def _patches(tensor: torch.Tensor, patch_size: int, layout: str | None) -> torch.Tensor:
    size = check_whole("patch_size", patch_size)
    letters = _checked_layout(layout, tensor.shape)
    batch, frames, channels, rows, columns = _grid(tensor.shape, letters, size)
    whole = tensor[..., : rows * size, : columns * size]
    whole = whole.transpose(-4, -3) if "CT" in letters else whole
    cut = whole.reshape(batch, frames, channels, rows, size, columns, size).permute(0, 1, 3, 5, 2, 4, 6)
    patches = _copied(cut).view(batch, frames * rows * columns, channels, size, size)
    return patches if "B" in letters else patches[0]


@overload
def unpatchify(patches: torch.Tensor, shape: Sequence[int], *, layout: str | None = None) -> torch.Tensor: ...
@overload
def unpatchify(
    patches: torch.Tensor, shape: Sequence[Sequence[int]], *, layout: str | None = None
) -> list[torch.Tensor]: ...
def unpatchify(patches: torch.Tensor, shape: Sequence[Any], *, layout: str | None = None) -> Tensors:
    """The inverse of `patchify`, exactly, without the edges that it dropped.

    Args:
        patches: what `patchify` returned, or a model's output of that shape.
        shape: of the tensor that was cut. For a list that was cut, a list of its shapes; the result is then a list.
        layout: of `shape` and of the result, as for `patchify`.
    """
    if not (isinstance(shape, Sequence) and shape and all(isinstance(one, list | tuple) for one in shape)):
        return _whole(patches, shape, layout)
    size = max(1, _checked_tensor(patches).shape[-1]) if _checked_tensor(patches).ndim else 1
    grids = (_grid(one, _checked_layout(layout, one), size) for one in shape)
    lengths = [frames * rows * columns for _, frames, _, rows, columns in grids]
    if patches.shape[:1] != (sum(lengths),):
        raise PacklakeError(
            f"These shapes have {sum(lengths):,} patches together, and there are {tuple(patches.shape)}."
        )
    return [_whole(own, one, layout) for own, one in zip(patches.split(lengths), shape, strict=True)]


def _whole(patches: torch.Tensor, shape: Sequence[int], layout: str | None) -> torch.Tensor:
    if not isinstance(shape, Sequence):
        raise PacklakeError(f"shape must be that of the tensor that was cut, such as video.shape, not {shape!r}.")
    shape = tuple(check_whole("Each number of shape", length, least=0) for length in shape)
    letters, given = _checked_layout(layout, shape), tuple(_checked_tensor(patches).shape)
    size = max(1, given[-1]) if given else 1
    if len(given) != 4 + ("B" in letters) or given[-2] != size:
        raise PacklakeError(f"Patches of {letters} are ({'B, ' * ('B' in letters)}S, C, P, P), and these are {given}.")
    batch, frames, channels, rows, columns = _grid(shape, letters, size)
    expected = (batch, frames * rows * columns, channels, size, size)[-len(given) :]
    if given != expected:
        raise PacklakeError(
            f"The shape {shape} as {letters} has patches of {expected}, and these are {given}. "
            "Check shape and layout, and take padding off with patches[mask]."
        )
    cut = patches.reshape(batch, frames, rows, columns, channels, size, size)
    cut = cut.permute(0, 4, 1, 2, 5, 3, 6) if "CT" in letters else cut.permute(0, 1, 4, 2, 5, 3, 6)
    return _copied(cut).view(*shape[:-2], rows * size, columns * size)


def pad(sequences: Iterable[torch.Tensor]) -> tuple[torch.Tensor, torch.Tensor]:
    """Stack (S, …) tensors that differ in S into (B, longest, …) with zeros, and a mask that is True where real.

    Args:
        sequences: the tensors, which agree in all axes but the first.
    """
    tensors = [_checked_tensor(one) for one in sequences] if isinstance(sequences, Iterable) else []
    if not tensors:
        raise PacklakeError("pad takes a list of one or more tensors.")
    if any(not tensor.ndim for tensor in tensors) or len({tensor.shape[1:] for tensor in tensors}) > 1:
        raise PacklakeError(
            f"The shapes {listed(sorted({tuple(tensor.shape) for tensor in tensors}), 3)} cannot be padded: they "
            "may differ only along a first axis. Cut videos and pictures with patchify first."
        )
    if len(kinds := {f"{tensor.dtype} on {tensor.device}" for tensor in tensors}) > 1:
        raise PacklakeError(f"pad needs tensors of one type on one device, and these are {listed(sorted(kinds))}.")
    return pad_to_longest(tensors), length_mask(list(map(len, tensors)), tensors[0].device)


def _checked_tensor(value: object) -> torch.Tensor:
    if not isinstance(value, torch.Tensor):
        raise PacklakeError(f"A torch.Tensor is needed, not {type(value).__name__}.")
    return value


def _checked_list(tensors: Sequence[object], layout: str | None) -> list[torch.Tensor]:
    if not tensors or "B" in str(layout):
        raise PacklakeError('A list must hold one or more single samples, with a layout such as "CTHW" or "CHW".')
    return list(map(_checked_tensor, tensors))


def _checked_layout(layout: str | None, shape: Sequence[int]) -> str:
    fitting = [letters for letters in _LAYOUTS if len(letters) == len(shape)]
    if not fitting:
        raise PacklakeError(f"The shape {tuple(shape)} has none of the layouts {listed(_LAYOUTS)}.")
    if layout is None or layout not in fitting:
        raise PacklakeError(
            f"For the shape {tuple(shape)}, pass layout={' or '.join(map(repr, fitting))}"
            + ("" if layout is None else f", not {layout!r}")
            + ". packlake's clips are 'CTHW', and Open-Sora's are 'TCHW'."
        )
    return layout


def _grid(shape: Sequence[int], layout: str, size: int) -> tuple[int, int, int, int, int]:
    """Batch, frames, channels, and the rows and columns of patches."""
    sides = dict(zip(layout, shape, strict=True))
    if min(sides["H"], sides["W"]) < size:
        raise PacklakeError(f"A patch of {size} does not fit into {sides['W']}x{sides['H']}. Choose a smaller one.")
    return sides.get("B", 1), sides.get("T", 1), sides["C"], sides["H"] // size, sides["W"] // size


def _copied(tensor: torch.Tensor) -> torch.Tensor:
    """Always a copy: reshape would return a view of the input for some shapes only."""
    return tensor.clone(memory_format=torch.contiguous_format)
