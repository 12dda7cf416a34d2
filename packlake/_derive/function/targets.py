"""The two places where results go, a cache or columns: what each still lacks, and committing to it."""

from __future__ import annotations

import json
import time
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from typing import Protocol

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from packlake._derive.function.feed import KeyRecords
from packlake._derive.function.inputs import FunctionInputs
from packlake._derive.function.outputs import ColumnRules
from packlake._derive.function.packer import TaskResult
from packlake._derive.function.stored_values import StoredValues
from packlake._derive.function.worker import function_error
from packlake._errors import PacklakeError
from packlake._lake.derived.lookup import EntryLookup
from packlake._lake.derived.writer import CacheWriter, PackedEntries
from packlake._lake.edit.computations.filling import checked_fill, fillable
from packlake._lake.edit.computations.writer import ComputedWriter
from packlake._lake.index.commits import IndexWriter
from packlake._lake.index.snapshot import Snapshot
from packlake._load.caches.keys import as_bytes, text_keys
from packlake._load.caches.released import ReleasedEntries
from packlake._load.caches.required import RequiredKeys, key_bytes, plan_required
from packlake._load.plan.ranks import RankCoordinates

_RENAMED_AT_ONCE, _RENAME_SECONDS = 1 << 21, 600
_WORK_PER_COMMIT = 10


class ResultTarget(Protocol):
    """The cache or the columns that take one lake's results. It commits what is left when its stack unwinds."""

    required: RequiredKeys
    """The keys of all results that the dataset needs from this lake, on all ranks."""
    lost: int
    """How many results a vacuum took before they were committed."""
    changed: Counter[str]
    """Each input that has changed since a result was stored, and for how many of them."""

    @property
    def stored(self) -> int:
        """How many results have been committed."""

    @property
    def passed_over(self) -> int:
        """How many results were of samples that the lake no longer has with that media."""

    @property
    def columns(self) -> Sequence[str]:
        """The names of the columns that were filled."""

    def lacking(self) -> Iterator[KeyRecords]:
        """Yield, in blocks, what this rank's share lacked at the start."""

    def add(self, result: TaskResult) -> None:
        """Take a task's results, and commit them now or with later ones."""


def keys_of_rank(records: KeyRecords, coordinates: RankCoordinates) -> KeyRecords:
    """Return a rank's share of some keys. It follows from the keys, whatever commits the ranks have seen."""
    return records[records["high"] % coordinates.world_size == coordinates.rank]


class CacheTarget:
    """A `ResultTarget` that adds entries to a cache. Its commits take at most about a tenth of the time."""

    columns, passed_over = (), 0

    def __init__(
        self,
        inputs: FunctionInputs,
        parts: list[int],
        coordinates: RankCoordinates,
        rules: ColumnRules,
        revision: str,
        stack: ExitStack,
    ) -> None:
        self.required, self._coordinates = RequiredKeys(inputs.plan, parts, inputs.keys), coordinates
        self.stored = self.lost = 0
        self.changed = Counter[str]()
        described = json.dumps(inputs.keys.inputs, sort_keys=True)
        self._writer = CacheWriter(inputs.plan.storage(parts[0]), rules.name, revision, described)
        self._lookup = EntryLookup(self._writer.snapshot, revision) if self._writer.snapshot.files else None
        if self._lookup and self._lookup.has_released_keys:
            self._rename_released(inputs, self._lookup)
            self._lookup = EntryLookup(self._writer.snapshot, revision)
        self._waiting: list[PackedEntries] = []
        self._due = 0.0
        stack.callback(self._commit)

    def lacking(self) -> Iterator[KeyRecords]:
        return (keys_of_rank(block, self._coordinates) for block in self.required.blocks(self._lookup))

    def add(self, result: TaskResult) -> None:
        self._waiting += result.packs
        if time.monotonic() >= self._due:
            self._commit()

    def _commit(self) -> None:
        packs, self._waiting, started = self._waiting, [], time.monotonic()
        if packs:
            stored = self._writer.commit(packs)
            self.stored, self.lost = self.stored + stored, self.lost + sum(len(pack.rows) for pack in packs) - stored
            self._due = time.monotonic() + _WORK_PER_COMMIT * (time.monotonic() - started)

    def _rename_released(self, inputs: FunctionInputs, lookup: EntryLookup) -> None:
        """Give today's keys to the entries of the first release that are still right."""
        released, waiting = ReleasedEntries(inputs.plan, inputs.keys, lookup), list[pa.Table]()
        due = time.monotonic() + _RENAME_SECONDS
        for block, found, old_keys in released.check(self.lacking):
            if old_keys:
                old, new = (list(map(bytes.hex, keys)) for keys in (old_keys, key_bytes(block[found])))
                fingerprints = as_bytes(inputs.keys.fingerprints(plan_required(inputs.plan, block[found])))
                waiting.append(pa.table({"old_key": old, "key": new, "fingerprint": fingerprints}))
            if sum(map(len, waiting)) >= _RENAMED_AT_ONCE or (waiting and time.monotonic() >= due):
                self._writer.rename(pa.concat_tables(waiting))
                waiting, due = [], time.monotonic() + _RENAME_SECONDS
        if waiting:
            self._writer.rename(pa.concat_tables(waiting))


class ColumnTarget:
    """A `ResultTarget` that fills columns of the index. It lacks the values that are missing or out of date."""

    lost = 0

    def __init__(
        self,
        inputs: FunctionInputs,
        parts: list[int],
        coordinates: RankCoordinates,
        rules: ColumnRules,
        revision: str,
        stack: ExitStack,
    ) -> None:
        index, name = IndexWriter(inputs.plan.storage(parts[0])), rules.name
        self._results = stack.enter_context(ComputedWriter(index, "derive", name, revision, fill=rules.fill))
        self.required, self._inputs, self._coordinates = (
            RequiredKeys(inputs.plan, parts, inputs.keys),
            inputs,
            coordinates,
        )
        with StoredValues(inputs, index, name, revision) as stored:
            self._is_lacking = [~stored.are_right(keys_of_rank(block, coordinates)) for block in self.required.blocks()]
        self.changed = stored.changed
        if rules.fill is not None:
            self._keep_to_empty(index.snapshot, checked_fill(index.snapshot.schema, rules.fill, name), name)

    def _keep_to_empty(self, lake: Snapshot, column: str, name: str) -> None:
        """Lack only the samples whose text is empty, or is an earlier result that is out of date."""

        def sorted_keys(pieces: Iterable[pa.ChunkedArray]) -> NDArray[np.uint64]:
            keys = (np.frombuffer(b"".join(text_keys(ids.to_pylist())), ">u8")[::2] for ids in pieces)
            return np.sort(np.concatenate([np.empty(0, np.uint64), *keys]))

        def are_among(records: KeyRecords, keys: NDArray[np.uint64]) -> NDArray[np.bool_]:
            is_there: NDArray[np.bool_] = keys.searchsorted(records["high"]) < keys.searchsorted(
                records["high"], "right"
            )
            return is_there

        id_pairs = list(fillable(lake, column, name))
        allowed, emptied = (sorted_keys(pair[side] for pair in id_pairs) for side in (0, 1))
        shares = (keys_of_rank(block, self._coordinates) for block in self.required.blocks())
        self._is_lacking = [
            (is_lacking & are_among(records, allowed)) | are_among(records, emptied)
            for records, is_lacking in zip(shares, self._is_lacking, strict=True)
        ]

    @property
    def stored(self) -> int:
        return self._results.stored

    @property
    def passed_over(self) -> int:
        return self._results.passed_over

    @property
    def columns(self) -> list[str]:
        return self._results.columns

    def lacking(self) -> Iterator[KeyRecords]:
        blocks = zip(self.required.blocks(), self._is_lacking, strict=True)
        return (keys_of_rank(block, self._coordinates)[is_lacking] for block, is_lacking in blocks)

    def add(self, result: TaskResult) -> None:
        for samples, columns in result.columns:
            try:
                self._results.add(samples, columns, *result.column_packs)
            except PacklakeError as error:
                raise function_error(
                    samples["id"].to_pylist(), self._inputs, f"gave values that were not stored: {error}"
                ) from None
