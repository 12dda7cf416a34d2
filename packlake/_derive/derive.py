"""`packlake.derive`: running a user's function over a dataset, and storing its results as columns or in a cache."""

from __future__ import annotations

import copy
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, field, replace
from functools import cache, partial
from typing import Any

import torch

from packlake._common.progress import progress_bar
from packlake._derive.function.feed import BatchFeed
from packlake._derive.function.inputs import FunctionInputs, choose_inputs
from packlake._derive.function.outputs import ColumnRules
from packlake._derive.function.rank_barrier import leave_together
from packlake._derive.function.targets import CacheTarget, ColumnTarget, ResultTarget, keys_of_rank
from packlake._derive.function.tasks import TaskSizer, lacking_batches
from packlake._derive.function.worker import Computation, CroppedInput, DeriveWorker, Function
from packlake._errors import PacklakeError, check_flag, check_number, counted, warn
from packlake._lake.edit.annotating.picture_columns import stored_kind
from packlake._lake.edit.computations.columns import columns_of
from packlake._lake.index.snapshot_reader import read_snapshot
from packlake._lake.store.storage import Storage
from packlake._load.caches.bound import checked_cache_name, checked_revision
from packlake._load.dataset import Dataset
from packlake._load.device.choice import checked_device
from packlake._load.plan.ranks import RankCoordinates
from packlake._ray.spread import Cluster, workers

_ATTEMPTS = 10


@dataclass
class DeriveReport:
    """What `derive` did on this rank. It counts samples for columns, and entries for a cache."""

    computed: int = 0
    """How many results were computed by this run."""
    done_before: int = 0
    """How many were there already."""
    failed: dict[str, str] = field(default_factory=dict)
    """The samples that could not be read, and why."""
    columns: list[str] = field(default_factory=list)
    """The names of the columns that were filled."""
    changed: dict[str, int] = field(default_factory=dict)
    """For columns: each input that had changed since a value was computed, and for how many samples."""


def derive(
    dataset: Dataset,
    function: Function | type[Any],
    *,
    name: str,
    revision: str,
    on: str | Sequence[str] = "sample",
    inputs: Sequence[str] | None = None,
    pictures: str | Sequence[str] = (),
    fill: str | None = None,
    device: str | int | torch.device | None = None,
    progress: bool | None = None,
    ray: str | None = None,
    gpus: float = 0,
) -> DeriveReport:
    """Run a function over a dataset's batches, and store what it returns. What is already there is skipped.

    Under torchrun, call it on every rank: each computes a share, and returns when all are done.

    Args:
        dataset: the rows, sizes, clips, captions, `variants` and batch size. Its order and seed play no part.
        function: `fn(batch)`, which returns a dict of fields, each a tensor or a list with one value per sample. A
            class is instantiated once in each worker, and the instance is called.
        name: the name of the cache, or of the computation that owns the columns.
        revision: stands for the function and its weights. Change it whenever they change.
        on: "sample" stores each field as a column. "pixels", "caption", a column's name or several of those fill a
            cache of tensors for `Dataset(derived=…)`, with an entry for each such input that training can draw.
        inputs: what the function is given, beside that which `on` names: "pixels", "geometry", "caption", "id",
            columns, and for "sample" the dataset's caches. A result is computed again when one of them changes. By
            default "sample" has all that the dataset gives, and "pixels" its columns of pictures and tensors.
        pictures: the fields whose arrays are pictures, such as depths or masks. Pillow images, and arrays of the size
            of `pixels`, are so without it. A function that returns pictures is given all of each sample, uncropped.
        fill: a column of text, such as "caption". Only the samples in which it is empty are computed, and get the
            function's text there. The column `name` keeps a copy.
        device: where the batches' tensors go; by default the CPU.
        progress: show a bar; by default on a terminal, on rank 0.
        ray: the address of a Ray cluster to spread the work over, such as "auto".
        gpus: how many GPUs each worker on that cluster gets; 0.5 puts two workers on each.
    """
    checked_revision(revision)
    if on != "sample":
        checked_cache_name(name)
    if not callable(function):
        raise PacklakeError(f"derive takes a function fn(batch), or a class whose instances are one; not {function!r}.")
    if check_number("gpus", gpus) and ray is None:
        raise PacklakeError('gpus= (--gpus) goes with ray= (--ray). On this machine, use device="cuda".')
    picture_fields = [pictures] if isinstance(pictures, str) else list(pictures)
    if on != "sample" and (picture_fields or fill is not None):
        raise PacklakeError('pictures= and fill= store columns, so they go with on="sample".')
    given = choose_inputs(dataset, on, inputs, name, revision, fill)
    kinds = _stored_kinds(given, name, revision) | dict.fromkeys(map(str, picture_fields), "image")
    rules = ColumnRules(name, kinds, fill)
    given = given.uncropped() if "image" in rules.kinds.values() else given
    computation = Computation(given, function, name, "cpu" if device is None else device, rules)
    coordinates = dataset._coordinates
    shown = (False if coordinates.rank else None) if progress is None else check_flag("progress", progress)
    run = _DeriveRun(computation, coordinates, None if ray is None else Cluster(ray, gpus), shown)
    with leave_together(coordinates, f"{name}/{revision}"):
        for parts in given.plan.parts_by_lake():
            run.fill_lake(parts, revision)
    report = run.report
    if report.failed:
        sample, reason = next(iter(report.failed.items()))
        warn(
            f'{counted(len(report.failed), "sample")} could not be read and got no result, such as "{sample}": '
            f"{reason}. The report's `failed` names them all."
        )
    return report


def _stored_kinds(inputs: FunctionInputs, name: str, revision: str) -> dict[str, str]:
    """Return what the columns of a computation hold so far: lists, or the kind of blob that this revision stored."""
    kinds = {}
    for parts in () if inputs.keys.is_cache else inputs.plan.parts_by_lake():
        lake = read_snapshot(inputs.plan.storage(parts[0]))
        for column in columns_of(lake.schema, str(name)):
            if kind := stored_kind(lake, column, computed_as=(name, revision)):
                kinds[column] = kind
    return kinds


class _DeriveRun:
    """One call of `derive` on one rank. It hands out the tasks, passes their results on, and keeps the report."""

    def __init__(
        self, computation: Computation, coordinates: RankCoordinates, cluster: Cluster | None, shown: bool | None
    ) -> None:
        self.report = DeriveReport()
        self._computation, self._coordinates, self._cluster, self._shown = computation, coordinates, cluster, shown
        self._device = None if cluster else checked_device(computation.device)
        self._instance = cache(computation.instance)  # for this process: one for all lakes, and none if all is done

    def fill_lake(self, parts: list[int], revision: str) -> None:
        """Compute and store what one lake lacks. `parts` are the parts of the dataset that are in that lake.

        If the function turns out to return pictures, the work begins again on uncropped samples.
        """
        before = copy.deepcopy(self.report)
        try:
            self._fill(parts, revision)
        except CroppedInput:
            self.report = before
            self._computation = replace(self._computation, inputs=self._computation.inputs.uncropped())
            self._fill(parts, revision)

    def _fill(self, parts: list[int], revision: str) -> None:
        """Compute and store what a lake lacks, and again whatever a vacuum took before it was committed."""
        inputs, name, report = self._computation.inputs, self._computation.name, self.report
        for attempt in range(_ATTEMPTS):
            with ExitStack() as stack:
                target = (CacheTarget if inputs.keys.is_cache else ColumnTarget)(
                    inputs, parts, self._coordinates, self._computation.rules, revision, stack
                )
                total = sum(map(len, target.lacking()))
                if not attempt:
                    shares = (keys_of_rank(block, self._coordinates) for block in target.required.blocks())
                    report.done_before += sum(map(len, shares)) - total
                if total:
                    with progress_bar(f"Deriving {name}", partial(int, total), self._shown) as advance:
                        self._compute(target, inputs.plan.storage(parts[0]), advance)
            report.computed += target.stored
            report.columns = sorted({*report.columns, *target.columns})
            report.changed = dict(Counter(report.changed) + target.changed)
            if target.passed_over:
                warn(
                    f"Nothing was stored for {counted(target.passed_over, 'sample')} that changed or went after the "
                    "selection was made. Select again, and run derive again."
                )
            if not target.lost:
                return
        raise PacklakeError("A vacuum keeps removing the newest results. Run derive again after it.")

    def _compute(self, target: ResultTarget, lake: Storage, advance: Callable[[int], None]) -> None:
        """Run the tasks for all that a target lacks, in this process or on the cluster."""
        computation, sizer = self._computation, TaskSizer(self._computation)
        batches = partial(lacking_batches, computation.inputs, target)
        with ExitStack() as stack:
            start = partial(DeriveWorker, computation, computation.instance)
            if self._device:
                feed = stack.enter_context(closing(BatchFeed(computation.inputs, batches(), self._device)))
                start = partial(DeriveWorker, computation, self._instance, feed, advance)
            for result in stack.enter_context(workers(start, self._cluster, lake))(sizer.tasks(batches())):
                target.add(result)
                self.report.failed |= result.failed
                if result.error:
                    raise result.error
                sizer.learn(result)
                advance(result.rows if self._cluster else 0)
