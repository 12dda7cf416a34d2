"""Recognising Dolby Vision without an HDR10, HLG or SDR picture underneath. Decoded plainly, it is green and purple."""

from __future__ import annotations

import av

from packlake._errors import BadSample
from packlake._media.file_bytes import ReadBytes
from packlake._media.video.index import FrameIndex
from packlake._media.video.nal import length_bytes, nal_units
from packlake._media.video.packets import read_packets

_UNSPECIFIED_TRANSFER, _IPT_MATRIX = 2, 15  # numbers of ITU-T H.273
_METADATA_UNIT, _SECOND_LAYER_UNIT = 62, 63  # the types of HEVC's NAL units that Dolby Vision uses


def refuse_dolby_only_colours(read: ReadBytes, index: FrameIndex, frame: av.VideoFrame) -> None:
    """Raise `BadSample` if the stream that gave `frame` is coded in Dolby Vision's own colour space, IPT."""
    # Profile 5 mostly has no colour tags. The other profiles tag their base picture, or carry a second layer.
    is_suspect = (
        index.header["codec"] == "hevc"
        and frame.format.name == "yuv420p10le"
        and frame.color_trc == _UNSPECIFIED_TRANSFER
    )
    if frame.colorspace == _IPT_MATRIX or (is_suspect and _has_single_dolby_layer(read, index)):
        raise BadSample(
            "it is Dolby Vision without an HDR10, HLG or SDR picture (profile 5), whose colours would come out wrong; "
            "convert it first, for example with FFmpeg's libplacebo filter"
        )


def _has_single_dolby_layer(read: ReadBytes, index: FrameIndex) -> bool:
    ((payload, _),) = read_packets(read, index, index.take("packet", [0]))
    prefix_bytes = length_bytes("hevc", bytes.fromhex(index.header["extradata"][0][1]))
    try:
        kinds = {unit[0] >> 1 for unit in nal_units(bytes(payload), prefix_bytes)}
    except (IndexError, ValueError):
        return False
    return _METADATA_UNIT in kinds and _SECOND_LAYER_UNIT not in kinds
