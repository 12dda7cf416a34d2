"""Telling whether two thumbnails show the same scene, whatever has moved and however the light has changed."""

from __future__ import annotations

from functools import cache

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

Greys = NDArray[np.float32]

BLACK_LEVEL = 26
_BLOCK_ROWS, _BLOCK_COLUMNS = 12, 16
_REACH_ROWS, _REACH_COLUMNS = 5, 12
_BLUR_CELLS = 1.5
_NOISE_LEVELS = 2.0
_FIXED_LEVELS, _MOST_OVERLAID = 16, 0.3


def likeness(first: NDArray[np.uint8], second: NDArray[np.uint8]) -> float:
    """Return how well each block of one grey picture is found somewhere near its place in the other, from 0 to 1.

    Neighbouring frames of a shot have about 0.8 or more, and unrelated pictures about 0.35. Black bars are left out.
    """
    lit = np.maximum(first, second) > BLACK_LEVEL
    rows, columns = _span(lit.max(axis=1), _BLOCK_ROWS), _span(lit.max(axis=0), _BLOCK_COLUMNS)
    earlier, later = _detail(np.stack([first[rows, columns], second[rows, columns]]).astype(np.float32))
    down, across = (
        round(length / side) for length, side in zip(earlier.shape, (_BLOCK_ROWS, _BLOCK_COLUMNS), strict=True)
    )
    height, width = len(earlier) // down, earlier.shape[1] // across
    blocks = earlier[: down * height, : across * width].reshape(down, height, across, width).swapaxes(1, 2)
    padded = np.zeros((len(later) + 2 * _REACH_ROWS, later.shape[1] + 2 * _REACH_COLUMNS), np.float32)
    padded[_REACH_ROWS:-_REACH_ROWS, _REACH_COLUMNS:-_REACH_COLUMNS] = later
    around = sliding_window_view(padded, (height + 2 * _REACH_ROWS, width + 2 * _REACH_COLUMNS))[::height, ::width]
    places = sliding_window_view(around[:down, :across], (height, width), axis=(2, 3))
    places = places.reshape(down * across, -1, height * width)  # (block, shift, cell)
    cells = blocks.reshape(down * across, -1, 1)
    products = (places @ cells)[..., 0]
    energies = np.einsum("bsc,bsc->bs", places, places) + (cells**2).sum(1) + 1e-3
    best = np.arange(len(products)), (products / energies).argmax(1)
    return float(2 * products[best].sum() / energies[best].sum())


def in_same_light(first: NDArray[np.uint8], second: NDArray[np.uint8]) -> tuple[NDArray[np.uint8], NDArray[np.uint8]]:
    """Return the darker of two pictures with the levels of the brighter, burnt out where that is; and the brighter."""
    darker, brighter = sorted((first, second), key=np.sum)
    counts = np.bincount(darker.ravel(), minlength=256)
    ranks = (counts.cumsum() - (counts + 1) // 2).clip(max=darker.size - 1)
    return np.sort(brighter, axis=None)[ranks][darker], brighter


def without_overlays(frames: NDArray[np.uint8]) -> NDArray[np.uint8]:
    """Fill black bars, logos and banners, which outlast cuts, from the nearest cells that change.

    `frames` are thumbnails. Where much of them stays the same, that is the scene before a fixed camera, and is kept.
    """
    highest, lowest = frames[:, 0].max(axis=0), frames[:, 0].min(axis=0)
    black, fixed = highest <= BLACK_LEVEL, highest - lowest < _FIXED_LEVELS
    covered = black | fixed if (fixed & ~black).sum() < _MOST_OVERLAID * (~black).sum() else black
    covered = sliding_window_view(np.pad(covered, 1), (3, 3)).any(axis=(2, 3))  # with the cells that they share
    if not 0 < covered.mean() < 0.9:
        return frames
    holes, free = np.argwhere(covered).astype(np.int16), np.argwhere(~covered).astype(np.int16)
    down, across = (np.subtract.outer(holes[:, axis], free[:, axis]) for axis in (0, 1))
    nearest = free[(down**2 + across**2).argmin(axis=1)]
    sources = np.arange(covered.size).reshape(covered.shape)
    sources[covered] = sources[tuple(nearest.T)]
    return frames.reshape(*frames.shape[:2], -1).take(sources, axis=2)


def _detail(pictures: Greys) -> Greys:
    """Return the edges of pictures, each as strong as its surroundings allow, so that exposure hardly matters."""
    edges = pictures - blurred(pictures)
    evened: Greys = edges / (blurred(np.abs(edges)) + _NOISE_LEVELS)
    return evened


def blurred(pictures: Greys) -> Greys:
    """Blur grey pictures along their last two axes."""
    return _blur(pictures.shape[-2]) @ pictures @ _blur(pictures.shape[-1]).T


@cache
def _blur(length: int) -> Greys:
    """Return the matrix that blurs a line of this length."""
    distances = np.subtract.outer(np.arange(length), np.arange(length)) / _BLUR_CELLS
    weights = np.exp(-(distances**2) / 2) * (np.abs(distances) <= 3)
    matrix: Greys = (weights / weights.sum(1, keepdims=True)).astype(np.float32)
    return matrix


def _span(lit: NDArray[np.bool_], least: int) -> slice:
    """Return the lines between black bars, without the one that each bar shares; all, if too few would be left."""
    first, stop = int(lit.argmax()), len(lit) - int(lit[::-1].argmax())
    first, stop = first + (first > 0), stop - (stop < len(lit))
    return slice(first, stop) if stop - first >= least else slice(None)
