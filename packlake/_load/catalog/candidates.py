"""Finding the candidates that some rows give, and why the other rows give none.

A *candidate* is what an epoch can put into a slot: a row with one window, in one bucket. An image gives one, and a
video one for each of its windows.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from packlake._errors import PacklakeError
from packlake._lake.selections.selection import MAX_REPEAT
from packlake._load.catalog.borders import borders_of
from packlake._plan.arrays import Ints
from packlake._plan.borders import inner_sizes
from packlake._plan.buckets import assign_buckets
from packlake._plan.clips import RANDOM_START, Clips, available_frames, plan_windows
from packlake._plan.folding import Folds, folded_sizes
from packlake._plan.options import Options


class Candidates(NamedTuple):
    """The candidates of some rows. Each array has one element for each candidate."""

    row: Ints
    """Its place among those rows."""
    start: Ints
    """Its window's first frame. If that is drawn: `RANDOM_START`, minus the frames at the end that it must avoid."""
    shape: Ints
    """(N, 3): its output's width, height and frames."""
    repeat: NDArray[np.float64]
    """How often an epoch uses it, by the selection's repeat column."""
    cropped: NDArray[np.float64]
    """The share of its picture that overhangs its output."""
    upscaled: int
    """How many of the rows are smaller than their output."""
    left_out: dict[str, Ints]
    """Reason → the rows that have no candidate because of it."""


def find_candidates(
    batch: pa.RecordBatch,
    options: Options,
    repeat_column: str | None,
    ends: Mapping[int, tuple[int, float]],
    folds: Folds = (),
    borders: Sequence[str] = (),
) -> Candidates:
    """Return the candidates of a batch of rows that are pictures or videos.

    Args:
        ends: by row, the frames and seconds to which a video's windows are confined.
        borders: the columns of the borders that are left out, if any are.
    """
    assert options.size is not None
    media = batch["media"]
    is_image, is_video = (
        pc.equal(media.field("kind"), kind).to_numpy(zero_copy_only=False) for kind in ("image", "video")
    )
    widths, heights, frames = (pc.fill_null(media.field(name), 1).to_numpy() for name in ("width", "height", "frames"))
    if borders:
        sizes = np.stack([widths, heights], axis=1)
        widths, heights = inner_sizes(sizes, borders_of(batch, borders, sizes)).T
    repeats = repeats_of(batch, repeat_column)
    out_widths, out_heights = assign_buckets(options.size, widths, heights)
    kept, left_out = np.ones(len(batch), dtype=bool), dict[str, Ints]()

    def leave_out(rows: NDArray[np.bool_], reason: str) -> None:
        if len(new := np.flatnonzero(rows & kept)):
            left_out[reason] = new
        kept[rows] = False

    clips = options.clips
    leave_out(repeats == 0, f'"{repeat_column}" is 0')
    leave_out(~is_image & ~is_video, "a tensor, and size= is set")
    leave_out(out_widths == 0, "smaller than every size, with upscale=False")
    if clips is None:
        leave_out(is_video, "a video, and clips= is not set")
    elif 1 not in clips.frames:
        leave_out(is_image, "an image, and the clips' frames do not hold 1")
    row = np.flatnonzero(kept & is_image)
    start, length = np.zeros_like(row), np.ones_like(row)
    if clips is not None:
        videos = np.flatnonzero(kept & is_video)
        windows = _windows(batch, clips, videos, frames, ends)
        unused = kept & is_video
        unused[windows[0]] = False
        is_cut = np.isin(np.arange(len(batch)), list(ends))
        leave_out(unused & is_cut, f"a video whose attached video ends within its first {clips.frames[0]} frames")
        leave_out(unused, f"a video of fewer than {clips.frames[0]} frames")
        joined = np.concatenate([np.stack([row, start, length]), np.stack(windows)], axis=1)
        row, start, length = joined[:, np.argsort(joined[0], kind="stable")]
    shape = np.column_stack([*folded_sizes(folds, out_widths[row], out_heights[row], length), length])
    ratio = (widths[row] * shape[:, 1]) / (heights[row] * shape[:, 0])
    joined_by = np.logical_and if options.crop == "pad" else np.logical_or
    is_upscaled = joined_by(shape[:, 0] > widths[row], shape[:, 1] > heights[row])
    upscaled = int(np.count_nonzero(np.bincount(row[is_upscaled])))
    return Candidates(row, start, shape, repeats[row], 1 - np.minimum(ratio, 1 / ratio), upscaled, left_out)


def _windows(
    batch: pa.RecordBatch, clips: Clips, videos: Ints, frames: Ints, ends: Mapping[int, tuple[int, float]]
) -> tuple[Ints, Ints, Ints]:
    """Return the row, start and length of each window of the rows `videos`."""
    fps, duration = (batch[name].cast(pa.float64()).to_numpy(zero_copy_only=False) for name in ("fps", "duration"))
    whole = usable = available_frames(clips, frames[videos], fps[videos], duration[videos])
    if ends:
        frames, duration = frames.copy(), duration.copy()
        frames[list(ends)], duration[list(ends)] = zip(*ends.values(), strict=True)
        usable = available_frames(clips, frames[videos], fps[videos], duration[videos])
    windows = plan_windows(clips, usable)
    starts = windows.start - (whole - usable)[windows.video] * (windows.start == RANDOM_START)
    return videos[windows.video], starts, windows.length


def repeats_of(batch: pa.RecordBatch, column: str | None) -> NDArray[np.float64]:
    """Return each row's repeat from this column: 1 for NULL, or without a column."""
    if column is None:
        return np.ones(len(batch))
    repeats = pc.fill_null(batch[column].cast(pa.float64(), safe=False), 1.0).to_numpy()
    if len(wrong := np.flatnonzero(~((repeats >= 0) & (repeats <= MAX_REPEAT)))):
        raise PacklakeError(
            f'A repeat must be from 0 to {MAX_REPEAT:,}, and "{column}" is {repeats[wrong[0]]:g} for '
            f"{batch['id'][int(wrong[0])]}. Mend the value, or filter the row out."
        )
    return repeats
