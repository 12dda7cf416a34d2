"""Telling images, videos and tensors apart by their bytes."""

from __future__ import annotations

from packlake._media.image import image_format
from packlake._media.tensors import is_tensor


def kind_of(data: bytes, *, animations: bool = False) -> str | None:
    """Return "image", "video" or "tensor" by a file's bytes, or None if it is none of them."""
    if is_tensor(data):
        return "tensor"
    is_image = image_format(data) is not None
    if is_image and not animations:
        return "image"
    from packlake._media import video  # a run over images need not load FFmpeg
    from packlake._media.video.folder import is_packed_frames

    if is_image:
        return "video" if video.is_animated(data) else "image"
    return "video" if video.is_video(data[:1024]) or is_packed_frames(data[:1024]) else None
