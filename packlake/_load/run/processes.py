"""Running the decoding threads in subprocesses, where they do not share the training loop's GIL.

Process p of n makes steps p, p + n, …. Each hands its large arrays over through one shared buffer that it reuses.
"""

from __future__ import annotations

import io
import multiprocessing
import pickle
import threading
from contextlib import closing
from itertools import cycle
from multiprocessing.connection import Connection, wait
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from packlake._common.pickled_errors import PortableError
from packlake._errors import PacklakeError
from packlake._lake.local.child_process import ChildProcess
from packlake._load.run.passes import RankPass
from packlake._load.run.prefetch import AHEAD_BYTES, ThreadedBatches, batch_bytes
from packlake._load.stages.buffers import Buffers
from packlake._load.stages.pipeline import BatchResult

# Smaller arrays go through the pipe, so that keeping one of them does not keep a whole batch's memory.
_SHARED_FROM_BYTES = 32 << 10
_ALIGNMENT = 64
_BYTE = np.dtype(np.uint8)


class SubprocessBatches:
    """A `BatchSupplier` that takes its batches from some subprocesses in turn, each with `threads` threads."""

    def __init__(self, rank_pass: RankPass, buffers: Buffers, processes: int, threads: int) -> None:
        self._buffers = buffers
        self._children: list[ChildProcess] = []
        self._shared_memory: list[Any] = []
        self._receiving = threading.Lock()
        batch_sizes = rank_pass.epochs.schedule.batch_sizes
        largest = max(batch_bytes(rank_pass.pipeline, bucket, rows) for bucket, rows in enumerate(batch_sizes))
        try:
            for number in range(processes):
                # Unlinked as soon as it is mapped, so that no way of ending leaves it behind.
                shared = multiprocessing.RawArray("B", largest + 4096)
                self._shared_memory.append(shared)
                self._children.append(_start(rank_pass, number, processes, threads, shared))
        except BaseException:
            self.close()
            raise
        self._turns = cycle(range(processes))

    def next(self) -> BatchResult | None:
        """Return the next batch, or None at the end of the pass."""
        with self._receiving:
            number = next(self._turns)
            child = self._children[number]
            try:
                if child.pipe not in wait([child.pipe, child.process.sentinel]):
                    raise EOFError
                pickled, spans = child.pipe.recv()
                size = max((stop for _, stop in spans), default=0)
                received = self._buffers.take((size,), _BYTE)
                np.copyto(received, np.frombuffer(self._shared_memory[number], _BYTE, size))
                child.pipe.send_bytes(b"free")
            except (EOFError, OSError):
                child.process.join(5)
                raise PacklakeError(
                    f"A loader process ended with code {child.process.exitcode}. "
                    "If the system killed it for lack of memory, use fewer processes or a smaller batch."
                ) from None
        answer = pickle.loads(pickled, buffers=[received[start:stop] for start, stop in spans])
        if isinstance(answer, BaseException):
            raise answer
        return answer

    def close(self) -> None:
        """End the processes. A `next` that is waiting raises."""
        for child in self._children:
            child.process.kill()  # they hold nothing that needs to be put away
        with self._receiving:
            for child in self._children:
                child.end()
            self._children, self._shared_memory = [], []


def _start(*arguments: Any) -> ChildProcess:
    """Start a process that runs `_make_batches` with these arguments."""
    try:
        return ChildProcess(_make_batches, *arguments, name="packlake-loader")
    except (pickle.PicklingError, AttributeError) as error:
        raise PacklakeError(
            f"The dataset cannot be sent to a loader process ({error}). Define its transform at the top of a module."
        ) from error


def _make_batches(
    pipe: Connection, rank_pass: RankPass, number: int, processes: int, threads: int, shared: Any
) -> None:
    """Be subprocess `number`: make its batches, and hand each over once the parent has freed the shared memory."""
    torch.set_num_threads(1)
    np.random.seed()  # or a transform's global draws would be alike in every forked process and pass
    jobs = rank_pass.jobs(number, processes)
    with closing(ThreadedBatches(rank_pass.pipeline, jobs, Buffers(), threads, AHEAD_BYTES // processes)) as supplier:
        in_use = False
        while True:
            answer: BatchResult | PortableError | None
            try:
                pickled, arrays = _pickle(answer := supplier.next(), len(shared))
            except Exception as error:
                pickled, arrays = _pickle(answer := PortableError(error, "In the loader process"), 0)
            if in_use:
                pipe.recv_bytes()
            spans = _aligned_spans(arrays)
            for array, (start, stop) in zip(arrays, spans, strict=True):
                np.copyto(np.frombuffer(shared, _BYTE)[start:stop], array)
            pipe.send((pickled, spans))
            in_use = True
            if not isinstance(answer, BatchResult):
                threading.Event().wait()  # the parent still has to answer, and then ends this process


class _Pickler(pickle.Pickler):
    """A pickler that can leave the bytes of tensors out of the pickle."""

    def reducer_override(self, value: Any) -> Any:
        """Pickle a tensor as a NumPy array: torch would pickle a copy of its bytes."""
        if not isinstance(value, torch.Tensor) or not value.numel():
            return NotImplemented
        flat = value.detach().contiguous().as_strided((value.numel(),), (1,))  # a lone element may have any stride
        return _tensor, (flat.view(torch.uint8).numpy(), value.dtype, value.shape)


def _tensor(content: NDArray[np.uint8], dtype: torch.dtype, shape: torch.Size) -> torch.Tensor:
    return torch.from_numpy(content).view(dtype).view(shape)


def _pickle(answer: object, room: int) -> tuple[bytes, list[NDArray[np.uint8]]]:
    """Return a pickle, and the arrays that it leaves out. What does not fit into `room` bytes stays in."""
    arrays: list[NDArray[np.uint8]] = []

    def stays_in(buffer: pickle.PickleBuffer) -> bool:
        nonlocal room
        content = np.frombuffer(buffer.raw(), _BYTE)
        if not _SHARED_FROM_BYTES <= len(content) <= room - _ALIGNMENT:
            return True
        arrays.append(content)
        room -= len(content) + _ALIGNMENT
        return False

    file = io.BytesIO()
    _Pickler(file, protocol=5, buffer_callback=stays_in).dump(answer)
    return file.getvalue(), arrays


def _aligned_spans(arrays: list[NDArray[np.uint8]]) -> list[tuple[int, int]]:
    """Return where each array starts and stops in the shared memory."""
    spans, start = [], 0
    for array in arrays:
        spans.append((start, start + len(array)))
        start += -(-len(array) // _ALIGNMENT) * _ALIGNMENT
    return spans
