"""The first stage of a batch: its rows, crops, windows, captions and locators, as arrays, from metadata alone."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from packlake._lake.column_names import find_column
from packlake._lake.store.locators import Locators, locators_from_arrow
from packlake._load.catalog.borders import borders_of
from packlake._load.plan.parts import PlannedPart
from packlake._load.plan.settings import PlanSettings
from packlake._plan.arrays import Floats, Ints
from packlake._plan.borders import in_whole_pictures, inner_sizes
from packlake._plan.captions import draw_caption
from packlake._plan.clips import RANDOM_START, available_frames
from packlake._plan.crop import CROP_COLUMNS, Crops
from packlake._plan.draws import Draws
from packlake._plan.variants import draw_views, fixed_captions, variant_draws

Objects = NDArray[np.object_]


class SamplePicks(NamedTuple):
    """Which candidates of which parts some samples are. Each array has one row for each sample."""

    parts: Ints
    candidates: Ints
    shapes: Ints
    """(N, 3): the output's width, height and frames."""
    turns: Ints
    """How often the epoch has used the candidate before. Without an epoch: which of its fixed views is meant."""
    epoch: int | None

    def where(self, chosen: NDArray[Any]) -> SamplePicks:
        """Return the picks that a mask or some indexes choose."""
        return SamplePicks(
            self.parts[chosen], self.candidates[chosen], self.shapes[chosen], self.turns[chosen], self.epoch
        )


@dataclass
class BatchPlan:
    """All that is known of some samples before any is read. Each array has one row for each sample."""

    ids: Objects
    parts: Ints
    candidates: Ints
    captions: Objects
    draws: Objects
    """Each sample's `Draws`, for its transform and its stand-ins."""
    originals: Locators
    """Each row's `media`."""
    read_from: Locators
    """The blob that is read for `pixels`: the original, or a smaller copy that is large enough."""
    crops: Crops
    bars: Ints
    """(N, 2): by how much each output is wider and higher than its crop, with `crop="pad"`."""
    clips: Objects
    """The `Clips` of the sample's part if it is a video, and otherwise None."""
    starts: Ints
    """The first frame of each window, counted after `fps` or `frame_step`."""
    frames: Ints
    """The length of each window; 1 for an image."""
    fps: Floats
    """The rate of each whole video, as `durations` is its seconds. Both are 0 without clips."""
    durations: Floats
    frame_indexes: Objects
    """The row's `_frame_index`, which says where the frame index of each of its videos lies."""
    values: dict[str, Objects]
    """The lake's further columns. One that a part's lake lacks is None."""
    cached: dict[str, Locators]
    """By the name of a cache, where each sample's entry lies."""

    def __len__(self) -> int:
        return len(self.ids)

    def __getitem__(self, rows: slice | Sequence[int] | NDArray[Any]) -> BatchPlan:
        return _combined([self], lambda arrays: arrays[0][rows])


def concatenate(plans: Sequence[BatchPlan]) -> BatchPlan:
    """Return one plan with the samples of all these, in order."""
    return plans[0] if len(plans) == 1 else _combined(plans, np.concatenate)


def _combined(plans: Sequence[BatchPlan], combine: Callable[[list[Any]], Any]) -> BatchPlan:
    """Return the plan in which each array is what `combine` makes of that array of all the plans."""

    def field(values: Sequence[Any]) -> Any:
        if isinstance(values[0], dict):
            return {name: combine([value[name] for value in values]) for name in values[0]}
        return combine(list(values))

    return BatchPlan(*map(field, zip(*(vars(plan).values() for plan in plans), strict=True)))


def plan_part(settings: PlanSettings, part: PlannedPart, picks: SamplePicks, columns: Sequence[str]) -> BatchPlan:
    """Plan samples that are all of one part, with the values of these further columns but without cached entries."""
    catalog, options, count = part.catalog, part.catalog.options, len(picks.candidates)
    selection, starts = catalog.selection, catalog.candidates["start"][picks.candidates].astype(np.int64)
    starts, barred = starts.clip(min=RANDOM_START), (RANDOM_START - starts).clip(min=0)  # see Candidates
    spelled = {name: find_column(name, selection._rows.schema.names) for name in columns}
    rows = part.rows(picks.candidates, part.planned_from(columns))

    ids, frames = rows["id"].to_pylist(), picks.shapes[:, 2]
    originals = locators_from_arrow(selection._snapshot.storage, rows["media"])
    is_video = originals["kind"] == "video"
    fps, durations = (_floats(rows[name]) if options.clips else np.zeros(count) for name in ("fps", "duration"))
    if picks.epoch is None:
        draws = of_views = list(map(variant_draws, ids, picks.turns.tolist()))
        pairs = zip(ids, part.texts(rows), strict=True)
        captions = [fixed_captions(part.captions, 1, name, texts)[0] for name, texts in pairs]
    else:
        windows = zip(starts.tolist(), frames.tolist(), is_video.tolist(), strict=True)
        coordinates = zip(
            ids, (f"{s}+{n}" if used else "" for s, n, used in windows), picks.turns.tolist(), strict=True
        )
        draws = [Draws(settings.seed, picks.epoch, *sample) for sample in coordinates]
        of_views, of_captions = (_variants(settings, ids, draws, name) for name in ("variant", "caption variant"))
        captions = list(map(draw_caption, [part.captions] * count, part.texts(rows), draws, of_captions))

    crops, read_from = np.zeros((count, CROP_COLUMNS), np.int64), originals
    if options.size is not None:
        spare = np.zeros(count, np.int64)
        if options.clips and (drawn := starts == RANDOM_START).any():
            facts = originals["frames"][drawn], fps[drawn], durations[drawn]
            spare[drawn] = available_frames(options.clips, *facts) - frames[drawn] - barred[drawn]
        sizes = np.stack([originals["width"], originals["height"]], axis=1)
        borders = borders_of(rows, catalog.borders, sizes) if catalog.borders else None
        inner = sizes if borders is None else inner_sizes(sizes, borders)
        crops, starts = draw_views(options, inner, picks.shapes[:, :2], starts, spare, of_views)
        crops = crops if borders is None else in_whole_pictures(crops, sizes, borders)
        if picks.epoch is None and options.flip and not settings.variants:  # the picture, and its mirror image
            crops[:, -1] = picks.turns != 0
    if part.media != "media":
        copies = locators_from_arrow(selection._snapshot.storage, rows[part.media])
        read_from = choose_copies(originals, copies, crops)

    nothing = np.full(count, None)
    return BatchPlan(
        ids=_objects(ids),
        parts=picks.parts,
        candidates=picks.candidates,
        captions=_objects(captions),
        draws=_objects(draws),
        originals=originals,
        read_from=read_from,
        crops=crops,
        bars=(picks.shapes[:, :2] - crops[:, 4:6]) * (options.size is not None),
        clips=_objects([options.clips if used else None for used in is_video.tolist()]),
        starts=starts,
        frames=frames,
        fps=fps,
        durations=durations,
        frame_indexes=_objects(rows["_frame_index"].to_pylist()) if options.clips else nothing,
        values={name: _objects(rows[column].to_pylist()) if column else nothing for name, column in spelled.items()},
        cached={},
    )


def choose_copies(originals: Locators, copies: Locators, crops: Crops) -> Locators:
    """Return each sample's smaller copy if it has one that is large enough for its crop, and else its original."""
    usable = (copies["kind"] == originals["kind"]) & (copies["frames"] == originals["frames"])
    return np.where(usable & (copies["width"] >= crops[:, 0]) & (copies["height"] >= crops[:, 1]), copies, originals)


def _variants(settings: PlanSettings, ids: list[str], draws: list[Draws], name: str) -> list[Draws]:
    """With `variants`, a sample takes one of its row's few fixed sets of draws in place of its own."""
    if not settings.variants:
        return draws
    return list(map(variant_draws, ids, [sample.below(settings.variants, name) for sample in draws]))


def _objects(values: Sequence[Any]) -> Objects:
    """Return a one-dimensional array of objects. `np.array` would make further axes of values that are lists."""
    return np.fromiter(values, object, len(values))


def _floats(column: pa.Array) -> Floats:
    return np.nan_to_num(column.to_numpy(zero_copy_only=False).astype(np.float64))
