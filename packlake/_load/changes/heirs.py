"""Which parts of the dataset before a change each of today's parts takes its turns from."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from itertools import product

import numpy as np

from packlake._load.changes.catalogs import describe_plan, match_rows
from packlake._load.changes.selections import Described, same_steps
from packlake._load.changes.stages import History, Source, sources_of
from packlake._load.plan.plan import Plan
from packlake._plan.arrays import Ints
from packlake._plan.order.continued.rounds import TurnCounts

_ALIKE: tuple[Callable[[Described, Described], bool], ...] = (
    lambda one, other: (one["ids"], one["entries"]) == (other["ids"], other["entries"]),
    lambda one, other: one["ids"] == other["ids"],
    lambda one, other: same_steps(one["selection"], other["selection"]),
)


class Heirs:
    """Pairs each part with the old part that it continues: one of the same rows, the same SQL, or most rows in common.

    Args:
        active: the parts of the old dataset.
        resting: those that had left it before.
        recent: those of both whose rows are searched, which needs their versions of the lake.
    """

    def __init__(
        self,
        plan: Plan,
        active: Sequence[Source],
        resting: Sequence[Source],
        recent: Sequence[Source],
        history: History,
    ) -> None:
        self._parts, self._catalogs = describe_plan(plan)["parts"], [part.catalog for part in plan.parts]
        self._active, self._recent, self._history = active, recent, history
        self.pairs: dict[int, Source] = {}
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
        for rows, number, old in sorted(common, key=lambda found: (found[2] not in active, -found[0])):
            if rows and self._are_free(number, old):
                self.pairs[number] = old

    def moved_from(self, number: int) -> Iterator[Source]:
        """Yield the other old parts from which rows have moved into a part. Parts that overlap count separately."""
        own, catalog, history = self.pairs.get(number), self._catalogs[number], self._history
        if self._is_intact(number):
            return
        for old in self._in_same_lake(number, self._recent):
            heir = next((other for other, paired in self.pairs.items() if paired == old), None)
            if old == own or (heir is not None and self._is_intact(heir)):
                continue
            others = [history.catalog(own)] if own and own in self._active and old in self._active else []
            if heir is not None:
                others.append(self._catalogs[heir])
            rows = np.flatnonzero(history.rows_in(old, catalog) >= 0)
            if len(rows) and all(match_rows(catalog.selection, one.selection, rows).max() < 0 for one in others):
                yield old

    def sources(self, number: int, olds: Sequence[Source], first: int, *, paced: bool) -> list[Source]:
        """Return the sources of a part whose round `first` is to be the one that each of some old parts is in.

        Beside those parts, they are the older ones with turns of rows that left the dataset and have now come back.
        """

        def as_source(old: Source) -> Source:
            progress = self._history.progress(old)
            rounds = max(progress.had, default=progress.first - 1) + 1 - progress.first
            until = first + (rounds if paced else min(rounds, 1))
            return {"stage": old["stage"], "part": old["part"], "shift": progress.first - first, "until": until}

        direct, active = [as_source(old) for old in olds], list(self._in_same_lake(number, self._active))
        with_past = [old for old in active if self._history.part(old).get("queues", {}).get("sources")]
        with_past += [old for old in olds if old not in active]
        older = []
        if with_past and not self._is_intact(number) and len(rows := self._rows_in_none(number, [*olds, *active])):
            older = self._older_sources(number, rows, list(map(as_source, with_past)), first)
        return [source for source in direct if source["until"] > first] + older

    def _rows_in_none(self, number: int, olds: Sequence[Source]) -> Ints:
        """Return the rows of a part that had no entry in any of these old parts."""
        is_new = np.ones(len(self._catalogs[number].selection), bool)
        for old in {(old["stage"], old["part"]): old for old in olds}.values():
            catalog = self._history.catalog(old)
            has_entry = np.zeros(len(catalog.selection) + 1, bool)
            has_entry[catalog.candidates["row"]] = True
            is_new &= ~has_entry[self._history.rows_in(old, self._catalogs[number])]
        return np.flatnonzero(is_new)

    def _older_sources(self, number: int, rows: Ints, waiting: list[Source], first: int) -> list[Source]:
        """Go back from some sources through their own, and return those that add to the turns of some rows."""
        catalog, met = self._catalogs[number], {(source["stage"], source["part"]) for source in waiting}
        entries, had, found = np.flatnonzero(np.isin(catalog.candidates["row"], rows)), dict[int, TurnCounts](), []
        while waiting:
            heir = waiting.pop(0)
            for inner in sources_of(self._history.part(heir), first + heir["shift"]):
                if (key := (inner["stage"], inner["part"])) in met:
                    continue
                met.add(key)
                until = min(heir["until"], inner["until"] - heir["shift"])
                waiting.append(older := inner | {"shift": inner["shift"] + heir["shift"], "until": until})
                turns = {n: own[entries] for n, own in self._history.inherited(catalog, older, first, rows).items()}
                if any((own > had.get(n, 0)).any() for n, own in turns.items()):
                    found.append(older)
                    had |= {n: np.maximum(own, had.get(n, 0)) for n, own in turns.items()}
        return found

    def _are_free(self, number: int, old: Source) -> bool:
        return number not in self.pairs and old not in self.pairs.values()

    def _is_intact(self, number: int) -> bool:
        """Return whether a part was in the old dataset with the same rows, and each of them with an entry."""
        if (old := self.pairs.get(number)) is None or old not in self._active:
            return False
        before, part = self._history.part(old), self._parts[number]
        return bool(before["ids"] == part["ids"] and (before["entries"] == part["entries"] or "left_out" not in before))

    def _in_same_lake(self, number: int, olds: Sequence[Source]) -> Iterator[Source]:
        lake = self._parts[number]["selection"]["lake"]
        return (old for old in olds if self._history.part(old)["selection"]["lake"] == lake)
