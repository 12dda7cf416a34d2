"""Probing a file as the kind of video that its first bytes announce."""

from __future__ import annotations

from packlake._errors import BadSample
from packlake._media.file_bytes import Bytes
from packlake._media.video.animation import animation_format, probe_animation
from packlake._media.video.containers.formats import HEAD_BYTES, container_format, why_unreadable
from packlake._media.video.folder import is_packed_frames, probe_frames
from packlake._media.video.info import VideoInfo
from packlake._media.video.probe.stream import probe_stream


def probe_video(data: Bytes, *, decode_all: bool = False) -> VideoInfo:
    """Measure a video and build its frame index, or raise `BadSample`.

    Every packet is read and a few frames are decoded; with `decode_all` every frame is, which finds damage inside
    the pictures. Animations and packed folders of frames are always decoded in full.
    """
    if not data:
        raise BadSample("the file is empty")
    head = data[:HEAD_BYTES]
    if is_packed_frames(head):
        return probe_frames(data[:])
    if animation_format(head):
        return probe_animation(data[:])
    if container := container_format(head):
        return probe_stream(data, container, decode_all=decode_all)
    raise BadSample(why_unreadable(head))
