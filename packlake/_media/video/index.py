"""The frame index, a stored format: a JSON header and columns of numbers. docs/frame-index.md describes it."""

from __future__ import annotations

import json
import struct
from collections.abc import Mapping, Sequence
from enum import IntFlag
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from packlake._errors import BadSample, PacklakeError, counted

MAGIC = b"PLFI"
VERSION = 2
_PREAMBLE = struct.Struct("<4sII")  # magic, version, bytes of header
_KINDS = ("stream", "animation", "frames")
_DTYPES = ("|u1", "<u2", "<u4", "<u8", "<f8")


class PacketFlag(IntFlag):
    """The bits of the index's `flags` column, which has a row for each packet."""

    DISPOSABLE = 1  # no other frame is predicted from it
    HIDDEN = 2  # gives no frame of its own, as the second field of a frame does
    LEADING = 4  # follows a keyframe but is shown before it, so it may fail when decoding starts there
    KEY = 8  # the container calls it a keyframe, which some decoders must be told


class FrameIndex:
    """A stored frame index, opened in constant time: its columns are read-only views of `blob`."""

    def __init__(self, blob: bytes | memoryview) -> None:
        try:
            magic, version, header_bytes = _PREAMBLE.unpack_from(blob)
            if magic != MAGIC:
                raise ValueError("wrong magic")
            if version > VERSION:
                raise PacklakeError(
                    f"This video's frame index has version {version}; this packlake reads up to {VERSION}. "
                    "Upgrade packlake."
                )
            at = _PREAMBLE.size + header_bytes
            self.header: dict[str, Any] = json.loads(bytes(blob[_PREAMBLE.size : at]))
            self._columns: dict[str, np.ndarray] = {}
            for name, dtype, count in self.header["columns"]:
                if dtype not in _DTYPES:
                    raise ValueError("unknown type")
                at += -at % 8
                self._columns[name] = np.frombuffer(blob, dtype, count, at)
                at += self._columns[name].nbytes
            self.kind: str = _KINDS[_KINDS.index(self.header["kind"])]
            self.seconds: np.ndarray = self._columns["seconds"]
        except (struct.error, ValueError, KeyError, TypeError) as error:
            raise BadSample("its frame index is damaged") from error
        self.frames = len(self.seconds)

    def checked_numbers(self, frames: Sequence[int]) -> list[int]:
        """Return frame numbers as ints. They may repeat or skip, but must not go back or lie outside the video."""
        numbers = [int(number) for number in frames]
        if any(later < earlier for earlier, later in pairwise([0, *numbers])):
            raise PacklakeError("Frame numbers must not be negative or go back.")
        if numbers and numbers[-1] >= self.frames:
            raise BadSample(f"frame {numbers[-1]} is wanted, but the video has {counted(self.frames, 'frame')}")
        return numbers

    def column(self, name: str, rows: int) -> np.ndarray:
        """Return a whole integer column, or `rows` zeros if it is not stored."""
        return self._columns[name] if name in self._columns else np.zeros(rows, np.uint8)

    def take(self, name: str, rows: ArrayLike) -> list[int]:
        """Return some rows of an integer column. A column that is not stored is all zeros."""
        chosen = np.asarray(rows, np.intp)
        return self._columns[name][chosen].tolist() if name in self._columns else [0] * len(chosen)

    def literal(self, start: int, size: int) -> bytes:
        """Return the bytes of a packet that the index holds itself, because the file does not hold them as they are."""
        return self._columns["literals"][start : start + size].tobytes() if size else b""


def build_index(header: Mapping[str, Any], seconds: np.ndarray, columns: Mapping[str, ArrayLike]) -> bytes:
    """Write an index. Each integer column gets the narrowest type that holds it, and is left out if all zeros."""
    arrays = {"seconds": np.asarray(seconds, "<f8")}
    for name, values in columns.items():
        array = np.asarray(values, np.uint64)
        if array.any() or (name == "literals" and array.size):
            arrays[name] = array.astype(np.min_scalar_type(int(array.max())).newbyteorder("<"))
    layout = [[name, array.dtype.str, len(array)] for name, array in arrays.items()]
    text = json.dumps({**header, "columns": layout}, separators=(",", ":"), sort_keys=True).encode()
    blob = bytearray(_PREAMBLE.pack(MAGIC, _version_needed(header), len(text)) + text)
    for array in arrays.values():
        blob += bytes(-len(blob) % 8) + array.tobytes()
    return bytes(blob)


def _version_needed(header: Mapping[str, Any]) -> int:
    """Version 2 marks the few videos that a reader of version 1 would show wrongly: cropped, or with a palette."""
    frame = header.get("first_frame")
    is_cropped = frame and header["visible"] != [0, 0, frame["width"], frame["height"]]
    return 2 if is_cropped or "palettes" in header else 1
