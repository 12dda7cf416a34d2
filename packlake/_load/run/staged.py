"""The last steps before the training loop: finishing batches on a device, and calling the user's `collate`."""

from __future__ import annotations

from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor

from packlake._lake.local.threads import RequestThreads, wait_for
from packlake._load.device.stage import DeviceStage
from packlake._load.run.cores import keep_torch_on_this_thread
from packlake._load.run.prefetch import BatchSupplier
from packlake._load.stages.collate_function import Collate
from packlake._load.stages.pipeline import BatchResult

_IN_FLIGHT = 2
COLLATED = "collated"


class StagedBatches:
    """A `BatchSupplier` that keeps another's next batches ready, on the device if there is a stage.

    Two are in flight, each on a thread and a stream of its own, so one's decoding overlaps the other's launches. A
    user's `collate` then gets them in order, on one more thread: tokenisers must not be called from two at once.
    """

    def __init__(self, supplier: BatchSupplier, stage: DeviceStage | None, collate: Collate | None = None) -> None:
        self._supplier, self._stage, self._collate, self._ended = supplier, stage, collate, False
        self._collator = RequestThreads(1, "packlake-collate", initializer=keep_torch_on_this_thread)
        self._taker = ThreadPoolExecutor(1, "packlake-take")
        self._device_threads = RequestThreads(_IN_FLIGHT, "packlake-device", initializer=keep_torch_on_this_thread)
        self._ready = deque(self._start() for _ in range((_IN_FLIGHT if stage else 1) + bool(collate)))

    def next(self) -> BatchResult | None:
        """Return the next batch, or None at the end of the pass."""
        result = wait_for(self._ready[0])
        if result is None:
            return None
        self._ready.popleft()
        self._ready.append(self._start())
        return result._replace(batch=self._stage.hand_over(result.batch)) if self._stage else result

    def close(self) -> None:
        """End the threads. A `next` that is waiting raises."""
        self._supplier.close()
        self._taker.shutdown(cancel_futures=True)
        self._device_threads.shutdown(cancel_futures=True)
        self._collator.shutdown(cancel_futures=True)
        if self._stage:
            self._stage.close()

    def _start(self) -> Future[BatchResult | None]:
        """Send the next batch on its way: from the supplier, through the device, to the user's `collate`."""
        taken, stage = self._taker.submit(self._take), self._stage
        finished = (
            self._device_threads.submit(lambda: (result := taken.result()) and stage.run(result)) if stage else taken
        )
        if not self._collate:
            return finished
        return self._collator.submit(lambda: (result := finished.result()) and self._collated(result))

    def _collated(self, result: BatchResult) -> BatchResult:
        """Return the batch with only its `id`, its `position`, and under `COLLATED` what the function makes of it."""
        assert self._collate is not None
        known = {"id": list(result.batch["id"]), "position": dict(result.batch["position"])}
        with result.work.timing("collate"):
            collated = self._stage.apply(self._collate, result.batch) if self._stage else self._collate(result.batch)
        return result._replace(batch=known | {COLLATED: collated})

    def _take(self) -> BatchResult | None:
        """Return the supplier's next batch. It is never asked again once it has ended or raised."""
        is_open, self._ended = not self._ended, True
        result = self._supplier.next() if is_open else None
        self._ended = result is None
        return result
