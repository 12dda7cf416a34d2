"""Doing one task of `derive`: read, compute, write packs. It commits nothing, so it can run on any machine."""

from __future__ import annotations

import json
import time
import traceback
from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import dataclass
from typing import Any

import pyarrow as pa
import torch

from packlake._derive.function.feed import BatchFacts, BatchFeed, KeyRecords
from packlake._derive.function.inputs import FunctionInputs
from packlake._derive.function.outputs import (
    ColumnRules,
    as_blobs,
    as_column,
    as_entries,
    column_fields,
    kind_of,
    unpadded_shapes,
)
from packlake._derive.function.packer import ResultPacker, TaskResult
from packlake._errors import PacklakeError, listed
from packlake._lake.edit.computations.columns import private_column
from packlake._lake.store import packs
from packlake._lake.store.blobs import Blob
from packlake._load.device.choice import checked_device
from packlake._load.stages.finish import Batch

Function = Callable[[Batch], object]


class CroppedInput(PacklakeError):
    """Raised when a function returns a picture of a crop.

    Training crops such a picture with its sample, so `derive` catches this and begins again with whole samples.
    """


@dataclass(frozen=True)
class Computation:
    """All that a worker needs to run a function, in a form that can be sent to another machine."""

    inputs: FunctionInputs
    function: Function | type[Any]
    name: str
    device: str | int | torch.device
    rules: ColumnRules

    def instance(self) -> Function:
        """Return the function to call, which for a class is a new instance."""
        if not isinstance(self.function, type):
            return self.function
        try:
            return self.function()
        except Exception as error:
            raise PacklakeError(f"{self.function.__name__}() raised {_one_line(error)}") from error

    def cost(self, records: KeyRecords) -> int:
        """Return the pixels of a batch, or its captions: what its time and output roughly grow with."""
        shape = self.inputs.schedule.buckets[records["bucket"][0]]
        return len(records) * (1 if self.inputs.is_text else max(1, shape.width * shape.height * shape.frames))


class DeriveWorker:
    """Runs the function over the batches of one task after another.

    Args:
        computation: what to run, and on which inputs.
        instance: returns the function to call.
        feed: runs through the batches of all tasks, so that decoding goes on between them. Without it, as on a cluster,
            each task has its own.
        advance: is told the number of samples after each batch.
    """

    def __init__(
        self,
        computation: Computation,
        instance: Callable[[], Function],
        feed: BatchFeed | None = None,
        advance: Callable[[int], None] | None = None,
    ) -> None:
        self._computation, self._feed, self._advance = computation, feed, advance
        self._device = checked_device(computation.device)
        self._fields: str | None = None
        self._kinds = {field.lower(): kind for field, kind in computation.rules.kinds.items()}
        self._first_shapes: dict[int, tuple[int | None, dict[str, tuple[int, ...]]]] = {}
        """For each bucket: the sound's length in its first batch, and the shapes that the function gave for it."""
        self._function = instance()

    def __call__(self, task: list[KeyRecords]) -> TaskResult:
        result, started, inputs = TaskResult(), time.monotonic(), self._computation.inputs
        packer = ResultPacker(inputs.plan.storage(task[0]["part"][0]), self._computation.name, result)
        try:
            with ExitStack() as stack:
                feed = self._feed or stack.enter_context(closing(BatchFeed(inputs, iter(task), self._device)))
                for records in task:
                    calls, failed = feed.next()
                    result.failed |= failed
                    for batch, facts in calls:
                        self._compute(batch, facts, packer)
                    result.rows, result.cost = result.rows + len(records), result.cost + self._computation.cost(records)
                    if self._advance:
                        self._advance(len(records))
        except (Exception, KeyboardInterrupt) as error:
            result.error = error
        try:
            packer.finish(self._fields)
        except PacklakeError as error:
            result.error = result.error or error
        result.seconds = time.monotonic() - started
        return result

    def _compute(self, batch: Batch, facts: BatchFacts, packer: ResultPacker) -> None:
        """Call the function once, check what it returns, and give that to the packer."""
        inputs, rows = self._computation.inputs, len(facts.ids)
        try:
            with torch.no_grad():
                returned = self._function(batch)
        except Exception as error:
            hint = inputs.why_not_given(error.args[0]) if isinstance(error, KeyError) and error.args else ""
            raise function_error(facts.ids, inputs, f"raised {_one_line(error)}", hint) from error
        try:
            if not inputs.keys.is_cache:
                self._store_columns(column_fields(returned, rows, self._computation.rules), facts, packer)
                return
            entries, fields = as_entries(returned, rows)
            if fields != (self._fields or fields):
                raise ValueError(f"returned the fields {fields}, and before that {self._fields}")
            if facts.sound_length is not None:
                self._check_stackable(returned, facts)
        except ValueError as error:
            raise function_error(facts.ids, inputs, str(error)) from None
        except RuntimeError as error:  # such as a sparse tensor, or a device's fault, which shows only at the copy
            raise function_error(
                facts.ids, inputs, f"returned something that cannot be stored: {_one_line(error)}"
            ) from error
        self._fields = fields
        if packer.add_entries(entries, facts) >= packs.PACK_BYTES:
            packer.seal(fields)

    def _check_stackable(self, returned: object, facts: BatchFacts) -> None:
        """Refuse entries whose shape follows the sound's length in a way that no training batch could hold."""
        inputs, bucket = self._computation.inputs, int(facts.records["bucket"][0])
        if inputs.output.tokens or inputs.schedule.batch_sizes[bucket] == 1:  # such batches stack nothing
            return
        shapes = unpadded_shapes(returned, len(facts.ids), of_text="caption" in inputs.keys.given)
        first_length, first_shapes = self._first_shapes.setdefault(bucket, (facts.sound_length, shapes))
        if facts.sound_length != first_length and shapes != first_shapes:
            field = next(field for field in shapes if shapes[field] != first_shapes[field])
            raise ValueError(
                f"returned the shapes {first_shapes[field]} and {shapes[field]} for clips whose sounds differ in "
                "length, and training cannot put those into one batch. Give Clips an fps=, so that all clips last "
                "equally long; or, under a new revision, return a list of tensors with time as their first axis"
            )

    def _store_columns(self, fields: dict[str, Any], facts: BatchFacts, packer: ResultPacker) -> None:
        """Give a batch's fields to the packer as columns, with pictures and tensors as blobs."""
        inputs, planned = self._computation.inputs, facts.planned
        is_framed = inputs.keys.follows_crop and not inputs.plan.by_shape
        width, height = (planned.crops[0, 4:6] + planned.bars[0]).tolist()
        sizes = planned.originals[["width", "height"]].tolist() if is_framed else [None] * len(planned)
        columns: dict[str, pa.Array | list[Blob | None]] = {}
        for name, values in fields.items():
            if seen_kind := kind_of(values, (width, height) if is_framed else None):
                self._kinds.setdefault(name.lower(), seen_kind)
            kind = self._kinds.get(name.lower())
            if kind == "image" and is_framed and not inputs.plan.is_uncropped:
                raise CroppedInput(f'"{name}" holds pictures.')
            columns[name] = (
                as_blobs(name, values, kind, sizes) if kind in ("image", "tensor") else as_column(name, values)
            )
        columns[private_column(self._computation.name)] = pa.array(facts.fingerprints, pa.binary())
        packer.add_columns(facts, columns)


def function_error(ids: list[str], inputs: FunctionInputs, what: str, hint: str = "") -> PacklakeError:
    """Return the error that says `what` the function did wrong, and for which samples."""
    names = listed(json.dumps(name, ensure_ascii=False) for name in dict.fromkeys(ids))
    return PacklakeError(
        f"For {'captions of ' if inputs.is_text else ''}{names}, the function {what.rstrip('.')}.{hint} "
        "What was finished is kept, and the next run goes on from here."
    )


def _one_line(error: Exception) -> str:
    return traceback.format_exception_only(error)[0].strip()
