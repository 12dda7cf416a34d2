"""The schedule of an epoch: which slots of which bucket each rank takes at each step.

A bucket with n samples in an epoch has the slots 0 … n-1, and its *cursor* counts those already delivered. `mixing`
says which candidate sits in a slot.
"""

from __future__ import annotations

import heapq
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby, islice
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from packlake._plan.buckets import Bucket
from packlake._plan.draws import uniform
from packlake._plan.order.mixing import bucket_name

REMAINDERS = ("short", "pad", "drop")


class EpochLeg(NamedTuple):
    """Some steps of an epoch with `shuffle="blocks"` that ran under one set of settings, which decided what they held.

    A resume with other ranks or batch sizes begins a new leg. Checkpoints store these fields by name.
    """

    world_size: int
    batch_sizes: tuple[int, ...]
    same_bucket: bool
    drops: bool
    """Whether `remainder` was "drop"."""
    steps: int


class PackingProgress(NamedTuple):
    """How far an epoch with a budget of tokens has come. Checkpoints store these fields by name."""

    digest: str
    """A hash of the settings that decide what the batches hold."""
    cursors: tuple[int, ...]
    """The cursors from which the rest of the epoch was packed; empty at its start."""
    batches: int
    """How many batches of that packing have been delivered."""


class Position(NamedTuple):
    """All there is to know about how far a run has come. It is the same on every rank."""

    epoch: int
    cursors: tuple[int, ...]
    """How many slots of each bucket have been delivered."""
    legs: tuple[EpochLeg, ...] = ()
    """The progress with `shuffle="blocks"`, in place of the cursors."""
    packed: PackingProgress | None = None
    """The progress with `Tokens`, beside the cursors."""


class SlotChunk(NamedTuple):
    """`rows` consecutive slots of a bucket: one rank's batch, or with `same_bucket` the batches of all ranks."""

    key: float
    """When the chunk is due, from 0 to 1 through the epoch."""
    bucket: int
    start: int
    rows: int


class RankShare(NamedTuple):
    """One rank's share of a step, which becomes its batch: `rows` slots from `start`, `stride` apart.

    All but the first `fresh` are padding. A batch's `position` holds these fields by name.
    """

    epoch: int
    bucket: int
    start: int
    stride: int
    rows: int
    fresh: int
    listed: tuple[int, ...] = ()
    """The slots among which `start` and `stride` count. If empty, they count among all of the bucket's."""
    buckets: tuple[int, ...] = ()
    """With `Tokens`, the bucket of each listed slot."""
    picks: tuple[tuple[int, int, int], ...] = ()
    """Each row's part, candidate and turn, where a change of the dataset has put others into the slots."""

    def slots(self, bucket_size: int) -> NDArray[np.int64]:
        """Return the slot of each row. Padding wraps round to the start."""
        numbers = self.start + self.stride * np.arange(self.rows, dtype=np.int64)
        slots = np.take(self.listed, numbers, mode="wrap") if self.listed else numbers
        return slots if self.buckets else slots % bucket_size

    def row_buckets(self) -> list[int]:
        """Return the bucket of each row."""
        return list(self.buckets[self.start :][: self.rows]) if self.buckets else [self.bucket] * self.rows

    def runs(self) -> list[tuple[int, int]]:
        """Return the rows' buckets in order, each with the number of rows that follow one another in it."""
        if not self.buckets:
            return [(self.bucket, self.rows)]
        return [(bucket, len(list(rows))) for bucket, rows in groupby(self.row_buckets())]


class Step(NamedTuple):
    """One step of all ranks: the chunks that they take, and the position once those are delivered."""

    chunks: list[SlotChunk]
    after: Position


@dataclass(frozen=True)
class Schedule:
    """Cuts each bucket's slots into batches, spreads those evenly over an epoch, and deals them to the ranks.

    This is the default order. `BlockSchedule` and `TokenSchedule` answer the same questions for theirs.
    """

    buckets: Sequence[Bucket]
    sizes: Sequence[int]
    """How many slots each bucket has in an epoch."""
    batch_sizes: Sequence[int]
    world_size: int = 1
    same_bucket: bool = False
    remainder: str = "short"
    shuffle: bool = True
    seed: int = 0
    parts: Sequence[int] = ()
    """The part that fills each bucket, where each batch is of one part."""

    def name(self, bucket: int) -> str:
        """Return the name of the bucket with this number, as draws and checkpoints spell it."""
        return bucket_name(self.buckets[bucket], self.parts[bucket] if self.parts else None)

    def start_of(self, epoch: int) -> Position:
        """Return the position before an epoch's first step."""
        return Position(epoch, (0,) * len(self.buckets))

    def chunk_rows(self, bucket: int) -> int:
        """Return the slots in a full chunk of a bucket."""
        return self.batch_sizes[bucket] * (self.world_size if self.same_bucket else 1)

    def dropped(self, bucket: int, cursor: int = 0) -> int:
        """Return how many slots at the bucket's end no step takes."""
        return (self.sizes[bucket] - cursor) % self.chunk_rows(bucket) if self.remainder == "drop" else 0

    def dropped_slots(self, epoch: int, bucket: int) -> NDArray[np.int64]:
        """Return the slots that no step takes, of an epoch that began at its start."""
        return np.arange(self.sizes[bucket] - self.dropped(bucket), self.sizes[bucket])

    def steps_left(self, position: Position) -> int:
        """Return how many steps the position's epoch still has."""
        chunks = sum(len(self._starts(bucket, cursor)) for bucket, cursor in enumerate(position.cursors))
        return -(-chunks // self._chunks_per_step)

    def steps(self, position: Position) -> Iterator[Step]:
        """Yield the remaining steps of the position's epoch.

        Keys rise within a bucket, so merging the buckets sorts the chunks without ever holding them all.
        """
        epoch, cursors = position.epoch, list(position.cursors)
        merged = heapq.merge(*(self._chunks(epoch, bucket, cursor) for bucket, cursor in enumerate(cursors)))
        while chunks := list(islice(merged, self._chunks_per_step)):
            for chunk in chunks:
                cursors[chunk.bucket] += chunk.rows
            yield Step(chunks, Position(epoch, tuple(cursors)))

    def step_at(self, epoch: int, number: int) -> Step:
        """Return one step of an epoch that began at its start, at a cost that does not grow with its number."""
        buckets, per_step = range(len(self.buckets)), self._chunks_per_step
        rates = [self.sizes[bucket] / self.chunk_rows(bucket) for bucket in buckets]
        # The chunks below any key are a start of the epoch, and those below this one all come before the step.
        key, cursors, passed = max(0, number * per_step - len(rates) - 1) / sum(rates), [], 0
        for bucket in buckets:
            starts, count = self._starts(bucket, 0), max(0, int(key * rates[bucket]) - 1)
            later = self._chunks(epoch, bucket, count * starts.step)
            count = min(len(starts), count + sum(chunk.key < key for chunk in islice(later, 3)))
            cursors.append(min(count * starts.step, self.sizes[bucket]))
            passed += count
        merged = heapq.merge(*(self._chunks(epoch, bucket, cursor) for bucket, cursor in enumerate(cursors)))
        for chunk in islice(merged, number * per_step - passed):
            cursors[chunk.bucket] += chunk.rows
        return next(self.steps(Position(epoch, tuple(cursors))))

    def share(self, step: Step, rank: int) -> RankShare:
        """Return the slots that a rank takes at a step. A rank for which none are left gets padding."""
        if self.same_bucket:
            _, bucket, start, rows = step.chunks[0]
            start, stride, fresh = start + rank, self.world_size, len(range(rank, rows, self.world_size))
            rows = max(fresh, 1)
        else:
            _, bucket, start, rows = step.chunks[rank % len(step.chunks)]
            stride, fresh = 1, rows if rank < len(step.chunks) else 0
        if self.remainder == "pad":
            rows = self.batch_sizes[bucket]
        return RankShare(step.after.epoch, bucket, start, stride, rows, fresh)

    def last_step(self, epoch: int) -> Step:
        """Return the final step of an epoch that began at its start, found from the buckets' ends."""
        start = self.start_of(epoch)
        total = sum(len(self._starts(bucket, 0)) for bucket in range(len(self.buckets)))
        count = (total - 1) % self._chunks_per_step + 1
        ends = [
            chunk
            for bucket in range(len(self.buckets))
            for first in self._starts(bucket, 0)[-count:][:1]
            for chunk in self._chunks(epoch, bucket, first)
        ]
        after = start._replace(cursors=tuple(size - self.dropped(n) for n, size in enumerate(self.sizes)))
        return Step(sorted(ends)[-count:], after)

    def padding(self, epoch: int) -> int:
        """Return how many samples of the epoch, over all ranks, are repeats that fill a batch or a step."""
        rests = [size % self.chunk_rows(bucket) for bucket, size in enumerate(self.sizes)]
        filling = 0
        if self.remainder == "pad":
            filling = sum(self.chunk_rows(bucket) - rest for bucket, rest in enumerate(rests) if rest)
        if self.same_bucket:
            idle = sum(max(0, self.world_size - rest) for rest in rests if rest)
            return idle if self.remainder == "short" else filling
        return filling + self._idle_rows(epoch)

    def _idle_rows(self, epoch: int) -> int:
        """Return the rows of the ranks for which the last step has no chunk."""
        last = self.last_step(epoch)
        return sum(self.share(last, rank).rows for rank in range(len(last.chunks), self.world_size))

    @property
    def _chunks_per_step(self) -> int:
        return 1 if self.same_bucket else self.world_size

    def _starts(self, bucket: int, cursor: int) -> range:
        """Return the first slot of each chunk that a bucket has from a cursor on."""
        return range(cursor, self.sizes[bucket] - self.dropped(bucket, cursor), self.chunk_rows(bucket))

    def _chunks(self, epoch: int, bucket: int, cursor: int) -> Iterator[SlotChunk]:
        size, name, full = self.sizes[bucket], self.name(bucket), self.chunk_rows(bucket)
        for start in self._starts(bucket, cursor):
            rows = min(full, size - start)
            jitter = uniform(self.seed, epoch, name, start) if self.shuffle else 0.0
            yield SlotChunk((start + jitter * rows) / size, bucket, start, rows)
