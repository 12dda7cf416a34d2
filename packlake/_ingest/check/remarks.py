"""What the report says about a sound sample whose files will not load quite as they are stored."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

from packlake._lake.store.blobs import Blob
from packlake._media.geometry import has_swapped_ratio
from packlake._media.image import inherited_orientation, may_have_frames, opened_image
from packlake._plan.clips import followed_frames

if TYPE_CHECKING:
    from packlake._media.video import FrameIndex


class CheckedFile(NamedTuple):
    """One of a sample's files, as a remark speaks of it."""

    subject: str
    """How a remark names it, such as "its mask file a_mask.png"."""
    blob: Blob


def remarks_on(media: Blob, attached: Sequence[CheckedFile], frame_indexes: Mapping[int, Blob]) -> Iterator[str]:
    """Yield the remarks on a sample. `frame_indexes` has those of its videos, by each video's checksum."""
    for subject, blob in (CheckedFile("it", media), *attached):
        if blob.kind == "image" and (unused := _unused_frames(blob)):
            yield f"{subject} {unused}"
        elif blob.kind == "video" and (gap := _gap(_index_of(blob, frame_indexes))):
            yield f"{subject} has {gap}; a clip may join them, so cut it there if they do not belong together"
    if media.kind == "video" and (problem := _index_of(media, frame_indexes).header.get("audio_problem")):
        yield f"its sound counts as none, because {problem}; to use it, encode it as AAC (ffmpeg -c:v copy -c:a aac)"
    size = media.width or 0, media.height or 0
    for subject, blob in attached:
        if media.kind == blob.kind == "image":
            is_swapped = has_swapped_ratio((blob.width or 0, blob.height or 0), size)
            if is_swapped and inherited_orientation(blob.data[:], media.data[:]) > 1:
                yield (
                    f"{subject} is {blob.width}x{blob.height}, and the photo is shown as {size[0]}x{size[1]} by its "
                    "orientation tag; where it shares the photo's crop, it is turned with the photo"
                )
        elif media.kind == blob.kind == "video" and media.frames != blob.frames:
            shared = followed_frames(*(_index_of(video, frame_indexes).times for video in (media, blob)))
            if shared < (media.frames or 0):
                yield (
                    f"it has {media.frames} frames, and {subject} has {blob.frames} and ends sooner; "
                    f"with that column, clips come from the first {shared}"
                )


def _index_of(video: Blob, frame_indexes: Mapping[int, Blob]) -> FrameIndex:
    from packlake._media.video import FrameIndex  # a run over images need not load FFmpeg

    index = FrameIndex(frame_indexes[video.checksum].data[:])
    return index if video.start_frame is None else index.of_range(video.start_frame, video.frames or 0)


def _gap(index: FrameIndex) -> str | None:
    from packlake._media.video import describe_gap

    return describe_gap(index.seconds) if index.kind == "stream" else None  # animations pause by design


def _unused_frames(blob: Blob) -> str | None:
    if may_have_frames(blob.data[:]) or blob.data[4:12] == b"ftypavis":
        from packlake._media.video import is_animated

        if is_animated(blob.data[:]):
            return "is an animation, and was taken as a still; --animations takes all its frames, as a video"
    elif blob.format in ("tiff", "avif"):
        with opened_image(blob.data[:]) as (image, _):
            if getattr(image, "is_animated", False):
                return "holds several pictures, and only the first is used; save each as a file to use them all"
    return None
