"""A stored range of a video as a file of its own, for those who take a sample's bytes out of the lake."""

from __future__ import annotations

import tempfile
import weakref
from collections.abc import Mapping
from functools import partial
from typing import IO, Any

from packlake._errors import PacklakeError
from packlake._lake.local import cache_folder
from packlake._lake.store.blobs import Locator, read_byte_range
from packlake._lake.store.storage import Storage
from packlake._lake.store.videos import open_video
from packlake._media.file_bytes import HELD_BYTES, Bytes, FileBytes

CUT_FORMAT = "mp4"


def cut_range(storage: Storage, row: Mapping[str, Any], video: Locator) -> Bytes:
    """Return an mp4 of exactly the frames of one of a row's ranges, with its sound. Raises `BadSample` for damage."""
    from packlake._media.video.encode.cut import cut_video  # a lake of images need not load FFmpeg

    index = open_video(storage, row, video)
    if index.kind == "stream" and "audio" not in index.header:
        raise PacklakeError(
            f'The sound of "{row["id"]}" is not indexed, so it cannot be cut. Run packlake reindex LAKE.'
        )
    times, stop = index.rising("seconds"), index.start_frame + index.frames
    if stop < index.file_frames:
        duration = float(times[stop]) - index.start_seconds
    elif video == row["media"] and (row.get("duration") or 0) > index.times[index.frames - 1]:
        duration = row["duration"]
    else:  # the index does not say how long the file's last frame lasts
        duration = float(index.times[index.frames - 1] + (times[stop - 1] - times[max(0, stop - 2)] or 1))
    # The file is closed when the bytes that read from it are dropped.
    file = tempfile.SpooledTemporaryFile(HELD_BYTES, dir=str(cache_folder.scratch_folder()))  # noqa: SIM115
    try:
        size = video["width"] or 1, video["height"] or 1
        cut_video(partial(read_byte_range, storage, video), index, size, duration, file)
        data = FileBytes(partial(_read, file), file.seek(0, 2))
    except BaseException:
        file.close()
        raise
    weakref.finalize(data, file.close)
    return data if len(data) > HELD_BYTES else data[:]


def _read(file: IO[bytes], offset: int, size: int) -> bytes:
    file.seek(offset)
    return file.read(size)
