"""A run's earlier stages, and the turns that its rows have had in them.

A *stage* is a dataset as `describe_plan` gives it, with the place where the run left it. A *source* names one part of a
stage, whose turns a later part inherits: its `stage`, its `part`, the `shift` that turns the heir's rounds into its
own, and the heir's round `until` which it matters. A stage is forgotten when no open round has a source in it.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from packlake._load.catalog.blocks import Blocks
from packlake._load.catalog.catalog import Catalog
from packlake._load.changes.catalogs import find_catalog, match_entries, match_rows
from packlake._load.changes.selections import Described, SelectionFinder
from packlake._load.plan.layout import OrderSettings, lay_out_slots
from packlake._load.plan.state import not_a_state, read_leg
from packlake._plan.arrays import Ints
from packlake._plan.order.blocks.route import BlockSlots
from packlake._plan.order.blocks.schedule import LanePlanner
from packlake._plan.order.continued.progress import RoundProgress, counted_progress, queued_progress, turns_before_epoch
from packlake._plan.order.continued.rounds import RoundOrder, TurnCounts, TurnQueue, make_queues, round_slots
from packlake._plan.order.continued.slots import QueueBlockSlots, spans_by_bucket
from packlake._plan.order.mixing import BucketSlots, CandidatePool

Stage = dict[str, Any]
Source = dict[str, Any]
_AT_ONCE = 1 << 20


def pace(part: Described, ordering: Mapping[str, Any]) -> tuple[bool, float]:
    """Return whether a part is paced, as `RoundOrder` means it, and the repeat of the whole part within one round."""
    if "queues" in part:
        return part["queues"]["paced"], part["queues"]["repeat"]
    settings = part["settings"]
    times, by_row = settings.get("repeat", 1.0), "repeat_column" in settings or "balance" in settings
    paced = bool(ordering["weights"] or ordering["epoch_size"] or (times % 1 and not by_row))
    return paced, 1.0 if paced and not by_row else times


def round_pools(catalog: Catalog, repeat: float) -> list[CandidatePool]:
    """Return a part's pools with the demands of one round."""
    times = catalog.selection._repeat
    return [
        pool if repeat == times else pool._replace(demand=pool.demand / times * repeat) for pool in catalog.pools(0)
    ]


def part_queues(
    catalog: Catalog, part: Described, ordering: Mapping[str, Any], had: Mapping[int, TurnCounts]
) -> list[TurnQueue]:
    """Return the queues of a part that has a record of them."""
    seed, saved = ordering["seed"], part["queues"]
    blocks = Blocks(catalog, part["blocks"][0], seed).table if "blocks" in part else None
    shuffling = RoundOrder(seed, bool(ordering["shuffle"]), saved["salt"], saved["paced"], blocks)
    return make_queues(round_pools(catalog, saved["repeat"]), shuffling, had)


def is_scattered(stage: Stage) -> bool:
    """Return whether a stage's turns follow only from its whole epoch, and not from each part's marks."""
    return "queues" not in stage["parts"][0] or bool(stage["legs"])


def sources_of(part: Described, first_round: int) -> list[Source]:
    """Return those of a part's sources that matter from one of its rounds on."""
    return [source for source in part.get("queues", {}).get("sources", ()) if source["until"] > first_round]


def first_needed(part: Described, *, whole_epoch: bool) -> int:
    """Return the first round that a part's open rounds rest on, or its whole epoch."""
    saved = part.get("queues")
    return (saved["drawn_from"] if whole_epoch else saved["rounds"][0]) if saved else 0


def needed_stages(stages: Mapping[str, Stage], wanted: Sequence[tuple[Source, int]]) -> dict[str, Stage]:
    """Return the stages that some sources rest on, each from its heir's round on. The rest of them is cut away."""
    firsts, waiting = dict[tuple[str, int], int](), list(wanted)
    while waiting:
        source, first = waiting.pop()
        name, stage = source["stage"], stages[source["stage"]]
        is_whole = is_scattered(stage)
        for number in range(len(stage["parts"])) if is_whole else [source["part"]]:
            part = stage["parts"][number]
            own = first_needed(part, whole_epoch=is_whole)
            own = own if is_whole else max(own, first + source["shift"])
            if own < firsts.get((name, number), own + 1):
                firsts[name, number] = own
                waiting += [(inner, own) for inner in sources_of(part, own)]

    def cut(name: str, number: int, part: Described) -> Described:
        if "queues" not in part:
            return part
        return part | {"queues": part["queues"] | {"sources": sources_of(part, firsts[name, number])}}

    return {
        name: stage | {"parts": [cut(name, number, part) for number, part in enumerate(stage["parts"])]}
        for name, stage in stages.items()
        if (name, 0) in firsts
    }


class History:
    """Works out the turns of earlier stages, each once. A stage that is not scattered has one part."""

    def __init__(self, stages: Mapping[str, Stage], finder: SelectionFinder) -> None:
        self.stages, self._finder = dict(stages), finder
        self._catalogs: dict[tuple[str, int], Catalog] = {}
        self._progress: dict[str, list[RoundProgress]] = {}
        self._delivered: dict[str, list[int]] = {}
        self._last_rows: tuple[object, Ints] | None = None

    def part(self, source: Source) -> Described:
        return self.stages[source["stage"]]["parts"][source["part"]]

    def catalog(self, source: Source) -> Catalog:
        if (key := (source["stage"], source["part"])) not in self._catalogs:
            seed = self.stages[source["stage"]]["ordering"]["seed"]
            self._catalogs[key] = find_catalog(self.part(source), seed, self._finder)
        return self._catalogs[key]

    def rows_in(self, source: Source, catalog: Catalog) -> Ints:
        """Return where each row of a catalog's selection lay in a source's, or -1."""
        key = self.part(source)["ids"], catalog.selection._facts["digest"]
        if self._last_rows is None or self._last_rows[0] != key:
            self._last_rows = key, match_rows(catalog.selection, self.catalog(source).selection)
        return self._last_rows[1]

    def progress(self, source: Source) -> RoundProgress:
        self._replay_up_to(source["stage"])
        return self._progress[source["stage"]][source["part"]]

    def delivered(self, name: str) -> list[int]:
        """Return how many samples of each part a scattered stage has delivered in its last epoch."""
        self._replay_up_to(name)
        return self._delivered[name]

    def had(self, catalog: Catalog, sources: Sequence[Source], first_round: int) -> dict[int, TurnCounts]:
        """Return, by round, the turns that a catalog's entries have had in some sources."""
        had: dict[int, TurnCounts] = {}
        for source in sources:
            for number, turns in self.inherited(catalog, source, first_round).items():
                had[number] = np.maximum(had[number], turns) if number in had else turns
        return had

    def inherited(
        self, catalog: Catalog, source: Source, first_round: int, rows: Ints | None = None
    ) -> dict[int, TurnCounts]:
        """Return, by round, the turns from one source. If `rows` are named, only they are looked for."""
        progress, old = self.progress(source), self.catalog(source)
        places = self.rows_in(source, catalog) if rows is None else match_rows(catalog.selection, old.selection, rows)
        entries = match_entries(catalog, old, places)
        return {
            number: progress.had[number + source["shift"]][entries] * (entries >= 0)
            for number in range(first_round, source["until"])
            if number + source["shift"] in progress.had
        }

    def _replay_up_to(self, name: str) -> None:
        """Go from the oldest stage on, since a long history would be too deep for recursion."""
        needed, waiting = set[str](), [name]
        while waiting:
            if (last := waiting.pop()) not in needed and last not in self._progress:
                needed.add(last)
                for part in self.stages[last]["parts"]:
                    first = first_needed(part, whole_epoch=is_scattered(self.stages[last]))
                    waiting += [source["stage"] for source in sources_of(part, first)]
        for earlier in sorted(needed, key=lambda one: self.stages[one]["change"]):
            self._progress[earlier] = list(self._replay(earlier))

    def _replay(self, name: str) -> Iterator[RoundProgress]:
        stage = self.stages[name]
        parts, ordering, is_whole = stage["parts"], stage["ordering"], is_scattered(stage)
        catalogs = [self.catalog({"stage": name, "part": number}) for number in range(len(parts))]
        queues = []
        for catalog, part in zip(catalogs, parts, strict=True) if "queues" in parts[0] else ():
            first = first_needed(part, whole_epoch=is_whole)
            queues.append(part_queues(catalog, part, ordering, self.had(catalog, sources_of(part, first), first)))
        if not is_whole:
            yield queued_progress(queues[0], parts[0]["queues"]["reached"], range(*parts[0]["queues"]["rounds"]))
            return
        layout = lay_out_slots(catalogs, OrderSettings(**ordering), [part.get("blocks", [None])[0] for part in parts])
        buckets, epoch = layout.buckets, 0 if ordering["frozen"] else stage["epoch"]
        if queues:
            spans = [(part["queues"]["reached"], part["queues"]["slots"]) for part in parts]
            draws = spans_by_bucket(buckets, queues, spans)
            buckets = [QueueBlockSlots(usual, own, layout.blocks) for usual, own in zip(buckets, draws, strict=True)]
        turns = [np.zeros(len(catalog.candidates), np.int32) for catalog in catalogs]
        for slots, some in _delivered_slots(buckets, stage, epoch):
            owners, entries, _ = slots.picks(epoch, some).T
            for number in np.unique(owners).tolist():
                np.add.at(turns[number], entries[owners == number], np.int32(1))
        self._delivered[name] = [int(own.sum(dtype=np.int64)) for own in turns]
        for number, (catalog, part, own) in enumerate(zip(catalogs, parts, turns, strict=True)):
            paced, repeat = pace(part, ordering)
            rounds, first = round_slots(round_pools(catalog, repeat), seed=0, shuffle=False), stage["epoch"]
            if queues:
                first, had = queued_progress(
                    queues[number], part["queues"]["reached"], range(*part["queues"]["rounds"])
                )
                own += sum(before.astype(np.int32) for before in had.values())
            elif paced:
                first, before = turns_before_epoch(buckets, number, rounds, epoch)
                own += before
            yield counted_progress(first, own, rounds) if paced else RoundProgress(first, {first: own})


def _delivered_slots(buckets: Sequence[BucketSlots], stage: Stage, epoch: int) -> Iterator[tuple[BucketSlots, Ints]]:
    """Yield a bucket with some of the slots that a stage has delivered in its last epoch, until all are given."""
    if stage["legs"]:
        in_blocks = [slots for slots in buckets if isinstance(slots, BlockSlots)]
        delivered = LanePlanner(in_blocks, stage["ordering"]["seed"]).delivered(
            epoch, tuple(map(read_leg, stage["legs"]))
        )
    else:
        cursors = stage["cursors"] or [0] * len(buckets)
        if len(cursors) != len(buckets) or any(
            not 0 <= n <= slots.size for n, slots in zip(cursors, buckets, strict=True)
        ):
            raise not_a_state()
        delivered = map(np.arange, cursors)
    for slots, own in zip(buckets, delivered, strict=True):
        yield from ((slots, own[first : first + _AT_ONCE]) for first in range(0, len(own), _AT_ONCE))
