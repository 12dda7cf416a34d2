"""A run's earlier stages, and the turns that its candidates have had in them.

The package's docstring explains the words. A stage is forgotten once no open round has a predecessor in it.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from packlake._load.catalog.blocks import Blocks
from packlake._load.catalog.catalog import Catalog
from packlake._load.changes.catalogs import find_catalog, match_candidates, match_rows
from packlake._load.changes.selections import Description, SelectionFinder
from packlake._load.plan.layout import OrderSettings, lay_out_slots
from packlake._load.plan.state import not_a_state, read_leg
from packlake._plan.arrays import Ints
from packlake._plan.order.blocks.route import BlockSlots
from packlake._plan.order.blocks.schedule import LanePlanner
from packlake._plan.order.continued.progress import RoundProgress, counted_progress, queued_progress, turns_before_epoch
from packlake._plan.order.continued.rounds import RoundOrder, TurnCounts, TurnQueue, make_queues, round_slots
from packlake._plan.order.continued.slots import QueueBlockSlots, spans_by_bucket
from packlake._plan.order.mixing import BucketSlots, CandidatePool

RunStage = dict[str, Any]
"""A dataset as `describe_plan` gives it, with the position at which the run left it."""
EarlierPart = dict[str, Any]
"""One `part` of one `stage`. As a predecessor it also has the `shift` that turns the later part's rounds into its own,
and that part's round `until` which it matters. As a part of the old dataset it has its `epoch`, and `paced`.
"""
_AT_ONCE = 1 << 20


def pace(part: Description, ordering: Mapping[str, Any]) -> tuple[bool, float]:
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
    catalog: Catalog, part: Description, ordering: Mapping[str, Any], had: Mapping[int, TurnCounts]
) -> list[TurnQueue]:
    """Return the queues of a part that has a record of them."""
    seed, saved = ordering["seed"], part["queues"]
    blocks = Blocks(catalog, part["blocks"][0], seed).table if "blocks" in part else None
    shuffling = RoundOrder(seed, bool(ordering["shuffle"]), saved["salt"], saved["paced"], blocks)
    return make_queues(round_pools(catalog, saved["repeat"]), shuffling, had)


def is_scattered(stage: RunStage) -> bool:
    """Return whether a stage's turns follow only from its whole epoch, and not from each part's marks."""
    return "queues" not in stage["parts"][0] or bool(stage["legs"])


def predecessors_of(part: Description, first_round: int) -> list[EarlierPart]:
    """Return those of a part's predecessors that matter from one of its rounds on."""
    return [
        predecessor for predecessor in part.get("queues", {}).get("sources", ()) if predecessor["until"] > first_round
    ]


def first_needed(part: Description, *, whole_epoch: bool) -> int:
    """Return the first round that a part's open rounds rest on, or its whole epoch."""
    saved = part.get("queues")
    return (saved["drawn_from"] if whole_epoch else saved["rounds"][0]) if saved else 0


def needed_stages(stages: Mapping[str, RunStage], wanted: Sequence[tuple[EarlierPart, int]]) -> dict[str, RunStage]:
    """Return the stages that some predecessors rest on, each from the round given with it. The rest is cut away."""
    firsts, waiting = dict[tuple[str, int], int](), list(wanted)
    while waiting:
        predecessor, first = waiting.pop()
        name, stage = predecessor["stage"], stages[predecessor["stage"]]
        is_whole = is_scattered(stage)
        for number in range(len(stage["parts"])) if is_whole else [predecessor["part"]]:
            part = stage["parts"][number]
            own_first = first_needed(part, whole_epoch=is_whole)
            own_first = own_first if is_whole else max(own_first, first + predecessor["shift"])
            if own_first < firsts.get((name, number), own_first + 1):
                firsts[name, number] = own_first
                waiting += [(inner, own_first) for inner in predecessors_of(part, own_first)]

    def cut(name: str, number: int, part: Description) -> Description:
        if "queues" not in part:
            return part
        return part | {"queues": part["queues"] | {"sources": predecessors_of(part, firsts[name, number])}}

    return {
        name: stage | {"parts": [cut(name, number, part) for number, part in enumerate(stage["parts"])]}
        for name, stage in stages.items()
        if (name, 0) in firsts
    }


class RunHistory:
    """The earlier stages of a run, whose turns it works out once each. A stage that is not scattered has one part."""

    def __init__(self, stages: Mapping[str, RunStage], finder: SelectionFinder) -> None:
        self.stages, self._finder = dict(stages), finder
        self._catalogs: dict[tuple[str, int], Catalog] = {}
        self._progress: dict[str, list[RoundProgress]] = {}
        self._delivered: dict[str, list[int]] = {}
        self._last_rows: tuple[object, Ints] | None = None

    def part(self, predecessor: EarlierPart) -> Description:
        """Return the description of an earlier part."""
        return self.stages[predecessor["stage"]]["parts"][predecessor["part"]]

    def catalog(self, predecessor: EarlierPart) -> Catalog:
        """Return the catalog of an earlier part, or raise `LostRows`."""
        if (key := (predecessor["stage"], predecessor["part"])) not in self._catalogs:
            seed = self.stages[predecessor["stage"]]["ordering"]["seed"]
            self._catalogs[key] = find_catalog(self.part(predecessor), seed, self._finder)
        return self._catalogs[key]

    def rows_in(self, predecessor: EarlierPart, catalog: Catalog) -> Ints:
        """Return where each row of a catalog's selection lay in an earlier part's, or -1."""
        key = self.part(predecessor)["ids"], catalog.selection._facts["digest"]
        if self._last_rows is None or self._last_rows[0] != key:
            self._last_rows = key, match_rows(catalog.selection, self.catalog(predecessor).selection)
        return self._last_rows[1]

    def progress(self, predecessor: EarlierPart) -> RoundProgress:
        """Return the turns that an earlier part's candidates had had when the run left it."""
        self._replay_up_to(predecessor["stage"])
        return self._progress[predecessor["stage"]][predecessor["part"]]

    def delivered(self, name: str) -> list[int]:
        """Return how many samples of each part a scattered stage has delivered in its last epoch."""
        self._replay_up_to(name)
        return self._delivered[name]

    def had(self, catalog: Catalog, predecessors: Sequence[EarlierPart], first_round: int) -> dict[int, TurnCounts]:
        """Return, by round, the turns that a catalog's candidates have had in some predecessors."""
        had: dict[int, TurnCounts] = {}
        for predecessor in predecessors:
            for number, turns in self.inherited(catalog, predecessor, first_round).items():
                had[number] = np.maximum(had[number], turns) if number in had else turns
        return had

    def inherited(
        self, catalog: Catalog, predecessor: EarlierPart, first_round: int, rows: Ints | None = None
    ) -> dict[int, TurnCounts]:
        """Return, by round, the turns from one predecessor. If `rows` are named, only they are looked for."""
        progress, old = self.progress(predecessor), self.catalog(predecessor)
        places = (
            self.rows_in(predecessor, catalog) if rows is None else match_rows(catalog.selection, old.selection, rows)
        )
        candidates = match_candidates(catalog, old, places)
        return {
            number: progress.had[number + predecessor["shift"]][candidates] * (candidates >= 0)
            for number in range(first_round, predecessor["until"])
            if number + predecessor["shift"] in progress.had
        }

    def _replay_up_to(self, name: str) -> None:
        """Replay a stage and those that it rests on, oldest first: a long history would be too deep for recursion."""
        needed, waiting = set[str](), [name]
        while waiting:
            if (last := waiting.pop()) not in needed and last not in self._progress:
                needed.add(last)
                for part in self.stages[last]["parts"]:
                    first = first_needed(part, whole_epoch=is_scattered(self.stages[last]))
                    waiting += [predecessor["stage"] for predecessor in predecessors_of(part, first)]
        for earlier in sorted(needed, key=lambda stage_name: self.stages[stage_name]["change"]):
            self._progress[earlier] = list(self._replay(earlier))

    def _replay(self, name: str) -> Iterator[RoundProgress]:
        """Yield the progress of each part of a stage, whose own predecessors have been replayed."""
        stage = self.stages[name]
        parts, ordering, is_whole = stage["parts"], stage["ordering"], is_scattered(stage)
        catalogs = [self.catalog({"stage": name, "part": number}) for number in range(len(parts))]
        queues = []
        for catalog, part in zip(catalogs, parts, strict=True) if "queues" in parts[0] else ():
            first = first_needed(part, whole_epoch=is_whole)
            queues.append(part_queues(catalog, part, ordering, self.had(catalog, predecessors_of(part, first), first)))
        if not is_whole:
            yield queued_progress(queues[0], parts[0]["queues"]["reached"], range(*parts[0]["queues"]["rounds"]))
            return
        layout = lay_out_slots(catalogs, OrderSettings(**ordering), [part.get("blocks", [None])[0] for part in parts])
        buckets, epoch = layout.buckets, 0 if ordering["frozen"] else stage["epoch"]
        if queues:
            spans = [(part["queues"]["reached"], part["queues"]["slots"]) for part in parts]
            draws = spans_by_bucket(buckets, queues, spans)
            buckets = [
                QueueBlockSlots(usual, drawn, layout.blocks) for usual, drawn in zip(buckets, draws, strict=True)
            ]
        turns = [np.zeros(len(catalog.candidates), np.int32) for catalog in catalogs]
        for slots, some in _delivered_slots(buckets, stage, epoch):
            owners, candidates, _ = slots.picks(epoch, some).T
            for number in np.unique(owners).tolist():
                np.add.at(turns[number], candidates[owners == number], np.int32(1))
        self._delivered[name] = [int(part_turns.sum(dtype=np.int64)) for part_turns in turns]
        for number, (catalog, part, part_turns) in enumerate(zip(catalogs, parts, turns, strict=True)):
            paced, repeat = pace(part, ordering)
            rounds, first = round_slots(round_pools(catalog, repeat), seed=0, shuffle=False), stage["epoch"]
            if queues:
                first, had = queued_progress(
                    queues[number], part["queues"]["reached"], range(*part["queues"]["rounds"])
                )
                part_turns += sum(before.astype(np.int32) for before in had.values())
            elif paced:
                first, before = turns_before_epoch(buckets, number, rounds, epoch)
                part_turns += before
            yield counted_progress(first, part_turns, rounds) if paced else RoundProgress(first, {first: part_turns})


def _delivered_slots(buckets: Sequence[BucketSlots], stage: RunStage, epoch: int) -> Iterator[tuple[BucketSlots, Ints]]:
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
    for slots, in_bucket in zip(buckets, delivered, strict=True):
        yield from ((slots, in_bucket[first : first + _AT_ONCE]) for first in range(0, len(in_bucket), _AT_ONCE))
