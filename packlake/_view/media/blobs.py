"""Reading one sample's blobs for the page, from inside the lake only."""

from __future__ import annotations

import os
from collections.abc import Mapping
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING, Any

from packlake._errors import BadSample
from packlake._lake.store.blobs import Locator, read_blob, read_byte_range
from packlake._lake.store.byte_ranges import WHY_ABSENT, is_absent, is_linked
from packlake._lake.store.storage import Storage
from packlake._lake.store.videos import frame_index_of, open_video
from packlake._media.tensor_header import read_tensor_header

if TYPE_CHECKING:
    from packlake._media.video import FrameIndex

_MOST_TENSOR_HEADER_BYTES = 1 << 20
# Containers that browsers may play. None of these types is ever run or rendered as a page.
VIDEO_TYPES = {"mp4": "video/mp4", "mov": "video/mp4", "webm": "video/webm", "mkv": "video/webm"}


class SampleBlob:
    """A blob that the viewer may read: one inside the lake, or with `linked` also one that the lake links to.

    Its row must have been read from the index itself, and never from the result of a user's SQL. Making one for any
    other blob raises `BadSample`.
    """

    def __init__(self, storage: Storage, row: Mapping[str, Any], locator: Locator, *, linked: bool) -> None:
        self.storage, self.row, self.locator = storage, row, locator
        _check_inside(storage, locator, linked)
        if locator["kind"] == "video":
            _check_inside(storage, frame_index_of(row, locator), linked)

    def __hash__(self) -> int:
        return hash((self.storage, *self.locator.values()))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, SampleBlob) and (self.storage, self.locator) == (other.storage, other.locator)

    def read(self, offset: int, size: int) -> bytes:
        """Return a byte range of the blob. If that is all of it, it is compared with its checksum."""
        if size == self.locator["size"]:
            return read_blob(self.storage, self.locator)
        return read_byte_range(self.storage, self.locator, offset, size)

    def check_present(self) -> None:
        """Raise the error that reading would, if the blob's file is missing or ends too early."""
        if size := self.locator["size"]:
            self.read(size - 1, 1)

    def frame_index(self) -> FrameIndex:
        """Return the frame index of this video."""
        return open_video(self.storage, self.row, self.locator)

    def plays_as_stored(self) -> bool:
        """Tell whether a browser that is given this video's file would show its frames, and no others.

        It would play past the ends of a range, and Firefox shows the frames that an edit list hides.
        """
        if self.locator["format"] not in VIDEO_TYPES or self.locator["start_frame"] is not None:
            return False
        may_have_edit_list, index = self.locator["format"] in ("mp4", "mov"), self.frame_index()
        return not may_have_edit_list or len(index.column("size", 0)) == index.frames  # a frame for each packet

    def tensors(self) -> list[dict[str, Any]]:
        """Return the name, dtype and shape of each tensor in this safetensors file."""
        header = read_tensor_header(self.read, min(self.locator["size"], _MOST_TENSOR_HEADER_BYTES))
        tensors = ((name, header.fields[name]) for name in header.order)
        return [{"name": name, "dtype": tensor.dtype, "shape": list(tensor.shape)} for name, tensor in tensors]


def _check_inside(storage: Storage, locator: Locator, linked: bool) -> None:
    """Raise `BadSample` unless a locator points into the lake's packs, or is linked and that is allowed.

    The index may come from anyone, and so may the symbolic links in a lake's folder.
    """
    pack, numbers = locator["pack"], (locator["offset"], locator["size"])
    if not pack or None in numbers or min(numbers) < 0:
        raise BadSample("the index does not say where its bytes are")
    if is_absent(pack):
        raise BadSample(WHY_ABSENT)
    outside = is_linked(pack)
    if not outside:
        parts = PurePosixPath(pack.replace("\\", "/")).parts
        if parts[:1] != ("packs",) or ".." in parts or "\0" in pack:
            raise BadSample("the index places it outside the lake's packs")
        if not storage.is_remote:
            outside = not Path(os.path.realpath(storage.path(pack))).is_relative_to(os.path.realpath(storage.root))
    if outside and not linked:
        raise BadSample("it is a linked file, outside the lake; to see those, start the viewer with --linked")
