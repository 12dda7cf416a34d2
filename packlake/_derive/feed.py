"""The batches that a function is given: exactly the samples that were asked for, made ahead on threads."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from numpy.typing import NDArray

from packlake._errors import BadSample
from packlake._load.caches.entries import Allocate
from packlake._load.caches.needs import EMPTY_CAPTION
from packlake._load.loader import default_threads
from packlake._load.plan.plan import Plan, Sample
from packlake._load.run.prefetch import AHEAD_BYTES, Job, Order, Source, Staged, Threads
from packlake._load.run.stats import Work
from packlake._load.stages.batch import Draft, Filled, Output
from packlake._load.stages.buffers import Buffers
from packlake._load.stages.device import DeviceStage
from packlake._load.stages.pixels import Batch
from packlake._plan.order import Schedule, Share
from packlake._plan.variants import fixed_captions

Wanted = NDArray[Any]
"""The needs of one batch, which are of one lake and one bucket."""

_ABOUT = "_about"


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
    def __init__(self, origin: Origin, wanted: Iterator[Wanted], device: torch.device) -> None:
        self._origin, self._wanted = origin, wanted
        self._source: Source | None = None
        if origin.on != "caption":
            plan, output, schedule, _ = origin
            stage = None if device.type == "cpu" else DeviceStage(device, output.conversion(plan))
            job = _Job(plan, output, schedule, 0, schedule.start_of(0), 1, "resized" if stage else "converted")
            buffers = Buffers(stage.new_block if stage else None)
            threads = Threads(job, job.orders_for(wanted), buffers, default_threads(), AHEAD_BYTES)
            self._source = Staged(threads, stage) if stage else threads

    def next(self) -> tuple[Batch, About]:
        if self._source is None:
            return self._captions(next(self._wanted))
        made = self._source.next()
        assert made is not None
        batch, about = made.batch, made.batch[_ABOUT]
        # A cache's key says nothing of the caption, so nothing in it may be made from one.
        hidden = (_ABOUT, "position", "caption") if self._origin.on == "pixels" else (_ABOUT, "position")
        return {key: value for key, value in batch.items() if key not in hidden}, about

    def close(self) -> None:
        if self._source:
            self._source.close()

    def _captions(self, needs: Wanted) -> tuple[Batch, About]:
        plan, texts, ids = self._origin.plan, [], []
        for (number, choice), (row, _) in zip(needs[["part", "choice"]].tolist(), plan.rows_of(needs), strict=True):
            part = plan.parts[number]
            own = fixed_captions(part.captions, plan.settings.variants, row["id"], part.texts(row))
            texts.append("" if choice == EMPTY_CAPTION else own[choice])
            ids.append(row["id"])
        return {"caption": texts, "id": ids.copy()}, About(needs, ids, [None] * len(ids), {})


@dataclass(frozen=True)
class _Job(Job):
    ordered: dict[int, Wanted] = field(default_factory=dict)

    def orders_for(self, wanted: Iterator[Wanted]) -> Iterator[Order]:
        for number, needs in enumerate(wanted):
            self.ordered[number], bucket, rows = needs, int(needs["bucket"][0]), len(needs)
            yield Order(Share(0, bucket, number, 1, rows, rows), self.start, self.size_bytes(bucket, rows))

    def draft(self, share: Share, allocate: Allocate) -> Draft:
        return _ExactDraft(self, share, allocate)


class _ExactDraft(Draft):
    """No sample stands in for another: one that cannot be read is left out."""

    def __init__(self, job: _Job, share: Share, allocate: Allocate) -> None:
        self._needs, self._failed = job.ordered.pop(share.start), dict[str, str]()
        super().__init__(job.plan, job.output, share, allocate, job.split)

    def fill(self, place: int) -> None:
        sample, work = self._samples[place], Work()
        try:
            self._filled[place] = Filled(sample, *self._load(sample, place, work), [], work)
        except BadSample as error:
            self._failed[sample.row["id"]] = str(error)

    def finish(self, streak: list[str]) -> Batch:
        places = sorted(self._filled)
        if self._failed and self._pixels is not None:
            self._pixels = self._pixels[places]
        rows = [self._samples[place].row for place in places]
        about = About(self._needs[places], [row["id"] for row in rows], [row["hash"] for row in rows], self._failed)
        return (super().finish(streak) if places else {}) | {_ABOUT: about}

    def _plan_samples(self) -> list[Sample]:
        return self._plan.fixed_samples(self._needs)
