"""Turning a dataset's slots into planned samples: each one's row, window, crop, caption and locators."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from packlake._errors import PacklakeError, counted
from packlake._lake.column_names import find_column
from packlake._lake.schema import LOCATOR
from packlake._lake.store.byte_ranges import GET_ABSENT
from packlake._lake.store.storage import Storage
from packlake._load.catalog.counts import count_absent
from packlake._load.column import MASK_KEY, Column
from packlake._load.plan.audio import checked_audio
from packlake._load.plan.batch_plan import BatchPlan, SamplePicks, concatenate, plan_part
from packlake._load.plan.columns import BoundColumn, bind_column
from packlake._load.plan.layout import lay_out_slots
from packlake._load.plan.parts import PlannedPart, make_parts
from packlake._load.plan.settings import PlanSettings
from packlake._plan.arrays import Ints
from packlake._plan.buckets import Bucket
from packlake._plan.order.schedule import RankShare


class SamplePlanner:
    """A dataset's parts, buckets and columns, from which the `BatchPlan` of any samples follows.

    It knows no caches, since listing the keys of one needs planned samples. `Plan` adds them.

    Args:
        columns_behind_caches: columns that are not read, and whose videos confine the windows all the same.
    """

    def __init__(self, settings: PlanSettings, columns_behind_caches: Mapping[str, Column]) -> None:
        self.settings = settings
        self.by_shape = settings.by_shape
        self.reads_pixels = settings.media is not None and not self.by_shape
        columns = dict(settings.columns)
        if self.by_shape and settings.media and all((c.name or "").lower() != "media" for c in columns.values()):
            columns.setdefault("tensor", Column("media"))
        with_all_columns = replace(settings, columns={**columns_behind_caches, **settings.columns})
        self.parts = make_parts(with_all_columns, columns if self.by_shape else None)
        catalogs = [part.catalog for part in self.parts]
        self.has_clips = any(catalog.options.clips for catalog in catalogs)
        self.pads = not self.by_shape and any(catalog.options.crop == "pad" for catalog in catalogs)
        """Whether samples may have bars, and so the batches have a mask."""
        self.audio = checked_audio(catalogs, [*columns, *settings.derived])
        if self.reads_pixels or self.audio:
            self._refuse_absent("media")
        self.columns = self._bind(columns)
        named = [bound.name for bound in self.columns.values() if bound.name] + ["hash"] * bool(settings.derived)
        for part in self.parts:
            part.catalog.selection._rows.keep(part.planned_from(named))
        layout = lay_out_slots(catalogs, settings.ordering, list(map(self.stored_in, self.parts)))
        self.buckets, self.blocks, self.lane_planner, self.buckets_digest = layout
        self.shapes = np.array([_shape(slots.bucket) for slots in self.buckets], np.int64)

    @property
    def versions(self) -> list[int]:
        """The version of its lake that each part reads."""
        return [part._snapshot.version for part in self.settings.mix.parts]

    def stored_in(self, part: PlannedPart) -> str | None:
        """Return the column whose blobs say where a part's samples lie, or None if only caches are read."""
        schema = part.catalog.selection._rows.schema
        names = (find_column(bound.name or "", schema.names) for bound in self.columns.values())
        attached = (name for name in names if name and schema.field(name).type == LOCATOR)
        return part.media if self.reads_pixels else next(attached, None)

    def storage(self, part: int) -> Storage:
        """Return the storage of a part's lake."""
        return self.settings.mix.parts[part]._snapshot.storage

    def parts_by_lake(self) -> list[list[int]]:
        """Return the numbers of the parts, in one list for each lake."""
        lakes: dict[Storage, list[int]] = {}
        for number in range(len(self.parts)):
            lakes.setdefault(self.storage(number), []).append(number)
        return list(lakes.values())

    def batches(self, shares: Sequence[RankShare]) -> list[BatchPlan]:
        """Plan batches of one epoch in one go, which costs little more than planning one."""
        buckets, epoch = np.concatenate([share.row_buckets() for share in shares]), shares[0].epoch
        picks = np.concatenate([share.picks for share in shares]) if shares[0].picks else self.picks(shares)
        planned = self.samples(SamplePicks(picks[:, 0], picks[:, 1], self.shapes[buckets], picks[:, 2], epoch))
        stops = np.cumsum([share.rows for share in shares]).tolist()
        return [planned[stop - share.rows : stop] for share, stop in zip(shares, stops, strict=True)]

    def picks(self, shares: Sequence[RankShare]) -> Ints:
        """Return the part, candidate and turn of each row of some batches of one epoch."""
        buckets = np.concatenate([share.row_buckets() for share in shares])
        slots = np.concatenate([share.slots(self.buckets[share.bucket].size) for share in shares])
        return self._picks(shares[0].epoch, buckets, slots)

    def in_buckets(self, epoch: int, buckets: Ints, slots: Ints) -> BatchPlan:
        """Plan what sits in some slots, each of which has a bucket of its own."""
        picks = self._picks(epoch, buckets, slots)
        return self.samples(SamplePicks(picks[:, 0], picks[:, 1], self.shapes[buckets], picks[:, 2], epoch))

    def _picks(self, epoch: int, buckets: Ints, slots: Ints) -> Ints:
        picks = np.empty((len(slots), 3), np.int64)
        for bucket in set(buckets.tolist()):
            picks[buckets == bucket] = self.buckets[bucket].picks(epoch, slots[buckets == bucket])
        return picks

    def in_slots(self, epoch: int, bucket: int, slots: Ints, shape: Bucket) -> BatchPlan:
        """Plan what sits in these slots of a bucket, cut to any shape."""
        parts, candidates, turns = self.buckets[bucket].picks(epoch, slots).T
        return self.samples(SamplePicks(parts, candidates, np.tile(_shape(shape), (len(slots), 1)), turns, epoch))

    def samples(self, picks: SamplePicks) -> BatchPlan:
        """Plan some samples of any parts, in their order."""
        numbers = sorted(set(picks.parts.tolist()))
        plans = [self._samples_of_part(number, picks.where(picks.parts == number)) for number in numbers]
        return plans[0] if len(plans) == 1 else concatenate(plans)[picks.parts.argsort(kind="stable").argsort()]

    def _samples_of_part(self, number: int, picks: SamplePicks) -> BatchPlan:
        columns = [bound.name for bound in self.columns.values() if bound.name]
        return plan_part(self.settings, self.parts[number], picks, columns)

    def hashes(self, planned: BatchPlan) -> list[str]:
        """Return the `hash` of each of these samples."""
        hashes = np.empty(len(planned), object)
        for number in set(planned.parts.tolist()):
            hashes[planned.parts == number] = self.parts[number].hashes(planned.candidates[planned.parts == number])
        return list(hashes)

    def _refuse_absent(self, column: str) -> None:
        """Raise if an export has left out a selected row's blob in this column."""
        for selection in self.settings.mix.parts:
            name = find_column(column, selection._rows.schema.names)
            if name and (count := count_absent(selection, name)):
                raise PacklakeError(
                    f'The lake {selection._snapshot.storage.root} was exported without the "{name}" of '
                    f"{counted(count, 'selected sample')}. {GET_ABSENT}"
                )

    def _bind(self, columns: Mapping[str, Column]) -> dict[str, BoundColumn]:
        """Return these further columns bound to the parts, unless one cannot go with the dataset's settings."""
        catalogs = [part.catalog for part in self.parts]
        bound = {name: bind_column(name, column, catalogs) for name, column in columns.items()}
        for name in {column.name for column in bound.values() if column.name and column.is_picture}:
            self._refuse_absent(name)
        aligned = [name for name, column in columns.items() if bound[name].is_picture and column.align]
        if self.by_shape and aligned:
            raise PacklakeError(
                f'Column "{aligned[0]}" holds pictures, and without size= there is no crop for it to share. '
                "Give the dataset or the Column a size."
            )
        if self.pads and MASK_KEY in {*columns, *self.settings.derived}:
            raise PacklakeError(f'With crop="pad" the batch has "{MASK_KEY}". Give the column or cache another name.')
        return bound


def _shape(bucket: Bucket) -> tuple[int, int, int]:
    return bucket.width, bucket.height, bucket.frames
