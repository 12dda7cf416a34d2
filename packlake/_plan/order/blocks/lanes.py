"""Dividing an epoch's route among the ranks. Each rank's piece is its *lane*, which it mixes within shuffle windows.

An epoch has as many batches of each bucket as in the default order. A run that resumes with other ranks or batch sizes
works out what its earlier legs have delivered, and divides the rest anew.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from packlake._plan.arrays import Ints
from packlake._plan.draws import hash64, hashes, permute
from packlake._plan.order.blocks.route import WINDOW_STRETCHES, BlockRoute
from packlake._plan.order.schedule import EpochLeg


class ShuffleWindow(NamedTuple):
    """The samples of a lane that a rank fetches together and mixes. Each array has one row for each sample."""

    buckets: Ints
    slots: Ints
    steps: Ints
    """The step of the leg that delivers each sample."""


class _TakenRuns(NamedTuple):
    """The runs of one bucket's places that a leg has delivered or drops, in order."""

    starts: Ints
    totals: Ints
    """How many places the first 0, 1, 2, … runs hold together."""

    def in_all_places(self, later: _TakenRuns) -> _TakenRuns:
        """Return later runs, which count only the places that these leave, as runs of all places."""
        ends = later.starts + np.diff(later.totals)
        edges = np.unique(np.concatenate([later.starts, ends, self.starts - self.totals[:-1]]))
        is_inside = np.diff(later.left_before(edges)) == 0
        return _TakenRuns(self.places_of(edges[:-1][is_inside]), np.append(0, np.diff(edges)[is_inside].cumsum()))

    def left_before(self, places: Ints) -> Ints:
        """Return how many of the places before each of these are left."""
        runs = self.starts.searchsorted(places, "right")
        ends = np.append(0, self.starts + np.diff(self.totals))
        return np.maximum(places, ends[runs]) - self.totals[runs]

    def places_of(self, left: Ints) -> Ints:
        """Return where the n-th place that is left lies, for each n."""
        return left + self.totals[(self.starts - self.totals[:-1]).searchsorted(left, "right")]


class LaneDivision:
    """What earlier legs have left of an epoch's route, divided into a lane for each rank of the next leg.

    A *place* counts those slots of a bucket along the route that are left, and that this leg does not drop.

    Args:
        route: the epoch's route.
        key: seeds the dropped slots, the times of the batches and the order within shuffle windows.
        earlier: for each earlier leg and each bucket, the places that it delivered.
        leg: the settings to divide by. Its `steps` play no part.
    """

    def __init__(self, route: BlockRoute, key: int, earlier: Sequence[Sequence[_TakenRuns]], leg: EpochLeg) -> None:
        self._route, self.key, self._earlier, self.leg = route, key, earlier, leg
        before = route.before
        for delivered in earlier:
            before = np.stack([runs.left_before(row) for runs, row in zip(delivered, before, strict=True)])
        self.batch_sizes = np.array(leg.batch_sizes)
        chunk_rows = self.batch_sizes * (leg.world_size if leg.same_bucket else 1)
        # These are drawn anew in each epoch. The end of the route would give the same rows again and again.
        self._dropped = [
            _TakenRuns(np.sort(permute(np.arange(rest), size or 1, hash64(key, "drop", bucket))), np.arange(rest + 1))
            for bucket, (size, rest) in enumerate(
                np.stack([before[:, -1], before[:, -1] % chunk_rows * leg.drops]).T.tolist()
            )
        ]
        before = np.stack([runs.left_before(row) for runs, row in zip(self._dropped, before, strict=True)])
        self._before = before[:, np.append(True, np.diff(before.sum(axis=0)) > 0)]  # without the empty stretches
        self.sizes = before[:, -1]
        self._chunks = -(-self.sizes // chunk_rows)
        self.steps = -(-int(self._chunks.sum()) // (1 if leg.same_bucket else leg.world_size))
        # (buckets, stretches + 1): the chunks that have their middle before each stretch
        self._passed = np.minimum((self._before.T + chunk_rows // 2) // chunk_rows, self._chunks).T
        self._passed[:, -1] = self._chunks
        self._all_passed = self._passed.sum(axis=0)
        self._lane: tuple[int, RankLane] | None = None

    def lane(self, rank: int) -> RankLane:
        """Return a rank's lane. The last one is kept, since a process asks for its own again and again."""
        kept = self._lane
        if kept is None or kept[0] != rank:
            kept = self._lane = rank, self._lockstep_lane(rank) if self.leg.same_bucket else self._free_lane(rank)
        return kept[1]

    def slots(self, bucket: int, places: Ints) -> Ints:
        """Return the slots at these places of a bucket."""
        return self._slots_left(bucket, self._dropped[bucket].places_of(places))

    def dropped_slots(self, bucket: int) -> Ints:
        """Return the slots of a bucket that this leg leaves out, with `remainder="drop"`."""
        return self._slots_left(bucket, self._dropped[bucket].starts)

    def _slots_left(self, bucket: int, places: Ints) -> Ints:
        """Return the slots at these places of a bucket, where the places count dropped slots too."""
        for delivered in reversed(self._earlier):
            places = delivered[bucket].places_of(places)
        return self._route.slots(bucket, places)

    def followed_by(self, steps: int, leg: EpochLeg) -> LaneDivision:
        """Return the division, for another leg, of what is left after some steps of this one."""
        of_ranks = [self.lane(rank).delivered(steps) for rank in range(self.leg.world_size)]
        delivered = []
        for dropped, *runs in zip(self._dropped, *of_ranks, strict=True):
            starts, lengths = np.concatenate(runs, axis=1)
            order = np.flatnonzero(lengths)[starts[lengths > 0].argsort()]
            delivered.append(dropped.in_all_places(_TakenRuns(starts[order], np.append(0, lengths[order].cumsum()))))
        return LaneDivision(self._route, hash64(self.key), [*self._earlier, delivered], leg)

    def _free_lane(self, rank: int) -> RankLane:
        """Give the rank a piece of the route. It makes a batch whenever it has passed enough rows of a bucket."""
        total, ranks = int(self._all_passed[-1]), self.leg.world_size
        (start, firsts), (stop, ends) = (self._cut(-(-number * total // ranks)) for number in (rank, rank + 1))
        first_places, end_places = (np.minimum(chunks * self.batch_sizes, self.sizes) for chunks in (firsts, ends))
        windows = max(1, int((stop - start) / WINDOW_STRETCHES + 0.5))
        edges = self._before[:, start + np.arange(windows + 1) * (stop - start) // windows]
        edges = edges.clip(first_places[:, None], end_places[:, None])
        edges[:, 0], edges[:, -1] = first_places, end_places
        return RankLane(self, edges - edges[:, :1], edges[:, :-1], self._times(edges, self.batch_sizes))

    def _lockstep_lane(self, rank: int) -> RankLane:
        """Go along the route in rounds of a window for each rank, and give the rank an equal piece of each bucket."""
        ranks = self.leg.world_size
        rounds = np.column_stack([self._before[:, : -1 : ranks * WINDOW_STRETCHES], self.sizes])
        each, spare = np.divmod(rounds, ranks)
        starts = rounds[:, :-1] + np.diff(rank * each + np.minimum(rank, spare))
        return RankLane(self, each + (rank < spare), starts, self._times(rounds, self.batch_sizes * ranks))

    def _times(self, edges: Ints, chunk_rows: Ints) -> list[NDArray[np.float64]]:
        """Return for each bucket and chunk how many windows have passed when its last row comes, with some jitter."""
        times = []
        for bucket, (bucket_edges, rows) in enumerate(zip(edges, chunk_rows.tolist(), strict=True)):
            lasts = np.minimum(np.arange(bucket_edges[0], bucket_edges[-1], rows) + rows, bucket_edges[-1]) - 1
            window = bucket_edges.searchsorted(lasts, "right") - 1
            jitter = (hashes(lasts, hash64(self.key, "jitter", bucket)) >> 40) / (1 << 24)
            times.append(window + (lasts - bucket_edges[window] + jitter) / np.diff(bucket_edges)[window])
        return times

    def _cut(self, chunks: int) -> tuple[int, Ints]:
        """Return the stretch in which the route has passed this many chunks, and how many those are of each bucket."""
        stretch = int(self._all_passed.searchsorted(chunks, "right")) - 1
        passed, lacking = self._passed[:, stretch], chunks - self._all_passed[stretch]
        if not lacking:
            return stretch, passed
        counts = self._passed[:, stretch + 1] - passed
        times = np.concatenate([(np.arange(count) + 0.5) / max(1, count) for count in counts.tolist()])
        buckets = np.arange(len(counts)).repeat(counts)[times.argsort(kind="stable")]
        return stretch, passed + np.bincount(buckets[:lacking], minlength=len(counts))


class RankLane:
    """One rank's lane: its batches in order, and the shuffle windows that they come from.

    Args:
        division: the division that the lane is of.
        edges: (buckets, windows + 1): how many rows the rank has before each window, and in all.
        starts: (buckets, windows): the first place of each window.
        times: per bucket and batch: how many windows the rank has passed when that batch is due. They rise.
    """

    def __init__(self, division: LaneDivision, edges: Ints, starts: Ints, times: Sequence[NDArray[np.float64]]) -> None:
        self._division, self._edges, self._starts = division, edges, starts
        self._first_batches = np.cumsum([0, *map(len, times)])
        self._batches = np.concatenate(times).argsort(kind="stable")  # by step
        self._steps = self._batches.argsort()  # by batch
        self._times = np.concatenate(times)[self._batches]
        self._slots_in = lru_cache(4 * len(edges))(self._list_slots)

    def __len__(self) -> int:
        return len(self._batches)

    def batch(self, step: int) -> tuple[int, list[int]]:
        """Return the bucket and the slots of a step. With `same_bucket`, a bucket's last step may have none."""
        bucket = int(self._first_batches.searchsorted(self._batches[step], "right")) - 1
        edges, rows = self._edges[bucket], self._division.leg.batch_sizes[bucket]
        row = int(self._batches[step] - self._first_batches[bucket]) * rows
        stop, slots = min(row + rows, edges[-1]), list[int]()
        while row < stop:
            window = int(edges.searchsorted(row, "right")) - 1
            piece = self._slots_in(bucket, window)[row - edges[window] : stop - edges[window]].tolist()
            slots, row = slots + piece, row + len(piece)
        return bucket, slots

    def open_windows(self, step: int, every: int = 1) -> range:
        """Return the windows that a process needs at hand, or on their way, when it makes `every` n-th step.

        A window opens half a window early.
        """
        if step >= len(self):
            return range(0)
        first = int(self._times[step - every]) if step >= every else 0
        ahead = max(self._times[step] + 0.5, self._times[min(step + every, len(self) - 1)])
        return range(first, min(int(ahead) + 1, self._edges.shape[1] - 1))

    def window(self, number: int) -> ShuffleWindow:
        """Return the samples of the shuffle window with this number."""
        counts = self._edges[:, number + 1] - self._edges[:, number]
        slots, steps = [np.empty(0, np.int64)], [np.empty(0, np.int64)]
        for bucket in np.flatnonzero(counts).tolist():
            edges = self._edges[bucket]
            batches = np.arange(edges[number], edges[number + 1]) // self._division.batch_sizes[bucket]
            slots.append(self._slots_in(bucket, number))
            steps.append(self._steps[self._first_batches[bucket] + batches])
        return ShuffleWindow(np.arange(len(counts)).repeat(counts), np.concatenate(slots), np.concatenate(steps))

    def delivered(self, steps: int) -> list[Ints]:
        """Return for each bucket the places that the first steps deliver, as (2, runs): starts and lengths."""
        runs = []
        for bucket, edges in enumerate(self._edges):
            batches = self._steps[self._first_batches[bucket] : self._first_batches[bucket + 1]].searchsorted(steps)
            rows = min(batches * self._division.batch_sizes[bucket], edges[-1])
            window = int(edges.searchsorted(rows, "right")) - 1
            singles = self._mixed(bucket, window)[: rows - edges[window]] if rows > edges[window] else edges[:0]
            whole = [self._starts[bucket, :window], np.diff(edges[: window + 1])]
            runs.append(np.hstack([whole, [singles, np.ones_like(singles)]]))
        return runs

    def _mixed(self, bucket: int, window: int) -> Ints:
        """Return a bucket's places in a window, in the order of their delivery."""
        places = self._starts[bucket, window] + np.arange(self._edges[bucket, window + 1] - self._edges[bucket, window])
        return places[hashes(places, hash64(self._division.key, "window", bucket)).argsort()]

    def _list_slots(self, bucket: int, window: int) -> Ints:
        return self._division.slots(bucket, self._mixed(bucket, window))
