"""The slots of an epoch after a change, which are filled from the parts' queues."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from packlake._plan.arrays import Ints
from packlake._plan.draws import hash64, hashes
from packlake._plan.order.blocks.route import BlockSlots, PartBlocks
from packlake._plan.order.continued.rounds import TurnQueue
from packlake._plan.order.mixing import BucketSlots

# Each run of this many slots holds the parts in proportion, in a random order.
_GROUP_SLOTS = 256
_AT_ONCE = 1 << 20


class QueueSpan(NamedTuple):
    """What an epoch takes from one part's queue: `samples` turns from the place `first`."""

    part: int
    queue: TurnQueue
    first: int
    samples: int


def spans_by_bucket(
    buckets: Sequence[BucketSlots],
    queues: Sequence[Sequence[TurnQueue]],
    part_spans: Sequence[tuple[Sequence[int], Sequence[int]]],
) -> list[list[QueueSpan]]:
    """Return, for each bucket, the spans of the queues that fill it in one epoch.

    `part_spans` has a pair of lists for each part: the first mark of each of its queues, and their numbers of samples.
    """
    numbers = {(slots.bucket, slots.part): number for number, slots in enumerate(buckets)}
    spans: list[list[QueueSpan]] = [[] for _ in buckets]
    for part, (part_queues, part_span) in enumerate(zip(queues, part_spans, strict=True)):
        for queue, mark, samples in zip(part_queues, *part_span, strict=True):
            number = numbers[queue.bucket, None if buckets[0].part is None else part]
            spans[number].append(QueueSpan(part, queue, queue.place_of(mark), samples))
    return spans


class QueueSlots(BucketSlots):
    """One bucket's slots in one epoch. They take each queue in its order, so a cursor says how far each has come.

    Args:
        usual: the bucket's slots in a run without changes.
        spans: what each part's queue gives.
        key: seeds the order of the parts; with None they follow one another.
    """

    def __init__(self, usual: BucketSlots, spans: Sequence[QueueSpan], key: int | None) -> None:
        self.bucket, self.part, self.name = usual.bucket, usual.part, usual.name
        self.spans, self.size, self._key = spans, sum(span.samples for span in spans), key

    def picks(self, epoch: int, slots: Ints) -> Ints:
        span_numbers, offsets = np.zeros_like(slots), slots.copy()
        for group in set((slots // _GROUP_SLOTS).tolist()) if len(self.spans) > 1 else ():
            before, labels = self._group(group)
            earlier = labels.argsort(kind="stable").argsort() - np.sort(labels).searchsorted(labels)
            chosen = slots // _GROUP_SLOTS == group
            span_numbers[chosen] = labels[slots[chosen] % _GROUP_SLOTS]
            offsets[chosen] = (before[labels] + earlier)[slots[chosen] % _GROUP_SLOTS]
        picks = np.empty((len(slots), 3), np.int64)
        for span_number in set(span_numbers.tolist()):
            span, chosen = self.spans[span_number], span_numbers == span_number
            picks[chosen, 0] = span.part
            picks[chosen, 1], picks[chosen, 2] = span.queue.take(span.first + offsets[chosen])
        return picks

    def taken(self, cursor: int) -> Ints:
        """Return how many of the slots before a cursor each span fills."""
        before, labels = self._group(cursor // _GROUP_SLOTS)
        return before + np.bincount(labels[: cursor % _GROUP_SLOTS], minlength=len(before))

    def _group(self, number: int) -> tuple[Ints, Ints]:
        """Return how many slots each span fills before a group, and the span of each slot in it."""
        before, after = (self._before(min(group * _GROUP_SLOTS, self.size)) for group in (number, number + 1))
        labels = np.arange(len(before)).repeat(after - before)
        if self._key is not None:
            labels = labels[hashes(np.arange(len(labels)), hash64(self._key, number)).argsort()]
        return before, labels

    def _before(self, slots: int) -> Ints:
        """Return how many slots each span fills among so many first ones, which end at a group's edge."""
        counts, total = [], self.size
        for span in self.spans:
            if self._key is None or not total:
                counts.append(min(slots, span.samples))
            else:
                counts.append((slots * span.samples + hash64(self._key, "phase", span.part) % total) // total)
            slots, total = slots - counts[-1], total - span.samples
        return np.array(counts, np.int64)


class QueueBlockSlots(BlockSlots):
    """One bucket's slots in one epoch with `shuffle="blocks"`. They are listed by visit when first they are needed."""

    def __init__(self, usual: BucketSlots, spans: Sequence[QueueSpan], parts: Sequence[PartBlocks]) -> None:
        self.bucket, self.part, self.name = usual.bucket, usual.part, usual.name
        self.spans, self.size, self.parts = spans, sum(span.samples for span in spans), parts
        self._first_blocks = np.cumsum([0, *(part.count for part in parts)])

    def picks(self, epoch: int, slots: Ints) -> Ints:
        visits, candidates, turns = self._listed
        return np.column_stack([self._parts_of(visits[slots]), candidates[slots].astype(np.int64), turns[slots]])

    def visits(self, epoch: int, *, only_last: bool = False) -> Iterator[tuple[int, Ints, Ints]]:
        for first in range(0, self.size, _AT_ONCE):
            visits = self._listed[0][first : first + _AT_ONCE]
            parts, (repeats, blocks) = self._parts_of(visits), np.divmod(visits, self._first_blocks[-1])
            for span in self.spans:
                of_part = parts == span.part
                yield span.part, blocks[of_part] - self._first_blocks[span.part], repeats[of_part]

    def in_visits(self, epoch: int, parts: Ints, blocks: Ints, repeats: Ints) -> Ints:
        wanted = self._visit(parts, blocks, repeats)
        starts = self._listed[0].searchsorted(wanted)
        counts = self._listed[0].searchsorted(wanted, "right") - starts
        return np.arange(counts.sum()) + np.repeat(starts - (counts.cumsum() - counts), counts)

    def _visit(self, parts: Ints | int, blocks: Ints, repeats: Ints) -> Ints:
        """Return one number for each visit, made of its repeat, part and block."""
        return repeats * self._first_blocks[-1] + self._first_blocks[parts] + blocks

    def _parts_of(self, visits: Ints) -> Ints:
        return self._first_blocks.searchsorted(visits % self._first_blocks[-1], "right") - 1

    @cached_property
    def _listed(self) -> tuple[Ints, NDArray[np.uint32], Ints]:
        """Each slot's visit, candidate and turn, sorted by visit."""
        pieces = []
        for part, queue, first, samples in self.spans:
            candidates, turns = queue.take(np.arange(first, first + samples))
            order = candidates.argsort(kind="stable")
            candidates, table = candidates[order], self.parts[part].table[:, queue.candidates]
            blocks = np.empty(table.shape[1], np.int64)
            blocks[table[0] - queue.candidates.start] = table[1]
            repeats = np.arange(samples) - candidates.searchsorted(candidates)
            visits = self._visit(part, blocks[candidates - queue.candidates.start], repeats)
            pieces.append((visits, candidates.astype(np.uint32), turns[order]))
        visits, all_candidates, turns = map(np.concatenate, zip(*pieces, strict=True))
        order = visits.argsort(kind="stable")
        return visits[order], all_candidates[order], turns[order]
