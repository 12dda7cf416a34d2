"""Finding how much of each video its attached videos last for. Windows are planned within that stretch alone."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from packlake._errors import BadSample
from packlake._lake.column_types import is_list
from packlake._lake.local.threads import RequestThreads
from packlake._lake.remote.options import CONNECTIONS
from packlake._lake.store.blobs import Locator
from packlake._lake.store.storage import Storage
from packlake._lake.store.videos import open_video
from packlake._plan.clips import Times, followed_frames

_AT_ONCE = 4096


def early_ends(storage: Storage, batch: pa.RecordBatch, columns: Sequence[str]) -> dict[int, tuple[int, float]]:
    """Return, for the rows whose video outlasts one in these columns, the frames and seconds that all have.

    A locator holds no times, so this reads the frame indexes of the rows whose videos differ in their number of frames.
    """

    def end_of(row: dict[str, Any]) -> tuple[int, float] | None:
        def seconds_of(video: Locator) -> Times:
            return open_video(storage, row, video).times

        blobs = [blob for name in columns for blob in (row[name] if isinstance(row[name], list) else [row[name]])]
        try:
            seconds = seconds_of(row["media"])
            shared = min(
                followed_frames(seconds, seconds_of(blob)) for blob in blobs if blob and blob["kind"] == "video"
            )
        except BadSample:
            return None  # it is reported when the sample is read
        return (shared, float(seconds[shared])) if shared < len(seconds) else None

    uneven = sorted({row for name in columns for row in _uneven_rows(batch["media"], batch[name])})
    wanted, ends = batch.select(["media", "_frame_index", *columns]), dict[int, tuple[int, float]]()
    with RequestThreads(CONNECTIONS, "packlake-fetch") as pool:
        run = pool.map if storage.is_remote else map
        for first in range(0, len(uneven), _AT_ONCE):
            some = uneven[first : first + _AT_ONCE]
            results = zip(some, run(end_of, wanted.take(some).to_pylist()), strict=True)
            ends |= {row: end for row, end in results if end}
    return ends


def _uneven_rows(media: pa.StructArray, column: pa.Array) -> list[int]:
    """Return the rows that hold a video both as their media and in this column, with different numbers of frames."""
    rows = np.asarray(pc.list_parent_indices(column)) if is_list(column.type) else np.arange(len(column))
    targets, blobs = media.take(rows), column.flatten() if is_list(column.type) else column
    are_videos = pc.and_(*(pc.equal(pc.struct_field(side, "kind"), "video") for side in (targets, blobs)))
    differ = pc.not_equal(*(pc.struct_field(side, "frames") for side in (targets, blobs)))
    uneven: list[int] = rows[pc.and_(are_videos, differ).fill_null(False).to_numpy(zero_copy_only=False)].tolist()
    return uneven
