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

from packlake._load.caches.needs import EMPTY_CAPTION
from packlake._load.device.choice import DeviceChoice
from packlake._load.device.stage import DeviceStage, host_block
from packlake._load.loader import default_threads
from packlake._load.plan.batch_plan import BatchPlan
from packlake._load.plan.plan import Plan
from packlake._load.run.prefetch import AHEAD_BYTES, Source, Staged, Threads
from packlake._load.stages.batch import Order, Output
from packlake._load.stages.buffers import Buffers
from packlake._load.stages.finish import Batch
from packlake._plan.order import Schedule, Share

Wanted = NDArray[Any]
"""The needs of one batch, which are of one lake and one bucket."""


class About(NamedTuple):
    """A batch's rows. The function cannot reach this, so it may do with the batch what it likes."""

    needs: Wanted
    ids: list[str]
    hashes: list[str | None]
    failed: dict[str, str]
    """The samples that were left out because they cannot be read, and why."""


class Origin(NamedTuple):
    """What batches are made from."""

    plan: Plan
    output: Output
    schedule: Schedule
    on: str


class Feed:
    """Gives the batches of `wanted` in order. No sample stands in for another: an unreadable one is left out."""

    def __init__(self, origin: Origin, wanted: Iterator[Wanted], device: torch.device) -> None:
        self._origin, self._wanted = origin, wanted
        self._planned = deque[tuple[Wanted, BatchPlan]]()
        self._source: Source | None = None
        if origin.on != "caption":
            choice = DeviceChoice(device)
            pipeline, device = (
                choice.pipeline(origin.plan, replace(origin.output, faults=None)),
                choice.current_device(),
            )
            buffers = Buffers(partial(host_block, device))
            threads = Threads(pipeline, map(self._order, wanted), buffers, default_threads(), AHEAD_BYTES)
            self._source = Staged(threads, DeviceStage(device, pipeline)) if pipeline.finished_on_device else threads

    def next(self) -> tuple[Batch, About]:
        if self._source is None:
            return self._captions(next(self._wanted))
        made = self._source.next()
        assert made is not None
        needs, planned = self._planned.popleft()
        kept = np.delete(np.arange(len(needs)), list(made.failures))
        failed = dict(failures[0] for failures in made.failures.values())
        about = About(needs[kept], planned.ids[kept].tolist(), planned.hashes[kept].tolist(), failed)
        # A cache's key says nothing of the caption, so nothing in it may be made from one.
        hidden = ("position", "caption") if self._origin.on == "pixels" else ("position",)
        return {key: value for key, value in made.batch.items() if key not in hidden}, about

    def close(self) -> None:
        if self._source:
            self._source.close()

    def _order(self, needs: Wanted) -> Order:
        planned = self._origin.plan.fixed_views(needs)
        self._planned.append((needs, planned))
        share = Share(0, int(needs["bucket"][0]), 0, 1, len(needs), len(needs))
        return Order(planned, share, self._origin.schedule.start_of(0))

    def _captions(self, needs: Wanted) -> tuple[Batch, About]:
        plan, found = self._origin.plan, dict[tuple[int, int], tuple[str, list[str]]]()
        for number in set(needs["part"].tolist()):
            part, entries = plan.parts[number], needs["entry"][needs["part"] == number]
            rows = zip(
                part.rows(entries)["id"].to_pylist(), part.fixed_captions(entries, plan.settings.variants), strict=True
            )
            found |= zip(((number, entry) for entry in entries.tolist()), rows, strict=True)
        chosen = [
            (*found[number, entry], choice) for number, entry, choice in needs[["part", "entry", "choice"]].tolist()
        ]
        ids = [sample_id for sample_id, _, _ in chosen]
        texts = ["" if choice == EMPTY_CAPTION else captions[choice] for _, captions, choice in chosen]
        return {"caption": texts, "id": ids.copy()}, About(needs, ids, [None] * len(ids), {})
