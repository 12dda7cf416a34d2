"""Doing one task of `derive`: read, compute, write a pack. It commits nothing, so it can run on any machine."""

from __future__ import annotations

import json
import time
import traceback
from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from itertools import repeat
from typing import Any

import pyarrow as pa
import torch

from packlake._derive.function.feed import BatchFacts, BatchFeed, KeyRecords
from packlake._derive.function.inputs import FunctionInputs
from packlake._derive.function.outputs import ColumnRules, as_blobs, as_column, as_entries, column_fields, kind_of
from packlake._errors import PacklakeError, listed
from packlake._lake.derived.table import CACHE_SCHEMA
from packlake._lake.derived.writer import PackedEntries
from packlake._lake.edit.computations.columns import private_column
from packlake._lake.edit.pictures import ColumnPacks, locator_column
from packlake._lake.store import packs
from packlake._lake.store.blobs import Blob, checksum
from packlake._lake.store.packs import PackWriter, SealedPack
from packlake._lake.store.storage import Storage
from packlake._load.caches.required import key_bytes
from packlake._load.device.choice import checked_device
from packlake._load.stages.finish import Batch

Function = Callable[[Batch], object]
_ENTRIES = pa.schema(map(CACHE_SCHEMA.field, ("key", "id", "hash", "tensors", "fingerprint")))


class CroppedInput(PacklakeError):
    """The function has returned a picture of a crop. It has to be given all of each sample, since training crops it."""


@dataclass
class TaskResult:
    """All that a task finished, also if it then met an error."""

    packs: list[PackedEntries] = field(default_factory=list)
    columns: list[tuple[pa.Table, dict[str, pa.Array]]] = field(default_factory=list)
    column_packs: list[SealedPack] = field(default_factory=list)
    """Those that hold the pictures and tensors of `columns`."""
    failed: dict[str, str] = field(default_factory=dict)
    error: BaseException | None = None
    rows: int = 0
    cost: int = 0
    seconds: float = 0.0
    size_bytes: int = 0
    """Of what went to packs."""
    column_bytes: int = 0


@dataclass(frozen=True)
class Computation:
    origin: FunctionInputs
    function: Function | type[Any]
    name: str
    device: str | int | torch.device
    storing: ColumnRules

    def instance(self) -> Function:
        if not isinstance(self.function, type):
            return self.function
        try:
            return self.function()
        except Exception as error:
            raise PacklakeError(f"{self.function.__name__}() raised {_spelled(error)}") from error

    def cost(self, needs: KeyRecords) -> int:
        """What time and output roughly grow with."""
        shape = self.origin.schedule.buckets[needs["bucket"][0]]
        return len(needs) * (1 if self.origin.is_text else max(1, shape.width * shape.height * shape.frames))


class DeriveWorker:
    """With a `feed` that runs through the batches of all tasks, decoding goes on between them."""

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
        self._kinds = {field.lower(): kind for field, kind in computation.storing.kinds.items()}
        self._function = instance()

    def __call__(self, task: list[KeyRecords]) -> TaskResult:
        done, started, origin = TaskResult(), time.monotonic(), self._computation.origin
        packer = _Packer(origin.plan.storage(task[0]["part"][0]), self._computation.name, done)
        try:
            with ExitStack() as stack:
                feed = self._feed or stack.enter_context(closing(BatchFeed(origin, iter(task), self._device)))
                for needs in task:
                    self._compute(*feed.next(), done, packer)
                    done.rows, done.cost = done.rows + len(needs), done.cost + self._computation.cost(needs)
                    if self._advance:
                        self._advance(len(needs))
        except (Exception, KeyboardInterrupt) as error:
            done.error = error
        try:
            packer.finish(self._fields)
        except PacklakeError as error:
            done.error = done.error or error
        done.seconds = time.monotonic() - started
        return done

    def _compute(self, batch: Batch, about: BatchFacts, done: TaskResult, packer: _Packer) -> None:
        done.failed |= about.failed
        if not about.ids:
            return
        origin, rows = self._computation.origin, len(about.ids)
        try:
            with torch.no_grad():
                returned = self._function(batch)
        except Exception as error:
            hint = origin.why_not_given(error.args[0]) if isinstance(error, KeyError) and error.args else ""
            raise function_error(about.ids, origin, f"raised {_spelled(error)}", hint) from error
        try:
            if not origin.keys.is_cache:
                self._store_columns(column_fields(returned, rows, self._computation.storing), about, packer)
                return
            entries, fields = as_entries(returned, rows)
            if fields != (self._fields or fields):
                raise ValueError(f"returned the fields {fields}, and before that {self._fields}")
        except ValueError as error:
            raise function_error(about.ids, origin, str(error)) from None
        except RuntimeError as error:  # such as a sparse tensor, or a device's fault, which shows only at the copy
            raise function_error(
                about.ids, origin, f"returned something that cannot be stored: {_spelled(error)}"
            ) from error
        self._fields = fields
        if packer.add(entries, about) >= packs.PACK_BYTES:
            packer.seal(fields)

    def _store_columns(self, fields: dict[str, Any], about: BatchFacts, packer: _Packer) -> None:
        origin, planned = self._computation.origin, about.planned
        is_framed = origin.keys.follows_crop and not origin.plan.by_shape
        width, height = (planned.crops[0, 4:6] + planned.bars[0]).tolist()
        sizes = planned.originals[["width", "height"]].tolist() if is_framed else [None] * len(planned)
        columns: dict[str, pa.Array | list[Blob | None]] = {}
        for name, values in fields.items():
            if found := kind_of(values, (width, height) if is_framed else None):
                self._kinds.setdefault(name.lower(), found)
            kind = self._kinds.get(name.lower())
            if kind == "image" and is_framed and not origin.plan.is_uncropped:
                raise CroppedInput(f'"{name}" holds pictures.')
            columns[name] = (
                as_blobs(name, values, kind, sizes) if kind in ("image", "tensor") else as_column(name, values)
            )
        columns[private_column(self._computation.name)] = pa.array(about.fingerprints, pa.binary())
        packer.add_columns(about, columns)


class _Packer:
    def __init__(self, storage: Storage, name: str, done: TaskResult) -> None:
        self._storage, self._name, self._done = storage, name, done
        self._pack = PackWriter(storage)
        self._rows: list[dict[str, Any]] = []
        self._column_packs = ColumnPacks(storage)
        self._columns: list[tuple[pa.Table, dict[str, Any]]] = []

    def add_columns(self, about: BatchFacts, columns: dict[str, Any]) -> None:
        """Keep a batch's columns until `finish`. Those that are lists of blobs go to a pack."""
        before = self._column_packs.size
        for name, blobs in columns.items():
            if isinstance(blobs, list):
                columns[name] = list(map(self._column_packs.add, blobs, repeat(name), about.ids))
        self._columns.append((pa.table({"id": about.ids, "hash": about.hashes}), columns))
        in_memory = sum(column.nbytes for column in columns.values() if not isinstance(column, list))
        self._done.column_bytes += in_memory
        self._done.size_bytes += self._column_packs.size - before

    def finish(self, fields: str | None) -> None:
        """Make all packs durable, and hand them on with their rows."""
        self.seal(fields)
        try:
            self._done.column_packs = self._column_packs.seal()
        except BaseException:
            self._column_packs.discard()
            raise
        for samples, columns in self._columns:
            arrays = {name: locator_column(v) if isinstance(v, list) else v for name, v in columns.items()}
            self._done.columns.append((samples, arrays))

    def add(self, entries: list[bytes], about: BatchFacts) -> int:
        """Returns the size of the pack."""
        rows = zip(key_bytes(about.needs), about.ids, about.hashes, about.fingerprints, strict=True)
        for entry, (key, sample_id, digest, fingerprint) in zip(entries, rows, strict=True):
            blob = Blob(entry, checksum(entry), b"", "tensor", "safetensors")
            locator = self._pack.add(blob, id=sample_id, column=self._name)
            self._rows.append(
                dict(zip(_ENTRIES.names, (key.hex(), sample_id, digest, locator, fingerprint), strict=True))
            )
            self._done.size_bytes += len(entry)
        return self._pack.size

    def seal(self, fields: str | None) -> None:
        pack, rows, self._pack, self._rows = self._pack, self._rows, PackWriter(self._storage), []
        with pack:
            sealed = pack.seal()
        if sealed and fields:
            self._done.packs.append(PackedEntries(sealed, pa.Table.from_pylist(rows, _ENTRIES), fields))


def function_error(ids: list[str], origin: FunctionInputs, what: str, hint: str = "") -> PacklakeError:
    names = listed(json.dumps(name, ensure_ascii=False) for name in dict.fromkeys(ids))
    return PacklakeError(
        f"For {'captions of ' if origin.is_text else ''}{names}, the function {what.rstrip('.')}.{hint} "
        "What was finished is kept, and the next run goes on from here."
    )


def _spelled(error: Exception) -> str:
    return traceback.format_exception_only(error)[0].strip()
