"""Find stretches that are missing from the middle of a file. FFmpeg skips them silently, and gives fewer frames."""

from __future__ import annotations

import struct

import numpy as np

from packlake._errors import BadSample
from packlake._media.file_bytes import Bytes
from packlake._media.video.containers import matroska
from packlake._media.video.containers.formats import DEMUXERS, HEAD_BYTES
from packlake._media.video.containers.transport import first_break, transport_layout

_MAX_PADDING_BYTES = 2048  # writers may fill up the last sector with zeros
_SEARCH_BYTES = 8 << 20


def check_not_truncated(data: Bytes, container: str) -> None:
    """Refuse a file that ends early. FFmpeg reads most of these without complaint, as a shorter video."""
    end = {"mov": _boxes_end, "matroska": _elements_end, "avi": _riff_end, "mpegts": _cells_end}[DEMUXERS[container]]
    if (needed := end(data)) > len(data):
        raise BadSample(f"the file is truncated: it has {len(data):,} bytes, but needs at least {needed:,}")


def _boxes_end(data: Bytes) -> int:
    """Return how many bytes an MP4 or QuickTime file needs, by the sizes of its boxes."""
    at, has_index = 0, False
    while at + 8 <= len(data):
        size, kind = struct.unpack(">I4s", data[at : at + 8])
        if size == 1:
            size = int.from_bytes(data[at + 8 : at + 16])
        elif size == 0:
            size = len(data) - at
        if at + size > len(data) and kind in (b"moov", b"moof", b"mdat"):
            return at + size
        has_index |= kind == b"moov"
        at += max(size, 8)  # what phones append after the last box is no box, and ends the walk
    if not has_index:
        raise BadSample("the file is truncated or unfinished: its table of frames (the moov box) is missing")
    return len(data)


def _elements_end(data: Bytes) -> int:
    """Return how many bytes a Matroska file needs, by the sizes of its elements."""
    at = 0
    while at < len(data) and (element := matroska.read_element(data[at : at + matroska.MAX_HEADER_BYTES], at)):
        at = element.end or element.body  # a live recording states no sizes: step inside
        if element.body > len(data) or (element.end and element.name == matroska.SEGMENT):
            break
        if at > len(data) and element.name not in (matroska.CLUSTER, matroska.BLOCK_GROUP, matroska.BLOCK):
            return len(data)
    return at


def _riff_end(data: Bytes) -> int:
    """Return how many bytes an AVI file needs, by the sizes of its RIFF chunks."""
    at = 0
    while data[at : at + 4] == b"RIFF":
        size = int.from_bytes(data[at + 4 : at + 8], "little")
        if size == 0xFFFFFFFF:  # written to a pipe
            break
        if at + 8 + size > len(data):
            return at + 8 + size
        at += 8 + size + size % 2
    return len(data)


def _cells_end(data: Bytes) -> int:
    """Return how many bytes an MPEG-TS file needs for its last cell to be whole."""
    layout = transport_layout(data[:HEAD_BYTES])
    return len(data) + -len(data) % layout.cell_bytes if layout else len(data)


def check_no_holes(data: Bytes, container: str, stream_id: int) -> None:
    """Raise `BadSample` if the container's structure breaks off, as where a download left zeros or lost packets."""
    if container == "ts":
        layout = transport_layout(data[:HEAD_BYTES])
        hole = first_break(data, layout, stream_id) if layout else None
    else:
        hole = {"mov": _hole_in_mp4, "matroska": _hole_in_matroska, "avi": _hole_in_avi}[DEMUXERS[container]](data)
    if hole is not None and not _is_padding(data, hole, len(data)):
        raise BadSample(f"the file is damaged: a stretch is missing or overwritten at byte {hole:,}; copy it again")


def _is_padding(data: Bytes, start: int, end: int) -> bool:
    return end - start < _MAX_PADDING_BYTES and not np.frombuffer(data[start:end], np.uint8).any()


def _hole_in_mp4(data: Bytes) -> int | None:
    """Find a lost fragment. Other MP4 files list all their packets in one table, so that none can go unnoticed."""
    at, is_fragmented = 0, False
    while at + 8 <= len(data):
        size, kind = int.from_bytes(data[at : at + 4]), data[at + 4 : at + 8]
        if is_fragmented and kind == bytes(4):
            return at
        is_fragmented |= kind == b"moof"
        at += max(8, int.from_bytes(data[at + 8 : at + 16]) if size == 1 else size or len(data) - at)
    return None


def _hole_in_matroska(data: Bytes) -> int | None:
    at = 0
    ends: list[int] = []  # of the elements around `at` that state their size
    while at < len(data):
        element = matroska.read_element(data[at : at + matroska.MAX_HEADER_BYTES], at)
        if element is None or (ends and (element.end or element.body) > ends[-1]):
            # A live recording states no sizes, so what follows its last frames cannot be told from damage.
            return at if ends or _has_cluster(data, at) else None
        if element.end is None or element.name in (matroska.SEGMENT, matroska.CLUSTER, matroska.BLOCK_GROUP):
            ends += [element.end] if element.end else []
            at = element.body
        else:
            at = element.end
        while ends and at >= ends[-1]:
            ends.pop()
    return None


def _has_cluster(data: Bytes, start: int) -> bool:
    name = matroska.CLUSTER.to_bytes(4)
    return any(name in data[at : at + _SEARCH_BYTES + len(name)] for at in range(start, len(data), _SEARCH_BYTES))


def _hole_in_avi(data: Bytes) -> int | None:
    at, frames_end = 0, 0
    while at + 8 <= len(data):
        kind, size = data[at : at + 4], int.from_bytes(data[at + 4 : at + 8], "little")
        if kind == bytes(4):
            return at if at < frames_end and not _is_padding(data, at, frames_end) else None
        if kind in (b"RIFF", b"LIST"):
            frames_end = at + 8 + size if data[at + 8 : at + 12] == b"movi" else frames_end
            at += 12
        else:
            at += 8 + size + size % 2
    return None
