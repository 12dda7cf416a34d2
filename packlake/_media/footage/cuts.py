"""Finding where one shot ends and the next begins: at a cut, a fade or a dissolve, and not at a flash or a pan."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from itertools import chain

import numpy as np
from numpy.typing import NDArray

from packlake._media.footage.likeness import blurred, in_same_light, likeness, without_overlays
from packlake._media.footage.thumbnails import Thumbnails

FrameMarks = NDArray[np.bool_]
"""One truth value for each of some consecutive frames."""

_JUDGED_AT_ONCE = 1024
_LOWEST_RATE, _HIGHEST_RATE = 12, 60
_FLASH_SECONDS, _LONGEST_FADE_SECONDS = 0.25, 2.5
_DISSOLVE_HALF_SECONDS = (1.5, 1.0, 0.7, 0.45, 0.3, 0.2, 0.12)
# A step is the mean change between two frames, in levels, summed over Y, Cb and Cr.
_LEAST_STEP = 5
# A cut's step stands out from those around it. The more it does, the more alike its two frames may be.
_STANDS_OUT, _STANDS_FAR_OUT, _STANDS_ALONE = 1.5, 3, 5
_UNRELATED, _REFRAMED, _JUMPED = 0.45, 0.6, 0.8
# What may be left of the difference between two exposures of one picture, as a share of its contrast.
_SAME_PICTURE = 0.2
# In the middle of a dissolve: its edges' energy as a share of the ends', and its distance from their mean.
_LEAST_DIP, _MOST_DIP, _MOST_DETOUR = 0.35, 0.7, 0.25
_BLANK_RANGE, _DARK, _BRIGHT = 12, 32, 225


def find_shots(thumbnails: Iterable[Thumbnails], rate: float) -> Iterator[range]:
    """Yield the frames of each shot. Those of fades and dissolves, and blank ones, belong to none.

    Only about a thousand thumbnails are held at a time. `rate` is the video's frames per second.
    """
    first: int | None = None
    number = 0
    for starts, between in _marks(thumbnails, min(max(rate, _LOWEST_RATE), _HIGHEST_RATE)):
        for is_start, is_between in zip(starts.tolist(), between.tolist(), strict=True):
            if first is not None and (is_start or is_between):
                yield range(first, number)
                first = None
            if first is None and not is_between:
                first = number
            number += 1
    if first is not None:
        yield range(first, number)


def _marks(thumbnails: Iterable[Thumbnails], rate: float) -> Iterator[tuple[FrameMarks, FrameMarks]]:
    """Yield for runs of frames which follow a cut, and which lie between shots. Each is judged with its neighbours."""
    margin, waiting, done = round(rate * (_LONGEST_FADE_SECONDS + 2 * _FLASH_SECONDS)), list[Thumbnails](), 0
    for more in chain(thumbnails, [None]):
        waiting += [] if more is None else [more]
        if waiting and (more is None or sum(map(len, waiting)) >= _JUDGED_AT_ONCE + 2 * margin):
            frames = np.concatenate(waiting)
            stretch, stop = _FrameStretch(without_overlays(frames), rate), len(frames) - (0 if more is None else margin)
            between = stretch.fades() | stretch.dissolves()
            yield stretch.cuts(range(done, stop), between)[done:stop], between[done:stop]
            waiting, done = [frames[stop - margin :]], margin


class _FrameStretch:
    """Some consecutive frames, with what is cheap to measure for each. Only suspects get a closer look."""

    def __init__(self, frames: Thumbnails, rate: float) -> None:
        self._greys, self._rate, self._count = frames[:, 0], rate, len(frames)
        self._flash_frames = round(rate * _FLASH_SECONDS)
        self._cells = frames.reshape(self._count, -1)
        self._steps = np.concatenate([[0], _distances(self._cells[:-1], self._cells[1:])])

    def cuts(self, judged: range, between: FrameMarks) -> FrameMarks:
        """Mark those of the `judged` frames that follow a hard cut."""
        around = self._steps_around(3)
        usual = np.sort(around, axis=1)[:, -2]  # the largest may be a flash's, or another cut's
        marks = (self._steps >= _LEAST_STEP) & (self._steps >= _STANDS_OUT * usual) & ~between
        alone = self._steps >= _STANDS_ALONE * self._steps_around(2 * self._flash_frames).max(axis=1)
        for frame in np.flatnonzero(marks).tolist():
            marks[frame] = frame in judged and self._is_cut(frame, usual[frame], is_alone=alone[frame])
        return marks

    def fades(self) -> FrameMarks:
        """Mark black and white frames that are no flash, and those that fade from and to them."""
        highest, lowest = self._greys.max(axis=(1, 2)), self._greys.min(axis=(1, 2))
        marks: FrameMarks = (highest - lowest < _BLANK_RANGE) & ((highest < _DARK) | (lowest > _BRIGHT))
        if not marks.any():
            return marks
        contrasts = self._greys.std(axis=(1, 2), dtype=np.float32)
        for first, stop in np.flatnonzero(np.diff(marks, prepend=False, append=False)).reshape(-1, 2).tolist():
            before, after = self._fade_length(contrasts[:first][::-1]), self._fade_length(contrasts[stop:])
            is_sudden = stop - first + min(before, after) <= self._flash_frames and first > 0 and stop < self._count
            if is_sudden and self._comes_back(first, stop, self._steps[first], 0):
                marks[first:stop] = False
            else:
                marks[first - before : stop + after] = True
        return marks

    def dissolves(self) -> FrameMarks:
        """Mark the frames that are a mix of two unlike pictures.

        Half way through, such a frame is near the mean of the two, and has half their energy in its edges. A moving
        picture keeps its edges, and one that is blurred by a fast pan is no mean.
        """
        greys = self._greys.astype(np.float32)
        edges = greys - blurred(greys)
        energies = np.einsum("fij,fij->f", edges, edges) / edges[0].size
        coarse = self._coarse()
        marks = np.zeros(self._count, bool)
        for half in dict.fromkeys(max(2, round(self._rate * seconds)) for seconds in _DISSOLVE_HALF_SECONDS):
            early, middle, late = slice(0, -2 * half), slice(half, -half), slice(2 * half, None)
            dips = energies[middle] / ((energies[early] + energies[late]) / 2 + 1e-6)
            starts = np.flatnonzero((dips > _LEAST_DIP) & (dips < _MOST_DIP) & (energies[early] + energies[late] > 4))
            spans = np.linalg.norm(coarse[starts + 2 * half] - coarse[starts], axis=1) + 1e-6
            mixes = (coarse[starts] + coarse[starts + 2 * half]) / 2
            detours = np.linalg.norm(coarse[starts + half] - mixes, axis=1) / spans
            for place in np.argsort(detours)[: np.count_nonzero(detours < _MOST_DETOUR)]:
                first, last = int(starts[place]), int(starts[place]) + 2 * half
                if not marks[first + half] and self._is_dissolve(first, last):
                    marks[first : last + 1] |= _are_mixed(coarse[first : last + 1])
        return marks

    def _is_cut(self, frame: int, usual_step: float, *, is_alone: bool) -> bool:
        """Tell whether a frame whose step stands out shows another scene than the frame before it."""
        step = self._steps[frame]
        limit = _JUMPED if is_alone else _REFRAMED if step >= _STANDS_FAR_OUT * usual_step else _UNRELATED
        alike = likeness(self._greys[frame - 1], self._greys[frame])
        if alike >= limit or self._comes_back(frame, frame, step, alike):
            return False
        if limit == _UNRELATED and alike > 0.7 * self._likeness_around(frame):
            return False
        return self._differ_beyond_light(frame - 1, frame, limit)

    def _comes_back(self, first: int, stop: int, step: float, alike: float) -> bool:
        """Tell whether the scene of just before frame `first` is there again soon after `stop`, as after a flash."""
        before = range(max(0, first - 1 - self._flash_frames), first)
        after = range(stop, min(self._count, stop + 1 + self._flash_frames))
        distances = _distances(self._cells[before][:, None], self._cells[after][None])
        earlier, later = divmod(int(distances.argmin()), len(after))
        if distances.min() < step / 3:
            return True
        return likeness(self._greys[before[earlier]], self._greys[after[later]]) > max(_UNRELATED, alike + 0.15)

    def _likeness_around(self, frame: int) -> float:
        """Return the mean likeness across the largest step on each side. It is low in a pan too fast to follow."""
        sides = range(max(1, frame - 3), frame), range(frame + 1, min(self._count, frame + 4))
        largest = [max(side, key=self._steps.__getitem__) for side in sides if side]
        return float(np.mean([likeness(self._greys[other - 1], self._greys[other]) for other in largest]))

    def _is_dissolve(self, first: int, last: int) -> bool:
        """Tell whether the frames from `first` to `last` change gradually into another scene."""
        change = _distances(self._cells[first], self._cells[last])
        if change < 3 * _LEAST_STEP or self._steps[first + 1 : last + 1].max() > change / 2:
            return False
        return self._differ_beyond_light(first, last, _UNRELATED)

    def _differ_beyond_light(self, first: int, second: int, most_likeness: float) -> bool:
        """Whether two frames differ in more than their exposure. Plain ones have nothing else to differ in."""
        lit, bright = in_same_light(self._greys[first], self._greys[second])
        if np.ptp(bright) >= _BLANK_RANGE and (lit.astype(np.int16) - bright).std() < _SAME_PICTURE * bright.std():
            return False
        return likeness(lit, bright) < most_likeness

    def _fade_length(self, contrasts: NDArray[np.float32]) -> int:
        """Return for how many frames the contrast keeps rising, going away from a blank frame."""
        ahead, most = round(self._rate / 8), min(len(contrasts) - 1, round(self._rate * _LONGEST_FADE_SECONDS))
        return next(
            (at for at in range(most) if contrasts[at] >= 0.96 * contrasts[at + 1 : at + 1 + ahead].max()), max(0, most)
        )

    def _steps_around(self, reach: int) -> NDArray[np.float64]:
        """Return (frames, 2 × reach): the steps before and after each frame's own."""
        windows = np.lib.stride_tricks.sliding_window_view(np.pad(self._steps, reach), 2 * reach + 1)
        return np.delete(windows, reach, axis=1)

    def _coarse(self) -> NDArray[np.float32]:
        """Return each frame as 3 × 4 × 8 sums of cells, which neither a little movement nor more light changes."""
        rows = self._cells.reshape(self._count, 3 * 4, -1, self._greys.shape[2]).sum(axis=2, dtype=np.uint16)
        coarse: NDArray[np.float32] = rows.reshape(self._count, 3 * 4 * 8, -1).sum(axis=2, dtype=np.float32)
        coarse[:, : 4 * 8] -= coarse[:, : 4 * 8].mean(axis=1, keepdims=True)
        return coarse


def _distances(first: NDArray[np.uint8], second: NDArray[np.uint8]) -> NDArray[np.float64]:
    """Return the steps between frames, whose cells lie along the last axis."""
    changes = np.maximum(first, second) - np.minimum(first, second)
    steps: NDArray[np.float64] = changes.sum(axis=-1, dtype=np.uint32) * (3 / changes.shape[-1])
    return steps


def _are_mixed(coarse: NDArray[np.float32]) -> FrameMarks:
    """Mark the frames around the middle one that have left the first picture, and not yet reached the last."""
    way = coarse[-1] - coarse[0]
    progress = (coarse - coarse[0]) @ way / (way @ way)
    low, high = (np.interp(share, np.maximum.accumulate(progress), np.arange(len(coarse))) for share in (0.25, 0.75))
    marks: FrameMarks = np.abs(np.arange(len(coarse)) - (low + high) / 2) <= high - low + 0.5
    return marks
