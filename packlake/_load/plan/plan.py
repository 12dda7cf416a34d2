"""All that is decided before a pixel is read: which rows an epoch holds, and each one's window, crop and caption."""

from __future__ import annotations

import copy
from collections.abc import Collection, Sequence
from dataclasses import replace

import numpy as np

from packlake._load.caches.bound import BoundCache, columns_behind_caches
from packlake._load.column import BATCH_KEYS, Column
from packlake._load.plan.batch_plan import BatchPlan, SamplePicks
from packlake._load.plan.sample_planner import SamplePlanner
from packlake._load.plan.settings import PlanSettings
from packlake._plan.crop import covering_crops


class Plan(SamplePlanner):
    """A dataset's parts, buckets, columns and caches. Its planned samples also say where their cached entries lie."""

    def __init__(self, settings: PlanSettings) -> None:
        super().__init__(settings, columns_behind_caches(settings))
        self.is_uncropped = False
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

    def reading_only(self, names: Collection[str]) -> Plan:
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
        """Return the plan of the same dataset on these versions of its parts' lakes."""
        mix = self.settings.mix
        parts = tuple(part._at_version(version) for part, version in zip(mix.parts, versions, strict=True))
        return Plan(replace(self.settings, mix=replace(mix, parts=parts)))

    def keep_cached(self) -> None:
        """Note that the plan's results in the cache folder are in use, so that others are removed before them."""
        for part in self.settings.mix.parts:
            part._rows.keep_cached()
        for bound in self.caches:
            for lookup in bound.lookups.values():
                lookup.keep_cached()

    @property
    def tensor_bytes(self) -> int:
        """The most bytes that a sample's cached or ready-made tensors take."""
        cached = sum(max(lookup.largest_bytes for lookup in bound.lookups.values()) for bound in self.caches)
        return cached + max(part.catalog.largest_bytes for part in self.parts)

    def _samples_of_part(self, number: int, picks: SamplePicks) -> BatchPlan:
        planned = super()._samples_of_part(number, picks)
        planned.cached = {bound.name: bound.locators(planned) for bound in self.caches}
        if self.is_uncropped:
            outputs = planned.crops[:, 4:6] + planned.bars
            planned.crops, planned.bars = covering_crops(outputs, outputs), np.zeros_like(planned.bars)
        return planned
