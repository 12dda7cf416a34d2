"""The batches that a function is given: exactly the samples that were asked for, made ahead on threads."""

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
from packlake._plan.order.schedule import RankShare

KeyRecords = NDArray[Any]
"""The needs of one batch, which are of one lake and one bucket."""


class BatchFacts(NamedTuple):
    """A batch's rows. The function cannot reach this, so it may do with the batch what it likes."""

    needs: KeyRecords
    ids: list[str]
    hashes: list[str] | list[None]
    fingerprints: list[bytes]
    planned: BatchPlan
    failed: dict[str, str]
    """The samples that were left out because they cannot be read, and why."""


class BatchFeed:
    """Gives the batches of `wanted` in order. No sample stands in for another: an unreadable one is left out."""

    def __init__(self, origin: FunctionInputs, wanted: Iterator[KeyRecords], device: torch.device) -> None:
        self._origin, self._wanted = origin, wanted
        self._planned = deque[tuple[KeyRecords, BatchPlan]]()
        self._source: BatchSupplier | None = None
        if not origin.is_text:
            choice = DeviceChoice(device)
            pipeline, device = (
                choice.pipeline(origin.plan, replace(origin.output, faults=None)),
                choice.current_device(),
            )
            buffers = Buffers(partial(host_block, device))
            threads = ThreadedBatches(pipeline, map(self._order, wanted), buffers, default_threads(), AHEAD_BYTES)
            self._source = (
                StagedBatches(threads, DeviceStage(device, pipeline)) if pipeline.finished_on_device else threads
            )

    def next(self) -> tuple[Batch, BatchFacts]:
        if self._source is None:
            planned = plan_required(self._origin.plan, needs := next(self._wanted))
            return {"caption": planned.captions.tolist(), "id": planned.ids.tolist()}, self._about(needs, planned, {})
        made = self._source.next()
        assert made is not None
        needs, planned = self._planned.popleft()
        kept = np.delete(np.arange(len(needs)), list(made.failures))
        failed = dict(failures[0] for failures in made.failures.values())
        return self._origin.given_of(made.batch), self._about(needs[kept], planned[kept], failed)

    def close(self) -> None:
        if self._source:
            self._source.close()

    def _order(self, needs: KeyRecords) -> BatchJob:
        planned = plan_required(self._origin.plan, needs)
        self._planned.append((needs, planned))
        share = RankShare(0, int(needs["bucket"][0]), 0, 1, len(needs), len(needs))
        return BatchJob(planned, share, self._origin.schedule.start_of(0))

    def _about(self, needs: KeyRecords, planned: BatchPlan, failed: dict[str, str]) -> BatchFacts:
        origin = self._origin
        # A compaction drops the entries of media that are gone. One that other samples may share must name none.
        names_media = origin.keys.is_framed or not origin.keys.is_cache
        hashes = origin.plan.hashes(planned) if names_media else [None] * len(planned)
        fingerprints = as_bytes(origin.keys.fingerprints(planned)) if len(planned) else []
        return BatchFacts(needs, planned.ids.tolist(), hashes, fingerprints, planned, failed)
