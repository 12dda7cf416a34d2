"""Doing one task of `derive`: read, compute, write a pack. It commits nothing, so it can run on any machine."""

from __future__ import annotations

import json
import time
import traceback
from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from typing import Any

import pyarrow as pa
import torch

from packlake._derive.feed import About, Feed, Wanted
from packlake._derive.origin import Origin
from packlake._derive.outputs import as_columns, as_entries
from packlake._errors import PacklakeError, listed
from packlake._lake.derived.table import SCHEMA
from packlake._lake.derived.writer import Packed
from packlake._lake.edit.computed import private_column
from packlake._lake.store import packs
from packlake._lake.store.blobs import checksum
from packlake._lake.store.packs import Blob, PackWriter
from packlake._lake.store.storage import Storage
from packlake._load.caches.needs import keys_of
from packlake._load.device.choice import checked_device
from packlake._load.stages.finish import Batch

Function = Callable[[Batch], object]
_ENTRIES = pa.schema(map(SCHEMA.field, ("key", "id", "hash", "tensors", "fingerprint")))


@dataclass
class Done:
    """All that a task finished, also if it then met an error."""

    packs: list[Packed] = field(default_factory=list)
    columns: list[tuple[pa.Table, dict[str, pa.Array]]] = field(default_factory=list)
    failed: dict[str, str] = field(default_factory=dict)
    error: BaseException | None = None
    rows: int = 0
    cost: int = 0
    seconds: float = 0.0
    size_bytes: int = 0


@dataclass(frozen=True)
class Computation:
    origin: Origin
    function: Function | type[Any]
    name: str
    device: str | int | torch.device

    def instance(self) -> Function:
        if not isinstance(self.function, type):
            return self.function
        try:
            return self.function()
        except Exception as error:
            raise PacklakeError(f"{self.function.__name__}() raised {_spelled(error)}") from error

    def cost(self, needs: Wanted) -> int:
        """What time and output roughly grow with."""
        shape = self.origin.schedule.buckets[needs["bucket"][0]]
        return len(needs) * (1 if self.origin.is_text else max(1, shape.width * shape.height * shape.frames))


class Worker:
    """With a `feed` that runs through the batches of all tasks, decoding goes on between them."""

    def __init__(
        self,
        computation: Computation,
        instance: Callable[[], Function],
        feed: Feed | None = None,
        advance: Callable[[int], None] | None = None,
    ) -> None:
        self._computation, self._feed, self._advance = computation, feed, advance
        self._device = checked_device(computation.device)
        self._fields: str | None = None
        self._function = instance()

    def __call__(self, task: list[Wanted]) -> Done:
        done, started, origin = Done(), time.monotonic(), self._computation.origin
        packer = _Packer(origin.plan.storage(task[0]["part"][0]), self._computation.name, done)
        try:
            with ExitStack() as stack:
                feed = self._feed or stack.enter_context(closing(Feed(origin, iter(task), self._device)))
                for needs in task:
                    self._compute(*feed.next(), done, packer)
                    done.rows, done.cost = done.rows + len(needs), done.cost + self._computation.cost(needs)
                    if self._advance:
                        self._advance(len(needs))
        except (Exception, KeyboardInterrupt) as error:
            done.error = error
        try:
            packer.seal(self._fields)
        except PacklakeError as error:
            done.error = done.error or error
        done.seconds = time.monotonic() - started
        return done

    def _compute(self, batch: Batch, about: About, done: Done, packer: _Packer) -> None:
        done.failed |= about.failed
        if not about.ids:
            return
        origin, rows = self._computation.origin, len(about.ids)
        try:
            with torch.no_grad():
                returned = self._function(batch)
        except Exception as error:
            hint = origin.why_not_given(error.args[0]) if isinstance(error, KeyError) and error.args else ""
            raise failure(about.ids, origin, f"raised {_spelled(error)}", hint) from error
        try:
            if not origin.keys.is_cache:
                columns = as_columns(returned, rows, self._computation.name)
                columns[private_column(self._computation.name)] = pa.array(about.fingerprints, pa.binary())
                done.columns.append((pa.table({"id": about.ids, "hash": about.hashes}), columns))
                done.size_bytes += sum(column.nbytes for column in columns.values())
                return
            entries, fields = as_entries(returned, rows)
            if fields != (self._fields or fields):
                raise ValueError(f"returned the fields {fields}, and before that {self._fields}")
        except ValueError as error:
            raise failure(about.ids, origin, str(error)) from None
        except RuntimeError as error:  # such as a sparse tensor, or a device's fault, which shows only at the copy
            raise failure(about.ids, origin, f"returned something that cannot be stored: {_spelled(error)}") from error
        self._fields = fields
        if packer.add(entries, about) >= packs.PACK_BYTES:
            packer.seal(fields)


class _Packer:
    def __init__(self, storage: Storage, name: str, done: Done) -> None:
        self._storage, self._name, self._done = storage, name, done
        self._pack: PackWriter | None = None
        self._rows: list[dict[str, Any]] = []

    def add(self, entries: list[bytes], about: About) -> int:
        """Returns the size of the pack."""
        pack = self._pack = self._pack or PackWriter(self._storage)
        rows = zip(keys_of(about.needs), about.ids, about.hashes, about.fingerprints, strict=True)
        for entry, (key, sample_id, digest, fingerprint) in zip(entries, rows, strict=True):
            blob = Blob(entry, checksum(entry), b"", "tensor", "safetensors")
            locator = pack.add(blob, id=sample_id, column=self._name)
            self._rows.append(
                dict(zip(_ENTRIES.names, (key.hex(), sample_id, digest, locator, fingerprint), strict=True))
            )
            self._done.size_bytes += len(entry)
        return pack.size

    def seal(self, fields: str | None) -> None:
        pack, rows, self._pack, self._rows = self._pack, self._rows, None, []
        if pack and fields:
            try:
                pack.seal()
            except BaseException:
                pack.discard()
                raise
            self._done.packs.append(Packed(pack.sealed, pa.Table.from_pylist(rows, _ENTRIES), fields))


def failure(ids: list[str], origin: Origin, what: str, hint: str = "") -> PacklakeError:
    names = listed(json.dumps(name, ensure_ascii=False) for name in dict.fromkeys(ids))
    return PacklakeError(
        f"For {'captions of ' if origin.is_text else ''}{names}, the function {what.rstrip('.')}.{hint} "
        "What was finished is kept, and the next run goes on from here."
    )


def _spelled(error: Exception) -> str:
    return traceback.format_exception_only(error)[0].strip()
