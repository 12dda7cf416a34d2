"""Making the batches that a function is given: exactly the samples that were asked for, ahead and on threads."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from packlake._derive.function.inputs import FunctionInputs
from packlake._load.caches.keys import as_bytes
from packlake._load.caches.required import plan_required
from packlake._load.device.choice import DeviceChoice
from packlake._load.device.stage import DeviceStage, host_block
from packlake._load.plan.batch_plan import BatchPlan
from packlake._load.run.cores import default_threads
from packlake._load.run.prefetch import AHEAD_BYTES, BatchSupplier, ThreadedBatches
from packlake._load.run.staged import StagedBatches
from packlake._load.stages.buffers import Buffers
from packlake._load.stages.finish import Batch
from packlake._load.stages.pipeline import BatchJob
from packlake._plan.arrays import Ints
from packlake._plan.order.schedule import RankShare

KeyRecords = NDArray[Any]
"""Records of `REQUIRED_KEY`: each result's key, and how to make its input. A batch's are of one lake and bucket."""


class BatchFacts(NamedTuple):
    """Which samples a batch holds. The function cannot reach this, so it may do with the batch what it likes."""

    records: KeyRecords
    ids: list[str]
    hashes: list[str] | list[None]
    """The hash of each sample's media, where its result belongs to that media."""
    fingerprints: list[bytes]
    planned: BatchPlan
    sound_length: int | None
    """How long the sound of each of the samples is, if the function is given it."""


class FedBatches(NamedTuple):
    """What became of the samples that were wanted as one batch."""

    calls: list[tuple[Batch, BatchFacts]]
    """One batch for each call of the function: several if the sounds differ in length, and none if all failed."""
    failed: dict[str, str]
    """The samples that were left out because they cannot be read, and why."""


class BatchFeed:
    """Makes the batches of `wanted` in order. No sample stands in for another: an unreadable one is left out."""

    def __init__(self, inputs: FunctionInputs, wanted: Iterator[KeyRecords], device: torch.device) -> None:
        self._inputs, self._wanted = inputs, wanted
        self._planned = deque[tuple[KeyRecords, BatchPlan]]()
        self._supplier: BatchSupplier | None = None
        if not inputs.is_text:
            choice = DeviceChoice(device)
            pipeline = choice.pipeline(inputs.plan, replace(inputs.output, faults=None))
            device = choice.current_device()
            buffers = Buffers(partial(host_block, device))
            self._supplier = ThreadedBatches(pipeline, map(self._job, wanted), buffers, default_threads(), AHEAD_BYTES)
            if pipeline.finished_on_device:
                self._supplier = StagedBatches(self._supplier, DeviceStage(device, pipeline))

    def next(self) -> FedBatches:
        """Return the samples of the next batch of `wanted`."""
        if self._supplier is None:
            planned = plan_required(self._inputs.plan, records := next(self._wanted))
            texts = {"caption": planned.captions.tolist(), "id": planned.ids.tolist()}
            return FedBatches([(texts, self._facts(records, planned, None))], {})
        made = self._supplier.next()
        assert made is not None
        records, planned = self._planned.popleft()
        kept = np.delete(np.arange(len(records)), list(made.failures))
        calls = [
            (self._inputs.batch_for_function(batch), self._facts(records[kept[rows]], planned[kept[rows]], length))
            for batch, rows, length in (self._by_sound_length(made.batch, len(kept)) if len(kept) else ())
        ]
        return FedBatches(calls, dict(failures[0] for failures in made.failures.values()))

    def close(self) -> None:
        if self._supplier:
            self._supplier.close()

    def _by_sound_length(self, batch: Batch, count: int) -> Iterator[tuple[Batch, Ints, int | None]]:
        """Yield a batch in pieces whose sounds are equally long, each with its rows and that length.

        A batch's sounds are filled with zeros to the longest, so a result would otherwise depend on its neighbours.
        """
        has_sound = self._inputs.plan.audio and "audio_length" in batch  # a transform may have taken it away
        lengths: list[int | None] = batch["audio_length"].tolist() if has_sound else [None] * count
        if len(set(lengths)) == 1:
            yield batch, np.arange(count), lengths[0]
            return
        for length in dict.fromkeys(lengths):
            rows = [row for row in range(count) if lengths[row] == length]
            piece = {key: _rows_of(values, rows) for key, values in batch.items() if key != "position"}
            yield piece | {"audio": piece["audio"][..., :length].contiguous()}, np.array(rows), length

    def _job(self, records: KeyRecords) -> BatchJob:
        planned = plan_required(self._inputs.plan, records)
        self._planned.append((records, planned))
        share = RankShare(0, int(records["bucket"][0]), start=0, stride=1, rows=len(records), fresh=len(records))
        return BatchJob(planned, share, self._inputs.schedule.start_of(0))

    def _facts(self, records: KeyRecords, planned: BatchPlan, sound_length: int | None) -> BatchFacts:
        plan, keys = self._inputs.plan, self._inputs.keys
        # A compaction drops the entries of media that are gone. One that other samples may share must name none.
        names_media = keys.is_framed or not keys.is_cache
        hashes = plan.hashes(planned) if names_media else [None] * len(planned)
        fingerprints = as_bytes(keys.fingerprints(planned))
        return BatchFacts(records, planned.ids.tolist(), hashes, fingerprints, planned, sound_length)


def _rows_of(values: Any, rows: list[int]) -> Any:
    """Return some rows of one of a batch's values, which is a tensor, a list or a dict of those."""
    if isinstance(values, dict):
        return {key: _rows_of(field, rows) for key, field in values.items()}
    return values[rows] if isinstance(values, torch.Tensor) else [values[row] for row in rows]
