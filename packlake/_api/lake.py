"""`packlake.open` and the public `Lake`.

A `Lake` is `BaseLake`, which opens and reads, with one class of further methods for each task. A method checks its
options and makes one call. It imports what it calls only then, so that opening a lake stays quick.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from packlake._api.computing import ComputingMethods
from packlake._api.editing import EditingMethods
from packlake._api.searching import SearchingMethods
from packlake._api.upkeep import UpkeepMethods
from packlake._api.versions import VersionMethods
from packlake._lake.lake import storage_of
from packlake._lake.store.storage import PathLike


def open(
    lake: PathLike,
    *,
    version: int | str | None = None,
    storage_options: Mapping[str, Any] | None = None,
    cache_size: int | str | None = None,
) -> Lake:
    """Open a lake, which stays at `version` if that is given, and otherwise always reads its latest version.

    Args:
        lake: a folder, or a URL such as "s3://bucket/lake".
        version: a number or a tag.
        storage_options: endpoint and credentials; by default from the usual environment variables and files.
        cache_size: keep up to this much remote media on this machine's disk, as in "200GB". By default none.
    """
    return Lake(storage_of(lake, storage_options, cache_size), version)


class Lake(SearchingMethods, ComputingMethods, UpkeepMethods, VersionMethods, EditingMethods):
    """An opened lake, made by `packlake.open`. It holds no connection, so it can be pickled and can cross a fork.

    SQL sees it as the table `samples`, with one row for each image, video or tensor.

    Columns:
        id: `source/key`, which is unique.
        source: the name of the input that the sample came from.
        key: the sample's path or name inside that input.
        kind: "image", "video" or "tensor".
        format: "jpeg", "png", "mp4" and so on, as read from the bytes.
        width: in pixels, as the picture is displayed.
        height: in pixels, as the picture is displayed.
        aspect: width / height.
        frames: how many frames were counted; 1 for an image.
        fps: the usual frame rate, or the mean if it varies much; NULL for an image.
        duration: in seconds; NULL for an image.
        bytes: the size of the media; for a range, that of its video packets.
        hash: the SHA-256 of the media; for a range, a digest of its file and its frames.
        media: the locator, which says where the bytes lie. `media.checksum` is the file's, and `media.start_frame` the
            first frame of a range.
        caption: the sample's text.
        captions: a list of texts, for a sample that has several.
    """
