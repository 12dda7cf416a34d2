"""Finding by a container's structure whether a file ends early, or lacks a stretch in its middle.

FFmpeg reads most such files without complaint, as a shorter video.
"""

from __future__ import annotations

import numpy as np

from packlake._errors import BadSample
from packlake._media.boxes import walk_boxes
from packlake._media.file_bytes import Bytes, reader_of
from packlake._media.video.containers import matroska
from packlake._media.video.containers.formats import DEMUXERS, HEAD_BYTES
from packlake._media.video.containers.transport import first_break, transport_layout

_MAX_PADDING_BYTES = 2048  # writers may fill up the last sector with zeros
_SEARCH_BYTES = 8 << 20


def check_not_truncated(data: Bytes, container: str) -> None:
    """Raise `BadSample` if a file is shorter than its container says."""
    end = {"mov": _boxes_end, "matroska": _elements_end, "avi": _riff_end, "mpegts": _cells_end}[DEMUXERS[container]]
    if (needed := end(data)) > len(data):
        raise BadSample(f"the file is truncated: it has {len(data):,} bytes, but needs at least {needed:,}")


def _boxes_end(data: Bytes) -> int:
    """Return how many bytes an MP4 or QuickTime file needs, by the sizes of its boxes."""
    has_index = False
    for box in walk_boxes(reader_of(data), 0, len(data)):
        # What phones append after the last box is no box, and only ends the walk.
        if box.end > len(data) and box.name in (b"moov", b"moof", b"mdat"):
            return box.end
        has_index |= box.name == b"moov"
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
    is_fragmented = False
    for box in walk_boxes(reader_of(data), 0, len(data)):
        if is_fragmented and box.name == bytes(4):
            return box.start
        is_fragmented |= box.name == b"moof"
    return None


def _hole_in_matroska(data: Bytes) -> int | None:
    """Return the offset at which the elements of a Matroska file stop fitting together, if they do."""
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
    """Return the offset at which zeros stand in place of a chunk among an AVI file's frames, if they do."""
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
