"""What the CPU's threads hand to a device in place of finished pixels: files, packets and unresized pictures."""

from __future__ import annotations

from enum import IntEnum
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from packlake._load.stages.buffers import Allocate
from packlake._load.stages.pixels import PixelLayout
from packlake._media.geometry import EXIF_ORIENTATIONS
from packlake._media.image import StoredPicture
from packlake._media.image.jpeg import JpegHeader
from packlake._media.resample import Pixels
from packlake._plan.arrays import Ints
from packlake._plan.crop import Crop, Crops

if TYPE_CHECKING:
    from packlake._media.video.coded import CodedClip

MOST_DEVICE_BYTES = 1 << 30
"""How much of a device's memory unresized pictures take at a time. A clip that needs more is left to the CPU."""
_ALIGNMENT = 256
_UNTURNED, _NO_MATRIX = (False, False, False), (0.0, 0.0, False)


class PictureForm(IntEnum):
    """The form in which a picture is handed over, and so how it lies in the device's memory."""

    FINISHED = 0
    """(3, T, H, W), which the CPU has already resized, cropped and flipped."""
    DECODED = 1
    """(H, W, 3), as it is stored."""
    JPEG = 2
    """A file, which the device decodes to (H, W, 3)."""
    VIDEO = 3
    """Packets, which the device decodes to T frames of NV12."""


PICTURE = np.dtype(
    [
        ("row", np.int64),
        ("kind", np.int64),
        ("at", np.int64),  # in the device's memory, from the start of its parcel's room
        ("file", np.int64, 2),  # where a JPEG starts and stops in its parcel's `files`
        ("size", np.int64, 2),  # stored width and height, in pixels
        ("extent", np.float64, 2),  # the same, without the part of a last pixel that a scaled decode rounded up
        ("turn", np.bool_, 3),  # to display: swap the axes, then reverse left to right, then top to bottom
        ("matrix", np.float64, 3),  # of YUV: the shares of red and blue in luma, and whether the range is full
    ]
)
"""The record of one picture in a parcel."""


class SealedParcel(NamedTuple):
    """The pictures of one piece of a batch. It holds only arrays and packets, so it can leave a subprocess."""

    records: NDArray[Any]
    """A `PICTURE` for each."""
    room_bytes: int
    """How much of the device's memory they take, once all are decoded."""
    pixels: NDArray[np.uint8]
    """What the CPU decoded, as it is to lie at the start of the parcel's room."""
    files: NDArray[np.uint8]
    videos: dict[int, CodedClip]
    """The packets of the clips, by row of the batch."""


class Parcels(NamedTuple):
    """All parcels of a batch. They stand in for its `pixels` until the device has made those."""

    layout: PixelLayout
    crops: Crops
    bars: Ints
    sealed: list[SealedParcel]
    """Of several records for one row, the last counts: it is that of a stand-in."""


class Parcel:
    """A parcel collects the pictures of the rows from `first_row` on. Each is to become its crop, with `frames`."""

    def __init__(self, first_row: int, crops: list[Crop], frames: int) -> None:
        self._first_row, self._crops, self._frames = first_row, crops, frames
        self._decoded: list[tuple[list[Any], Pixels]] = []
        self._coded: list[tuple[list[Any], int]] = []
        self._videos: dict[int, CodedClip] = {}

    def canvas(self, number: int) -> Pixels:
        """Return the array in which a decoder on the CPU finishes a picture."""
        size = self._crops[number].width, self._crops[number].height
        pixels = np.empty((3, self._frames, *size[::-1]), np.uint8)
        self._decoded.append(([number, PictureForm.FINISHED, 0, (0, 0), size, size, _UNTURNED, _NO_MATRIX], pixels))
        return pixels

    def add_decoded(self, number: int, stored: StoredPicture) -> None:
        """Add an image that the CPU has decoded, and the device is to resize."""
        size, extent = stored.pixels.shape[1::-1], (stored.width / stored.shrink, stored.height / stored.shrink)
        record = [
            number,
            PictureForm.DECODED,
            0,
            (0, 0),
            size,
            extent,
            EXIF_ORIENTATIONS[stored.orientation],
            _NO_MATRIX,
        ]
        self._decoded.append((record, stored.pixels))

    def add_jpeg(self, number: int, start: int, stop: int, header: JpegHeader) -> None:
        """Add a JPEG for the device to decode. It lies from `start` to `stop` in the buffer that `seal` gets."""
        size = header.width, header.height
        record = [
            number,
            PictureForm.JPEG,
            0,
            (start, stop),
            size,
            size,
            EXIF_ORIENTATIONS[header.orientation],
            _NO_MATRIX,
        ]
        self._coded.append((record, 3 * header.width * header.height))

    def add_video(self, number: int, clip: CodedClip) -> None:
        """Add the packets of a clip for the device to decode."""
        size, matrix = (clip.width, clip.height), (clip.red_share, clip.blue_share, clip.full_range)
        record = [number, PictureForm.VIDEO, 0, (0, 0), size, size, tuple(clip.orientation), matrix]
        self._coded.append((record, self._frames * clip.width * clip.height * 3 // 2))
        self._videos[self._first_row + number] = clip

    def seal(self, files: NDArray[np.uint8], allocate: Allocate) -> SealedParcel:
        """Return the pictures as a few arrays. `files` is the buffer that the piece was read into."""
        records = np.array([tuple(record) for record, _ in (*self._decoded, *self._coded)], PICTURE)
        sizes = np.array([pixels.size for _, pixels in self._decoded] + [size for _, size in self._coded], np.int64)
        starts = np.concatenate([[0], np.cumsum(-(-sizes // _ALIGNMENT) * _ALIGNMENT)])
        records["row"] += self._first_row
        records["at"] = starts[:-1]
        packed = allocate((int(starts[len(self._decoded)]),), np.dtype(np.uint8))
        for (_, pixels), start in zip(self._decoded, starts.tolist(), strict=False):
            packed[start : start + pixels.size].reshape(pixels.shape)[:] = pixels
        has_jpegs = len(self._coded) > len(self._videos)
        return SealedParcel(records, int(starts[-1]), packed, files if has_jpegs else files[:0], self._videos)
