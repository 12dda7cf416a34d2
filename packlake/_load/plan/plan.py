"""All that is decided before a pixel is read: which rows an epoch holds, and each one's window, crop and caption."""

from __future__ import annotations

import copy
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

import numpy as np

from packlake._errors import PacklakeError, counted
from packlake._lake.schema import LOCATOR, find_column
from packlake._lake.store.byte_ranges import GET_ABSENT
from packlake._lake.store.storage import Storage
from packlake._load.caches.derived import BoundCache, columns_behind_caches
from packlake._load.column import BATCH_KEYS, MASK_KEY, BoundColumn, Column, bind_column
from packlake._load.plan.audio import checked_audio
from packlake._load.plan.batch_plan import BatchPlan, Uses, concatenate, plan_part
from packlake._load.plan.catalog import count_absent
from packlake._load.plan.layout import lay_out
from packlake._load.plan.parts import Part, Settings, make_parts
from packlake._plan.buckets import Bucket, Ints
from packlake._plan.crop import covers
from packlake._plan.order import Share


class Plan:
    """A dataset's parts, buckets, columns and caches, from which the `BatchPlan` of any batch follows."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.by_shape = settings.by_shape
        self.reads_pixels = settings.media is not None and not self.by_shape
        columns = dict(settings.columns)
        if self.by_shape and settings.media and all((c.name or "").lower() != "media" for c in columns.values()):
            columns.setdefault("tensor", Column("media"))
        followed = replace(settings, columns={**columns_behind_caches(settings), **settings.columns})
        self.parts = make_parts(followed, columns if self.by_shape else None)
        catalogs = [part.catalog for part in self.parts]
        self.has_clips = any(catalog.options.clips for catalog in catalogs)
        self.pads = not self.by_shape and any(catalog.options.crop == "pad" for catalog in catalogs)
        """Whether samples may have bars, and so the batches have a mask."""
        self.audio = checked_audio(catalogs, [*columns, *settings.derived])
        if self.reads_pixels or self.audio:
            self._refuse_absent("media")
        self.is_uncropped = False
        self.columns = self._bind(columns)
        named = [bound.name for bound in self.columns.values() if bound.name] + ["hash"] * bool(settings.derived)
        for part in self.parts:
            part.catalog.selection._rows.keep(part.planned_from(named))
        layout = lay_out(catalogs, settings.ordering, list(map(self.stored_in, self.parts)))
        self.buckets, self.blocks, self.dealer, self.buckets_digest = layout
        self.shapes = np.array([_shape(slots.bucket) for slots in self.buckets], np.int64)
        self.caches: list[BoundCache] = []  # a cache that lacks entries plans samples, to say why
        self.caches = [BoundCache(self, name, revision) for name, revision in settings.derived.items()]

    def with_columns(self, names: Collection[str]) -> Plan:
        """Return the plan that the dataset would have with these columns of the lake too, where it lacks such names.

        Its samples are the same, unless their videos confine the windows.
        """
        taken = {*BATCH_KEYS, *["audio"] * bool(self.audio), *self.columns, *self.settings.derived}
        added = {name: Column(name) for name in sorted(names) if name not in taken}
        if added and self.has_clips:
            return Plan(replace(self.settings, columns={**self.settings.columns, **added}))
        plan = copy.copy(self)
        plan.columns = self.columns | self._bind(added)
        return plan

    def giving(self, names: Collection[str]) -> Plan:
        """Return a plan of the same samples that reads only these of its pixels, sound, columns and caches."""
        plan = copy.copy(self)
        plan.columns = {name: bound for name, bound in self.columns.items() if name in names}
        plan.audio = self.audio if "audio" in names else None
        plan.reads_pixels, plan.caches = "pixels" in names, [bound for bound in self.caches if bound.name in names]
        return plan

    def uncropped(self) -> Plan:
        """Return a plan of the same samples in which all of each picture is stretched over its output, unflipped."""
        plan = copy.copy(self)
        plan.is_uncropped = True
        return plan

    def at_versions(self, versions: Sequence[int]) -> Plan:
        mix = self.settings.mix
        parts = tuple(part._at_version(version) for part, version in zip(mix.parts, versions, strict=True))
        return Plan(replace(self.settings, mix=replace(mix, parts=parts)))

    @property
    def versions(self) -> list[int]:
        return [part._snapshot.version for part in self.settings.mix.parts]

    def keep_cached(self) -> None:
        for part in self.settings.mix.parts:
            part._rows.keep_cached()
        for bound in self.caches:
            for lookup in bound.lookups.values():
                lookup.keep_cached()

    @property
    def tensor_bytes(self) -> int:
        """The most that a sample's cached or ready-made tensors take."""
        cached = sum(max(lookup.largest_bytes for lookup in bound.lookups.values()) for bound in self.caches)
        return cached + max(part.catalog.largest_bytes for part in self.parts)

    def stored_in(self, part: Part) -> str | None:
        """Return the column whose blobs say where a part's samples lie, or None if only caches are read."""
        schema = part.catalog.selection._rows.schema
        found = (find_column(bound.name or "", schema.names) for bound in self.columns.values())
        attached = (name for name in found if name and schema.field(name).type == LOCATOR)
        return part.media if self.reads_pixels else next(attached, None)

    def storage(self, part: int) -> Storage:
        return self.settings.mix.parts[part]._snapshot.storage

    def parts_by_lake(self) -> list[list[int]]:
        lakes: dict[Storage, list[int]] = {}
        for number in range(len(self.parts)):
            lakes.setdefault(self.storage(number), []).append(number)
        return list(lakes.values())

    def batches(self, shares: Sequence[Share]) -> list[BatchPlan]:
        """Plan batches of one epoch in one go, which costs little more than planning one."""
        buckets, epoch = np.concatenate([share.row_buckets() for share in shares]), shares[0].epoch
        picks = np.concatenate([share.picks for share in shares]) if shares[0].picks else self.picks(shares)
        planned = self.samples(Uses(picks[:, 0], picks[:, 1], self.shapes[buckets], picks[:, 2], epoch))
        stops = np.cumsum([share.rows for share in shares]).tolist()
        return [planned[stop - share.rows : stop] for share, stop in zip(shares, stops, strict=True)]

    def picks(self, shares: Sequence[Share]) -> Ints:
        """Return the part, entry and turn of each row of some batches of one epoch."""
        buckets = np.concatenate([share.row_buckets() for share in shares])
        slots = np.concatenate([share.slots(self.buckets[share.bucket].size) for share in shares])
        return self._picks(shares[0].epoch, buckets, slots)

    def in_buckets(self, epoch: int, buckets: Ints, slots: Ints) -> BatchPlan:
        """Plan what sits in some slots, each of which has a bucket of its own."""
        picks = self._picks(epoch, buckets, slots)
        return self.samples(Uses(picks[:, 0], picks[:, 1], self.shapes[buckets], picks[:, 2], epoch))

    def _picks(self, epoch: int, buckets: Ints, slots: Ints) -> Ints:
        picks = np.empty((len(slots), 3), np.int64)
        for bucket in set(buckets.tolist()):
            picks[buckets == bucket] = self.buckets[bucket].picks(epoch, slots[buckets == bucket])
        return picks

    def in_slots(self, epoch: int, bucket: int, slots: Ints, shape: Bucket) -> BatchPlan:
        """Plan what sits in these slots of a bucket, cut to any shape."""
        parts, entries, turns = self.buckets[bucket].picks(epoch, slots).T
        return self.samples(Uses(parts, entries, np.tile(_shape(shape), (len(slots), 1)), turns, epoch))

    def samples(self, uses: Uses) -> BatchPlan:
        plans, columns = [], [bound.name for bound in self.columns.values() if bound.name]
        for number in sorted(set(uses.parts.tolist())):
            planned = plan_part(self.settings, self.parts[number], uses.where(uses.parts == number), columns)
            planned.cached = {bound.name: bound.locators(planned) for bound in self.caches}
            if self.is_uncropped:
                outputs = planned.crops[:, 4:6] + planned.bars
                planned.crops, planned.bars = covers(outputs, outputs), np.zeros_like(planned.bars)
            plans.append(planned)
        return plans[0] if len(plans) == 1 else concatenate(plans)[uses.parts.argsort(kind="stable").argsort()]

    def hashes(self, planned: BatchPlan) -> list[str]:
        """Return the `hash` of each of these samples."""
        hashes = np.empty(len(planned), object)
        for number in set(planned.parts.tolist()):
            hashes[planned.parts == number] = self.parts[number].hashes(planned.entries[planned.parts == number])
        return list(hashes)

    def _refuse_absent(self, column: str) -> None:
        for selection in self.settings.mix.parts:
            name = find_column(column, selection._rows.schema.names)
            if name and (count := count_absent(selection, name)):
                raise PacklakeError(
                    f'The lake {selection._snapshot.storage.root} was exported without the "{name}" of '
                    f"{counted(count, 'selected sample')}. {GET_ABSENT}"
                )

    def _bind(self, columns: Mapping[str, Column]) -> dict[str, BoundColumn]:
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
