"""Opening a stored video, or a range of one: finding its frame index, and reading no more of that than is needed."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import lru_cache, partial
from typing import TYPE_CHECKING, Any, cast

from packlake._errors import BadSample
from packlake._lake.store.blobs import Locator, read_blob, read_byte_range
from packlake._lake.store.storage import Storage

if TYPE_CHECKING:
    from packlake._media.video.index import FrameIndex, IndexHead

_WHOLE_INDEX_BYTES = 64 << 10  # an index with pages is larger, since it holds its columns twice
_CACHED_BLOCK_BYTES = 64 << 10
_KEPT_HEADS = 4096


def frame_index_of(row: Mapping[str, Any], video: Locator) -> Locator:
    """Return where the frame index of one of a row's videos lies."""
    for listed in row["_frame_index"] or ():
        if listed["video"] == video["checksum"]:
            return listed["blob"]
    raise BadSample("its video has no frame index")


def open_video(storage: Storage, row: Mapping[str, Any], video: Locator) -> FrameIndex:
    """Return the frame index of one of a row's videos. That of a range counts frames and times from its start."""
    stored = frame_index_of(row, video)
    return open_index(storage, stored, video, partial(read_index_part, storage, stored))


def open_index(storage: Storage, stored: Locator, video: Locator, read: Callable[[int, int], bytes]) -> FrameIndex:
    """Do what `open_video` does for the index `stored`, with `read` in place of `read_index_part`."""
    from packlake._media.video import FrameIndex  # a lake of images need not load FFmpeg

    head = (
        None
        if is_read_whole(stored)
        else _head(storage, stored["pack"], stored["offset"], stored["size"], stored["checksum"])
    )
    index = FrameIndex(head, read) if head else FrameIndex(read(0, stored["size"]))
    return index if video["start_frame"] is None else index.of_range(video["start_frame"], video["frames"] or 0)


def is_read_whole(stored: Locator) -> bool:
    """Tell whether a frame index is so small that every window reads all of it."""
    return stored["size"] <= _WHOLE_INDEX_BYTES


def read_index_part(storage: Storage, stored: Locator, offset: int, size: int) -> bytes:
    """Return some bytes of a frame index. A whole one is checked here, and less by the checksums inside it."""
    if size == stored["size"]:
        return read_blob(storage, stored)
    return read_byte_range(storage, stored, offset, size, block_bytes=_CACHED_BLOCK_BYTES)


@lru_cache(_KEPT_HEADS)
def _head(storage: Storage, pack: str, offset: int, size: int, checksum: int) -> IndexHead | None:
    """Return the head of a frame index. It is kept, since the next window of that video then takes a request less."""
    from packlake._media.video.index import read_head

    stored = cast(Locator, {"pack": pack, "offset": offset, "size": size, "checksum": checksum})
    return read_head(partial(read_index_part, storage, stored), size)
