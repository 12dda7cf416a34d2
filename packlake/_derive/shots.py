"""`Lake.shots`: cutting a lake's videos into shots, each a sample that is a range of its video's frames."""

from __future__ import annotations

import math
import time
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from itertools import pairwise

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from packlake._common.cores import usable_cores
from packlake._common.progress import Advance, progress_bar
from packlake._common.tasks import cut_into_tasks
from packlake._derive.row_threads import CodecThreads, Row, map_rows, until_stopped
from packlake._errors import BadSample, PacklakeError, check_flag, check_number, check_whole
from packlake._lake import schema
from packlake._lake.edit.computations import writer as results
from packlake._lake.edit.computations.columns import open_index, unfinished
from packlake._lake.edit.locating import matching_ids
from packlake._lake.edit.shots import RECORD_TYPE, SHOT_ID, Shot, VideoShots, check_columns, follow_videos, store_shots
from packlake._lake.index.commits import IndexWriter
from packlake._lake.index.edit import IndexEdit
from packlake._lake.index.snapshot import Snapshot
from packlake._lake.ranges import range_facts
from packlake._lake.store.blobs import read_byte_range
from packlake._lake.store.storage import Storage
from packlake._lake.store.videos import open_video
from packlake._media.footage.shots import video_shots
from packlake._media.video.index import FrameIndex
from packlake._plan.arrays import Floats
from packlake._plan.clips import follow_frames
from packlake._ray.spread import Cluster, workers

_TASK_FRAMES_PER_CORE, _FRAMES_PER_OPENING = 10_000, 30
_MOST_WAITING_SHOTS = 100_000
_ROUNDING_SECONDS = 0.002


@dataclass
class ShotsReport:
    """What `Lake.shots` did."""

    videos: int = 0
    """Videos that this run has cut."""
    added: int = 0
    """Shots that are new samples."""
    kept: int = 0
    """Shots that were found again, and stay as they were."""
    removed: int = 0
    """Earlier shots that were not found again, or whose video has changed or gone."""
    deleted: int = 0
    """Shots that were not added, since they share frames with a deleted one."""
    too_short: int = 0
    """Shots that were not added, since they are shorter than `min_seconds`."""
    without_shots: list[str] = field(default_factory=list)
    """The ids of the videos that gave no shot."""
    done_before: int = 0
    """Videos that had been cut already."""
    other_lengths: int = 0
    """Those videos of `done_before` that were cut with another `min_seconds` or `max_seconds`."""
    failed: dict[str, str] = field(default_factory=dict)
    """The videos that could not be read, each with the reason."""


def shots(
    storage: Storage,
    *,
    where: str | None,
    min_seconds: float,
    max_seconds: float | None,
    redo: bool,
    threads: int | None,
    cluster: Cluster | None = None,
) -> ShotsReport:
    """Cut videos as `Lake.shots` describes. Workers only read, and this process commits about once a minute."""
    least = check_number("--min-seconds", min_seconds)
    most = None if max_seconds in (None, math.inf) else check_number("--max-seconds", max_seconds, least=0.001)
    if most is not None and most < least:
        raise PacklakeError(f"--max-seconds is {most:g}, which is less than --min-seconds, {least:g}. Change one.")
    threads = None if threads is None else check_whole("--threads", threads)
    index, report, lengths = open_index(storage), ShotsReport(), {"min_seconds": least, "max_seconds": most}
    check_columns(index.snapshot.schema)
    index.transact("shots", lambda edit: setattr(report, "removed", follow_videos(edit)))
    videos = partial(
        _whole_videos, index.snapshot, None if where is None else matching_ids(index.snapshot, where, {})["id"]
    )
    wanted = partial(_to_cut, videos, lengths, check_flag("redo", redo))

    def frames() -> int:
        return sum(pc.sum(table["frames"]).as_py() or 0 for table in wanted(ShotsReport()))

    waiting, due = dict[str, VideoShots](), time.monotonic() + results.COMMIT_SECONDS
    with (
        progress_bar("Finding shots, in frames", frames, None) as advance,
        workers(
            partial(_start_worker, storage, least, most, threads, None if cluster else advance), cluster, storage
        ) as run,
    ):
        try:
            for outcomes in run(_tasks(wanted(report), 1 if cluster else threads or usable_cores())):
                for row, outcome in outcomes:
                    advance(row["frames"] if cluster else 0)
                    if isinstance(outcome, str):
                        report.failed[row["id"]] = outcome
                    else:
                        waiting[row["id"]] = VideoShots(row["hash"], outcome[0])
                        report.too_short += outcome[1]
                        report.without_shots += [] if outcome[0] else [row["id"]]
                if time.monotonic() >= due or sum(len(cut.shots) for cut in waiting.values()) >= _MOST_WAITING_SHOTS:
                    started, cuts, waiting = time.monotonic(), waiting, {}
                    _commit(index, cuts, lengths, report)
                    due = results.next_commit(started)
        finally:
            _commit(index, waiting, lengths, report)
    return report


def _commit(
    index: IndexWriter, cuts: dict[str, VideoShots], lengths: dict[str, float | None], report: ShotsReport
) -> None:
    """Store the shots of some videos, by their ids, and count them in the report."""
    counts = Counter[str]()

    def prepare(edit: IndexEdit) -> None:
        nonlocal counts
        counts = store_shots(edit, cuts, lengths)

    if cuts:
        index.transact("shots", prepare)
    for what, count in counts.items():
        setattr(report, what, getattr(report, what) + count)


def _whole_videos(snapshot: Snapshot, ids: pa.ChunkedArray | None) -> Iterator[pa.Table]:
    """Yield the videos that are no shots themselves, with their attached blobs."""
    blobs = [field for field in schema.blob_fields(snapshot.schema) if not schema.has_mark(field, schema.COMPUTED)]
    shot_columns = pa.schema(
        [(schema.PARENT, pa.string()), (schema.SHOTS, pa.int64()), (schema.SHOTS_RECORD, RECORD_TYPE)]
    )
    for table, _ in unfinished(
        snapshot, schema.SHOTS, None, ["kind", "frames", "fps", "duration", *blobs, *shot_columns]
    ):
        is_shot = pc.or_(table[schema.PARENT].is_valid(), pc.match_substring_regex(table["id"], SHOT_ID))
        videos = table.filter(pc.and_not(pc.equal(table["kind"], "video"), is_shot))
        yield videos if ids is None else videos.filter(pc.is_in(videos["id"], ids))


def _to_cut(
    videos: Callable[[], Iterator[pa.Table]], lengths: dict[str, float | None], redo: bool, report: ShotsReport
) -> Iterator[pa.Table]:
    """Yield the videos that are still to be cut, and count the others."""
    for table in videos():
        is_cut, is_alike = (table[name].is_valid().to_numpy() for name in (schema.SHOTS, schema.SHOTS_RECORD))
        for name, seconds in lengths.items():
            is_alike = is_alike & (
                pc.fill_null(pc.struct_field(table[schema.SHOTS_RECORD], name), 0).to_numpy() == (seconds or 0)
            )
        is_done = is_cut & is_alike if redo else is_cut
        report.done_before += int(is_done.sum())
        report.other_lengths += int((is_done & ~is_alike).sum())
        yield table.filter(~is_done)


def _tasks(tables: Iterator[pa.Table], cores: int) -> Iterator[list[Row]]:
    return cut_into_tasks(
        (row for table in tables for batch in table.to_batches(4096) for row in batch.to_pylist()),
        lambda row: [min(row["frames"], _TASK_FRAMES_PER_CORE) + _FRAMES_PER_OPENING],
        lambda _, frames: frames >= _TASK_FRAMES_PER_CORE * cores,
    )


def _start_worker(
    storage: Storage, least: float, most: float | None, threads: int | None, advance: Advance | None
) -> Callable[[list[Row]], list[tuple[Row, tuple[list[Shot], int] | str]]]:
    """Return the function that does a task. It gives each row's keys with its shots, or why it has none."""

    def cut(codec_threads: CodecThreads, row: Row) -> tuple[list[Shot], int]:
        """Return a video's shots, and the number of those that were too short."""
        index = open_video(storage, row, row["media"])
        read = until_stopped(partial(read_byte_range, storage, row["media"]))
        whole = video_shots(read, index, row["fps"], codec_threads.of(row), advance or (lambda _: None))
        edges = np.append(index.seconds, row["duration"])
        split = [within_lengths(shot, edges, least, most) for shot in whole]
        return _described(storage, row, index, [piece for pieces in split for piece in pieces]), split.count([])

    def run(rows: list[Row]) -> list[tuple[Row, tuple[list[Shot], int] | str]]:
        outcomes = map_rows(partial(cut, CodecThreads(rows, threads)), rows, storage, threads, uses_torch=False)
        return [
            (
                {key: row[key] for key in ("id", "hash", "frames")},
                str(outcome) if isinstance(outcome, BadSample) else outcome,
            )
            for row, outcome in outcomes
        ]

    return run


def within_lengths(shot: range, edges: Floats, least: float, most: float | None) -> list[range]:
    """Return a shot as the fewest equal pieces that last at most `most` seconds, without those under `least`.

    `edges` holds when each frame of the video starts, and when the last ends. Where equal pieces would all be too
    short, the pieces are as long as they may be, and the rest is left. A piece has at least one frame.
    """
    times = edges[shot.start : shot.stop + 1]
    bounds = [0]
    while bounds[-1] < len(shot):  # the longest pieces, which are the fewest
        reach = np.searchsorted(times, times[bounds[-1]] + (most or math.inf) + _ROUNDING_SECONDS, "right") - 1
        bounds.append(max(bounds[-1] + 1, int(reach)))
    equal = np.searchsorted(times, np.linspace(times[0], times[-1], len(bounds)) - 1e-6)
    seconds = np.diff(times[equal])
    if seconds.min() > max(0, least - _ROUNDING_SECONDS) and seconds.max() <= (most or math.inf) + _ROUNDING_SECONDS:
        bounds = equal.tolist()
    pieces = (pair for pair in pairwise(bounds) if times[pair[1]] - times[pair[0]] >= least - _ROUNDING_SECONDS)
    return [shot[first:stop] for first, stop in pieces]


def _described(storage: Storage, row: Row, index: FrameIndex, frame_ranges: list[range]) -> list[Shot]:
    """Return shots with their columns, and with the frames that the loader would take of each attached video."""
    cells = (cell for name, cell in row.items() if name not in ("media", "_frame_index"))
    blobs = (blob for cell in cells for blob in (cell if isinstance(cell, list) else [cell]) if isinstance(blob, dict))
    attached = {
        (blob["checksum"], blob["start_frame"]): open_video(storage, row, blob).seconds  # type: ignore[arg-type]
        for blob in blobs
        if blob.get("kind") == "video"
    }
    video, described = row["media"] | {"fps": row["fps"], "duration": row["duration"]}, []
    for frames in frame_ranges:
        ends = np.array([frames[0], frames[-1]])
        followed = {key: follow_frames(ends, index.seconds, seconds) for key, seconds in attached.items()}
        ranges = {key: range(int(pair[0]), int(pair[1]) + 1) for key, pair in followed.items() if pair is not None}
        described.append(Shot(frames, range_facts(index, frames.start, frames.stop, video), ranges))
    return described
