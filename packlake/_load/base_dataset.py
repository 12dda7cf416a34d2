"""The half of `packlake.Dataset` that needs no torch: checking its arguments, planning epochs and explaining them."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

from packlake._errors import (
    PacklakeError,
    check_choice,
    check_flag,
    check_number,
    check_whole,
    counted,
    warn,
)
from packlake._lake.selections.mix import Mix
from packlake._lake.selections.selection import Selection
from packlake._load.caches.bound import checked_derived
from packlake._load.column import Column, checked_columns
from packlake._load.explain.accounting import count_uncaptioned, explain, left_out_warning
from packlake._load.explain.explanation import Explanation
from packlake._load.plan import ranks, state
from packlake._load.plan.agreement import check_agreement
from packlake._load.plan.number_format import Normalize, checked_number_format
from packlake._load.plan.plan import Plan
from packlake._load.plan.settings import PlanSettings
from packlake._load.run.shared_epoch import SharedEpoch
from packlake._load.stages.faults import FaultPolicy
from packlake._media.colour import checked_colour
from packlake._plan.buckets import Bucket, Buckets, Size
from packlake._plan.captions import Captions
from packlake._plan.clips import Clips
from packlake._plan.options import Options, checked_options, checked_shuffle
from packlake._plan.order.blocks.schedule import BlockSchedule
from packlake._plan.order.schedule import REMAINDERS, Position, Schedule
from packlake._plan.order.tokens import Tokens, TokenSchedule, check_buckets, refuse_beside_tokens, tokens_of
from packlake._plan.variants import checked_variants
from packlake._plan.zoom import Zoom

if TYPE_CHECKING:
    import torch

    from packlake._load.stages.collate_function import Collate
    from packlake._load.stages.transform import Transform


class BaseDataset:
    """A dataset that plans and explains its epochs, and makes no batch. `Dataset` adds those, and lists the arguments.

    Neither this module nor any that it imports may import torch, which would take `packlake explain` several seconds.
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
        dtype: torch.dtype | str = "float32",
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
        self._given_coordinates = ranks.checked_coordinates(rank, world_size)
        self._parent_coordinates = ranks.RankCoordinates(0, 1)
        self._epoch = SharedEpoch()
        self._compared_by: set[str] = set()
        self._warned = False
        self._number_format = checked_number_format(dtype, normalize)
        self._transform, self._collate_function = transform, collate
        self._fault_policy = FaultPolicy(
            check_whole("max_failures", max_failures, least=0),
            check_number("max_failed_share", max_failed_share, most=1),
        )
        self._single_rows = batch_size is None
        self._tokens = batch_size if isinstance(batch_size, Tokens) else None
        if collate is not None and not callable(collate):
            raise PacklakeError(f"collate must be a function fn(batch), not {collate!r}.")
        if collate is not None and batch_size is None:
            raise PacklakeError(
                "With batch_size=None PyTorch does the batching. Give the function to the DataLoader as collate_fn, or "
                "give the Dataset a batch_size."
            )
        if self._tokens:
            refuse_beside_tokens(remainder, same_bucket, shuffle)
        options = checked_options({"size": size, "crop": crop, "flip": flip, "captions": captions, "clips": clips})
        options |= checked_options({"trim_borders": trim_borders})
        further_columns = checked_columns(columns)
        settings = PlanSettings(
            selection if isinstance(selection, Mix) else Mix((selection,)),
            Options(**options),
            further_columns,
            media,
            check_whole("seed", seed, least=0),
            checked_shuffle(shuffle),
            checked_colour(background),
            checked_variants(variants),
            checked_derived(derived, further_columns),
            frozen=check_flag("frozen", frozen),
        )
        self._batch_sizes: dict[Bucket, int] = {}
        self._use_plan(Plan(settings))
        self._selected_versions = self._plan.versions  # as selected, whatever a state moves the plan to
        self._schedule()
        if lacking := count_uncaptioned(self._plan):
            warn(f"There is no caption for {counted(lacking, 'selected row')}; they get the empty string.")
        if unmeasured := sum(part.catalog.count_unmeasured() for part in self._plan.parts):
            warn(f"The borders of {counted(unmeasured, 'selected row')} are not known, and stay. Run packlake measure.")

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch of the next pass, also in persistent workers.

        Args:
            epoch: its number, counted from 0.
        """
        self._epoch.set(check_whole("epoch", epoch, least=0))
        self._check_before_reading(self._schedule().start_of(epoch))

    def explain(self, *, epoch: int | None = None, by: str | None = None) -> Explanation:
        """Say what an epoch does with every selected row. It reads no media, and its result prints as a summary.

        Args:
            epoch: the epoch to describe; by default that of `set_epoch`, or 0.
            by: a column, to count the rows and samples of each of its values.
        """
        chosen = self._epoch.chosen if epoch is None else check_whole("epoch", epoch, least=0)
        return explain(self._plan, self._schedule(), chosen, by)

    def __getstate__(self) -> dict[str, Any]:
        ranks.refuse_second_sharding(self._coordinates)
        # A spawned worker has no process group, and a lambda cannot be pickled: both are resolved by now.
        fixed = None if callable(self._batch_size) else self._batch_size
        return vars(self) | {"_parent_coordinates": self._coordinates, "_batch_size": fixed}

    @property
    def _coordinates(self) -> ranks.RankCoordinates:
        """This process's rank, looked up each time: a trainer may start the process group after building a dataset."""
        if self._given_coordinates:
            return self._given_coordinates
        if ranks.dataloader_worker() and self._parent_coordinates.world_size > 1:
            return self._parent_coordinates
        return ranks.launcher_coordinates()

    def _use_plan(self, plan: Plan) -> None:
        """Follow this plan from now on. A saved state may need one on earlier versions of the lakes."""
        self._choose_batch_sizes(plan)
        self._plan = plan

    def _choose_batch_sizes(self, plan: Plan) -> None:
        """Give each of a plan's buckets a batch size. A user's function is asked once for each bucket."""
        buckets = [slots.bucket for slots in plan.buckets]
        sizes = [part.catalog.options.size for part in plan.parts]
        if self._single_rows and (len(buckets) > 1 or any(isinstance(size, Buckets) for size in sizes)):
            raise PacklakeError(
                "With batch_size=None PyTorch does the batching, and it cannot keep buckets apart. "
                "Give the Dataset a batch_size, and the DataLoader batch_size=None."
            )
        if tokens := self._tokens:
            check_buckets(tokens, buckets)
            self._batch_sizes |= {bucket: tokens.tokens // tokens_of(tokens, bucket) for bucket in buckets}
        for bucket in set(buckets) - self._batch_sizes.keys():
            wanted = self._batch_size(bucket) if callable(self._batch_size) else self._batch_size
            what = f"The batch size of bucket {bucket}" if callable(self._batch_size) else "batch_size"
            self._batch_sizes[bucket] = 1 if self._single_rows else check_whole(what, wanted)

    def _schedule(self, plan: Plan | None = None) -> Schedule:
        """Return how the epochs of a plan, by default the dataset's, are cut into steps for today's world size."""
        plan = plan or self._plan
        buckets = [slots.bucket for slots in plan.buckets]
        make_schedule: Callable[..., Schedule] = (
            partial(BlockSchedule, lane_planner=plan.lane_planner) if plan.lane_planner else Schedule
        )
        schedule = (partial(TokenSchedule, tokens=self._tokens) if self._tokens else make_schedule)(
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

    def _step_settings(self) -> dict[str, Any]:
        """Return the settings that decide how an epoch is cut into steps, as JSON values."""
        sizes: Sequence[object] = [repr(tokens)] if (tokens := self._tokens) else self._schedule().batch_sizes
        return {
            "world_size": self._coordinates.world_size,
            "batch_size": sizes[0] if len(set(sizes)) == 1 else list(sizes),
            "remainder": self._remainder,
            "same_bucket": self._same_bucket,
        }

    def _check_before_reading(
        self, position: Position, reader: str = "dataset", order_digest: int | None = None
    ) -> None:
        """Check that no trainer shards the dataset again, and that all ranks are about to read the same.

        Args:
            reader: the ranks compare once for each, since a Loader has a position of its own.
            order_digest: that of the run's `ContinuedOrder`, if its dataset has changed.
        """
        ranks.refuse_second_sharding(self._coordinates)
        self._plan.keep_cached()
        if reader not in self._compared_by and not ranks.dataloader_worker() and self._coordinates.world_size > 1:
            self._compared_by.add(reader)
            saved = state.save(self._plan, position) | {"course": order_digest}
            check_agreement(self._coordinates, saved, self._step_settings())
