"""8-bit SDR video, decoded by the GPU's NVDEC engines through PyNvVideoCodec."""

from __future__ import annotations

import ctypes
from collections.abc import Mapping
from functools import cache, lru_cache, partial
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch.utils.dlpack import from_dlpack

from packlake._errors import PacklakeError
from packlake._load.device.parcel import MOST_DEVICE_BYTES
from packlake._load.plan.blobs import is_video
from packlake._load.stages.decode import Decoder, PictureField

if TYPE_CHECKING:
    from packlake._media.video.coded import CodedClip

_CODECS = ("h264", "hevc", "vp8", "vp9", "av1")
# Making a decoder takes longer than decoding a clip, and each holds some twenty frames of the device's memory.
_KEPT_DECODERS = 3

Limits = Mapping[str, tuple[range, range]]
"""The codecs that a GPU decodes, each with the widths and heights that it takes."""


@cache
def library() -> Any:
    """Return PyNvVideoCodec, or raise an error that says how to install it."""
    try:
        import PyNvVideoCodec
    except (ImportError, OSError, RuntimeError) as error:
        raise PacklakeError(
            f'For videos, decode="gpu" needs PyNvVideoCodec and libnvcuvid ({error}). Install it with: '
            'pip install "packlake[gpu]"; in a container, add "video" to NVIDIA_DRIVER_CAPABILITIES.'
        ) from None
    return PyNvVideoCodec


def nvdec_decoder(gpu: int) -> Decoder:
    """Return the decoder that runs on the CPU: it chooses the clips that this GPU can take, and reads their packets."""
    codecs, limits = library(), {}
    for name in _CODECS:
        capabilities = codecs.GetDecoderCaps(
            gpuid=gpu, codec=getattr(codecs.cudaVideoCodec, name.upper())
        )  # 8 bits, 4:2:0
        if capabilities["supported"]:
            limits[name] = (
                range(capabilities["width_min"], capabilities["width_max"] + 1),
                range(capabilities["height_min"], capabilities["height_max"] + 1),
            )
    return Decoder(is_video, partial(_hand_over, limits))


def _hand_over(limits: Limits, pictures: PictureField, number: int) -> bool:
    from packlake._media.video import coded_clip

    assert pictures.parcel is not None
    read, index, numbers = pictures.blobs.windows[number]
    video = pictures.locators[number]
    if (
        index.header.get("codec") not in limits
        or 1.5 * video["width"] * video["height"] * len(numbers) > MOST_DEVICE_BYTES
    ):
        return False
    clip = coded_clip(read, index, numbers.tolist())
    if not clip or clip.width not in limits[clip.codec][0] or clip.height not in limits[clip.codec][1]:
        return False
    pictures.parcel.add_video(number, clip)
    return True


class NvDec:
    """The half of NVDEC decoding that runs on the device. Each thread makes one while its device and stream are
    current.
    """

    def __init__(self, gpu: int, stream: int) -> None:
        self._decoder = lru_cache(_KEPT_DECODERS)(partial(_new_decoder, gpu, stream))

    def decode(self, clip: CodedClip, out: torch.Tensor) -> bool:
        """Fill (T, H · 3/2, W) with the clip's NV12 frames. Returns False if the hardware gives other frames."""
        try:
            if self._decode(clip, out):
                return True
        except torch.OutOfMemoryError:
            raise
        except Exception:  # the library's errors have no common class
            pass
        self._decoder.cache_clear()  # one of them is in the middle of a stream
        return False

    def _decode(self, clip: CodedClip, out: torch.Tensor) -> bool:
        decoder, first = self._decoder(clip.codec, clip.width, clip.height), 0
        for packets, wanted in clip.runs:
            places: dict[int, list[int]] = {}
            for place, frame_number in enumerate(wanted, first):
                places.setdefault(frame_number, []).append(place)
            shown, first = 0, first + len(wanted)
            for payload in [*packets, b""]:  # an empty packet flushes the decoder
                packet = library().PacketData()
                if payload:
                    packet.bsl_data, packet.bsl = np.frombuffer(payload, np.uint8).ctypes.data, len(payload)
                for frame in decoder.Decode(packet):  # which the next call overwrites
                    for place in places.get(shown, ()):
                        planes = from_dlpack(frame)
                        if planes.shape != out.shape[1:]:
                            return False
                        out[place] = planes
                    shown += 1
            if shown != len(packets):
                return False
        return True


def _new_decoder(gpu: int, stream: int, codec: str, width: int, height: int) -> Any:
    """Make a decoder on the caller's stream, so that copies of its frames come before it overwrites them."""
    codecs = library()
    return codecs.CreateDecoder(
        gpuid=gpu,
        codec=getattr(codecs.cudaVideoCodec, codec.upper()),
        cudacontext=current_context(),
        cudastream=stream,
        usedevicememory=True,
    )


def current_context() -> int:
    """Return the CUDA context that torch has made current on this thread."""
    context = ctypes.c_void_p()
    ctypes.CDLL("libcuda.so.1").cuCtxGetCurrent(ctypes.byref(context))
    return context.value or 0
