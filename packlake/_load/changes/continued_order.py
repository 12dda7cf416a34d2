"""The epochs of a run after a change, which draw from queues, and what a state has to say of them."""

from __future__ import annotations

import copy
import json
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from packlake._lake.local import cache_folder
from packlake._load.catalog.catalog import Catalog
from packlake._load.changes.catalogs import describe_plan
from packlake._load.changes.history import (
    EarlierPart,
    RunHistory,
    first_needed,
    needed_stages,
    part_queues,
    predecessors_of,
)
from packlake._load.changes.selections import Description
from packlake._load.plan.plan import Plan
from packlake._plan.draws import hash64
from packlake._plan.order.blocks.schedule import LanePlanner
from packlake._plan.order.continued.progress import open_rounds
from packlake._plan.order.continued.rounds import TurnCounts, TurnQueue
from packlake._plan.order.continued.slots import QueueBlockSlots, QueueSlots, spans_by_bucket
from packlake._plan.order.schedule import Position

_KEPT_EPOCHS = 3


class ContinuedOrder:
    """The order of a changed run from one epoch on.

    Args:
        epoch: the first epoch, which may be only the rest of one.
        saved: what `describe` returned. `change` counts the changes so far, and `is_rest` says that the first epoch
            began before the last. `queues` has a record for each part: `start` holds the marks at which the epoch began
            to draw, and `slots` how many samples it takes from each queue. `resting` names the parts that have left the
            mix, in case they come back, and `stages` holds the history.
    """

    def __init__(self, plan: Plan, epoch: int, saved: Mapping[str, Any], history: RunHistory) -> None:
        self.first_epoch, self._plan, self._saved = epoch, plan, saved
        self.seed = hash64(plan.settings.seed, "change", saved["change"])
        self.digest = hash64(json.dumps(saved["queues"], sort_keys=True))
        described = describe_plan(plan)
        self._parts = [
            part | {"queues": record} for part, record in zip(described["parts"], saved["queues"], strict=True)
        ]
        self._queues = [
            load_queues(planned.catalog, part, described["ordering"], history)
            for planned, part in zip(plan.parts, self._parts, strict=True)
        ]
        self._full = usual_slots(plan)
        self._plans: dict[int, Plan] = {}

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_plans": {}}

    def covers(self, epoch: int) -> bool:
        """Return whether an epoch draws from the queues. Without a paced part, later epochs are the usual ones."""
        goes_on = not self._plan.settings.frozen and any(saved["paced"] for saved in self._saved["queues"])
        return epoch == self.first_epoch or (goes_on and epoch > self.first_epoch)

    def plan(self, epoch: int) -> Plan:
        """Return the plan with the slots of an epoch in place of the usual ones."""
        if (plan := self._plans.get(epoch)) is None:
            plan, usual = copy.copy(self._plan), self._plan.buckets
            pairs = list(zip(usual, spans_by_bucket(usual, self._queues, self._spans(epoch)), strict=True))
            if plan.blocks:
                in_blocks = [QueueBlockSlots(slots, spans, plan.blocks) for slots, spans in pairs]
                plan.buckets, plan.lane_planner = list(in_blocks), LanePlanner(in_blocks, plan.settings.seed)
            else:
                key = partial(hash64, self.seed, epoch) if plan.settings.shuffle else lambda _: None
                plan.buckets = [QueueSlots(slots, spans, key(slots.name)) for slots, spans in pairs]
            self._plans = dict([*self._plans.items(), (epoch, plan)][-_KEPT_EPOCHS:])
        return plan

    def describe(self, position: Position) -> dict[str, Any]:
        """Return what a state needs beside its position, with only as much history as still matters."""
        epoch, spans = position.epoch, self._spans(position.epoch)
        taken: list[list[int]] = [[] for _ in spans]
        for slots, cursor in zip(self.plan(epoch).buckets, position.cursors, strict=True):
            assert isinstance(slots, QueueSlots | QueueBlockSlots)
            counts = slots.taken(cursor).tolist() if isinstance(slots, QueueSlots) else [0] * len(slots.spans)
            for queue_span, count in zip(slots.spans, counts, strict=True):
                taken[queue_span.part].append(count)
        records = [
            queue_record(part, queues, epoch, *span, part_taken)
            for part, queues, span, part_taken in zip(self._parts, self._queues, spans, taken, strict=True)
        ]
        resting = [old for old in self._saved["resting"] if old["paced"] or old["epoch"] == epoch]
        return order_record(
            self._saved["change"],
            self._saved["is_rest"] and epoch == self.first_epoch,
            records,
            resting,
            self._saved["stages"],
        )

    def _spans(self, epoch: int) -> list[tuple[list[int], list[int]]]:
        """Return for each part the marks at which an epoch begins, and how many samples it takes from each queue."""
        records, later = self._saved["queues"], epoch - self.first_epoch - 1
        if later < 0:
            return [(saved["start"], saved["slots"]) for saved in records]
        spans = []
        for queues, saved, full in zip(self._queues, records, self._full, strict=True):
            rows = zip(queues, saved["start"], saved["slots"], full, strict=True)
            marks = [queue.mark_of(queue.place_of(mark) + first + later * each) for queue, mark, first, each in rows]
            spans.append((marks, full))
        return spans


def usual_slots(plan: Plan) -> list[list[int]]:
    """Return for each part how many samples a whole epoch takes from each of its buckets."""
    counts: list[dict[int, int]] = [{} for _ in plan.parts]
    for number, slots in enumerate(plan.buckets):
        for pool, quota in zip(slots.pools, slots.quotas, strict=True):
            counts[pool.part][number] = counts[pool.part].get(number, 0) + quota
    return [list(by_bucket.values()) for by_bucket in counts]


def queue_record(
    part: Description, queues: Sequence[TurnQueue], epoch: int, start: list[int], slots: list[int], taken: Sequence[int]
) -> dict[str, Any]:
    """Return a part's record for an epoch that began to draw at the marks `start`, and has `taken` some samples."""
    saved = part["queues"]
    rows = zip(queues, start, taken, strict=True)
    reached = [queue.mark_of(queue.place_of(mark) + count) for queue, mark, count in rows]
    drawn_from, rounds = epoch, range(epoch, epoch + 1)
    if saved["paced"]:
        drawn_from = min(mark // queue.size for queue, mark in zip(queues, start, strict=True))
        rounds = open_rounds(
            queues,
            reached,
            max((predecessor["until"] for predecessor in predecessors_of(part, drawn_from)), default=drawn_from),
        )
    return {name: saved[name] for name in ("salt", "paced", "repeat")} | {
        "start": list(start),
        "slots": list(slots),
        "reached": reached,
        "left": sum(slots) - sum(taken),
        "drawn_from": drawn_from,
        "rounds": [rounds.start, rounds.stop],
        "sources": predecessors_of(part, drawn_from),
    }


def order_record(
    change: int, is_rest: bool, records: list[dict[str, Any]], resting: list[EarlierPart], stages: Mapping[str, Any]
) -> dict[str, Any]:
    """Return what `ContinuedOrder` takes as `saved`. It shares nothing with its arguments."""
    wanted = [(predecessor, record["drawn_from"]) for record in records for predecessor in record["sources"]]
    kept = needed_stages(stages, wanted + [(predecessor | {"shift": 0}, -(1 << 62)) for predecessor in resting])
    whole = {"change": change, "is_rest": is_rest, "queues": records, "resting": resting, "stages": kept}
    return json.loads(json.dumps(whole))


def load_queues(
    catalog: Catalog, part: Description, ordering: Mapping[str, Any], history: RunHistory
) -> list[TurnQueue]:
    """Return a part's queues. One process on each machine goes through the history, and the others map its result."""
    first = first_needed(part, whole_epoch=True)
    predecessors = predecessors_of(part, first)

    def write(folder: Path) -> cache_folder.Facts:
        had = history.had(catalog, predecessors, first)
        for number, turns in had.items():
            np.save(folder / f"{number}.npy", turns)
        return {"rounds": list(had)}

    had: dict[int, TurnCounts] = {}
    if predecessors:
        stages = needed_stages(history.stages, [(predecessor, first) for predecessor in predecessors])
        result = cache_folder.result_path(
            "turns", catalog.key, first, json.dumps([predecessors, stages], sort_keys=True)
        )
        numbers = cache_folder.fill(result, write)["rounds"]
        had = {number: np.asarray(np.load(result / f"{number}.npy", mmap_mode="r")) for number in numbers}
    return part_queues(catalog, part, ordering, had)
