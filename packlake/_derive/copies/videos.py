"""Making the smaller copies of videos, as H.264. All samples that are ranges of one file share one copy of it."""

from __future__ import annotations

import tempfile
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow as pa

from packlake._common.progress import Advance
from packlake._common.tasks import cut_into_tasks
from packlake._derive.copies.settings import CopyResult, CopySettings, ShrinkReport
from packlake._derive.row_threads import CodecThreads, Row, map_rows, until_stopped
from packlake._errors import BadSample
from packlake._lake.edit.computations.columns import private_column
from packlake._lake.index.snapshot import Snapshot
from packlake._lake.local import cache_folder
from packlake._lake.sql.engine import connect
from packlake._lake.sql.quoting import quote
from packlake._lake.store.blobs import Blob, Locator, read_byte_range
from packlake._lake.store.packs import PACK_BYTES, PackWriter, SealedPack
from packlake._lake.store.storage import Storage
from packlake._lake.store.videos import frame_index_of, open_video
from packlake._media.file_bytes import FileBytes
from packlake._media.video.decode.clip import clip_pictures
from packlake._media.video.decode.decoder import DecoderEffort
from packlake._media.video.encode.smaller_copy import encode_copy, index_of_copy, is_transparent
from packlake._media.video.probe.file import probe_video
from packlake._plan.crop import Crop

_PIXELS_PER_BYTE, _MOST_TASK_ROWS = 40, 4096


class VideoTask(NamedTuple):
    """Files whose copies become one pack. Each is a row for a whole file, with its `samples` and the copy's `crop`."""

    files: list[Row]


def video_tasks(
    snapshot: Snapshot,
    settings: CopySettings,
    report: ShrinkReport,
    store: Callable[[CopyResult], None],
    advance: Advance,
    cores: int,
) -> Iterator[VideoTask]:
    """Yield the files that need a copy. The samples of a file that has one already go to `store`."""

    def sizes_of(file: Row) -> tuple[int, int]:
        return file["media"]["frames"] * file["crop"].width * file["crop"].height, len(file["samples"])

    def is_full(files: list[Row], pixels: int, rows: int) -> bool:
        return len(files) >= cores and (pixels >= PACK_BYTES * _PIXELS_PER_BYTE or rows >= _MOST_TASK_ROWS)

    files = _files_without_copy(snapshot, settings, report, store, advance)
    return map(VideoTask, cut_into_tasks(files, sizes_of, is_full))


def _files_without_copy(
    snapshot: Snapshot,
    settings: CopySettings,
    report: ShrinkReport,
    store: Callable[[CopyResult], None],
    advance: Advance,
) -> Iterator[Row]:
    for samples in _samples_by_file(snapshot, settings):
        media = samples[0]["media"]
        crop = max(map(settings.copy_crop, samples))
        fitting = [row for row in samples if settings.has_copy(row, crop)]
        if crop.width >= media["width"]:
            report.not_smaller += len(samples)
        elif fitting:
            report.done_before += len(fitting)
            if lacking := [row for row in samples if not settings.has_copy(row, crop)]:
                store(_with_shared_copy(fitting[0], lacking))
        else:
            # The file's own length is in its frame index. Its ranges tell the least that it can be.
            frames = max((row["media"]["start_frame"] or 0) + row["media"]["frames"] for row in samples)
            whole = media | {"start_frame": None, "frames": frames}
            yield {"media": whole, "_frame_index": samples[0]["_frame_index"], "samples": samples, "crop": crop}
            continue
        advance(len(samples))


def _samples_by_file(snapshot: Snapshot, settings: CopySettings) -> Iterator[list[Row]]:
    """Yield the video samples of each stored file, in the order in which the files lie."""
    hidden = [name for name in ("_frame_index", private_column(settings.column)) if name in snapshot.schema.names]
    copy, quality = (
        quote(name) if name in snapshot.schema.names else "NULL"
        for name in (settings.column, private_column(settings.column))
    )
    listing = ", ".join(["id, hash, _file, media, _frame_index", *map(quote, settings.borders)])
    tables = {} if settings.ids is None else {"_chosen": pa.table({"id": settings.ids})}
    with connect(snapshot, tables, reveal=[*hidden, "_file"], frugal=True, as_stored=True) as db:
        videos = db.sql(
            f"SELECT {listing}, {copy} AS copy, {quality} AS quality FROM samples WHERE kind = 'video'"
            f" {'AND id IN (FROM _chosen)' if tables else ''} ORDER BY media.pack, media.offset, id"
        )
        rows = (row for batch in videos.to_arrow_reader(_MOST_TASK_ROWS) for row in batch.to_pylist())
        for _, samples in groupby(rows, lambda row: (row["media"]["checksum"], row["media"]["width"])):
            yield list(samples)


def _with_shared_copy(owner: Row, samples: Sequence[Row]) -> CopyResult:
    """Give samples the copy that another range of their file has."""
    copy = owner["copy"]
    # Its pack is as old as can be, so that a vacuum in the meantime stops the commit.
    return CopyResult(
        _with_copy(samples, copy, frame_index_of(owner, copy)), SealedPack(copy["pack"], 0, 1), Counter(), {}
    )


def _with_copy(samples: Sequence[Row], copy: Locator, frame_index: Locator) -> list[Row]:
    """Return samples with their own frames of a file's copy."""
    indexes = [{"video": copy["checksum"], "blob": frame_index}]
    return [
        row | {"copy": {**copy, **{key: row["media"][key] for key in ("start_frame", "frames")}}, "indexes": indexes}
        for row in samples
    ]


@dataclass(frozen=True)
class VideoCopier:
    """Makes the copies of a `VideoTask`, in this process or on a cluster's worker."""

    storage: Storage
    column: str
    quality: int
    threads: int | None
    advance: Advance

    def __call__(self, task: VideoTask) -> CopyResult:
        result = CopyResult([], None, Counter(), {})
        placed: list[tuple[list[Row], Locator, Locator]] = []
        with PackWriter(self.storage) as pack, tempfile.TemporaryDirectory(dir=cache_folder.scratch_folder()) as folder:
            copy = partial(self._copy, Path(folder), CodecThreads(task.files, self.threads))
            for file, blobs in map_rows(copy, task.files, self.storage, self.threads):
                samples = file["samples"]
                self.advance(len(samples))
                if isinstance(blobs, BadSample):
                    result.failed.update({row["id"]: str(blobs) for row in samples})
                elif blobs is None:
                    result.counts["transparent"] += len(samples)
                    result.rows.extend(row | {"copy": None} for row in samples if row["copy"])
                else:
                    video, index = pack.add(blobs[0], column=self.column), pack.add(blobs[1], column="_frame_index")
                    placed.append((samples, video, index))
                    result.counts.update(original_bytes=file["media"]["size"], copy_bytes=video["size"])
            sealed = pack.seal()  # which gives the locators their offsets
        result.rows.extend(row for copied in placed for row in _with_copy(*copied))
        return result._replace(pack=sealed)

    def _copy(self, folder: Path, codec_threads: CodecThreads, file: Row) -> tuple[Blob, Blob] | None:
        """Return a file's copy, which lies in the folder, and its frame index; or None if the file is transparent."""
        index = open_video(self.storage, file, file["media"])
        read = partial(read_byte_range, self.storage, file["media"])
        crop: Crop = file["crop"]
        if is_transparent(until_stopped(read), index):
            return None
        pictures = clip_pictures(read, index, crop, effort=DecoderEffort(codec_threads.of(file)))
        stoppable: Iterator[Any] = map(until_stopped(lambda picture: picture), pictures)
        with tempfile.NamedTemporaryFile(dir=folder, delete=False) as written:
            encode_copy(stoppable, index.seconds, written, self.quality)
        data = FileBytes(partial(_read_file, written.name), Path(written.name).stat().st_size)
        frame_index = index_of_copy(probe_video(data).frame_index, index, crop.width, crop.height)
        video = Blob.of(data, "video", "mp4", crop.width, crop.height, index.frames)
        return video, Blob.of(frame_index, "frame_index", "packlake")


def _read_file(path: str, offset: int, size: int) -> bytes:
    with open(path, "rb") as file:
        file.seek(offset)
        return file.read(size)
