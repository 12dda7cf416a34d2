"""`packlake.Dataset`."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch.utils.data import IterableDataset, get_worker_info

from packlake._errors import (
    NoLength,
    PacklakeError,
    check_choice,
    check_flag,
    check_number,
    check_whole,
    checked_index,
    counted,
    warn,
)
from packlake._lake.selection import Mix, Selection
from packlake._lake.store.storage import PathLike
from packlake._load.caches.derived import checked_derived
from packlake._load.changes.course import Course
from packlake._load.column import Column, checked_columns
from packlake._load.plan import ranks, state
from packlake._load.plan.explain import Explanation, count_uncaptioned, explain, left_out_warning
from packlake._load.plan.parts import Settings
from packlake._load.plan.plan import Plan
from packlake._load.run.orders import make_share
from packlake._load.run.shared_epoch import SharedEpoch
from packlake._load.run.stream import Stream
from packlake._load.run.trainers import follow_lightning
from packlake._load.stages.batch import Output, Pipeline
from packlake._load.stages.collate_function import Collate, CollateFunction
from packlake._load.stages.faults import FaultPolicy
from packlake._load.stages.finish import Batch, Normalize, PixelFormat, first_row
from packlake._load.stages.transform import SeededTransform, Transform
from packlake._media.colour import checked_colour
from packlake._plan.buckets import Bucket, Buckets, Size
from packlake._plan.captions import Captions
from packlake._plan.clips import Clips
from packlake._plan.lanes import BlockSchedule
from packlake._plan.options import Options, checked_options, checked_shuffle
from packlake._plan.order import REMAINDERS, Position, Schedule, Share
from packlake._plan.tokens import Tokens, TokenSchedule, check_buckets, refuse_beside_tokens, tokens_of
from packlake._plan.variants import checked_variants
from packlake._plan.zoom import Zoom


class Dataset(IterableDataset[Any]):
    """Finished batches on the CPU, by itself or inside `DataLoader(dataset, batch_size=None, num_workers=n)`.

    `Loader` gives the same batches faster. A finished pass is followed by the next epoch, unless `set_epoch` chooses.

    Args:
        selection: from `Lake.select` or `mix`.
        batch_size: per rank: a number, a function of the `Bucket`, or `Tokens` for batches of different shapes. None
            yields single rows for PyTorch to batch.
        size: 512, "832x480" or `Buckets`. A picture is scaled to cover it and then cropped. Samples that are tensors
            take no size, and are batched by their shapes.
        crop: "center" or "random"; `Zoom()` for a random scale and aspect; or "pad", which keeps the whole picture,
            fills the rest of the output with `background`, and adds `pixels_mask`.
        trim_borders: leave out the black borders that `measure` has found. Buckets and crops go by what is inside.
        flip: mirror half of the samples.
        captions: by default an even choice between `caption` and `captions`, as they are.
        clips: which frames of videos to use.
        columns: further columns: a list of names, or a dict of output name → `Column`.
        transform: `fn(sample, rng)`, called on each cropped uint8 sample, which it returns. `rng` and torch's random
            functions are seeded for that sample.
        collate: `fn(batch)`, called on each finished batch, to tokenise or to make a tuple. The loop gets what it
            returns. A `Loader` calls it on a thread of its own, in order, with the tensors already on the device.
        dtype: torch.float32, float16 or bfloat16; torch.uint8 gives raw levels.
        normalize: (mean, std), each one number or three; None gives values from 0 to 1.
        background: the colour of bars and under transparent pixels: a name, "#rrggbb" or (r, g, b).
        media: the column of smaller copies to read (see `packlake shrink`), wherever the copy is large enough. None
            reads no media, and the batch has no `pixels`.
        derived: caches to read, each with its revision, as in {"vae": "v1"}; see `derive`.
        variants: limit each row's random crops, flips, windows and caption augmentations to this many fixed draws.
        shuffle: False keeps the selection's order within each bucket. "blocks" is for small samples on object storage:
            it deals runs of neighbours to the ranks, to be read by one request each, and mixes them within a window.
        seed: the same on every rank.
        frozen: every epoch has the same order, crops and captions, as validation needs.
        endless: a pass goes on from epoch to epoch without end, and the dataset has no length.
        remainder: a bucket's last batch is "short", filled with marked repeats ("pad"), or dropped ("drop").
        same_bucket: all ranks get the same bucket at each step.
        rank: this process's data-parallel rank; by default torch.distributed's or torchrun's.
        world_size: the number of data-parallel ranks.
        max_failures: how many unreadable samples in a row are replaced before that is an error.
        max_failed_share: the share of the selected rows that may be unreadable before that is an error.

    Batch:
        pixels: `(B, 3, H, W)`, or `(B, 3, T, H, W)` with `clips`; by default float32 from -1 to 1. With `Tokens` it is
            a list, and with `media=None` it is absent.
        caption: a list with each sample's final text.
        id: a list of the samples' ids.
        geometry: a dict of `(B,)` tensors: `original_width`, `original_height`, `resized_width`, `resized_height`,
            `left`, `top` and `flipped`. `left` and `top` count in the resized picture, before the flip. With `clips` it
            also has `start_frame`, the first frame's number in the file, and the clip's `fps`, which is 0 for an image.
        padding: `(B,)` bool: the sample is a repeat that only fills a batch or a step.
        failed: `(B,)` bool: the sample stands in for an unreadable one.
        part: `(B,)`: the number of the sample's part of the mix.
        position: a JSON-able value, from which `batch_at` makes this batch again.
        pixels_mask: with `crop="pad"`: false on the bars; `(B, 1, H, W)`, or `(B, 1, 1, H, W)` with `clips`.
        audio: with `Clips(audio=)`: `(B, channels, samples)` float32, for exactly each clip's time.
        audio_length: with `audio`: `(B,)`, how many of those samples are each clip's own; the rest are zeros.
        silent: with `audio`: `(B,)` bool: the clip's sound is all zeros, as for a video without any.
        cu_seqlens: with `Tokens`: `(B + 1,)` int32: where each sample starts in the sequence, and where the last ends.
        max_seqlen: with `Tokens`: the tokens of the longest sample, as an int.
        tensor: in place of `pixels`, for samples that are tensors: stacked, or a dict if the files hold several.
        NAME: each of `columns`, and each cache of `derived`. One that is padded comes with `NAME_mask`.
    """

    def __init__(
        self,
        selection: Selection | Mix,
        *,
        batch_size: int | Callable[[Bucket], int] | Tokens | None = 1,
        size: Size | Buckets | None = None,
        crop: str | Zoom = "center",
        trim_borders: bool = False,
        flip: bool = False,
        captions: Captions | None = None,
        clips: Clips | None = None,
        columns: Iterable[str | Column] | Mapping[str, str | Column] | None = None,
        transform: Transform | None = None,
        collate: Collate | None = None,
        dtype: torch.dtype = torch.float32,
        normalize: Normalize = (0.5, 0.5),
        background: str | tuple[int, int, int] = "white",
        media: str | None = "media",
        derived: Mapping[str, str] | None = None,
        variants: int | None = None,
        shuffle: bool | str = True,
        seed: int = 0,
        frozen: bool = False,
        endless: bool = False,
        remainder: str = "short",
        same_bucket: bool = False,
        rank: int | None = None,
        world_size: int | None = None,
        max_failures: int = 20,
        max_failed_share: float = 0.01,
    ) -> None:
        if not isinstance(selection, Selection | Mix):
            raise PacklakeError(
                f"A Dataset takes a selection or a mix, not a {type(selection).__name__}. "
                "For a whole lake, use packlake.open(path).select()."
            )
        if transform is not None and not callable(transform):
            raise PacklakeError(f"transform must be a function fn(sample, rng), not {transform!r}.")
        check_choice("remainder", remainder, REMAINDERS)
        self._remainder, self._same_bucket = remainder, check_flag("same_bucket", same_bucket)
        self._batch_size, self._endless = batch_size, check_flag("endless", endless)
        self._given = ranks.checked_coordinates(rank, world_size)
        self._parents = ranks.Coordinates(0, 1)
        self._epoch = SharedEpoch()
        self._compared_by: set[str] = set()
        self._warned = False
        self._output = Output(
            PixelFormat.checked(dtype, normalize),
            checked_colour(background),
            None if transform is None else SeededTransform(transform),
            FaultPolicy(
                check_whole("max_failures", max_failures, least=0),
                check_number("max_failed_share", max_failed_share, most=1),
            ),
            single_rows=batch_size is None,
            tokens=batch_size if isinstance(batch_size, Tokens) else None,
        )
        self._collate = None if collate is None else CollateFunction(collate, seed)
        if self._collate and batch_size is None:
            raise PacklakeError(
                "With batch_size=None PyTorch does the batching. Give the function to the DataLoader as collate_fn, or "
                "give the Dataset a batch_size."
            )
        if self._output.tokens:
            refuse_beside_tokens(remainder, same_bucket, shuffle)
        options = checked_options({"size": size, "crop": crop, "flip": flip, "captions": captions, "clips": clips})
        options |= checked_options({"trim_borders": trim_borders})
        further = checked_columns(columns)
        settings = Settings(
            selection if isinstance(selection, Mix) else Mix((selection,)),
            Options(**options),
            further,
            media,
            check_whole("seed", seed, least=0),
            checked_shuffle(shuffle),
            self._output.background,
            checked_variants(variants),
            checked_derived(derived, further),
            frozen=check_flag("frozen", frozen),
        )
        self._batch_sizes: dict[Bucket, int] = {}
        self._use(Plan(settings))
        self._versions = self._plan.versions  # as selected, whatever a state moves the plan to
        self._schedule()
        if lacking := count_uncaptioned(self._plan):
            warn(f"There is no caption for {counted(lacking, 'selected row')}; they get the empty string.")
        if unmeasured := sum(part.catalog.count_unmeasured() for part in self._plan.parts):
            warn(f"The borders of {counted(unmeasured, 'selected row')} are not known, and stay. Run packlake measure.")

    @classmethod
    def from_config(cls, path: PathLike, **settings: Any) -> Dataset:
        """Build the dataset that a TOML recipe describes.

        Args:
            path: the recipe's file.
            settings: keys that add to the recipe's or replace them, in the parts of a mix too.
        """
        from packlake._load.recipes.read import from_table
        from packlake._load.recipes.toml import read_toml

        recipe = read_toml(path)
        selection, settings = from_table(recipe, settings)
        with recipe.at():
            return cls(selection, **settings)

    def __len__(self) -> int:
        """Steps per epoch: the same on every rank and in every epoch."""
        follow_lightning(self, sys._getframe().f_back)
        if self._endless:
            raise NoLength("An endless Dataset has no length. explain().steps gives the steps of one epoch.")
        schedule = self._schedule()
        return schedule.steps_left(schedule.start_of(0))

    def __getitem__(self, index: int) -> Any:
        """This rank's batch at one step of the next pass, or with `batch_size=None` its sample.

        `torch.utils.data.Subset(dataset, range(len(dataset)))` is a map-style dataset, which takes any sampler.

        Args:
            index: the step. A negative one counts from the end.
        """
        if not self._given:
            ranks.refuse_indexing(self._coordinates)
        epoch, schedule = self._plan.settings.drawn_as(self._epoch.current), self._schedule()
        step = schedule.step_at(epoch, checked_index(index, schedule.steps_left(schedule.start_of(epoch))))
        return self._batch_of(self._plan, schedule.share(step, self._coordinates.rank))

    def __iter__(self) -> Iterator[Any]:
        turn = self._epoch.begin_pass()
        self._begin(self._schedule().start_of(turn.epoch))
        return Stream(self, turn)

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch of the next pass, also in persistent workers.

        Args:
            epoch: counted from 0.
        """
        self._epoch.set(check_whole("epoch", epoch, least=0))
        self._begin(self._schedule().start_of(epoch))

    def explain(self, *, epoch: int | None = None, by: str | None = None) -> Explanation:
        """Say what an epoch does with every selected row. It reads no media, and its result prints as a summary.

        Args:
            epoch: by default that of `set_epoch`, or 0.
            by: a column, to count the rows and samples of each of its values.
        """
        chosen = self._epoch.chosen if epoch is None else check_whole("epoch", epoch, least=0)
        return explain(self._plan, self._schedule(), chosen, by)

    def batch_at(self, position: Mapping[str, Any]) -> Any:
        """Make an earlier batch again, of whichever rank, with the captions that it had then.

        Args:
            position: its `batch["position"]`.
        """
        return self._batch_of(*state.find_share(self._plan, position))

    def _batch_of(self, plan: Plan, share: Share) -> Any:
        return self._delivered(make_share(Pipeline(plan, self._output), share).batch)

    def _delivered(self, batch: Batch) -> Any:
        """Return what the user's loop gets of a batch."""
        if self._collate:
            return self._collate(batch)
        return first_row(batch) if self._output.single_rows else batch

    def __getstate__(self) -> dict[str, Any]:
        ranks.refuse_second_sharding(self._coordinates)
        # A spawned worker has no process group, and a lambda cannot be pickled: both are resolved by now.
        fixed = None if callable(self._batch_size) else self._batch_size
        return vars(self) | {"_parents": self._coordinates, "_batch_size": fixed}

    @property
    def _coordinates(self) -> ranks.Coordinates:
        """Looked up on each use: trainers often start the process group after the dataset is built."""
        if self._given:
            return self._given
        return self._parents if get_worker_info() and self._parents.world_size > 1 else ranks.launcher_coordinates()

    def _use(self, plan: Plan) -> None:
        self._choose_batch_sizes(plan)
        self._plan = plan

    def _choose_batch_sizes(self, plan: Plan) -> None:
        buckets = [slots.bucket for slots in plan.buckets]
        sizes = [part.catalog.options.size for part in plan.parts]
        if self._output.single_rows and (len(buckets) > 1 or any(isinstance(size, Buckets) for size in sizes)):
            raise PacklakeError(
                "With batch_size=None PyTorch does the batching, and it cannot keep buckets apart. "
                "Give the Dataset a batch_size, and the DataLoader batch_size=None."
            )
        if tokens := self._output.tokens:
            check_buckets(tokens, buckets)
            self._batch_sizes |= {bucket: tokens.tokens // tokens_of(tokens, bucket) for bucket in buckets}
        for bucket in set(buckets) - self._batch_sizes.keys():
            wanted = self._batch_size(bucket) if callable(self._batch_size) else self._batch_size
            what = f"The batch size of bucket {bucket}" if callable(self._batch_size) else "batch_size"
            self._batch_sizes[bucket] = 1 if self._output.single_rows else check_whole(what, wanted)

    def _schedule(self, plan: Plan | None = None) -> Schedule:
        plan = plan or self._plan
        buckets = [slots.bucket for slots in plan.buckets]
        kind: Callable[..., Schedule] = partial(BlockSchedule, dealer=plan.dealer) if plan.dealer else Schedule
        schedule = (partial(TokenSchedule, tokens=self._output.tokens) if self._output.tokens else kind)(
            buckets,
            [slots.size for slots in plan.buckets],
            [self._batch_sizes[bucket] for bucket in buckets],
            self._coordinates.world_size,
            self._same_bucket,
            self._remainder,
            bool(plan.settings.shuffle),
            plan.settings.seed,
            [slots.part for slots in plan.buckets if slots.part is not None],
        )
        if self._remainder == "drop" and not schedule.steps_left(schedule.start_of(0)):
            raise PacklakeError(
                f'remainder="drop" leaves nothing: the fullest bucket has {counted(max(schedule.sizes), "row")}, which '
                'fills no batch. Use a smaller batch size, fewer buckets, or remainder="pad".'
            )
        if not self._warned and (warning := left_out_warning(plan, schedule)):
            self._warned = True
            warn(warning)
        return schedule

    def _layout(self) -> dict[str, Any]:
        """What decides how an epoch is cut into steps."""
        sizes: Sequence[object] = [repr(tokens)] if (tokens := self._output.tokens) else self._schedule().batch_sizes
        return {
            "world_size": self._coordinates.world_size,
            "batch_size": sizes[0] if len(set(sizes)) == 1 else list(sizes),
            "remainder": self._remainder,
            "same_bucket": self._same_bucket,
        }

    def _begin(self, position: Position, reader: str = "dataset", course: Course | None = None) -> None:
        """The checks before reading starts. A Loader has a position of its own to compare."""
        ranks.refuse_second_sharding(self._coordinates)
        self._plan.keep_cached()
        if reader not in self._compared_by and not get_worker_info() and self._coordinates.world_size > 1:
            self._compared_by.add(reader)
            saved = state.save(self._plan, position) | {"course": course and course.digest}
            ranks.check_agreement(self._coordinates, saved, self._layout())
