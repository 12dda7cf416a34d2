"""Finding what a recipe's dataset does with given samples. Its own plan is asked, so the two cannot disagree."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from packlake._errors import PacklakeError, listed
from packlake._lake.index.snapshot import Snapshot
from packlake._load.dataset import Dataset
from packlake._load.plan.batch_plan import SamplePicks
from packlake._plan.arrays import Floats
from packlake._plan.order.mixing import CandidatePool
from packlake._view.recipe.uses import Use

MOST_USES = 12


class EpochFate(NamedTuple):
    """What one epoch does with one sample."""

    uses: list[Use]
    """The first `MOST_USES`, over its windows, repeats and the parts of a mix."""
    times: int
    reason: str
    """Why it has no use."""

    def described(self, most: int | None = None, seconds: Floats | None = None) -> dict[str, Any]:
        """Return the fate for the page, with its first `most` uses. `seconds` are the times of a video's frames."""
        uses = [use.described(seconds) for use in self.uses[:most]]
        return {"uses": uses, "count": self.times, "reason": "" if uses else self.reason}


class RecipePlan:
    """Tells what a recipe's dataset makes of the samples of one lake, without reading any pixel."""

    def __init__(self, dataset: Dataset, lake: Snapshot) -> None:
        self._plan, self._schedule = dataset._plan, dataset._schedule()
        self._output = dataset._output
        self._columns = {key: bound for key, bound in self._plan.columns.items() if bound.is_picture}
        snapshots = [part.catalog.selection._snapshot for part in self._plan.parts]
        self._parts = [number for number, snapshot in enumerate(snapshots) if snapshot.table_id == lake.table_id]
        if not self._parts:
            others = listed(dict.fromkeys(snapshot.storage.root for snapshot in snapshots))
            raise PacklakeError(f"The recipe reads {others}, and not {lake.storage.root}. View that lake instead.")
        if any(part.catalog.options.size is None for part in self._plan.parts):
            raise PacklakeError("The recipe has no size, so there is no crop to draw. Leave --recipe out.")
        self.version = snapshots[self._parts[0]].version
        self.read_at = lake.version
        """The lake's newest version when the recipe was read. `version` is the one that the recipe asks for."""
        self.reads_other_lakes = len(self._parts) < len(snapshots)
        self._turns = lru_cache(maxsize=64)(self._count_turns)
        self._uses_of = lru_cache(maxsize=64)(self._find_uses)

    def fates(self, rows: Sequence[Mapping[str, Any]], epoch: int, version: int | None = None) -> list[EpochFate]:
        """Return what becomes of some rows, which have `id` and `media`. `version` is the one that they are from."""
        where = "" if version in (None, self.version) else f" in version {self.version}, which it reads"
        fates = {row["id"]: EpochFate([], 0, f"the recipe does not select it{where}") for row in rows}
        checksums = {row["id"]: row["media"]["checksum"] for row in rows}
        for number in self._parts:
            catalog = self._plan.parts[number].catalog
            selected = catalog.selection._rows
            places = pc.indices_nonzero(pc.is_in(selected.ids(), pa.array(list(fates), pa.string()))).to_numpy()
            candidates = np.flatnonzero(np.isin(catalog.candidates["row"], places))
            candidate_rows = catalog.candidates["row"][candidates]
            for place in places.tolist():
                row = selected.take_batch([place], [*catalog.columns, "id", "media"])
                sample_id = row["id"][0].as_py()
                if row["media"][0]["checksum"].as_py() != checksums[sample_id]:
                    fate = EpochFate([], 0, f"the recipe reads version {self.version}, where its media is another")
                elif len(row_candidates := candidates[candidate_rows == place]):
                    fate = self._fate(number, row_candidates.tolist(), self._plan.settings.drawn_as(epoch))
                else:
                    fate = EpochFate([], 0, ", ".join(catalog.find(row).left_out))
                before = fates[sample_id]
                fates[sample_id] = EpochFate(
                    (before.uses + fate.uses)[:MOST_USES], before.times + fate.times, fate.reason
                )
        return [fates[row["id"]] for row in rows]

    def use(self, row: Mapping[str, Any], epoch: int, number: int) -> Use:
        """Return one of a row's uses. It is the same object each time, so what is made of it can be kept."""
        uses = self._uses_of(row["id"], row["media"]["checksum"], epoch)
        if number >= len(uses):
            raise PacklakeError(f"Epoch {epoch} of the recipe has no such use of this sample.")
        return uses[number]

    def _find_uses(self, sample_id: str, checksum: int, epoch: int) -> list[Use]:
        return self.fates([{"id": sample_id, "media": {"checksum": checksum}}], epoch)[0].uses

    def _fate(self, part: int, candidates: list[int], epoch: int) -> EpochFate:
        """Return what an epoch does with one sample's candidates, such as its windows, in one part."""
        uses: list[Use] = []
        count, reason = 0, "its turn comes in another epoch"
        for candidate in candidates:
            bucket, pool_number = next(
                (bucket, pool_number)
                for bucket, slots in enumerate(self._plan.buckets)
                for pool_number, pool in enumerate(slots.pools)
                if pool.part == part and pool.start <= candidate < pool.start + pool.size
            )
            slots = self._plan.buckets[bucket]
            pool, (extra, dropped) = slots.pools[pool_number], self._turns(bucket, pool_number, epoch)
            planned = slots.quotas[pool_number] // pool.size + int(extra[candidate - pool.start])
            lost = {repeat for other, repeat in dropped if other == candidate}
            if lost:
                reason = 'it is in a last, short batch of this epoch, with remainder="drop"'
            count += planned - len(lost)
            repeats = [repeat for repeat in range(min(planned, MOST_USES + len(lost))) if repeat not in lost]
            uses += self._uses(pool, candidate, repeats[: MOST_USES - len(uses)], epoch)
        return EpochFate(uses, count, reason)

    def _count_turns(self, bucket: int, pool_number: int, epoch: int) -> tuple[NDArray[np.bool_], set[tuple[int, int]]]:
        """Return which of a pool's candidates get one more turn than the rest, and each dropped (candidate, repeat)."""
        slots = self._plan.buckets[bucket]
        pool = slots.pools[pool_number]
        extra = np.zeros(pool.size, dtype=bool)
        extra[slots.candidates(pool_number, epoch, np.arange(slots.quotas[pool_number] % pool.size)) - pool.start] = (
            True
        )
        last = slots.picks(epoch, self._schedule.dropped_slots(epoch, bucket))
        return extra, {(candidate, repeat) for part, candidate, repeat in last.tolist() if part == pool.part}

    def _uses(self, pool: CandidatePool, candidate: int, repeats: list[int], epoch: int) -> list[Use]:
        """Plan these repeats of one candidate."""
        if not repeats:
            return []
        turns, shape = np.array(repeats), (pool.bucket.width, pool.bucket.height, pool.bucket.frames)
        parts, candidates = np.full_like(turns, pool.part), np.full_like(turns, candidate)
        plan = self._plan.samples(SamplePicks(parts, candidates, np.tile(shape, (len(turns), 1)), turns, epoch))
        return [Use(plan[[row]], self._output, self._columns) for row in range(len(plan))]
