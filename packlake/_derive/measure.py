"""`Lake.measure`: filling the columns of sharpness, brightness, motion, perceptual hashes, borders and stills."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial

import pyarrow as pa
import pyarrow.compute as pc

from packlake._common.progress import Advance, progress_bar
from packlake._common.tasks import cut_into_tasks
from packlake._derive.row_threads import CodecThreads, Row, map_rows, until_stopped
from packlake._errors import BadSample, check_whole
from packlake._lake.edit.computations.columns import checked_column, open_index, private_column, unfinished
from packlake._lake.edit.computations.writer import ComputedWriter
from packlake._lake.index.snapshot import Snapshot
from packlake._lake.store.blobs import read_blob, read_byte_range
from packlake._lake.store.storage import Storage
from packlake._lake.store.videos import open_video
from packlake._media.borders import Borders
from packlake._media.file_bytes import ReadBytes
from packlake._media.footage.stills import find_stills
from packlake._media.footage.thumbnails import thumbnails
from packlake._media.measures import REVISION, measure_image, measure_video
from packlake._media.video.decode.decoder import DecoderEffort
from packlake._media.video.index import FrameIndex
from packlake._ray.spread import Cluster, workers

PREFIX_REMEDY = "Give the new columns other names with --prefix, such as --prefix my_."
_TYPES = {
    **dict.fromkeys(("sharpness", "brightness", "motion"), pa.float64()),
    "phash": pa.string(),
    **{f"border_{side}": pa.int64() for side in Borders._fields},
    **dict.fromkeys(("still_share", "longest_still"), pa.float64()),
    "stills": pa.list_(pa.struct([("start", pa.float64()), ("stop", pa.float64())])),
}
_TASK_IMAGES, _IMAGES_PER_VIDEO, _FRAMES_PER_IMAGE = 1024, 8, 32


@dataclass
class MeasureReport:
    """What `Lake.measure` did."""

    measured: int = 0
    """Samples that this run measured."""
    done_before: int = 0
    """Samples that had been measured already."""
    tensors: int = 0
    """Samples that were left alone, since they are tensors."""
    failed: dict[str, str] = field(default_factory=dict)
    """The id of each sample that could not be read, and why."""
    columns: list[str] = field(default_factory=list)
    """The names of the columns that were filled."""


def sketch_column(prefix: str) -> str:
    """Return the name of the hidden column that holds each sample's sketch, which `dedupe` compares."""
    return private_column(f"{prefix}measure")


def measure(storage: Storage, *, prefix: str, threads: int | None, cluster: Cluster | None = None) -> MeasureReport:
    """Measure the samples that lack their values, as `Lake.measure` describes."""
    index, name = open_index(storage), f"{prefix}measure"
    snapshot = index.snapshot
    columns = {what: checked_column(snapshot.schema, prefix + what, name, PREFIX_REMEDY) for what in _TYPES}
    report = MeasureReport(columns=list(columns.values()))
    threads = None if threads is None else check_whole("--threads", threads)
    with (
        progress_bar("Measuring", lambda: sum(snapshot.files.values()), None) as advance,
        ComputedWriter(index, "measure", name, REVISION, PREFIX_REMEDY) as results,
        workers(partial(_start_worker, storage, threads, None if cluster else advance), cluster, storage) as run,
    ):
        for outcomes in run(_tasks(snapshot, name, report, advance)):
            advance(len(outcomes) if cluster else 0)
            report.failed |= {row["id"]: reason for row, reason in outcomes if isinstance(reason, str)}
            good = [(row, measured) for row, measured in outcomes if isinstance(measured, dict)]
            values = {
                column: pa.array([measured.get(what) for _, measured in good], _TYPES[what])
                for what, column in columns.items()
            }
            values[sketch_column(prefix)] = pa.array([measured["sketch"] for _, measured in good], pa.binary())
            results.add(pa.Table.from_pylist([row for row, _ in good]), values)
    report.measured = results.stored
    return report


def _tasks(snapshot: Snapshot, name: str, report: MeasureReport, advance: Advance) -> Iterator[list[Row]]:
    """Yield the unmeasured rows in tasks of about equal work, for which a video counts as several images."""

    def in_images(row: Row) -> list[int]:
        return [_IMAGES_PER_VIDEO + row["media"]["frames"] // _FRAMES_PER_IMAGE if row["kind"] == "video" else 1]

    rows = _unmeasured(snapshot, name, report, advance)
    return cut_into_tasks(rows, in_images, lambda _, images: images >= _TASK_IMAGES)


def _unmeasured(snapshot: Snapshot, name: str, report: MeasureReport, advance: Advance) -> Iterator[Row]:
    """Yield the rows that are still to be measured, and count the others in the report."""
    for table, done in unfinished(snapshot, name, REVISION, ["kind", "duration", "media", "_frame_index"]):
        pictures = table.filter(pc.not_equal(table["kind"], "tensor"))
        report.done_before += done
        report.tensors += len(table) - len(pictures)
        advance(done + len(table) - len(pictures))
        yield from (row for batch in pictures.to_batches(4096) for row in batch.to_pylist())


def _start_worker(
    storage: Storage, threads: int | None, advance: Advance | None
) -> Callable[[list[Row]], list[tuple[Row, Row | str]]]:
    """Return the function that does a task. It gives each row's keys with its values, or why it has none."""

    def run(rows: list[Row]) -> list[tuple[Row, Row | str]]:
        outcomes: list[tuple[Row, Row | str]] = []
        for row, measured in map_rows(
            partial(_measure_sample, storage, CodecThreads(rows, threads)), rows, storage, threads
        ):
            names = {key: row[key] for key in ("id", "hash", "_file")}
            outcomes.append((names, str(measured) if isinstance(measured, BadSample) else measured))
            if advance:
                advance()
        return outcomes

    return run


def _measure_sample(storage: Storage, codec_threads: CodecThreads, row: Row) -> Row:
    """Return a sample's values, by their names in `_TYPES`, and its sketch."""
    media, stills = row["media"], dict[str, object]()
    if row["kind"] == "image":
        measured = measure_image(read_blob(storage, media), media["width"], media["height"])
    else:
        read, index = until_stopped(partial(read_byte_range, storage, media)), open_video(storage, row, media)
        measured = measure_video(read, index, media["width"], media["height"])
        stills = _stills(read, index, row["duration"], codec_threads.of(row))
    return measured._asdict() | {f"border_{side}": width for side, width in measured.borders._asdict().items()} | stills


def _stills(read: ReadBytes, index: FrameIndex, duration: float, threads: int) -> Row:
    """Return a video's values for the columns about stretches in which nothing moves."""
    stills = find_stills(thumbnails(read, index, DecoderEffort(threads)), index.seconds, duration)
    lengths = [stop - start for start, stop in stills]
    return {
        "still_share": round(min(1, sum(lengths) / duration), 3) if duration else 1.0,
        "longest_still": round(max(lengths, default=0), 3),
        "stills": [{"start": start, "stop": stop} for start, stop in stills],
    }
