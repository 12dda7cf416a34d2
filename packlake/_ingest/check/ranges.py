"""Narrowing a checked video, and the videos attached to it, to the range of time that its row names."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from packlake._errors import BadSample
from packlake._ingest.check.contents import ProbedFile
from packlake._lake.ranges import FrameRange, TimeRange, frames_in, range_facts
from packlake._lake.store.blobs import Blob
from packlake._plan.clips import follow_frames, followed_frames

if TYPE_CHECKING:
    from packlake._media.video import FrameIndex


def narrow_to_range(video: ProbedFile, times: TimeRange | FrameRange) -> tuple[Blob, dict[str, Any]]:
    """Return the blob that stands for a range of a video, and the range's own built-in columns."""
    if video.blob.kind != "video":
        hint = "; --animations takes animations as videos" if video.blob.format in ("gif", "webp", "png") else ""
        raise BadSample(f"its row names a range of time, and it is no video{hint}")
    index = _index_of(video)
    first, stop = frames_in(times, index, video.facts["duration"])
    facts = range_facts(
        index, first, stop, video.facts | {"checksum": video.blob.checksum, "size": len(video.blob.data)}
    )
    return video.blob._replace(start_frame=first, frames=stop - first), facts._asdict()


def matching_range(attached: ProbedFile, video: ProbedFile, media: Blob, duration: float) -> Blob:
    """Return the part of an attached file that goes with `media`, a range of `video` that lasts `duration`.

    An attached video that is nearer to the range's length than to the whole video's was cut for it, and stays whole.
    """
    if attached.blob.kind != "video" or attached.blob.frames in (1, media.frames):
        return attached.blob
    lasts = attached.facts["duration"]
    if attached.blob.frames != video.blob.frames and abs(lasts - duration) <= abs(lasts - video.facts["duration"]):
        return attached.blob
    assert media.start_frame is not None and media.frames
    target, times = _index_of(video).times, _index_of(attached).times
    stop = min(media.start_frame + media.frames, followed_frames(target, times))
    ends = follow_frames(np.array([media.start_frame, stop - 1]), target, times) if media.start_frame < stop else None
    if ends is None:
        raise BadSample("it ends before the range starts")
    first, last = ends.tolist()
    if len(times) > len(target):  # so that it lasts to the end of the range's last frame
        last = max(last, int(times.searchsorted(float(target[media.start_frame]) + duration)) - 1)
    return attached.blob._replace(start_frame=first, frames=last + 1 - first)


def _index_of(video: ProbedFile) -> FrameIndex:
    from packlake._media.video import FrameIndex  # a run over images need not load FFmpeg

    assert video.frame_index
    return FrameIndex(video.frame_index.data[:])
