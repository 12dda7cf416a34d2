"""Baseline JPEGs, decoded by nvJPEG: on the GPU's JPEG engines where it has some, and otherwise on its cores."""

from __future__ import annotations

import ctypes
import io
import weakref
from functools import cache
from importlib import metadata

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image

from packlake._errors import PacklakeError
from packlake._lake.store.locators import Locators
from packlake._load.stages.decode import Decoder, PictureField
from packlake._media.colour import needs_conversion
from packlake._media.image import jpeg_header
from packlake._media.image.jpeg import is_plain_baseline
from packlake._plan.arrays import Ints

# From nvjpeg.h: two backends, a flag, an output format and two results.
_HARDWARE, _GPU_HYBRID, _SMOOTH_CHROMA, _INTERLEAVED_RGB, _SUCCESS, _OUT_OF_MEMORY = 3, 2, 1 << 5, 5, 0, 5
_LONGEST_SIDE = 16384


def _accepts(locators: Locators) -> NDArray[np.bool_]:
    return (locators["format"] == "jpeg") & (np.maximum(locators["width"], locators["height"]) <= _LONGEST_SIDE)


def _hand_over(pictures: PictureField, number: int) -> bool:
    assert pictures.parcel is not None
    data = pictures.blobs.bytes_of(number)
    header = jpeg_header(data, pictures.crops[number])
    if not header or needs_conversion(header.profile) or not is_plain_baseline(data):
        return False
    start, stop = pictures.blobs.offsets[number : number + 2]
    pictures.parcel.add_jpeg(number, start, stop, header)
    return True


NVJPEG = Decoder(_accepts, _hand_over)
"""The decoder that runs on the CPU: it chooses the files that `NvJpeg` can take."""


@cache
def library() -> ctypes.CDLL:
    """Return the nvJPEG library, or raise an error that says how to install it."""
    try:
        files = metadata.files("nvidia-nvjpeg") or ()
        return ctypes.CDLL(str(next(file for file in files if file.name.startswith("libnvjpeg.so")).locate()))
    except (metadata.PackageNotFoundError, StopIteration, OSError) as error:
        raise PacklakeError(
            f'decode="gpu" needs nvJPEG ({error}). Install it with: pip install "packlake[gpu]"'
        ) from None


class NvJpeg:
    """The half of JPEG decoding that runs on the device. Each thread makes one while its device is current."""

    def __init__(self, device: torch.device, stream: int) -> None:
        self._library, self._stream = library(), ctypes.c_void_p(stream)
        self._handle, self._state, self._count = ctypes.c_void_p(), ctypes.c_void_p(), 0
        for backend in (_HARDWARE, _GPU_HYBRID):
            status = self._library.nvjpegCreateEx(backend, None, None, _SMOOTH_CHROMA, ctypes.byref(self._handle))
            if status == _SUCCESS:
                status = self._library.nvjpegJpegStateCreate(self._handle, ctypes.byref(self._state))
                weakref.finalize(self, _destroy, self._library, self._handle, self._state).atexit = False
                break
        if status != _SUCCESS or not self._decodes_a_known_file(device):
            raise PacklakeError(f'nvJPEG does not work on {device} (status {status}). Use decode="cpu".')

    def decode(self, files: Ints, sizes: Ints, targets: Ints, widths: Ints) -> list[int]:
        """Decode the files at these host addresses to RGB at these device addresses, on the stream, in one call.

        Returns the numbers of those that nvJPEG refuses. One of them fails the call, which is then made for each half.
        """
        if self._call(files, sizes, targets, widths):
            return []
        if len(files) == 1:
            return [0]
        middle = len(files) // 2
        before, after = (
            self.decode(files[half], sizes[half], targets[half], widths[half])
            for half in (slice(middle), slice(middle, None))
        )
        return before + [middle + number for number in after]

    def _call(self, files: Ints, sizes: Ints, targets: Ints, widths: Ints) -> bool:
        """Decode some files in one call to nvJPEG, and return whether it took them all."""
        images = np.zeros((len(files), 8), np.int64)  # nvjpegImage_t: four pointers, then four pitches
        images[:, 0], images[:, 4] = targets, 3 * widths
        arrays = [np.ascontiguousarray(array, np.int64) for array in (files, sizes, images)]
        status, state = _SUCCESS, (self._handle, self._state)
        if len(files) != self._count:
            status = self._library.nvjpegDecodeBatchedInitialize(*state, len(files), 1, _INTERLEAVED_RGB)
        if status == _SUCCESS:
            status = self._library.nvjpegDecodeBatched(
                *state, *(ctypes.c_void_p(a.ctypes.data) for a in arrays), self._stream
            )
        self._count = len(files) if status == _SUCCESS else 0
        if status == _OUT_OF_MEMORY:
            raise torch.OutOfMemoryError('nvJPEG has run out of memory. Use a smaller batch, or decode="cpu".')
        return bool(status == _SUCCESS)

    def _decodes_a_known_file(self, device: torch.device) -> bool:
        """Try a file that is known to be good, so that a broken decoder cannot pass for one that refuses each file."""
        colour, file = (200, 60, 30), io.BytesIO()
        Image.new("RGB", (64, 64), colour).save(file, "jpeg")
        data, out = np.frombuffer(file.getvalue(), np.uint8), torch.empty((64, 64, 3), dtype=torch.uint8, device=device)
        if not self._call(*np.array([[data.ctypes.data], [len(data)], [out.data_ptr()], [64]])):
            return False
        return bool(np.abs(out.cpu().numpy() - np.array(colour)).max() <= 4)


def _destroy(nvjpeg: ctypes.CDLL, handle: ctypes.c_void_p, state: ctypes.c_void_p) -> None:
    nvjpeg.nvjpegJpegStateDestroy(state)
    nvjpeg.nvjpegDestroy(handle)
