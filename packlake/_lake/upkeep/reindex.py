"""Adding sound to the frame indexes of the videos that an earlier release has ingested. No pixel changes."""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import partial
from itertools import islice
from typing import Any, NamedTuple

import pyarrow as pa

from packlake._common.cores import usable_cores
from packlake._common.progress import progress_bar
from packlake._errors import BadSample, PacklakeError
from packlake._lake.column_names import find_column
from packlake._lake.edit.locating import rows_by_file
from packlake._lake.index.arrays import patch, take_rows
from packlake._lake.index.commits import IndexWriter
from packlake._lake.index.edit import IndexEdit
from packlake._lake.local.threads import RequestThreads
from packlake._lake.sql.engine import connect
from packlake._lake.sql.memory import BATCH_ROWS
from packlake._lake.store.blobs import Blob, read_blob, read_byte_range
from packlake._lake.store.storage import Storage
from packlake._lake.store.videos import frame_index_of
from packlake._media.file_bytes import HELD_BYTES, FileBytes
from packlake._media.video import FrameIndex, probe_video
from packlake._media.video.index import with_audio_of

_VIDEOS_PER_COMMIT = 2000


@dataclass
class ReindexReport:
    """What `reindex` did."""

    samples: int = 0
    """The samples whose sound is now known."""
    failed: dict[str, str] = field(default_factory=dict)
    """Id → why its video could not be read."""
    version: int = 0
    """The lake's version afterwards."""


class _Sound(NamedTuple):
    """What has been found out about the sound of one video."""

    has_audio: bool
    frame_index: bytes | None
    """The video's new frame index, if it needs that."""


def reindex(storage: Storage, progress: bool | None) -> ReindexReport:
    """Read each video whose `has_audio` is NULL, and commit its new index. It goes on where an earlier run stopped."""
    index, report = IndexWriter(storage), ReindexReport()
    schema = index.snapshot.schema
    if (column := find_column("has_audio", schema.names)) and schema.field(column).type != pa.bool_():
        raise PacklakeError(f'The column "{column}" holds no flags. Copy it with annotate --set, and drop it.')
    with connect(index.snapshot, reveal=["_frame_index"]) as db:
        videos = db.sql(
            "SELECT DISTINCT ON (media.checksum) id, media, _frame_index FROM samples WHERE kind = 'video' "
            f"{'AND has_audio IS NULL' if column else ''}"
        ).to_arrow_table()
    rows = (row for batch in videos.to_batches(_VIDEOS_PER_COMMIT) for row in batch.to_pylist())
    with progress_bar("Reindexing", videos.__len__, progress) as advance, RequestThreads(usable_cores()) as pool:
        while chunk := list(islice(rows, _VIDEOS_PER_COMMIT)):
            sounds = {}
            for row, found in zip(chunk, pool.map(partial(_find_sound, storage), chunk), strict=True):
                advance()
                if isinstance(found, str):
                    report.failed[row["id"]] = found
                else:
                    sounds[row["media"]["checksum"]] = found
            changed = [0]
            index.transact("reindex", partial(_write, sounds, column or "has_audio", changed))
            report.samples += changed[0]
    report.version = index.snapshot.version
    return report


def _find_sound(storage: Storage, row: dict[str, Any]) -> _Sound | str:
    """Return what is to be stored for a row's video, or why it cannot be read."""
    media = row["media"]
    try:
        stored = read_blob(storage, frame_index_of(row, media))
        known = FrameIndex(stored)
        if known.kind != "stream" or "audio" in known.header:
            return _Sound(bool(known.header.get("audio")), None)
        is_held = media["size"] <= HELD_BYTES
        data = (
            read_blob(storage, media) if is_held else FileBytes(partial(read_byte_range, storage, media), media["size"])
        )
        info = probe_video(data)
        if info.frames != known.frames:
            return "its frames are counted otherwise today; ingest it into a new source"
        return _Sound(info.has_audio, with_audio_of(stored, info.frame_index))
    except BadSample as error:
        return str(error)


def _write(sounds: dict[int, _Sound], column: str, changed: list[int], edit: IndexEdit) -> None:
    """Give the new indexes and flags to all rows that have these videos now. Their number goes to `changed`."""
    if column not in edit.schema.names:
        edit.schema = edit.schema.append(pa.field(column, pa.bool_()))
    blobs = {
        key: Blob.of(sound.frame_index, "frame_index", "packlake") for key, sound in sounds.items() if sound.frame_index
    }
    locators = dict(zip(blobs, edit.store_blobs(blobs.values(), "_frame_index"), strict=True))
    changed[0] = 0
    wanted = {"_videos": pa.table({"checksum": pa.array(sounds, pa.int64())})}
    with connect(edit.snapshot, wanted, reveal=("_file", "_row"), frugal=True) as db:
        found = db.sql("SELECT _file, _row FROM samples WHERE media.checksum IN (FROM _videos) ORDER BY _file")
        for name, places in rows_by_file(found.to_arrow_reader(BATCH_ROWS)):
            table, numbers = edit.read(name), places["_row"].to_numpy()
            rows = take_rows(table.select(["media", "_frame_index"]), numbers).to_pylist()
            for row in rows:
                video = row["media"]["checksum"]
                row[column] = sounds[video].has_audio
                for listed in row["_frame_index"]:
                    listed["blob"] = locators.get(video, listed["blob"]) if listed["video"] == video else listed["blob"]
            values = pa.Table.from_pylist(rows, pa.schema(map(edit.schema.field, ("_frame_index", column))))
            edit.replace(name, patch(table, numbers, values))
            changed[0] += len(rows)
    edit.summary = {"samples": changed[0]}
