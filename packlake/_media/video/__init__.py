"""Videos: each is probed once, and then any clip of it is decoded from only the bytes that it needs.

`probe/` builds a video's frame index (`index.py`), `decode/` follows that to pixels and sound, and `encode/` writes new
files. A video is one of three kinds: a *stream* in a container, an *animation*, or a folder of *frames*.
"""

from packlake._media.video.animation import is_animated
from packlake._media.video.coded import CodedClip, CodedRun, coded_clip
from packlake._media.video.containers.formats import is_video
from packlake._media.video.decode.clip import decode_clip, decode_clip_into, planned_reads
from packlake._media.video.folder import pack_frames
from packlake._media.video.frame_format import pixel_revision
from packlake._media.video.index import FrameIndex
from packlake._media.video.info import MAX_PIXELS, VideoInfo
from packlake._media.video.probe.file import probe_video
from packlake._media.video.probe.timing import describe_gap

__all__ = [
    "MAX_PIXELS",
    "CodedClip",
    "CodedRun",
    "FrameIndex",
    "VideoInfo",
    "coded_clip",
    "decode_clip",
    "decode_clip_into",
    "describe_gap",
    "is_animated",
    "is_video",
    "pack_frames",
    "pixel_revision",
    "planned_reads",
    "probe_video",
]
