"""Sequence batches: pictures and latents cut into patches, and sequences padded to one length."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any, Literal, NamedTuple, overload

import numpy as np
import torch

from packlake._errors import PacklakeError, check_flag, check_whole, listed
from packlake._load.stages.ragged import length_mask, pad_to_longest

_LAYOUTS = ("CTHW", "TCHW", "CHW", "BCTHW", "BTCHW", "BCHW")
Tensors = torch.Tensor | Sequence[torch.Tensor]


class _PatchGrid(NamedTuple):
    """How a tensor divides into patches. Its frames form `groups` of `span` each."""

    batch: int
    channels: int
    frames: int
    groups: int
    span: int
    rows: int
    columns: int

    @property
    def patches(self) -> int:
        return self.groups * self.rows * self.columns


@overload
def patchify(
    tensor: Tensors,
    patch_size: int,
    *,
    layout: str | None = None,
    patch_frames: int | None = None,
    positions: Literal[False] = False,
) -> torch.Tensor: ...
@overload
def patchify(
    tensor: Tensors,
    patch_size: int,
    *,
    layout: str | None = None,
    patch_frames: int | None = None,
    positions: Literal[True],
) -> tuple[torch.Tensor, torch.Tensor]: ...
def patchify(
    tensor: Tensors,
    patch_size: int,
    *,
    layout: str | None = None,
    patch_frames: int | None = None,
    positions: bool = False,
) -> torch.Tensor | tuple[torch.Tensor, torch.Tensor]:
    """Cut a video, picture or latent into (S, C, P, P) patches, frame by frame and row by row. A batch keeps its B.

    Rows at the bottom and columns at the right that do not fill a patch are dropped.

    Args:
        tensor: one tensor, or a list of samples of any sizes, whose patches then form one sequence.
        patch_size: the side of a patch, P.
        layout: required, since a shape does not tell: "CTHW" (packlake's clips), "TCHW" (Open-Sora's) or "CHW",
            with a B in front for a batch.
        patch_frames: the frames F that a patch spans, as in `Tokens`. The patches are then (S, C, F, P, P). Where F
            does not divide the frames, the first one is repeated in front, so that of 1 + 4k it has its own patches.
        positions: return a pair: the patches, and (S, 3) int64 with each one's frame, row and column in its sample.
            With `patch_frames`, the frame counts groups of F.
    """
    tensors = _checked_list(tensor, layout) if isinstance(tensor, list | tuple) else [_checked_tensor(tensor)]
    pieces = [_patches(sample, patch_size, layout, patch_frames) for sample in tensors]
    if len(kinds := {f"{piece.shape[1]} channels of {piece.dtype} on {piece.device}" for piece in pieces}) > 1:
        raise PacklakeError(f"One sequence cannot hold {listed(sorted(kinds))}. Check layout, and cut each kind alone.")
    patches = pieces[0] if len(pieces) == 1 else torch.cat(pieces)
    if not check_flag("positions", positions):
        return patches
    grids = (_grid(sample.shape, layout or "", patch_size, patch_frames) for sample in tensors)
    places = np.concatenate([np.indices((grid.groups, grid.rows, grid.columns)).reshape(3, -1).T for grid in grids])
    return patches, torch.from_numpy(places.astype(np.int64, order="C")).to(
        patches.device, non_blocking=patches.is_cuda
    )


def _patches(tensor: torch.Tensor, patch_size: int, layout: str | None, patch_frames: int | None) -> torch.Tensor:
    """Cut one tensor, which may be a batch, into patches."""
    size = check_whole("patch_size", patch_size)
    letters = _checked_layout(layout, tensor.shape)
    batch, channels, frames, groups, span, rows, columns = grid = _grid(tensor.shape, letters, size, patch_frames)
    video = tensor[..., : rows * size, : columns * size]
    video = video.transpose(-4, -3) if "TC" in letters else video
    video = video.reshape(batch, channels, frames, rows * size, columns * size)
    if repeats := groups * span - frames:
        video = torch.cat([video[:, :, :1].expand(-1, -1, repeats, -1, -1), video], dim=2)
    cut = video.reshape(batch, channels, groups, span, rows, size, columns, size).permute(0, 2, 4, 6, 1, 3, 5, 7)
    patches = _copied(cut).view(batch, grid.patches, channels, *[span] * (patch_frames is not None), size, size)
    return patches if "B" in letters else patches[0]


@overload
def unpatchify(
    patches: torch.Tensor, shape: Sequence[int], *, layout: str | None = None, patch_frames: int | None = None
) -> torch.Tensor: ...
@overload
def unpatchify(
    patches: torch.Tensor, shape: Sequence[Sequence[int]], *, layout: str | None = None, patch_frames: int | None = None
) -> list[torch.Tensor]: ...
def unpatchify(
    patches: torch.Tensor, shape: Sequence[Any], *, layout: str | None = None, patch_frames: int | None = None
) -> Tensors:
    """Put patches together again: the exact inverse of `patchify`, without the edges that it dropped.

    Args:
        patches: what `patchify` returned, or a model's output of that shape.
        shape: the shape of the tensor that was cut. For a list that was cut, give its shapes, and get a list.
        layout: the order of the axes in `shape` and in the result, as for `patchify`.
        patch_frames: as it was given to `patchify`. The frames that were added in front are dropped.
    """
    if not (isinstance(shape, Sequence) and shape and all(isinstance(sides, list | tuple) for sides in shape)):
        return _joined(patches, shape, layout, patch_frames)
    size = max(1, _checked_tensor(patches).shape[-1]) if _checked_tensor(patches).ndim else 1
    lengths = [_grid(sides, _checked_layout(layout, sides), size, patch_frames).patches for sides in shape]
    if patches.shape[:1] != (sum(lengths),):
        raise PacklakeError(
            f"These shapes have {sum(lengths):,} patches together, and there are {tuple(patches.shape)}. "
            "Check shape, layout and patch_frames."
        )
    samples = zip(patches.split(lengths), shape, strict=True)
    return [_joined(sample, sides, layout, patch_frames) for sample, sides in samples]


def _joined(patches: torch.Tensor, shape: Sequence[int], layout: str | None, patch_frames: int | None) -> torch.Tensor:
    """Put the patches of one tensor, which may be a batch, together again."""
    if not isinstance(shape, Sequence):
        raise PacklakeError(f"shape must be that of the tensor that was cut, such as video.shape, not {shape!r}.")
    shape = tuple(check_whole("Each number of shape", length, least=0) for length in shape)
    letters, given = _checked_layout(layout, shape), tuple(_checked_tensor(patches).shape)
    size, has_span = max(1, given[-1]) if given else 1, patch_frames is not None
    axes = "B" * ("B" in letters) + "SC" + "F" * has_span + "PP"
    if len(given) != len(axes) or given[-2] != size:
        raise PacklakeError(
            f"Patches of {letters} {'with' if has_span else 'without'} patch_frames are ({', '.join(axes)}), "
            f"and these are {given}."
        )
    batch, channels, frames, groups, span, rows, columns = grid = _grid(shape, letters, size, patch_frames)
    expected = (batch, grid.patches, channels, *[span] * has_span, size, size)[-len(given) :]
    if given != expected:
        raise PacklakeError(
            f"The shape {shape} as {letters} has patches of {expected}, and these are {given}. "
            "Check shape and layout, and take padding off with patches[mask]."
        )
    cut = patches.reshape(batch, groups, rows, columns, channels, span, size, size)
    cut = cut.permute(0, 4, 1, 5, 2, 6, 3, 7).flatten(2, 3)[:, :, groups * span - frames :]  # (B, C, T, rows, P, …)
    return _copied(cut.transpose(1, 2) if "TC" in letters else cut).view(*shape[:-2], rows * size, columns * size)


def pad(sequences: Iterable[torch.Tensor]) -> tuple[torch.Tensor, torch.Tensor]:
    """Stack (S, …) tensors that differ in S into (B, longest, …) with zeros, and a mask that is True where real.

    Args:
        sequences: the tensors, which agree in all axes but the first.
    """
    tensors = [_checked_tensor(sequence) for sequence in sequences] if isinstance(sequences, Iterable) else []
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
    """Return `layout`, unless it is missing or has another number of axes than `shape`."""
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


def _grid(shape: Sequence[int], layout: str, size: int, patch_frames: int | None) -> _PatchGrid:
    """Return how a tensor of this shape and layout divides into patches."""
    sides = dict(zip(layout, shape, strict=True))
    if min(sides["H"], sides["W"]) < size:
        raise PacklakeError(f"A patch of {size} does not fit into {sides['W']}x{sides['H']}. Choose a smaller one.")
    frames, span = sides.get("T", 1), 1 if patch_frames is None else check_whole("patch_frames", patch_frames)
    return _PatchGrid(
        sides.get("B", 1), sides["C"], frames, -(-frames // span), span, sides["H"] // size, sides["W"] // size
    )


def _copied(tensor: torch.Tensor) -> torch.Tensor:
    """Return a contiguous copy. `reshape` would return a view of the input for some shapes only."""
    return tensor.clone(memory_format=torch.contiguous_format)
