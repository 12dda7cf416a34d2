"""One change of a run's dataset: from the stage that the run leaves to the order in which it continues."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from packlake._load.changes.catalogs import describe_plan
from packlake._load.changes.continued_order import load_queues, order_record, queue_record, usual_slots
from packlake._load.changes.history import EarlierPart, RunHistory, RunStage, is_scattered, pace
from packlake._load.changes.matching import PartMatching
from packlake._load.changes.selections import Description
from packlake._load.plan.plan import Plan
from packlake._plan.draws import hash64
from packlake._plan.order.continued.progress import share_among_queues, split_in_proportion
from packlake._plan.order.continued.rounds import TurnQueue

# So many of the parts that have left the mix are remembered, in case they come back.
_MOST_RESTING = 8


class DatasetChange:
    """One change of a run's dataset, from which follows how the run goes on.

    Args:
        plan: that of the new dataset.
        stage: the old dataset, with the place that the run has reached in it.
        resting: the parts that had left the mix before.
        history: gains the stage.
    """

    def __init__(self, plan: Plan, stage: RunStage, resting: Sequence[EarlierPart], history: RunHistory) -> None:
        self._plan, self._stage, self._history = plan, stage, history
        self._epoch, self._number = stage["epoch"], stage["change"] + 1
        described = describe_plan(plan)
        self._parts, self._ordering = described["parts"], described["ordering"]
        self._catalogs = [part.catalog for part in plan.parts]
        self._is_rest = bool(stage["is_rest"] or any(stage["cursors"]) or stage["legs"])
        self._old_parts, self._resting = self._add_stage(), list(resting)

    def record(self) -> dict[str, Any] | None:
        """Return what `ContinuedOrder` takes as `saved`, or None if the new dataset's usual order is right."""
        is_paced = any(pace(part, self._ordering)[0] for part in self._parts) and not self._ordering["frozen"]
        if not self._is_rest and not (is_paced and any(map(self._has_turns, [*self._old_parts, *self._resting]))):
            return None
        active, resting = (list(filter(self._has_turns, old_parts)) for old_parts in (self._old_parts, self._resting))
        recent = active + [old for old in resting if old["epoch"] == self._epoch and self._is_rest]
        matching = PartMatching(self._plan, active, resting, recent, self._history)
        pairs, moved = matching.pairs, [list(matching.moved_from(number)) for number in range(len(self._parts))]
        samples, records = self._samples(pairs), []
        for number, slots in enumerate(usual_slots(self._plan)):
            part, queues, start = self._queues(number, matching, moved[number])
            queued = queue_record(part, queues, self._epoch, start, slots, [0] * len(slots))
            places = [queue.place_of(mark) for queue, mark in zip(queues, start, strict=True)]
            if self._is_rest and queued["paced"]:
                slots = share_among_queues(queues, places, range(*queued["rounds"]), samples[number])
            elif self._is_rest:
                ends = [queue.place_of((self._epoch + 1) * queue.size) for queue in queues]
                slots = [end - place for end, place in zip(ends, places, strict=True)]
            records.append(queued | {"slots": slots, "left": sum(slots)})
        # A paced part whose rows go on in another would come back with a round that is long over.
        gone = [*pairs.values(), *(old for old_parts in moved for old in old_parts if old["paced"])]
        resting = [old for old in active + resting if old not in gone][:_MOST_RESTING]
        return order_record(self._number, self._is_rest, records, resting, self._history.stages)

    def _add_stage(self) -> list[EarlierPart]:
        """Put the stage into the history, part by part where those can be forgotten singly, and return its parts."""
        stage, old_parts = self._stage, []
        for number, part in enumerate(stage["parts"]):
            if is_scattered(stage):
                name, place, kept = str(stage["change"]), number, stage
            else:
                record = {key: value for key, value in part["queues"].items() if key not in ("start", "slots", "left")}
                ordering = {key: stage["ordering"][key] for key in ("seed", "shuffle")}
                name, place = f"{stage['change']}.{number}", 0
                kept = {
                    "change": stage["change"],
                    "ordering": ordering,
                    "legs": [],
                    "parts": [part | {"queues": record}],
                }
            self._history.stages[name] = kept
            old_parts.append(
                {"stage": name, "part": place, "epoch": self._epoch, "paced": pace(part, stage["ordering"])[0]}
            )
        return old_parts

    def _has_turns(self, old: EarlierPart) -> bool:
        """Return whether an old part may be in the middle of a round."""
        if self._is_rest or (old["paced"] and "queues" in self._history.part(old)):
            return True
        return bool(old["paced"] and (old in self._resting or (self._epoch and not self._stage["ordering"]["frozen"])))

    def _queues(
        self, number: int, matching: PartMatching, moved: list[EarlierPart]
    ) -> tuple[Description, list[TurnQueue], list[int]]:
        """Return a part with its record so far, its queues, and the marks at which they stand."""
        part, catalog, history = self._parts[number], self._catalogs[number], self._history
        (paced, repeat), partner = pace(part, self._ordering), matching.pairs.get(number)
        if partner and not moved and self._goes_on_as_it_is(partner, part):
            saved = history.part(partner)["queues"]
            part = part | {"queues": saved | {"drawn_from": saved["rounds"][0]}}
            return part, load_queues(catalog, part, self._ordering, history), saved["reached"]
        old_parts = [partner, *moved] if partner else moved
        first = history.progress(old_parts[0]).first if paced and old_parts else self._epoch
        predecessors = matching.predecessors(number, old_parts, first, paced=paced) if paced or self._is_rest else []
        salt = hash64(self._number, number) >> 32
        record = {"salt": salt, "paced": paced, "repeat": repeat, "drawn_from": first, "sources": predecessors}
        queues = load_queues(catalog, part := part | {"queues": record}, self._ordering, history)
        return part, queues, [queue.mark_of(queue.place_of(first * queue.size)) for queue in queues]

    def _goes_on_as_it_is(self, old: EarlierPart, part: Description) -> bool:
        """Return whether a part can keep its queues, as when only weights or other parts have changed."""
        stage, before = self._history.stages[old["stage"]], self._history.part(old)
        return (
            not is_scattered(stage)
            and all(before.get(key) == part.get(key) for key in ("ids", "entries", "blocks"))
            and all(stage["ordering"][key] == self._ordering[key] for key in ("seed", "shuffle"))
            and pace(before, {}) == pace(part, self._ordering)
        )

    def _samples(self, pairs: dict[int, EarlierPart]) -> list[int]:
        """Return what the rest of the epoch takes from each paced part: as large a share as was left of the old one."""
        stage, full = self._stage, [part["samples"] for part in self._parts]
        if not self._is_rest or not any(pace(part, self._ordering)[0] for part in self._parts):
            return full
        before = [part["samples"] for part in stage["parts"]]
        planned = [part["queues"]["left"] if "queues" in part else part["samples"] for part in stage["parts"]]
        paired = {number: self._old_parts.index(old) for number, old in pairs.items() if old in self._old_parts}
        weights, old_weights = _shares(self._ordering, len(full)), _shares(stage["ordering"], len(before))
        is_same_mix = len(paired) == len(full) == len(before) and all(
            weights[number] == old_weights[old] for number, old in paired.items()
        )
        if not is_scattered(stage):
            left = planned
        elif is_same_mix or stage["legs"]:
            delivered = self._history.delivered(self._old_parts[0]["stage"])
            left = [slots - taken for slots, taken in zip(planned, delivered, strict=True)]
        else:
            left = [sum(planned) - sum(stage["cursors"])]
        if is_same_mix:
            return [round(full[number] * left[old] / before[old]) for number, old in sorted(paired.items())]
        return split_in_proportion(round(sum(full) * sum(left) / sum(before)), full)


def _shares(ordering: dict[str, Any], parts: int) -> list[float | None]:
    """Return each part's share of a mix's weights, or None for each if it has none."""
    weights = ordering["weights"]
    return [round(weight / sum(weights), 9) for weight in weights] if weights else [None] * parts
