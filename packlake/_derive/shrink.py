"""`Lake.shrink`: storing training-size copies of large images and videos beside the originals."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from itertools import chain

import pyarrow as pa

from packlake._common.cores import usable_cores
from packlake._common.progress import Advance, progress_bar
from packlake._derive.copies.images import ImageCopier, image_tasks, quality_cells, sample_keys
from packlake._derive.copies.settings import CopyResult, CopySettings, ShrinkReport
from packlake._derive.copies.videos import VideoCopier, VideoTask, video_tasks
from packlake._derive.row_threads import Row
from packlake._errors import PacklakeError, check_flag, check_number, check_whole
from packlake._lake.edit.computations.columns import checked_column, open_index
from packlake._lake.edit.computations.writer import ComputedWriter
from packlake._lake.edit.locating import matching_ids
from packlake._lake.schema import FRAME_INDEX, LOCATOR
from packlake._lake.store.storage import Storage
from packlake._load.catalog.borders import border_columns
from packlake._plan.buckets import Size, parse_size
from packlake._ray.spread import Cluster, workers

_REMEDY = "Choose another --name."


def shrink(
    storage: Storage,
    *,
    size: Size,
    name: str,
    quality: int,
    threads: int | None,
    where: str | None = None,
    trim_borders: bool = False,
    cluster: Cluster | None = None,
) -> ShrinkReport:
    """Copy the samples that are larger than `size`, as `Lake.shrink` describes.

    Each copy is the whole picture, upright and in sRGB, scaled to just cover `size`, as a JPEG or as H.264.
    """
    index, report = open_index(storage), ShrinkReport()
    snapshot = index.snapshot
    column = checked_column(snapshot.schema, name, name, _REMEDY)
    if column in snapshot.schema.names and snapshot.schema.field(column).type != LOCATOR:
        raise PacklakeError(f'The column "{column}" holds other values than copies. {_REMEDY}')
    check_number("--quality", check_whole("--quality", quality), 1, 100)
    threads = None if threads is None else check_whole("--threads", threads)
    borders = border_columns(snapshot, snapshot.schema) if check_flag("trim_borders", trim_borders) else []
    ids = None if where is None else matching_ids(snapshot, where, {})["id"]
    settings, dropped = CopySettings(column, parse_size(size), quality, borders, ids), 0
    with (
        progress_bar("Shrinking", lambda: sum(snapshot.files.values()) if ids is None else len(ids), None) as advance,
        ComputedWriter(index, "shrink", column, None, _REMEDY) as results,
        ComputedWriter(index, "shrink", column, None, _REMEDY, is_partial=True) as recognised,
        workers(
            partial(_start_worker, storage, column, quality, threads, None if cluster else advance), cluster, storage
        ) as run,
    ):

        def store(copied: CopyResult) -> None:
            nonlocal dropped
            for what, count in copied.counts.items():
                setattr(report, what, getattr(report, what) + count)
            report.failed |= copied.failed
            dropped += sum(not row["copy"] for row in copied.rows)
            cells = {column: pa.array([row["copy"] for row in copied.rows], LOCATOR)}
            indexes = pa.array([row.get("indexes") for row in copied.rows], pa.list_(FRAME_INDEX))
            samples = sample_keys(copied.rows).append_column("_frame_index", indexes)
            results.add(samples, cells | quality_cells(settings, len(copied.rows)), copied.pack)

        images = image_tasks(snapshot, settings, report, recognised, advance, on_cluster=bool(cluster))
        videos = video_tasks(snapshot, settings, report, store, advance, 1 if cluster else threads or usable_cores())
        for copied in run(chain[list[Row] | VideoTask](images, videos)):
            left_alone = copied.counts["transparent"] + copied.counts["not_smaller"] + len(copied.failed)
            advance(sum(bool(row["copy"]) for row in copied.rows) + left_alone if cluster else 0)
            store(copied)
    report.made = max(0, results.stored - dropped)
    return report


def _start_worker(
    storage: Storage, column: str, quality: int, threads: int | None, advance: Advance | None
) -> Callable[[list[Row] | VideoTask], CopyResult]:
    """Return the function that does a task, of images or of videos."""
    arguments = storage, column, quality, threads, advance or (lambda done=1: None)
    images, videos = ImageCopier(*arguments), VideoCopier(*arguments)
    return lambda task: videos(task) if isinstance(task, VideoTask) else images(task)
