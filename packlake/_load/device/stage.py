"""The last stage of a batch, on a device. Pictures cross as uint8 or as files, and are finished there."""

from __future__ import annotations

import ctypes
import logging
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from packlake._load.decoders.nvdec import NvDec
from packlake._load.decoders.nvjpeg import NvJpeg
from packlake._load.device.parcel import MOST_DEVICE_BYTES, Parcels, PictureForm, SealedParcel
from packlake._load.device.resize import resize_into
from packlake._load.plan.state import share_of
from packlake._load.run.passes import plan_and_make_batch
from packlake._load.stages.finish import Batch, map_tensors
from packlake._load.stages.pipeline import BatchResult, Pipeline
from packlake._plan.order.schedule import RankShare

# The largest GPUs have seven NVDEC engines, and each decodes one clip at a time.
_VIDEO_THREADS = 7
_CAPTURE_MODE_RELAXED = 2
_log = logging.getLogger("packlake")


class DeviceStage:
    """The stage that finishes batches on a device. `run` works on the calling thread's own stream."""

    def __init__(self, device: torch.device, pipeline: Pipeline) -> None:
        self._device, self._picture_formats = device, pipeline.picture_formats
        self._on_cpu = replace(pipeline, device_decoders=())
        self._per_thread = threading.local()
        self._video_threads = ThreadPoolExecutor(_VIDEO_THREADS, "packlake-nvdec")

    def run(self, result: BatchResult) -> BatchResult:
        """Move a batch to the device and finish it. It returns once that is done and the host memory may be reused."""
        with result.work.timing("device"), self._on_stream():
            batch = result.batch
            if isinstance(batch.get("pixels"), Parcels):
                share = share_of(batch["position"])
                pixels = self._pixels(batch, share)
                if pixels is None:
                    result = plan_and_make_batch(self._on_cpu, share)._replace(after=result.after, work=result.work)
                batch = result.batch if pixels is None else batch | {"pixels": pixels}
            return result._replace(batch=self._picture_formats.apply(map_tensors(batch, self._upload)))

    def apply(self, function: Callable[[Batch], Any], batch: Batch) -> Any:
        """Call a function on a batch that `run` has finished, and bring the tensors that it adds to the device too."""
        with self._on_stream():
            return map_tensors(function(batch), self._upload)

    def hand_over(self, batch: Batch) -> Batch:
        """Give a finished batch to the calling thread, whose stream will use its tensors."""
        if self._device.type != "cuda":
            return batch
        stream = torch.cuda.current_stream(self._device)

        def claim(tensor: torch.Tensor) -> torch.Tensor:
            tensor.record_stream(stream)  # once freed, it is not reused before the kernels queued on it have run
            return tensor

        return map_tensors(batch, claim)

    def close(self) -> None:
        """End the threads that decode videos."""
        self._video_threads.shutdown(cancel_futures=True)

    def _pixels(self, batch: Batch, share: RankShare) -> torch.Tensor | list[torch.Tensor] | None:
        """Decode and resize a batch's parcels, and return its `pixels`.

        Return None if a sample that the hardware refuses is unreadable on the CPU too, and so needs a stand-in.
        """
        parcels: Parcels = batch["pixels"]
        pixel_format, layout = self._picture_formats.pixels, parcels.layout
        out = torch.empty(layout.size, dtype=pixel_format.dtype, device=self._device)
        if parcels.bars.any():
            levels = torch.tensor(self._on_cpu.output.background, dtype=torch.uint8, device="cpu")
            background = pixel_format.convert(self._upload(levels).view(3, 1, 1, 1), 0)
            for run in layout.runs:
                layout.block(out, run.rows.start, len(run.rows)).copy_(background)
        pixels, frames = layout.pixels(out), layout.places()[:, 1].tolist()
        for group in _in_groups(_without_replaced(parcels.sealed)):
            memory, records, refused = self._decode(group, frames)
            resize_into(out, memory, records, parcels, pixel_format, self._upload)
            for row in refused:
                _log.info('The GPU did not decode "%s", so the CPU does.', batch["id"][row])
                alone = plan_and_make_batch(
                    self._on_cpu, share._replace(start=share.start + row * share.stride, rows=1)
                ).batch
                if alone["id"][0] != batch["id"][row]:
                    return None
                pixels[row].copy_(pixel_format.convert(self._upload(alone["pixels"][0]), 0))
        return pixels

    def _decode(self, group: Sequence[SealedParcel], frames: list[int]) -> tuple[torch.Tensor, NDArray[Any], list[int]]:
        """Return the memory that holds some parcels' pictures, their records, and the rows that were refused."""
        counts = [len(parcel.records) for parcel in group]
        starts = np.cumsum([0, *(parcel.room_bytes for parcel in group)])
        records = np.concatenate([parcel.records for parcel in group])
        records["at"] += starts[:-1].repeat(counts)
        # The decoders write from streams of their own, and kernels queued on ours may still read this memory.
        self._wait()
        memory = torch.empty(int(starts[-1]), dtype=torch.uint8, device=self._device)
        clips = {row: clip for parcel in group for row, clip in parcel.videos.items()}
        videos = {}
        for row, at in records[records["kind"] == PictureForm.VIDEO][["row", "at"]].tolist():
            shape = frames[row], clips[row].height * 3 // 2, clips[row].width
            target = memory[at : at + shape[0] * shape[1] * shape[2]].view(shape)
            videos[row] = self._video_threads.submit(self._decode_video, clips[row], target)
        for parcel, start in zip(group, starts.tolist(), strict=False):
            if len(parcel.pixels):
                memory[start : start + len(parcel.pixels)].copy_(torch.from_numpy(parcel.pixels), non_blocking=True)
        refused = []
        if (is_jpeg := records["kind"] == PictureForm.JPEG).any():
            jpegs, buffers = (
                records[is_jpeg],
                np.repeat([parcel.files.ctypes.data for parcel in group], counts)[is_jpeg],
            )
            if not hasattr(self._per_thread, "nvjpeg"):
                self._per_thread.nvjpeg = NvJpeg(self._device, self._stream_address())
            first, stop = jpegs["file"].T
            targets, widths = memory.data_ptr() + jpegs["at"], jpegs["size"][:, 0]
            refused = jpegs["row"][
                self._per_thread.nvjpeg.decode(buffers + first, stop - first, targets, widths)
            ].tolist()
        return memory, records, refused + [row for row, decoding in videos.items() if not decoding.result()]

    def _decode_video(self, clip: Any, target: torch.Tensor) -> bool:
        with self._on_stream():
            if not hasattr(self._per_thread, "nvdec"):
                self._wait()  # a thread's first call to CUDA makes the device's context its current one
                self._per_thread.nvdec = NvDec(self._device.index or 0, self._stream_address())
            return self._per_thread.nvdec.decode(clip, target)

    @contextmanager
    def _on_stream(self) -> Iterator[None]:
        """Queue the block's work on this thread's stream, and wait for it at the end."""
        if self._device.type != "cuda":
            yield
            return
        if not hasattr(self._per_thread, "stream"):
            _work_beside_graph_capture()
            self._per_thread.stream = torch.cuda.Stream(self._device)
        with torch.cuda.device(self._device), torch.cuda.stream(self._per_thread.stream):
            try:
                yield
            finally:
                self._wait()

    def _wait(self) -> None:
        if self._device.type == "cuda":
            done = torch.cuda.Event(blocking=True)  # waiting for it sleeps, and leaves the core to the decoders
            done.record()
            done.synchronize()

    def _stream_address(self) -> int:
        return self._per_thread.stream.cuda_stream if self._device.type == "cuda" else 0

    def _upload(self, tensor: torch.Tensor) -> torch.Tensor:
        if self._device.type != "cuda" or tensor.is_cuda:
            return tensor.to(self._device)
        return tensor.pin_memory().to(self._device, non_blocking=True)  # pin_memory returns a pinned tensor as it is


def host_block(device: torch.device, size: int) -> NDArray[np.uint8]:
    """Return host memory for pixels, pinned where that lets the copy run beside the training's kernels."""
    if device.type != "cuda":
        return np.empty(size, dtype=np.uint8)
    _work_beside_graph_capture()
    with torch.cuda.device(device):  # or this thread would open a context on GPU 0
        return torch.empty(size, dtype=torch.uint8, pin_memory=True).numpy()


def _work_beside_graph_capture() -> None:
    """Let this thread allocate and wait while another captures a CUDA graph; by default that breaks the capture."""
    if torch.version.cuda and sys.platform == "linux":
        mode = ctypes.c_int(_CAPTURE_MODE_RELAXED)
        ctypes.CDLL("libcuda.so.1").cuThreadExchangeStreamCaptureMode(ctypes.byref(mode))


def _without_replaced(parcels: list[SealedParcel]) -> list[SealedParcel]:
    """Return the parcels without the pictures for which a stand-in has come later."""
    last = {row: number for number, parcel in enumerate(parcels) for row in parcel.records["row"].tolist()}
    if len(last) == sum(len(parcel.records) for parcel in parcels):
        return parcels
    kept = ([last[row] == number for row in parcel.records["row"].tolist()] for number, parcel in enumerate(parcels))
    return [parcel._replace(records=parcel.records[rows]) for parcel, rows in zip(parcels, kept, strict=True)]


def _in_groups(parcels: list[SealedParcel]) -> Iterator[list[SealedParcel]]:
    """Yield the parcels in groups that fit `MOST_DEVICE_BYTES`. Web photos make one; camera photos or clips, more."""
    group, size_bytes = list[SealedParcel](), 0
    for parcel in parcels:
        if group and size_bytes + parcel.room_bytes > MOST_DEVICE_BYTES:
            yield group
            group, size_bytes = [], 0
        if len(parcel.records):
            group.append(parcel)
            size_bytes += parcel.room_bytes
    if group:
        yield group
