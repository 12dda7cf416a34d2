"""Matching the parts of a changed dataset with the earlier parts whose turns they take over."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from itertools import product

import numpy as np

from packlake._load.changes.catalogs import describe_plan, match_rows
from packlake._load.changes.history import EarlierPart, RunHistory, predecessors_of
from packlake._load.changes.selections import Description, same_steps
from packlake._load.plan.plan import Plan
from packlake._plan.arrays import Ints
from packlake._plan.order.continued.rounds import TurnCounts

_ALIKE: tuple[Callable[[Description, Description], bool], ...] = (
    lambda part, other: (part["ids"], part["entries"]) == (other["ids"], other["entries"]),
    lambda part, other: part["ids"] == other["ids"],
    lambda part, other: same_steps(part["selection"], other["selection"]),
)


class PartMatching:
    """The old part that each part continues: one of the same rows, or the same SQL, or with most rows in common.

    Args:
        active: the parts of the old dataset.
        resting: those that had left it before.
        recent: those of both whose rows are searched, which needs their versions of the lake.
    """

    def __init__(
        self,
        plan: Plan,
        active: Sequence[EarlierPart],
        resting: Sequence[EarlierPart],
        recent: Sequence[EarlierPart],
        history: RunHistory,
    ) -> None:
        self._parts, self._catalogs = describe_plan(plan)["parts"], [part.catalog for part in plan.parts]
        self._active, self._recent, self._history = active, recent, history
        self.pairs: dict[int, EarlierPart] = {}
        numbers = range(len(self._parts))
        for is_alike, old, number in product(_ALIKE, [*active, *resting], numbers):
            if is_alike(self._parts[number], history.part(old)) and self._are_free(number, old):
                self.pairs[number] = old
        common = [
            (np.count_nonzero(history.rows_in(old, self._catalogs[number]) >= 0), number, old)
            for number in numbers
            for old in self._in_same_lake(number, recent)
            if self._are_free(number, old)
        ]
        for rows, number, old in sorted(common, key=lambda match: (match[2] not in active, -match[0])):
            if rows and self._are_free(number, old):
                self.pairs[number] = old

    def moved_from(self, number: int) -> Iterator[EarlierPart]:
        """Yield the other old parts from which rows have moved into a part. Parts that overlap count separately."""
        partner, catalog, history = self.pairs.get(number), self._catalogs[number], self._history
        if self._is_intact(number):
            return
        for old in self._in_same_lake(number, self._recent):
            successor = next((other for other, paired in self.pairs.items() if paired == old), None)
            if old == partner or (successor is not None and self._is_intact(successor)):
                continue
            others = [history.catalog(partner)] if partner and partner in self._active and old in self._active else []
            if successor is not None:
                others.append(self._catalogs[successor])
            rows = np.flatnonzero(history.rows_in(old, catalog) >= 0)
            if len(rows) and all(
                match_rows(catalog.selection, other_catalog.selection, rows).max() < 0 for other_catalog in others
            ):
                yield old

    def predecessors(
        self, number: int, old_parts: Sequence[EarlierPart], first: int, *, paced: bool
    ) -> list[EarlierPart]:
        """Return the predecessors of a part whose round `first` is to be the one that each of some old parts is in.

        Beside those parts, they are the older ones with turns of rows that left the dataset and have now come back.
        """

        def as_predecessor(old: EarlierPart) -> EarlierPart:
            progress = self._history.progress(old)
            rounds = max(progress.had, default=progress.first - 1) + 1 - progress.first
            until = first + (rounds if paced else min(rounds, 1))
            return {"stage": old["stage"], "part": old["part"], "shift": progress.first - first, "until": until}

        direct, active = [as_predecessor(old) for old in old_parts], list(self._in_same_lake(number, self._active))
        with_past = [old for old in active if self._history.part(old).get("queues", {}).get("sources")]
        with_past += [old for old in old_parts if old not in active]
        older = []
        if with_past and not self._is_intact(number) and len(rows := self._rows_in_none(number, [*old_parts, *active])):
            older = self._older_predecessors(number, rows, list(map(as_predecessor, with_past)), first)
        return [predecessor for predecessor in direct if predecessor["until"] > first] + older

    def _rows_in_none(self, number: int, old_parts: Sequence[EarlierPart]) -> Ints:
        """Return the rows of a part that had no candidate in any of these old parts."""
        is_new = np.ones(len(self._catalogs[number].selection), bool)
        for old in {(old["stage"], old["part"]): old for old in old_parts}.values():
            catalog = self._history.catalog(old)
            has_candidate = np.zeros(len(catalog.selection) + 1, bool)
            has_candidate[catalog.candidates["row"]] = True
            is_new &= ~has_candidate[self._history.rows_in(old, self._catalogs[number])]
        return np.flatnonzero(is_new)

    def _older_predecessors(self, number: int, rows: Ints, waiting: list[EarlierPart], first: int) -> list[EarlierPart]:
        """Go back from some predecessors through their own, and return those that add to the turns of some rows."""
        catalog, met = self._catalogs[number], {(predecessor["stage"], predecessor["part"]) for predecessor in waiting}
        candidates, had, adding = np.flatnonzero(np.isin(catalog.candidates["row"], rows)), dict[int, TurnCounts](), []
        while waiting:
            later = waiting.pop(0)
            for inner in predecessors_of(self._history.part(later), first + later["shift"]):
                if (key := (inner["stage"], inner["part"])) in met:
                    continue
                met.add(key)
                until = min(later["until"], inner["until"] - later["shift"])
                waiting.append(older := inner | {"shift": inner["shift"] + later["shift"], "until": until})
                turns = {
                    n: counts[candidates] for n, counts in self._history.inherited(catalog, older, first, rows).items()
                }
                if any((counts > had.get(n, 0)).any() for n, counts in turns.items()):
                    adding.append(older)
                    had |= {n: np.maximum(counts, had.get(n, 0)) for n, counts in turns.items()}
        return adding

    def _are_free(self, number: int, old: EarlierPart) -> bool:
        """Return whether neither a part nor an old part has been paired yet."""
        return number not in self.pairs and old not in self.pairs.values()

    def _is_intact(self, number: int) -> bool:
        """Return whether a part was in the old dataset with the same rows, and each of them with a candidate."""
        if (old := self.pairs.get(number)) is None or old not in self._active:
            return False
        before, part = self._history.part(old), self._parts[number]
        return bool(before["ids"] == part["ids"] and (before["entries"] == part["entries"] or "left_out" not in before))

    def _in_same_lake(self, number: int, old_parts: Sequence[EarlierPart]) -> Iterator[EarlierPart]:
        lake = self._parts[number]["selection"]["lake"]
        return (old for old in old_parts if self._history.part(old)["selection"]["lake"] == lake)
