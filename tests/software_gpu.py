"""nvJPEG and PyNvVideoCodec in software, with their calling conventions, so the device path runs without a GPU."""

import ctypes
import io
from types import SimpleNamespace

import av
import numpy as np
from PIL import Image


def at(address, count, kind=ctypes.c_uint8):
    return np.ctypeslib.as_array((kind * count).from_address(address))


class SoftwareNvJpeg:
    """It reads the arrays and structs of nvjpeg.h from the addresses that it is given, and decodes with Pillow."""

    def __init__(self, refuses=lambda image: False, backends=(3, 2)):
        self.refuses, self.backends = refuses, backends
        self.calls, self._counts = [], {}

    def nvjpegCreateEx(self, backend, device_allocator, pinned_allocator, flags, handle):
        return 0 if backend in self.backends else 7

    def nvjpegJpegStateCreate(self, handle, state):
        return 0

    def nvjpegDecodeBatchedInitialize(self, handle, state, count, threads, output_format):
        self._counts[id(state)] = count
        return 0 if output_format == 5 else 2

    def nvjpegDecodeBatched(self, handle, state, files, sizes, images, stream):
        count = self._counts[id(state)]
        files, sizes = (at(array.value, count, ctypes.c_uint64).tolist() for array in (files, sizes))
        opened = [Image.open(io.BytesIO(at(file, size).tobytes())) for file, size in zip(files, sizes, strict=True)]
        if any(map(self.refuses, opened)):
            del self._counts[id(state)]  # after an error, it must be initialised again
            return 4
        for image, struct in zip(opened, at(images.value, 8 * count, ctypes.c_uint64).reshape(-1, 8), strict=True):
            rows = at(int(struct[0]), image.height * int(struct[4])).reshape(image.height, -1)
            rows[:, : 3 * image.width] = np.asarray(image.convert("RGB")).reshape(image.height, -1)
        self.calls.append([image.size for image in opened])
        return 0

    def nvjpegJpegStateDestroy(self, state):
        return 0

    def nvjpegDestroy(self, handle):
        return 0


class SoftwareNvDec:
    """It has only H.264 and HEVC, and gives NV12 frames in memory that the next call overwrites."""

    cudaVideoCodec = SimpleNamespace(H264="h264", HEVC="hevc", VP8="vp8", VP9="vp9", AV1="av1")

    def __init__(self, loses_a_frame=lambda width: False):
        self.loses_a_frame, self.widths = loses_a_frame, set()

    def GetDecoderCaps(self, gpuid, codec):
        limits = {"width_min": 48, "width_max": 4096, "height_min": 16, "height_max": 4096}
        return {"supported": codec in ("h264", "hevc"), **limits}

    def PacketData(self):
        return SimpleNamespace(bsl_data=0, bsl=0)

    def CreateDecoder(self, gpuid, codec, cudacontext, cudastream, usedevicememory):
        context, lent = av.CodecContext.create(codec, "r"), []
        context.thread_count = 1

        def decode(given):
            for frame in lent:
                frame[:] = 0
            packet = av.Packet(given.bsl) if given.bsl else None
            if given.bsl:
                packet.update(at(given.bsl_data, given.bsl).tobytes())
            lent[:] = map(as_nv12, context.decode(packet))
            if not given.bsl:
                context.flush_buffers()
                self.widths.add(context.width)
            return lent[1:] if not given.bsl and self.loses_a_frame(context.width) else lent

        return SimpleNamespace(Decode=decode)


def as_nv12(frame):
    luma, *chroma = (np.frombuffer(p, np.uint8).reshape(p.height, -1)[:, : p.width] for p in frame.planes)
    return np.concatenate([luma, np.stack(chroma, axis=-1).reshape(-1, frame.width)])
